"""The half of a worker that runs the user's code, on the thread that called `run`."""

import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from regatta._errors import WorkerFailed
from regatta._log import log
from regatta._rpc import Canceller, hang_up
from regatta._worker.coordinator_link import CoordinatorLink
from regatta._worker.device import is_usable
from regatta._worker.errors import CutOff, Rejected, TakenBack, Unfit, is_shortage
from regatta._worker.floor import tell, tell_traceback
from regatta._worker.hub import Hub
from regatta._worker.snapshot import SnapshotFile
from regatta._worker.tasks import TaskRunner
from regatta._worker.workload import Workload
from regatta.v1.hub_pb2 import Assignment
from regatta.v1.hub_pb2_grpc import HubServiceStub

# Few programs use it, and it is ignored by default, so one that comes late does no harm.
INTERRUPT = signal.SIGURG
# Python handles signals on the main thread, and does not wake it for one that another thread got.
_SIGNAL_POLL = 0.1
# A call that is taken back after a longer wait, in seconds, may have been on a dead connection.
_LIVE_WAIT = 1.0


class _Interrupted(BaseException):
    """Raised wherever the task happens to be. `except Exception` in the user's code lets it by."""


@dataclass
class _Work:
    assignment: Assignment
    canceller: Canceller = field(default_factory=Canceller)
    interrupted_at: float | None = None


class Trainer:
    """`serve` and `on_interrupt` run on the thread that made it, and the rest on any other."""

    def __init__(
        self,
        workload: Workload,
        snapshot: SnapshotFile,
        dial: Callable[[], Any],
        link: CoordinatorLink,
    ) -> None:
        self.phase = "idle"
        self.progress = 0.0
        # Changes with every sign of progress.
        self.ticks = 0
        self.on_main_thread = threading.current_thread() is threading.main_thread()
        self._thread = threading.get_ident()
        self._workload = workload
        self._snapshot = snapshot
        self._dial = dial
        self._channel: Any = None
        self._channel_is_sound = False
        self._ticked_at = 0.0
        self._link = link
        self._changed = threading.Condition()
        self._wanted = _Work(Assignment())
        self._closed = False
        self._running: _Work | None = None
        self._job_id = ""
        self._generation_id = 0
        self._runner: TaskRunner | None = None

    @property
    def busy(self) -> bool:
        return self._running is not None

    @property
    def interrupted_at(self) -> float | None:
        """When the task that it is still in was interrupted."""
        running = self._running
        return running.interrupted_at if running else None

    def follow(self, assignment: Assignment) -> None:
        with self._changed:
            before = self._wanted.assignment
            if (assignment.job_id, assignment.task.ref) != (before.job_id, before.task.ref):
                self._wanted.canceller.cancel()
                self._wanted = _Work(assignment)
                self._changed.notify()

    def close(self) -> None:
        """Ends `serve`, after the batch in hand."""
        with self._changed:
            self._closed = True
            self._wanted.canceller.cancel()
            self._changed.notify()

    def interrupt(self) -> None:
        """Ends the task where it stands. That takes the main thread, in Python or a system call."""
        running = self._running
        if running and running.interrupted_at is None:
            running.interrupted_at = time.monotonic()
            running.canceller.cancel()
            if self.on_main_thread:
                signal.pthread_kill(self._thread, INTERRUPT)

    def on_interrupt(self, *_: object) -> None:
        if self.interrupted_at is not None:
            raise _Interrupted

    def stack(self) -> traceback.StackSummary:
        return traceback.extract_stack(sys._current_frames()[self._thread])

    def serve(self) -> None:
        try:
            self._serve()
        finally:
            self._hang_up()

    def _serve(self) -> None:
        work = self._wanted
        # An earlier process may have left a snapshot, of a job that may come back.
        stored = self._snapshot.job_id()
        self._link.report_stored(stored)
        while True:
            with self._changed:
                while self._wanted is work and not self._closed:
                    if stored and self._link.released_job == stored:
                        self._snapshot.switch_to(stored := "")
                        self._link.report_stored("")
                    self._changed.wait(_SIGNAL_POLL)
                work, closed = self._wanted, self._closed
            if work.assignment.job_id != self._job_id:
                self._job_id, self._runner = work.assignment.job_id, None
                # A worker that is sent away may be back in time to use its snapshot, as may a
                # paused job.
                if self._job_id or not (work.assignment.dismissed or work.assignment.pausing):
                    self._snapshot.switch_to(self._job_id)
                stored = "" if self._job_id else self._snapshot.job_id()
                self._link.report_stored(stored)
            if closed:
                return
            if work.assignment.HasField("task"):
                try:
                    self._running = work
                    try:
                        self._attempt(work)
                    finally:
                        self._running = None
                except _Interrupted:
                    # It may have come anywhere, even in the `finally`, so nothing can be trusted.
                    self._running = self._runner = None
                self.phase, self.progress = "idle", 0

    def _attempt(self, work: _Work) -> None:
        assignment = work.assignment
        patience = assignment.job.timeouts.stall.ToTimedelta().total_seconds()
        # The job was stopped meanwhile, or restored from a backup: what it holds never happened.
        if self._generation_id not in assignment.generation_ids:
            self._runner = None
        # A connection for tensors is slow to notice that its other end has gone, as it may have
        # after any upset.
        if not self._channel_is_sound or assignment.task.ref.generation_id != self._generation_id:
            self._hang_up()
            self._channel = self._dial()
        self._generation_id, self._channel_is_sound = assignment.task.ref.generation_id, False
        stub = HubServiceStub(self._channel)
        hub = Hub(stub, assignment.task.ref, work.canceller, patience, self._tick)
        try:
            self._pulse("loading", 0)
            if self._runner is None:
                self._runner = TaskRunner(
                    assignment, self._workload, self._snapshot.path, self._pulse, self._note
                )
            self._runner.run(assignment, hub)
            self._channel_is_sound = True
        except TakenBack:
            # A result can be accepted, and the next task given, before the answer to it arrives.
            self._channel_is_sound = time.monotonic() - self._ticked_at < _LIVE_WAIT
        except Exception as error:
            self._report(assignment, error)
            if not is_usable(self._workload.device):
                raise WorkerFailed(
                    f"{self._workload.device} is lost to this process. Start the worker again."
                ) from error

    def _hang_up(self) -> None:
        channel, self._channel = self._channel, None
        if channel is not None:
            hang_up(channel)

    def _report(self, assignment: Assignment, error: Exception) -> None:
        """The worker's own log gets all of it, and the job's what the floor lets out."""
        floor, cause = self._workload.min_rows, error.__cause__
        ours = isinstance(error, Unfit | Rejected | CutOff)
        if not ours or cause:
            log.info("%s", "".join(traceback.format_exception(error)).rstrip())
            self._link.report_output(self._job_id, tell_traceback(error, floor))
        text = str(error) if ours else tell(error, floor)
        if ours and cause:
            text += f": {tell(cause, floor)}"
        short = is_shortage(error)
        permanent = isinstance(error, Unfit) and not short
        self._link.report_failure(assignment.task.ref, text, permanent, transient=short)

    def _tick(self) -> None:
        self.ticks += 1
        self._ticked_at = time.monotonic()

    def _pulse(self, phase: str, progress: float) -> None:
        self.phase, self.progress = phase, progress
        self._tick()
        if self._running and self._running.canceller.cancelled:
            raise TakenBack

    def _note(self, text: str) -> None:
        log.info("%s", text.rstrip())
        self._link.report_output(self._job_id, text.splitlines())
