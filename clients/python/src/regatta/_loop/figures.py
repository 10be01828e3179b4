"""Named figures, as sums that the coordinator adds up."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from regatta._loop.errors import Unfit
from regatta.v1.hub_pb2 import MetricSum

_MOST_FIGURES = 256
_MOST_NAME_BYTES = 64
_MOST_COUNTS = 65536


@dataclass(frozen=True)
class Pooled:
    """A figure that is no mean over samples, such as F1 or AUC.

    Args:
        sums: Counts that can be added up across the workers: a tensor, an array or a list.
        finish: Makes the figure of such counts. It gets them in the kind and shape of `sums`.
    """

    sums: Any
    finish: Callable[[Any], Any]

    def counts(self, name: str) -> list[float]:
        import torch

        try:
            counts: list[float] = torch.as_tensor(self.sums, dtype=torch.float64).flatten().tolist()
        except (TypeError, ValueError, RuntimeError):
            raise Unfit(
                f"the sums of {name!r} are not a tensor, an array or a list of numbers."
            ) from None
        if len(counts) > _MOST_COUNTS:
            raise Unfit(f"{name!r} has over {_MOST_COUNTS} sums. Count in a coarser histogram.")
        return counts

    def figure(self, name: str, counts: Iterable[float]) -> float:
        import torch

        total = torch.tensor(list(counts), dtype=torch.float64)
        total = total.reshape(torch.as_tensor(self.sums).shape)
        sums: Any
        if isinstance(self.sums, torch.Tensor):
            # A wide type, as the total may not fit that of one worker's part.
            sums = total.to(
                self.sums.device, None if self.sums.is_floating_point() else torch.int64
            )
        else:
            sums = total.numpy() if hasattr(self.sums, "dtype") else total.tolist()
        return number(name, self.finish(sums))


def check_name(name: object, known: int) -> None:
    if (
        not isinstance(name, str)
        or not name.isprintable()
        or not 0 < len(name.encode()) <= _MOST_NAME_BYTES
    ):
        raise Unfit(
            f"a figure's name must be 1 to {_MOST_NAME_BYTES} bytes of text, unlike {name!r}."
        )
    if known >= _MOST_FIGURES:
        raise Unfit(f"a script may have {_MOST_FIGURES} figures, and {name!r} is one more.")


def number(name: str, value: Any) -> float:
    try:
        if not isinstance(value, str | bytes):
            return float(value.detach() if hasattr(value, "detach") else value)
    except (TypeError, ValueError, RuntimeError):
        pass
    raise Unfit(f"the figure {name!r} is a {type(value).__name__} that is not one number.")


class Means:
    """Weighted means. A value on a GPU is added up there, so that nothing waits for it."""

    def __init__(self, stored: Mapping[str, MetricSum]) -> None:
        self._sums: dict[str, Any] = {name: part.sum for name, part in stored.items()}
        self._weights = {name: part.weight for name, part in stored.items()}

    def has_room_for(self, name: str) -> bool:
        return name in self._sums or len(self._sums) < _MOST_FIGURES

    def add(self, name: str, value: Any, weight: float) -> None:
        if name not in self._sums:
            check_name(name, len(self._sums))
            self._sums[name] = self._weights[name] = 0.0
        on_gpu = getattr(value, "is_cuda", False) and value.numel() == 1
        term = value.detach().double().reshape(()) if on_gpu else number(name, value)
        # A value without weight may be NaN, as PyTorch's mean over no targets is.
        if weight:
            self._sums[name] = self._sums[name] + term * weight
            self._weights[name] += weight

    def write(self, metrics: Any) -> None:
        """Writes the sums and weights into a TaskResult's `metrics`."""
        for name, weight in self._weights.items():
            if weight:
                metrics[name].sum, metrics[name].weight = float(self._sums[name]), weight
