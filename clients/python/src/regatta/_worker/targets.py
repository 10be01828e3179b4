"""What PyTorch's losses take their mean over."""

from typing import Any

import torch
from torch import nn

# Their mean is over the targets that are not ignored, each with its class's weight.
_CLASS_LOSSES = (nn.CrossEntropyLoss, nn.NLLLoss)
# In their mean, every row of a batch has the same weight.
_EVEN_LOSSES = (nn.MSELoss, nn.L1Loss, nn.SmoothL1Loss, nn.HuberLoss)
# What PyTorch and transformers mark an ignored target with.
_IGNORED = -100


def is_known(loss_fn: object) -> bool:
    """Whether a batch's loss is the mean of its parts' losses, weighted by `weight_of`. A subclass
    may compute anything, and weights of elements may have a row for each sample."""
    kind = type(loss_fn)
    if kind in (nn.BCELoss, nn.BCEWithLogitsLoss):
        return getattr(loss_fn, "weight", None) is None
    if isinstance(loss_fn, nn.CrossEntropyLoss) and loss_fn.weight is not None:
        # Smoothing gives a loss even to targets that weigh nothing.
        unweighted_loss = loss_fn.label_smoothing > 0 and not loss_fn.weight.all()
        return kind in _CLASS_LOSSES and not unweighted_loss
    return kind in _CLASS_LOSSES or kind in _EVEN_LOSSES


def counted(loss_fn: object, targets: Any) -> torch.Tensor | None:
    """Which targets are not ignored. None unless they are class numbers."""
    if not isinstance(targets, torch.Tensor) or targets.dtype not in (torch.int64, torch.uint8):
        return None
    return targets.long() != getattr(loss_fn, "ignore_index", _IGNORED)


def weight_of(loss_fn: object, targets: Any) -> float | None:
    """What the mean divides by. None if that is proportional to the number of samples."""
    kept = counted(loss_fn, targets)
    if kept is None:
        return None
    if isinstance(loss_fn, _CLASS_LOSSES) and loss_fn.weight is not None:
        return float(loss_fn.weight[targets[kept].long()].double().sum())
    return float(kept.sum())
