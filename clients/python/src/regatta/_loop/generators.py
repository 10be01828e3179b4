"""The global random generators, of whichever libraries the script has imported."""

import random
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import torch


def seed_generators(seed: int, device: "torch.device | None" = None) -> None:
    """Seeds Python, NumPy and PyTorch. A GPU's generator is seeded only if `device` is that GPU."""
    if library := sys.modules.get("torch"):
        # torch.manual_seed would take longer than a small model's step.
        library.default_generator.manual_seed(seed)
        if device is not None and device.type == "cuda":
            library.cuda.init()
            library.cuda.default_generators[device.index].manual_seed(seed)
    if library := sys.modules.get("numpy"):
        library.random.seed(seed & 0xFFFFFFFF)
    random.seed(seed)


def chosen_seed() -> int | None:
    """The seed that the script has given to torch.manual_seed, if any. A seed below 2**32 is taken
    to be the script's, since PyTorch's own seeds have 64 random bits."""
    library = sys.modules.get("torch")
    return int(library.initial_seed()) if library and library.initial_seed() < 2**32 else None


@contextmanager
def keeping_generators(device: "torch.device") -> Iterator[None]:
    """Restores the generators at the end of the block, so that draws inside it have no effect."""
    import numpy
    import torch

    python_state, numpy_state = random.getstate(), numpy.random.get_state()
    try:
        with torch.random.fork_rng([device] if device.type == "cuda" else []):
            yield
    finally:
        random.setstate(python_state)
        numpy.random.set_state(numpy_state)
