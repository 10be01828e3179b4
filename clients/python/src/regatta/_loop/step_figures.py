"""The learning rate and the gradient's norm, which a script need not log by itself."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch.optim import Optimizer

from regatta._loop.figures import Means

# A norm reads every gradient, so only some steps have one.
STEPS_PER_NORM = 16


def gradient_norm(parameters: Iterable[torch.Tensor]) -> torch.Tensor:
    gradients = [p.grad for p in parameters if p.grad is not None]
    dense = [g.coalesce().values() if g.is_sparse else g for g in gradients]
    return torch.nn.utils.get_total_norm(dense)


class StepFigures:
    """Records the figures of the first attached optimiser as it steps. Each step is weighted by its
    samples."""

    def __init__(self, others: Sequence[Any], sharded: bool) -> None:
        self.optimizer = next((other for other in others if isinstance(other, Optimizer)), None)
        # The names that the script logs, for which no figure is added here.
        self.logged: set[str] = set()
        # No rank with shards knows the norm, and asking the others would be a collective.
        self._has_norm = not sharded
        self._steps = 0
        self._latest: dict[str, Any] = {}

    def begin_round(self) -> None:
        self._steps = 0

    def on_step(self, optimizer: Optimizer, arguments: Any, keywords: Any) -> None:
        if (rate := optimizer.param_groups[0].get("lr")) is not None:
            self._latest["lr"] = rate
        # With a closure, the gradients are yet to be computed. A scaler may leave a fused
        # optimiser to unscale them.
        ready = not any(arguments[1:]) and not any(keywords.values())
        ready &= getattr(optimizer, "grad_scale", None) is None
        due = self._steps % STEPS_PER_NORM == 0 and "grad_norm" not in self.logged
        if self._has_norm and ready and due:
            groups = optimizer.param_groups
            self._latest["grad_norm"] = gradient_norm(p for g in groups for p in g["params"])
        self._steps += 1

    def add_to(self, means: Means, samples: int) -> None:
        """Adds the figures of the batch that has just ended to `means`."""
        for name, value in self._latest.items():
            if name not in self.logged and means.has_room_for(name):
                means.add(name, value, samples)
        self._latest.clear()
