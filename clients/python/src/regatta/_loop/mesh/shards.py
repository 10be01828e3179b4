"""FSDP2's tensors, of which each rank holds some rows."""

import math
from typing import Any

import torch

from regatta._loop.errors import Unfit
from regatta._loop.mesh.group import Group
from regatta._loop.tensors import local_of, own_rows


def gather(tensor: Any, group: Group) -> torch.Tensor:
    """Every rank calls it, and rank 0 gets the whole tensor, on the CPU."""
    own = local_of(tensor).detach()
    if not tensor.placements[0].is_shard(0):
        raise Unfit(
            "an attached object holds a tensor that is not sharded by rows, as a parameter is. "
            "Under fsdp, use an optimiser whose state has the parameters' shapes."
        )
    if not tensor.numel():
        return own
    rows = math.ceil(tensor.shape[0] / group.size)
    padded = torch.empty(rows, *tensor.shape[1:], dtype=tensor.dtype, device="cpu")
    padded[: len(own)] = own
    whole = group.gather(padded.view(-1).view(torch.uint8))
    return whole.view(-1)[: tensor.numel() * tensor.dtype.itemsize]


def shard_like(whole: torch.Tensor, example: Any) -> torch.Tensor:
    """This rank's part of `whole`, sharded like `example`. If that is None, the tensor stays
    whole."""
    if example is None:
        return whole
    sharded: torch.Tensor = type(example).from_local(
        own_rows(whole, example).to(example.device, copy=True),
        example.device_mesh,
        example.placements,
        shape=whole.shape,
        stride=whole.stride(),
    )
    return sharded
