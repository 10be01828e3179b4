"""The half of a worker that never runs the user's code, and so stays responsive."""

import math
import os
import time
from collections.abc import Callable
from dataclasses import dataclass

from regatta._credentials import Credentials
from regatta._errors import WorkerFailed
from regatta._log import flush_log, log
from regatta._worker.coordinator_link import CoordinatorLink
from regatta._worker.heartbeat import Heartbeat
from regatta._worker.trainer import Trainer
from regatta._worker.watchdog import Watchdog
from regatta.v1.hub_pb2 import Assignment, AttendResponse
from regatta.v1.lighthouse_pb2 import JobClaim, Member
from regatta.v1.status_pb2 import WorkerInfo

# In seconds.
_POLL = 0.1
# How long an interrupted task may take to end. A signal waits for PyTorch's current operation.
_UNWIND = 5.0
# How long the servers may take to read of a new token.
_TOKEN_PATIENCE = 2.0


@dataclass(frozen=True)
class Settings:
    coordinator: str
    credentials: Credentials
    info: WorkerInfo
    # How long a task may go on after a request to stop.
    grace: float
    exit_when_idle: float


class Supervisor:
    """Keeps the trainer on the latest assignment, sends heartbeats, reports stalls, and decides
    when to leave. `stop_requests` gives how often the worker has been asked to."""

    def __init__(
        self,
        settings: Settings,
        link: CoordinatorLink,
        trainer: Trainer,
        stop_requests: Callable[[], int],
    ) -> None:
        # Why `run` ended, if it was not meant to.
        self.error: Exception | None = None
        self._settings = settings
        self._link = link
        self._trainer = trainer
        self._stop_requests = stop_requests
        self._stops_seen = 0
        self._assignment = Assignment()
        self._heartbeat: Heartbeat | None = None
        self._heartbeat_timeout = math.inf
        self._watchdog = Watchdog(time.monotonic())
        self._was_accepted = False
        self._refused_since = self._idle_since = self._leave_by = math.inf
        self._dismissed = False

    def dismiss(self) -> None:
        """Ends `run` from another thread, once the trainer has gone."""
        self._dismissed = True

    def run(self) -> None:
        """Until the worker has left the cluster. It closes the link and the trainer."""
        try:
            while not self._dismissed:
                if reason := self._turn():
                    log.info("exiting: %s", reason)
                    break
        except Exception as error:
            self.error = error
        finally:
            self._trainer.close()
            self._trainer.interrupt()
            self._link.close()
            if self._heartbeat:
                self._heartbeat.close()
        self._await_trainer()

    def _turn(self) -> str | None:
        """Gives a reason to exit."""
        if response := self._link.take(_POLL):
            self._follow(response)
        now = time.monotonic()
        if (requests := self._stop_requests()) > self._stops_seen:
            self._stops_seen = requests
            grace = self._settings.grace if requests == 1 else 0
            self._leave_by = now + grace
            if grace:
                log.info("leaving after this task, or in %g s; signal again to leave now", grace)
            self._link.report_draining()
        self._tend_trainer(now)
        if self._heartbeat:
            self._heartbeat.update(self._describe())
        if refusal := self._link.refusal:
            self._check_standing("coordinator", *refusal, now)
        elif self._heartbeat:
            self._check_standing("lighthouse", *self._heartbeat.standing, now)
        return self._reason_to_exit(now)

    def _follow(self, response: AttendResponse) -> None:
        self._heartbeat_timeout = response.heartbeat_timeout.ToTimedelta().total_seconds()
        lighthouse = response.lighthouse or self._settings.coordinator
        if self._heartbeat is None or self._heartbeat.address != lighthouse:
            if self._heartbeat:
                self._heartbeat.close()
            self._heartbeat = Heartbeat(lighthouse, self._settings.credentials, self._describe())
        if not response.HasField("assignment"):
            return
        before, self._assignment = self._assignment, response.assignment
        if self._assignment.draining and not before.draining:
            self._link.report_draining()
        if (job_id := self._assignment.job_id) != before.job_id:
            log.info("%s", f"working on job {job_id}" if job_id else "idle")
        self._trainer.follow(self._assignment)

    def _has_work(self) -> bool:
        task = self._assignment.task
        return self._assignment.HasField("task") and task.ref != self._link.failed_task

    def _tend_trainer(self, now: float) -> None:
        trainer = self._trainer
        limit = self._assignment.job.timeouts.stall.ToTimedelta().total_seconds()
        if self._watchdog.stalled(
            busy=self._has_work() and trainer.busy,
            ticks=trainer.ticks,
            limit=limit,
            pause=self._heartbeat_timeout / 2,
            now=now,
        ):
            stack = trainer.stack()
            trainer.interrupt()
            self._link.report_output(self._assignment.job_id, "".join(stack.format()).splitlines())
            self._link.report_failure(
                self._assignment.task.ref,
                f"it made no progress for {limit:g} s (timeouts.stall), in {stack[-1].name} at "
                f"{stack[-1].filename}:{stack[-1].lineno}",
            )
        if (since := trainer.interrupted_at) is not None and now - since > _UNWIND:
            raise WorkerFailed("the stalled task cannot be interrupted. Start the worker again.")

    def _describe(self) -> Member:
        info, assignment = self._settings.info, self._assignment
        claim = JobClaim(
            job_id=assignment.job_id,
            generation=assignment.generation,
            min_members=assignment.job.workers.min,
            key=assignment.quorum_key,
            generation_id=assignment.generation_ids[-1] if assignment.generation_ids else 0,
        )
        return Member(
            id=info.id,
            incarnation=info.incarnation,
            claim=claim if assignment.job_id else None,
            phase=self._trainer.phase,
            progress=self._trainer.progress,
        )

    def _check_standing(self, server: str, code: str, message: str, now: float) -> None:
        self._was_accepted |= code == "OK"
        # Once it has been accepted, it waits for a new token as it would for a server.
        barred = code == "PERMISSION_DENIED" or (
            code == "UNAUTHENTICATED" and not self._was_accepted
        )
        if not barred and code != "ALREADY_EXISTS":
            self._refused_since = math.inf
            return
        # The holder of our id may be our own predecessor, which the lighthouse has yet to give up.
        patience = _TOKEN_PATIENCE if barred else self._heartbeat_timeout + 1
        self._refused_since = min(self._refused_since, now)
        if self._was_accepted or now - self._refused_since > patience:
            raise WorkerFailed(
                f"the {server} refuses this worker: {message}" if barred else message
            )

    def _reason_to_exit(self, now: float) -> str | None:
        if self._assignment.dismissed:
            return "the coordinator has let it go"
        if self._stops_seen and not self._has_work():
            return "it has drained"
        if now >= self._leave_by:
            return "the grace period is over"
        idle = not self._assignment.job_id or not self._link.connected
        self._idle_since = min(self._idle_since, now) if idle else math.inf
        if now - self._idle_since >= self._settings.exit_when_idle:
            return "it has been idle for long enough"
        return None

    def _await_trainer(self) -> None:
        """A process whose main thread never comes back could neither work nor be restarted."""
        while self._trainer.on_main_thread and not self._dismissed:
            since = self._trainer.interrupted_at
            if since is None:
                return
            if time.monotonic() - since > _UNWIND:
                log.error("ending the process: %s", self.error or "its task does not stop.")
                flush_log()
                os._exit(1)
            time.sleep(_POLL)
