"""Combines what a step has made of the model's buffers, such as BatchNorm's statistics."""

from collections.abc import Callable, Sequence

import torch
from torch import nn

from regatta._loop.mesh.gradients import total_of
from regatta._loop.mesh.group import Group

# A buffer with more values is often a constant, such as a mask or a table of positions. So the
# ranks first ask one another whether it has changed.
_MOST_ALWAYS_SUMMED = 1 << 14


class StepBuffers:
    """The buffers during one step. Floating buffers take the weighted mean, and the others the
    maximum."""

    def __init__(self, places: Sequence[tuple[nn.Module, str]], device: torch.device) -> None:
        """Copies them as they are before the step."""
        self._places, self._device = places, device
        self._before = [buffer.clone() for buffer in self._live()]
        # The numbers of some buffers, and the sum of their changes or their largest values.
        self._sums: list[tuple[list[int], torch.Tensor]] = []
        self._begun: list[Callable[[], None]] = []
        self._weighs = False
        # Sums that are finite if this rank's buffers are.
        self.own_totals: list[torch.Tensor] = []

    def _live(self) -> list[torch.Tensor]:
        # Looked up each time, since a forward pass may replace a buffer. A backward pass that is
        # still to come may hold one and check its version, which a write to `data` leaves alone.
        return [getattr(module, name).data for module, name in self._places]

    def _flat(self, buffers: Sequence[torch.Tensor], numbers: list[int]) -> torch.Tensor:
        dtype = torch.float64 if buffers[numbers[0]].is_floating_point() else torch.int64
        return torch.cat([buffers[n].reshape(-1).to(self._device, dtype) for n in numbers])

    def _worth_summing(self, own: Sequence[torch.Tensor], group: Group) -> list[int]:
        large = [n for n, buffer in enumerate(own) if buffer.numel() > _MOST_ALWAYS_SUMMED]
        changed = [not torch.equal(own[n], self._before[n]) for n in large]
        anywhere = dict(zip(large, group.largest(*changed) if large else [], strict=True))
        return [n for n in range(len(own)) if anywhere.get(n, True)]

    def begin(self, group: Group, factor: float) -> None:
        """Begins to combine the buffers. It sums their changes rather than their values, so that a
        constant buffer keeps its exact bytes."""
        self._weighs = bool(factor)
        own = self._live() if factor else self._before
        wanted = self._worth_summing(own, group)
        for floating in (True, False):
            if numbers := [n for n in wanted if own[n].is_floating_point() == floating]:
                flat = self._flat(own, numbers)
                if floating:
                    flat.sub_(self._flat(self._before, numbers)).mul_(factor)
                    self.own_totals.append(total_of(flat))
                self._sums.append((numbers, flat))
                self._begun.append(group.begin_sum(flat, largest=not floating))

    def finish(self) -> None:
        for wait in self._begun:
            wait()

    def install(self, scale: float) -> None:
        # A rank without weight may have changed a buffer that no other rank has changed.
        if not self._weighs:
            self.put_back()
        live = self._live()
        for numbers, flat in self._sums:
            values = flat
            if flat.is_floating_point():
                values = self._flat(self._before, numbers).add_(flat, alpha=scale)
            parts = values.split([live[n].numel() for n in numbers])
            for number, part in zip(numbers, parts, strict=True):
                live[number].copy_(part.view(live[number].shape))

    def put_back(self) -> None:
        for buffer, before in zip(self._live(), self._before, strict=True):
            buffer.copy_(before)
