"""The task in flight, on disk, so that a restart does not repeat all of it."""

import time
import zipfile
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import torch

from regatta._disk import discard, make_private_folders, open_private
from regatta._worker.learner import Learner
from regatta._worker.mean import Mean

_VERSION = 2
_SHORTEST_PERIOD = 0.25
_PERIOD_OVER_COST = 50
# For the cost of the first snapshot, before any has been timed.
_ASSUMED_BYTES_PER_SECOND = 3e8


class SnapshotFile:
    """A worker's one snapshot, with a label that says which job it is of."""

    def __init__(self, state_dir: Path, worker_id: str) -> None:
        self.path = state_dir / f"{worker_id}.snapshot.pt"
        self._label = state_dir / f"{worker_id}.snapshot.job"
        with suppress(OSError):
            self.path.chmod(0o600)  # Earlier versions left it to the umask.

    def job_id(self) -> str:
        with suppress(OSError, ValueError):
            return self._label.read_text("ascii")
        return ""

    def switch_to(self, job_id: str) -> None:
        """The worker's job is now this one, or none. Another's snapshot goes."""
        # One without a label has its key to tell whether it is of use.
        if self.job_id() not in ("", job_id):
            for path in (self.path, _unfinished(self.path), self._label):
                discard(path)
        if job_id:
            # A folder that cannot be written has no snapshot either.
            with suppress(OSError):
                make_private_folders(self._label.parent)
                with open(self._label, "w", opener=open_private) as label:
                    label.write(job_id)


class Snapshot:
    """It only saves time: one that is missing, damaged or of another `key` is passed over."""

    def __init__(self, path: Path, key: str, learner: Learner, note: Callable[[str], None]) -> None:
        self._path = path
        self._key = f"{_VERSION}/{key}"
        self._learner = learner
        self._note = note
        size = sum(parameter.nbytes for parameter in learner.model.parameters)
        self._due = _next_due(size / _ASSUMED_BYTES_PER_SECOND)

    def restore(self) -> tuple[int, Mean]:
        """Gives the steps that it holds, and their losses."""
        try:
            stored = torch.load(self._path, map_location="cpu", weights_only=True, mmap=True)
            if stored["key"] != self._key:
                return 0, Mean()
            # torch.load does not look at the checksums that torch.save wrote.
            with zipfile.ZipFile(self._path) as archive:
                if archive.testzip() is not None:
                    return 0, Mean()
        except Exception:  # Damage can show as nearly any kind.
            return 0, Mean()
        self._learner.model.load(stored["model"])
        self._learner.load_inner_state(stored["inner"])
        self._note(f"going on from this worker's snapshot of the task, at step {stored['steps']}")
        return stored["steps"], Mean(*stored["losses"])

    def save_if_due(self, steps: int, losses: Mean) -> None:
        start = time.monotonic()
        if start < self._due:
            return
        stored = {
            "key": self._key,
            "steps": steps,
            "losses": [losses.total, losses.weight],
            "model": self._learner.model.travelling().values,
            "inner": self._learner.inner_state(),
        }
        fresh = _unfinished(self._path)
        try:
            make_private_folders(fresh.parent)
            discard(fresh)
            fresh.touch(0o600)
            torch.save(stored, fresh)
            # Renaming over a file makes ext4 write it out. This way, most never leave memory.
            discard(self._path)
            fresh.rename(self._path)
        except (OSError, RuntimeError) as error:
            discard(fresh)
            self._due = float("inf")
            self._note(f"no snapshot, so a restart would repeat this task: {error}")
        else:
            self._due = _next_due(time.monotonic() - start)


def _unfinished(path: Path) -> Path:
    return path.with_name(f"{path.name}.new")


def _next_due(cost: float) -> float:
    return time.monotonic() + max(_SHORTEST_PERIOD, _PERIOD_OVER_COST * cost)
