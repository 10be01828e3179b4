"""Keeps one tool's run of one job in step with the job."""

import itertools
from collections.abc import Callable, Sequence
from typing import Protocol

from regatta._track.points import Point, point_of
from regatta._track.sources import Job, Source

_POINTS_AT_ONCE = 200


class Run(Protocol):
    """A job's record in a tool."""

    # The round and the stamp of the run's last point, if an earlier `track` left any.
    last: tuple[int, str] | None

    def describe(self, job: Job) -> None:
        """Records the job's settings. It is called at the start, and whenever they have changed."""

    def add(self, points: Sequence[Point]) -> None: ...

    def close(self, job: Job | None) -> None:
        """Closes the run. `job` is None unless the job has ended."""

    def withdraw(self) -> None:
        """Closes a run that has points which the job has since lost."""


class Follower:
    def __init__(self, source: Source, job: Job, open_run: Callable[[Job], Run]) -> None:
        self._source, self._open_run = source, open_run
        self._open(job)

    def _open(self, job: Job) -> None:
        self.run = self._open_run(job)
        self.run.describe(job)
        self._settings, self._last = job.settings, self.run.last

    def catch_up(self, job: Job) -> bool:
        """Sends the new points, and gives whether the job had been rolled back. Only TensorBoard
        can remove points, so a job that was rolled back gets a new run with all its rounds."""
        if job.settings != self._settings:
            self._settings = job.settings
            self.run.describe(job)
        points = map(point_of, self._source.lines(self._last[0] - 1 if self._last else 0))
        if self._last is not None:
            known = next(points, None)
            if known is None or (known.round, known.stamp) != self._last:
                self.run.withdraw()
                self._open(job)
                self.catch_up(job)
                return True
        while batch := list(itertools.islice(points, _POINTS_AT_ONCE)):
            self.run.add(batch)
            self._last = batch[-1].round, batch[-1].stamp
        return False
