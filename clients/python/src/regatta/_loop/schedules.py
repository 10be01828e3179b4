"""Keeps a script's schedulers at the step that a worker with an equal share would have reached,
however many batches this worker has trained. Only schedulers that the script steps with every batch
are moved."""

import copy
import warnings
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from torch.optim.lr_scheduler import ChainedScheduler, LRScheduler, ReduceLROnPlateau

from regatta._loop.attached import apply_settings, settings_of


def _count_of(scheduler: Any) -> int:
    while isinstance(scheduler, ChainedScheduler):
        scheduler = scheduler._schedulers[0]
    return int(scheduler.last_epoch)


def _holding(schedulers: Iterable[Any]) -> Callable[[], None]:
    held = [(s, *copy.deepcopy((s.state_dict(), settings_of(s.optimizer)))) for s in schedulers]

    def put_back() -> None:
        for scheduler, state, settings in held:
            scheduler.load_state_dict(state)
            apply_settings(scheduler.optimizer, settings)

    return put_back


class Schedules:
    def __init__(self, others: Sequence[Any]) -> None:
        self._all = {
            place: other
            for place, other in enumerate(others)
            if isinstance(other, LRScheduler) and not isinstance(other, ReduceLROnPlateau)
        }
        self._origins = {place: _count_of(scheduler) for place, scheduler in self._all.items()}
        # The schedulers' positions among the attached objects, in three sets: those that the script
        # steps with each batch, those that it may, and those that it does not.
        self._stepped: set[int] = set()
        self._suspected: set[int] = set()
        self._irregular: set[int] = set()
        self._job_knows = False
        self._step = 0
        self._before: dict[int, int] = {}
        self._undo = _holding([])

    @property
    def per_batch(self) -> list[int]:
        return sorted(self._stepped - self._irregular)

    def learn(self, per_batch: Iterable[int], job_has_trained: bool) -> None:
        """Takes over what other workers have found out about the schedulers, for a process that has
        yet to train a batch."""
        self._stepped.update(self._all.keys() & set(per_batch))
        self._job_knows = job_has_trained

    def before_batch(self, step: int, may_repeat: bool) -> None:
        """`may_repeat` says that the next batch may have the same step."""
        moved = [(self._all[place], self._origins[place] + step) for place in self.per_batch]
        self.settle(step)
        behind = [(scheduler, target - _count_of(scheduler)) for scheduler, target in moved]
        if any(steps > 0 for _, steps in behind):
            with warnings.catch_warnings():
                # PyTorch warns of a scheduler that steps before its optimiser has.
                warnings.simplefilter("ignore", UserWarning)
                for done in range(max(steps for _, steps in behind)):
                    for scheduler, steps in behind:
                        if done < steps:
                            scheduler.step()
        self._step = step
        self._before = {place: _count_of(scheduler) for place, scheduler in self._all.items()}
        regular = [s for place, s in self._all.items() if place not in self._irregular]
        self._undo = _holding(regular if may_repeat else [])

    def hold(self) -> Callable[[], None]:
        """Gives a function that puts the schedulers and their rates back as they are now."""
        return _holding(self._all.values())

    def settle(self, step: int) -> None:
        """Takes back the last batch's step of the schedulers, if that has gone beyond `step`."""
        if any(_count_of(self._all[at]) > self._origins[at] + step for at in self.per_batch):
            self._undo()

    def after_batch(self) -> None:
        """Notes which schedulers the script stepped during a batch that it trained."""
        for place, before in self._before.items():
            if _count_of(self._all[place]) != before + 1:
                self._irregular.add(place)
            elif before == self._origins[place] + self._step or place in self._suspected:
                self._stepped.add(place)
            elif place not in self._stepped:
                # The scheduler lags: this worker began late, or the script steps it every few
                # batches.
                (self._irregular if self._job_knows else self._suspected).add(place)

    def forget(self) -> None:
        """Call this when the schedulers have loaded another state, so that no old step is
        undone."""
        self._undo = _holding([])

    def state(self) -> list[list[int]]:
        """Which schedulers are stepped with each batch, which every rank of a mesh must agree
        on."""
        return [sorted(places) for places in (self._stepped, self._suspected, self._irregular)]

    def load(self, state: list[list[int]]) -> None:
        self._stepped, self._suspected, self._irregular = (set(places) for places in state)
