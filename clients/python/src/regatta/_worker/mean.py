"""A weighted mean of losses."""

from dataclasses import dataclass


@dataclass
class Mean:
    total: float = 0.0
    weight: float = 0.0

    def add(self, value: float, weight: float) -> None:
        """A value without weight may be NaN, as PyTorch's mean over no targets is."""
        if weight:
            self.total += value * weight
            self.weight += weight

    def value(self) -> float:
        return self.total / self.weight if self.weight else 0.0
