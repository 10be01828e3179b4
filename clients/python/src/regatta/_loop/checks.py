"""Notices a loop that would train wrongly."""

import warnings
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.utils.hooks import RemovableHandle

from regatta._loop.errors import Unfit

_REMEDY = (
    "One batch is one step. To accumulate, raise the job's batch_size, give it a "
    "micro_batch_size, and use run.micro_batches."
)


def check_schedulers(others: Sequence[Any]) -> None:
    """Refuses a scheduler that is not attached, since it would start afresh in every process."""
    # An attached object of any other kind may hold the scheduler.
    if any(
        not isinstance(o, Optimizer | LRScheduler | torch.nn.Module | torch.GradScaler)
        for o in others
    ):
        return
    scheduled = {id(other.optimizer) for other in others if isinstance(other, LRScheduler)}
    for other in others:
        wrapped = isinstance(other, Optimizer) and hasattr(other.step, "_wrapped_by_lr_sched")
        if wrapped and id(other) not in scheduled:
            raise Unfit(
                f"the {type(other).__name__} has a scheduler that is not attached. Write "
                "run.attach(model, optimizer, scheduler)."
            )


def hook_on(
    parameter: torch.Tensor, register: Callable[[Any], RemovableHandle], hook: Callable[..., Any]
) -> RemovableHandle:
    """Registers a hook even on a parameter that is frozen for now, which PyTorch would refuse."""
    trains = parameter.requires_grad
    parameter.requires_grad_(True)
    handle = register(hook)
    parameter.requires_grad_(trains)
    return handle


class StepChecks(ExitStack):
    """Checks that each batch gets a backward pass and an optimiser step. Its hooks are in place
    until it is closed."""

    def __init__(self, parameters: Sequence[torch.Tensor], others: Sequence[Any]) -> None:
        super().__init__()
        self._parameters = parameters
        self._known = {id(other) for other in others}
        # Whether the batch in hand has had a backward pass.
        self.trained = False
        # A GradScaler skips the optimiser's step after an overflow, so no step is required then.
        self._must_step = any(isinstance(other, Optimizer) for other in others) and not any(
            isinstance(other, torch.GradScaler) for other in others
        )
        self._ever_stepped = self._stepped = False
        # The batches that have been trained since the last step.
        self._pending = 0
        self._hooks: dict[int, RemovableHandle] = {}
        self._add_hooks()
        # Hooks on all parameters would slow the backward pass, so only the first hook that is
        # called stays. If a batch then does not call that hook, all are put back for good.
        self._first: int | None = None
        self._keeps_all = False
        self.callback(self._remove_hooks)
        self.enter_context(register_optimizer_step_post_hook(self._on_step))

    def _add_hooks(self) -> None:
        for p in self._parameters:
            if p.requires_grad and p.is_leaf and id(p) not in self._hooks:
                self._hooks[id(p)] = p.register_post_accumulate_grad_hook(self._on_gradient)

    def _remove_hooks(self, kept: int | None = None) -> None:
        for key in self._hooks.keys() - {kept}:
            self._hooks.pop(key).remove()

    def _on_gradient(self, parameter: torch.Tensor) -> None:
        self.trained, self._first = True, self._first or id(parameter)

    def _on_step(self, optimizer: Optimizer, *_: object) -> None:
        if id(optimizer) in self._known:
            self.trained = self._stepped = self._ever_stepped = True
            return
        own = {id(parameter) for parameter in self._parameters}
        if any(id(p) in own for group in optimizer.param_groups for p in group["params"]):
            raise Unfit(
                f"a {type(optimizer).__name__} that is not attached has stepped the model, so its "
                "state would be lost. Write run.attach(model, optimizer)."
            )

    def before_batch(self) -> None:
        self.trained = self._stepped = False

    def require_step(self) -> None:
        """Requires an optimiser step, for strategies under which gradients do not outlast a
        batch."""
        if self._must_step and not self._stepped:
            raise Unfit(f"a batch has passed without optimizer.step(). {_REMEDY}")

    def after_round(self, first: bool) -> None:
        """Complains of gradients that have had no optimiser step, since they do not outlast a
        round."""
        pending, self._pending = self._pending, 0
        if not pending or not self._must_step:
            return
        if first and pending > 1 and not self._ever_stepped:
            raise Unfit(f"a whole round has passed without optimizer.step(). {_REMEDY}")
        warnings.warn(
            f"a round's last gradients had no step, and are lost. {_REMEDY}", stacklevel=1
        )

    def after_batch(self) -> None:
        """Checks a batch that the script did not skip."""
        if not self.trained and (
            self._first is None or self._keeps_all or all(p.grad is None for p in self._parameters)
        ):
            raise Unfit(
                "the next batch was asked for, and the last had no backward pass. Call run.skip() "
                "to leave one untrained. A trainer that reads ahead belongs on run.rounds."
            )
        self._pending = 0 if self._stepped else self._pending + 1
        if not self.trained:
            self._keeps_all = True
            self._add_hooks()
        if self._first is not None and not self._keeps_all and len(self._hooks) > 1:
            self._remove_hooks(kept=self._first)
