"""What a script's `for` goes through."""

import gc
from collections.abc import Callable, Iterator
from typing import Any

from regatta._loop.errors import Unfit


class Loop:
    """Calls `on_left` when a `for` ends, even if a name or a progress bar still holds the loop."""

    def __init__(self, items: Iterator[Any], on_left: Callable[[], None], epochs: bool) -> None:
        self._items, self._on_left, self._epochs = items, on_left, epochs

    def __iter__(self) -> Iterator[Any]:
        return _Pass(self._items, self._on_left, self._epochs)

    def __next__(self) -> Any:
        return next(self._items)


class _Pass:
    """The iterator of one `for`. Nothing else refers to it, so it is deleted when the `for`
    ends."""

    def __init__(self, items: Iterator[Any], on_left: Callable[[], None], epochs: bool) -> None:
        self._items, self._on_left, self._unchecked = items, on_left, epochs

    def __iter__(self) -> "_Pass":
        return self

    def __next__(self) -> Any:
        if self._unchecked and any(type(user) is enumerate for user in gc.get_referrers(self)):
            raise Unfit(
                "enumerate(run.epochs(...)) would miscount after a restart. Write "
                "`for batches in run.epochs(dataset):`, and take the number from run.epoch."
            )
        self._unchecked = False
        return next(self._items)

    def __del__(self) -> None:
        self._on_left()
