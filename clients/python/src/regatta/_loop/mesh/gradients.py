"""Sums the ranks' gradients in buckets, each as soon as the backward pass has filled it."""

from collections.abc import Callable, Sequence

import torch

from regatta._loop.errors import Unfit
from regatta._loop.mesh.group import Group

# The first bucket is small, so that the network has work early.
_FIRST_BUCKET_BYTES = 1 << 20
_BUCKET_BYTES = 16 << 20


class Buckets:
    """Which parameters travel together. They are in reverse order, which is how gradients usually
    arrive.

    Attributes:
        members: The numbers of each bucket's parameters.
        places: For each parameter, its bucket and its place there.
        sizes: The values of each bucket's parameters. The last bucket also has one value for every
            parameter, whose sum says whether any rank had a gradient for it.
    """

    def __init__(self, parameters: Sequence[torch.Tensor]) -> None:
        self.parameters = parameters
        self.members: list[list[int]] = []
        self.places: dict[int, tuple[int, int]] = {}
        room, dtype = 0, None
        for number, parameter in reversed(list(enumerate(parameters))):
            if room <= 0 or parameter.dtype != dtype:
                room = _BUCKET_BYTES if self.members else _FIRST_BUCKET_BYTES
                dtype = parameter.dtype
                self.members.append([])
            self.places[number] = len(self.members) - 1, len(self.members[-1])
            self.members[-1].append(number)
            room -= parameter.nbytes
        self.sizes = [[parameters[n].numel() for n in numbers] for numbers in self.members]
        if self.sizes:
            self.sizes[-1].append(len(parameters))


class GradientSum:
    """The sum of one step's gradients. It has its own memory, as a group that has failed may go on
    writing there."""

    def __init__(self, buckets: Buckets, group: Group, factor: float) -> None:
        """This rank's gradients count `factor` times."""
        self._buckets, self._group, self._factor = buckets, group, factor
        self._flat: list[torch.Tensor] = []
        self._parts: list[Sequence[torch.Tensor]] = []
        for numbers, sizes in zip(buckets.members, buckets.sizes, strict=True):
            dtype = buckets.parameters[numbers[0]].dtype
            self._flat.append(torch.empty(sum(sizes), dtype=dtype, device=group.device))
            self._parts.append(self._flat[-1].split_with_sizes(sizes))
        self._missing = [len(numbers) for numbers in buckets.members]
        # For each parameter: its part of a bucket once that is filled, and whether it had a
        # gradient.
        self._views: dict[int, torch.Tensor] = {}
        self._used = [0] * len(buckets.parameters)
        self._begun: list[Callable[[], None]] = []
        # Sums that are finite if this rank's gradients are.
        self.own_totals: list[torch.Tensor] = []

    @property
    def bytes_sent(self) -> int:
        """A ring passes each rank's part round twice."""
        size = self._group.size
        return 2 * sum(flat.nbytes for flat in self._flat) * (size - 1) // size

    def add(self, number: int) -> None:
        """Call this when the gradient of parameter `number` is complete."""
        if number in self._views:
            raise Unfit(
                "a parameter has had two gradients in one backward pass, as reentrant "
                "checkpointing gives to one that is shared. Pass use_reentrant=False."
            )
        bucket, place = self._buckets.places[number]
        parameter = self._buckets.parameters[number]
        gradient = parameter.grad
        self._views[number] = view = self._parts[bucket][place].view(parameter.shape)
        if gradient is None or not self._factor:
            view.zero_()
        elif gradient.is_sparse:
            raise Unfit("sparse gradients cannot be exchanged. Remove sparse=True from the layer.")
        else:
            torch.mul(gradient.detach().to(view.device), self._factor, out=view)
            self._used[number] = 1
        self._missing[bucket] -= 1
        # Every rank must begin the buckets' sums in the same order.
        while len(self._begun) < len(self._flat) and not self._missing[len(self._begun)]:
            self._begin(self._flat[len(self._begun)])

    def _begin(self, flat: torch.Tensor) -> None:
        if flat is self._flat[-1]:
            self._parts[-1][-1].copy_(torch.tensor(self._used, device="cpu"))
        self.own_totals.append(total_of(flat))
        self._begun.append(self._group.begin_sum(flat))

    def add_rest(self) -> None:
        for number in self._buckets.places:
            if number not in self._views:
                self.add(number)

    def finish(self) -> None:
        for wait in self._begun:
            wait()

    def install(self, scale: float) -> None:
        """Gives each parameter the sum, times `scale`. A gradient that no rank had stays None."""
        used = self._used if all(self._used) else self._parts[-1][-1].tolist()
        for flat in self._flat if scale != 1 else []:
            flat.mul_(scale)
        for number, parameter in enumerate(self._buckets.parameters):
            view = self._views[number]
            if not used[number]:
                parameter.grad = None
            elif parameter.is_contiguous() and parameter.device == view.device:
                parameter.grad = view
            else:
                parameter.grad = torch.empty_like(parameter).copy_(view)


def total_of(values: torch.Tensor) -> torch.Tensor:
    """The sum of the values. It is finite if they all are, and is much quicker than testing
    each."""
    return values.sum(dtype=torch.float32 if values.dtype == torch.float16 else None)


def all_finite(totals: Sequence[torch.Tensor]) -> bool:
    return not totals or bool(
        torch.stack([total.to(totals[0].device) for total in totals]).isfinite().all()
    )
