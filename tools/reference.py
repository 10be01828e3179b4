"""The PyTorch modules that Regatta's models must equal, and IDX files in Python."""

import gzip
import struct
from pathlib import Path

import torch
from torch import Tensor, nn

from tools.processes import ROOT

MNIST = ROOT.parent / "shared/data/mnist"


class Cnn(nn.Module):
    def __init__(self, side: int = 28, classes: int = 10) -> None:
        super().__init__()
        self.net = nn.Sequential(
            nn.Conv2d(1, 32, 3, padding=1),
            nn.ReLU(),
            nn.MaxPool2d(2),
            nn.Conv2d(32, 64, 3, padding=1),
            nn.ReLU(),
            nn.MaxPool2d(2),
            nn.Flatten(),
            nn.Linear(64 * (side // 4) ** 2, 128),
            nn.ReLU(),
            nn.Linear(128, classes),
        )

    def forward(self, images: Tensor) -> Tensor:
        logits: Tensor = self.net(images)
        return logits


class Mlp(nn.Sequential):
    def __init__(self, side: int = 28, classes: int = 10, dropout: float = 0.2) -> None:
        super().__init__(
            nn.Linear(side * side, 128),
            nn.ReLU(),
            nn.Dropout(dropout),
            nn.Linear(128, 128),
            nn.ReLU(),
            nn.Linear(128, classes, bias=False),
        )

    def forward(self, images: Tensor) -> Tensor:
        logits: Tensor = super().forward(images.flatten(1))
        return logits


def write_idx(folder: Path, split: str, images: Tensor, labels: Tensor) -> None:
    """`split` is "train" or "t10k"."""
    folder.mkdir(parents=True, exist_ok=True)
    for name, values in (("images-idx3", images), ("labels-idx1", labels)):
        header = struct.pack(f">3sB{values.dim()}I", b"\0\0\x08", values.dim(), *values.shape)
        (folder / f"{split}-{name}-ubyte").write_bytes(header + values.byte().numpy().tobytes())


def read_idx(folder: Path, split: str) -> tuple[Tensor, Tensor]:
    """Images as bytes, and labels."""

    def read(name: str) -> Tensor:
        path = folder / f"{split}-{name}-ubyte"
        raw = (
            path.read_bytes() if path.exists() else gzip.decompress(Path(f"{path}.gz").read_bytes())
        )
        shape = struct.unpack_from(f">{raw[3]}I", raw, 4)
        return torch.frombuffer(bytearray(raw), dtype=torch.uint8, offset=4 + 4 * raw[3]).view(
            shape
        )

    return read("images-idx3"), read("labels-idx1").long()


def as_input(images: Tensor, mean: float, std: float) -> Tensor:
    return (images.unsqueeze(1).float() / 255 - mean) / std
