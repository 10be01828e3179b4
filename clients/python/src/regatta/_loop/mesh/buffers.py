"""Combines what a step has made of the model's buffers, such as BatchNorm's statistics."""

from collections.abc import Callable, Sequence

import torch
from torch import nn

from regatta._loop.mesh.gradients import total_of
from regatta._loop.mesh.group import Group


class StepBuffers:
    """One step's. Floating buffers take the weighted mean, and the others the maximum."""

    def __init__(self, places: Sequence[tuple[nn.Module, str]], device: torch.device) -> None:
        """Copies them as they are before the step."""
        self._places, self._device = places, device
        self._before = self._read()
        self._sums: dict[bool, torch.Tensor] = {}
        self._begun: list[Callable[[], None]] = []
        # They are finite if this rank's buffers are.
        self.own_totals: list[torch.Tensor] = []

    def _live(self, floating: bool) -> list[torch.Tensor]:
        # Looked up each time, since a forward pass may replace a buffer.
        buffers = (getattr(module, name) for module, name in self._places)
        return [buffer.detach() for buffer in buffers if buffer.is_floating_point() == floating]

    def _read(self) -> dict[bool, torch.Tensor]:
        return {
            floating: torch.cat([b.reshape(-1).to(self._device, dtype) for b in live])
            for floating, dtype in ((True, torch.float64), (False, torch.int64))
            if (live := self._live(floating))
        }

    def _write(self, values: dict[bool, torch.Tensor]) -> None:
        for floating, flat in values.items():
            live = self._live(floating)
            for buffer, part in zip(live, flat.split([b.numel() for b in live]), strict=True):
                # A backward pass that is still to come may hold it, and check its version.
                buffer.data.copy_(part.view(buffer.shape))

    def begin(self, group: Group, factor: float) -> None:
        """Changes are summed, so that a constant keeps its bytes."""
        self._sums = self._read() if factor else {k: v.clone() for k, v in self._before.items()}
        for floating, flat in self._sums.items():
            if floating:
                self.own_totals.append(total_of(flat.sub_(self._before[True]).mul_(factor)))
            self._begun.append(group.begin_sum(flat, largest=not floating))

    def finish(self) -> None:
        for wait in self._begun:
            wait()

    def install(self, scale: float) -> None:
        self._write(
            {
                floating: self._before[True].add(flat, alpha=scale) if floating else flat
                for floating, flat in self._sums.items()
            }
        )

    def put_back(self) -> None:
        self._write(self._before)
