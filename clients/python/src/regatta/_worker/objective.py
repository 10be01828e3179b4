"""The user's loss, in either of its two forms."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from regatta._worker.errors import Unfit

LossFn = Callable[[Any, Any], torch.Tensor]
TrainStep = Callable[[Any, Any], torch.Tensor]
EvalStep = Callable[[Any, Any], torch.Tensor | tuple[torch.Tensor, torch.Tensor | int]]


class Objective:
    """Losses are means over a batch."""

    def __init__(
        self, loss_fn: LossFn | None, train_step: TrainStep | None, eval_step: EvalStep | None
    ) -> None:
        if train_step is not None and loss_fn is None:
            self._train_step, self._eval_step = train_step, eval_step or train_step
        elif loss_fn is not None and train_step is None:
            if getattr(loss_fn, "reduction", "mean") in ("sum", "none"):
                raise ValueError('loss_fn must give the mean over a batch. Use reduction="mean".')
            self._loss_fn = loss_fn
            self._train_step, self._eval_step = self._supervise, eval_step or self._classify
        else:
            raise ValueError(
                "give either loss_fn(outputs, targets) or train_step(model, batch), and not both."
            )

    def loss(self, module: nn.Module, batch: Any) -> torch.Tensor:
        loss = _scalar(self._train_step(module, batch))
        if not loss.requires_grad:
            raise Unfit(
                "the loss has no gradient. Return it as it is computed, without detach() or "
                "backward()."
            )
        return loss

    def score(self, module: nn.Module, batch: Any) -> tuple[float, int | None]:
        """The loss, and the samples that were predicted rightly if there is such a thing."""
        result = self._eval_step(module, batch)
        if isinstance(result, tuple):
            return _scalar(result[0]).item(), int(result[1])
        return _scalar(result).item(), None

    def _supervise(self, module: nn.Module, batch: Any) -> torch.Tensor:
        return self._loss_fn(*_predict(module, batch))

    def _classify(self, module: nn.Module, batch: Any) -> torch.Tensor | tuple[torch.Tensor, int]:
        outputs, targets = _predict(module, batch)
        loss = self._loss_fn(outputs, targets)
        if not isinstance(outputs, torch.Tensor) or not isinstance(targets, torch.Tensor):
            return loss
        scores_classes = outputs.ndim == 2 and outputs.shape[1] > 1
        if not scores_classes or targets.shape != outputs.shape[:1] or targets.is_floating_point():
            return loss
        return loss, int((outputs.argmax(dim=1) == targets).sum())


def _predict(module: nn.Module, batch: Any) -> tuple[Any, Any]:
    if not isinstance(batch, list | tuple) or len(batch) != 2:
        raise Unfit(
            "loss_fn needs samples that are (input, target) pairs. For any others, give "
            "train_step(model, batch)."
        )
    return module(batch[0]), batch[1]


def _scalar(loss: object) -> torch.Tensor:
    if not isinstance(loss, torch.Tensor):
        raise Unfit(f"the loss is a {type(loss).__name__}. Return a tensor, without item().")
    if loss.numel() != 1:
        raise Unfit(f"the loss has shape {list(loss.shape)}. Return its mean over the batch.")
    return loss.reshape(())
