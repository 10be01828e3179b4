"""A user's module, with the parts that stay in eval mode."""

import torch
from torch import nn

from regatta._loop.weights import Weights


class Model:
    def __init__(self, module: nn.Module, device: torch.device) -> None:
        self.module = module.to(device)
        self.weights = Weights({"": module})
        self.parameters = self.weights.parameters
        self._kept_in_eval = _kept_in_eval(module) if module.training else []

    def set_training(self, training: bool) -> None:
        self.module.train(training)
        for part in self._kept_in_eval:
            part.training = False


def _kept_in_eval(module: nn.Module) -> list[nn.Module]:
    """The parts that are in eval mode on purpose, in a module that is in training mode. A part with
    trainable parameters may be in eval mode only because `from_pretrained` left it so."""
    kept = []
    for part in module.children():
        if part.training:
            kept += _kept_in_eval(part)
        elif _has_statistics(part) or not _trains(part):
            kept += [inner for inner in part.modules() if not inner.training]
        else:
            norms = (inner for inner in part.modules() if _has_statistics(inner))
            kept += [norm for norm in norms if not norm.training and _is_frozen(norm)]
    return kept


def _has_statistics(part: nn.Module) -> bool:
    return bool(getattr(part, "track_running_stats", False))


def _trains(part: nn.Module) -> bool:
    return any(parameter.requires_grad for parameter in part.parameters())


def _is_frozen(part: nn.Module) -> bool:
    return next(part.parameters(), None) is not None and not _trains(part)
