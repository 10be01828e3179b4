"""The optimiser that a job describes."""

from collections.abc import Iterable

import torch

from regatta._report import as_settings
from regatta.v1.job_pb2 import Optimizer

_KINDS = {"sgd": torch.optim.SGD, "adam": torch.optim.Adam, "adamw": torch.optim.AdamW}


def make_optimizer(wanted: Optimizer, parameters: Iterable[torch.Tensor]) -> torch.optim.Optimizer:
    kind = wanted.WhichOneof("kind") or "adamw"
    return _KINDS[kind](parameters, **as_settings(wanted)[kind])  # type: ignore[no-any-return]
