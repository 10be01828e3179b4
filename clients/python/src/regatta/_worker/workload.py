"""What the user brings."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import nn

from regatta._loop.errors import Unfit
from regatta._loop.generators import seed_generators
from regatta._loop.tensors import copy_to_host
from regatta._worker.model import Model
from regatta._worker.objective import Objective


class Samples(Protocol):
    """A map-style Dataset or a sequence. It needs `__len__` too, which PyTorch's base class does
    not declare."""

    def __getitem__(self, index: int, /) -> Any: ...


@dataclass(frozen=True)
class Workload:
    # Gives the model with its starting weights, from a job's seed.
    fresh_model: Callable[[int], Model]
    objective: Objective
    dataset: Samples
    test_dataset: Samples | None
    collate: Callable[[list[Any]], Any]
    data_version: str | None
    min_rows: int
    # The coordinator is on this machine and takes no credentials, so it is this user's own.
    own_cluster: bool
    device: torch.device


def model_source(
    given: nn.Module | Callable[[], nn.Module], device: torch.device
) -> Callable[[int], Model]:
    """Gives a function that makes each job's starting model, so that no job starts from what an
    earlier one has learnt."""
    if isinstance(given, nn.Module):
        model = Model(given, device)
        start = copy_to_host(model.weights.travelling())

        def rewind(_: int) -> Model:
            model.weights.load(start)
            return model

        return rewind
    if not callable(given):
        raise TypeError(f"model is a {type(given).__name__}. Give a Module, or what makes one.")

    def build(seed: int) -> Model:
        seed_generators(seed, device)
        module: object = given()
        if not isinstance(module, nn.Module):
            raise Unfit(f"the model's function gave a {type(module).__name__}, not a Module.")
        return Model(module, device)

    return build
