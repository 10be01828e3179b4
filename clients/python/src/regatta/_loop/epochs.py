"""The events of `Steps`, in the shapes of `run.batches` and `run.epochs`."""

from collections.abc import Iterator
from typing import Any, NoReturn

from regatta._loop.errors import LEFT_THE_LOOP, Unfit
from regatta._loop.steps import Epoch, Steps


def without_epochs(events: Iterator[Any]) -> Iterator[Any]:
    return (event for event in events if not isinstance(event, Epoch))


def by_epoch(events: Iterator[Any], steps: Steps) -> Iterator["EpochBatches"]:
    for event in events:
        if event is Epoch.START:
            yield (batches := EpochBatches(events, steps.batches_per_epoch))
            if batches.ended:
                continue
        if steps.stopping:
            return
        raise Unfit(LEFT_THE_LOOP)


class EpochBatches:
    """One epoch's batches. Until they have ended, `len` is the number that a worker with an equal
    share gets. Afterwards it is the number that were given."""

    def __init__(self, events: Iterator[Any], expected: int) -> None:
        self._events, self._expected, self._given = events, expected, 0
        self.ended = False

    def __iter__(self) -> "EpochBatches":
        return self

    def __next__(self) -> Any:
        event = Epoch.END if self.ended else next(self._events, Epoch.END)
        if event is Epoch.END:
            self.ended = True
            raise StopIteration
        self._given += 1
        return event

    def __len__(self) -> int:
        return max(self._given, 1) if self.ended else self._expected

    @property
    def dataset(self) -> NoReturn:
        raise AttributeError(
            "a worker may get only a part of the dataset. Count the samples of its batches."
        )
