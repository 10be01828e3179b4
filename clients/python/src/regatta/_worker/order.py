"""Which samples come when. It equals the C++ workers' order, as docs/protocol.md specifies it."""

import math
from collections.abc import Sequence
from enum import IntEnum

_MASK = (1 << 64) - 1
_GAMMA = 0x9E3779B97F4A7C15


class Purpose(IntEnum):
    """What a random stream is for. The numbers are part of a job's results."""

    SHUFFLE = 1
    DROPOUT = 2
    HOLDOUT = 7


class Random:
    """SplitMix64: the stream for one purpose and place, such as (shard, epoch)."""

    def __init__(self, seed: int, purpose: Purpose, *place: int) -> None:
        self._state = seed
        for coordinate in (purpose, *place, 0):
            self._state = self.next() ^ coordinate

    def next(self) -> int:
        z = self._state = (self._state + _GAMMA) & _MASK
        z = (z ^ z >> 30) * 0xBF58476D1CE4E5B9 & _MASK
        z = (z ^ z >> 27) * 0x94D049BB133111EB & _MASK
        return z ^ z >> 31

    def shuffled(self, items: Sequence[int]) -> list[int]:
        order = list(items)
        for i in range(len(order) - 1, 0, -1):
            j = self.next() * (i + 1) >> 64
            order[i], order[j] = order[j], order[i]
        return order


def _hash(index: int) -> int:
    """Multiples of the golden ratio spread evenly, so any run of indices gets about its share."""
    return (index + 1) * _GAMMA & _MASK


def hold_out(share: float, count: int) -> tuple[Sequence[int], Sequence[int]]:
    """The indices to train on, which are never none of some, and those to evaluate on. A hash of
    the index decides, so a sample stays on its side when more are added."""
    if share == 0 or count == 0:
        return range(count), []
    held = {index for index in range(count) if (_hash(index) >> 11) * 2**-53 < share}
    if not held and share * count >= 0.5:
        held.add(min(range(count), key=_hash))
    if len(held) == count:
        held.remove(max(range(count), key=_hash))
    return [index for index in range(count) if index not in held], sorted(held)


def hold_out_by_seed(seed: int, share: float, count: int) -> tuple[Sequence[int], Sequence[int]]:
    """The same for a stored job whose data has format 0."""
    held = min(count - 1, math.floor(share * count + 0.5))
    if held <= 0:
        return range(count), []
    order = Random(seed, Purpose.HOLDOUT).shuffled(range(count))
    return sorted(order[held:]), sorted(order[:held])


class SampleStream:
    """A shard's samples, shuffled anew for each epoch. Position p is in epoch p // epoch_size."""

    def __init__(self, indices: Sequence[int], seed: int, shard: int) -> None:
        self.shard = shard
        self.epoch_size = len(indices)
        self._indices = indices
        self._seed = seed
        self._epoch = -1
        self._shuffled: list[int] = []

    def slice(self, begin: int, end: int) -> list[int]:
        samples: list[int] = []
        while (position := begin + len(samples)) < end:
            epoch, start = divmod(position, self.epoch_size)
            if epoch != self._epoch:
                random = Random(self._seed, Purpose.SHUFFLE, self.shard, epoch)
                self._shuffled, self._epoch = random.shuffled(self._indices), epoch
            samples += self._shuffled[start : start + end - position]
        return samples

    def seed_at(self, position: int) -> int:
        """For the dropout and the augmentation of the batch that begins there."""
        own = Random(self._seed, Purpose.DROPOUT, self.shard).next()
        return Random(own, Purpose.DROPOUT, position).next()
