"""Decides when a trainer has stalled."""


class Watchdog:
    """A long task is fine, as long as it makes progress. It reads no clock."""

    def __init__(self, now: float) -> None:
        self._checked = self._progressed = now
        self._ticks = 0

    def stalled(self, *, busy: bool, ticks: int, limit: float, pause: float, now: float) -> bool:
        """True once for each `limit` without a new tick. Call it often: a gap of `pause` is taken
        for a pause of the whole process, after which the trainer gets its full time again."""
        if not busy or ticks != self._ticks or now - self._checked >= pause:
            self._progressed = now
        self._checked, self._ticks = now, ticks
        if not busy or now - self._progressed < limit:
            return False
        self._progressed = now
        return True
