"""The lossy codes of a job's `compression`.

Each leaves in `change` what its codes fail to say. A value that is not finite spoils its code or
its scale, so it is never hidden.
"""

import torch

_BLOCK = 256
_LARGEST_CODE = 127


def encode_bf16(change: torch.Tensor) -> torch.Tensor:
    codes = change.bfloat16()
    change -= codes
    return codes


def encode_int8(change: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """The codes, and a scale for each block of them."""
    count = change.numel()
    blocks = torch.nn.functional.pad(change.reshape(-1), (0, -count % _BLOCK)).view(-1, _BLOCK)
    scales = blocks.abs().amax(dim=1, keepdim=True) / _LARGEST_CODE
    usable = scales.isfinite() & (scales >= torch.finfo(torch.float32).tiny)
    codes = torch.where(usable, (blocks / scales).round(), 0)
    change -= (codes * scales).view(-1)[:count].view(change.shape)
    return codes.view(-1)[:count].view(change.shape).to(torch.int8), scales.view(-1)
