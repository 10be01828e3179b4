"""A worker's standing calls to the coordinator."""

import threading
from typing import Any

from regatta._credentials import Credentials
from regatta._handshake import Outage
from regatta._log import log
from regatta._rpc import (
    CALL_ERRORS,
    CALL_TIMEOUT,
    STANDING_PAUSE,
    Backoff,
    Canceller,
    dial,
    hang_up,
    is_refusal,
    outcome,
)
from regatta.v1 import hub_pb2 as pb
from regatta.v1.hub_pb2_grpc import HubServiceStub
from regatta.v1.status_pb2 import WorkerInfo

# What the coordinator keeps of one report.
_MAX_LINES = 200
_MAX_LINE_LENGTH = 2000
# How long the last report may hold up an exit, in seconds.
_LAST_REPORT = 2.0
# With nothing new to say. The coordinator expects a report every 5 s.
_REPORT_PERIOD = 3.0


class CoordinatorLink:
    """Attends and reports, from threads and a connection of its own, and reconnects by itself.
    Thread-safe."""

    def __init__(self, address: str, credentials: Credentials, info: WorkerInfo) -> None:
        self.connected = False
        # The status code and message, while the coordinator objects to who we are.
        self.refusal: tuple[str, str] | None = None
        self.failed_task = pb.TaskRef()
        # The job of `report_stored`, once it has succeeded or been deleted.
        self.released_job = ""
        self._address = address
        self._outage = Outage(address, credentials)
        self._channel = dial(address, credentials)
        self._stub: Any = HubServiceStub(self._channel)
        self._changed = threading.Condition()
        self._hello = pb.AttendRequest(worker=info, reports_regularly=True)
        self._response: pb.AttendResponse | None = None
        self._report = pb.ReportRequest(incarnation=info.incarnation)
        self._report_due = False
        self._sending = False
        self._attending, self._reporting = Canceller(), Canceller()
        self._threads = [
            threading.Thread(target=self._attend, name="regatta-attend", daemon=True),
            threading.Thread(target=self._send_reports, name="regatta-report", daemon=True),
        ]
        for thread in self._threads:
            thread.start()

    def close(self) -> None:
        with self._changed:
            self._changed.wait_for(
                lambda: not (self.connected and (self._report_due or self._sending)), _LAST_REPORT
            )
            self._attending.cancel()
            self._reporting.cancel()
            self._changed.notify_all()
        for thread in self._threads:
            thread.join()
        hang_up(self._channel)

    def take(self, timeout: float) -> pb.AttendResponse | None:
        """The latest response, once. Each says all there is, so skipping some does no harm."""
        with self._changed:
            self._changed.wait_for(lambda: self._response is not None, timeout)
            response, self._response = self._response, None
            return response

    def report_failure(
        self, task: pb.TaskRef, error: str, permanent: bool = False, transient: bool = False
    ) -> None:
        """Only the first failure of a task counts."""
        with self._changed:
            if task == self.failed_task:
                return
            self.failed_task = task
            failure = pb.TaskFailure(
                ref=task, error=_sendable(error), permanent=permanent, transient=transient
            )
            self._report.failure.CopyFrom(failure)
            self._mark_due()
        log.warning("job %s: %s", task.job_id, error)

    def report_draining(self) -> None:
        with self._changed:
            self._report.draining = True
            self._mark_due()

    def report_stored(self, job_id: str) -> None:
        """The job that the worker has a snapshot of and does not work on, or none."""
        with self._changed:
            self._report.stored_jobs[:] = [job_id] if job_id else []
            self._mark_due()

    def report_output(self, job_id: str, lines: list[str]) -> None:
        with self._changed:
            if self._report.job_id != job_id:
                del self._report.output[:]
            self._report.job_id = job_id
            self._report.output.extend(map(_sendable, lines))
            # The end of a traceback says the most.
            del self._report.output[:-_MAX_LINES]
            self._mark_due()

    def _mark_due(self) -> None:
        self._report_due = True
        self._changed.notify_all()

    def _attend(self) -> None:
        backoff = Backoff(STANDING_PAUSE)
        while True:
            code, problem = "UNAVAILABLE", "it closed the stream"
            try:
                with self._attending.guard(self._stub.Attend(self._hello)) as responses:
                    for response in responses:
                        self._on_response(response)
                        self._outage.end()
                        backoff.reset()
                        self.refusal = None
            except CALL_ERRORS as error:
                code, problem = outcome(error)
            with self._changed:
                self.connected = False
                self._changed.notify_all()
            self.refusal = (code, problem) if is_refusal(code) else None
            if not self._attending.pause(backoff.next()):
                return
            if news := self._outage.news(code, problem):
                lead = "refused by the coordinator" if self.refusal else "no coordinator"
                log.warning("%s at %s (%s); retrying", lead, self._address, news)

    def _on_response(self, response: pb.AttendResponse) -> None:
        if response.HasField("assignment"):
            self._hello.job_id = response.assignment.job_id
            self._hello.slot = response.assignment.slot
        with self._changed:
            if not self.connected:
                log.info("connected to the coordinator at %s", self._address)
                self.connected = True
                # It may have restarted, or have forgotten us.
                self._report_due = True
            self._response = response
            self._changed.notify_all()

    def _send_reports(self) -> None:
        backoff = Backoff()
        while True:
            with self._changed:
                self._changed.wait_for(
                    lambda: self._reporting.cancelled or self._report_due, _REPORT_PERIOD
                )
                self._changed.wait_for(lambda: self._reporting.cancelled or self.connected)
                if self._reporting.cancelled:
                    return
                report = pb.ReportRequest()
                report.CopyFrom(self._report)
                del self._report.output[:]
                self._report_due, self._sending = False, True
            lost = False
            try:
                with self._reporting.guard(self._stub.Report.future(report, CALL_TIMEOUT)) as call:
                    for release in call.result().releases:
                        self.released_job = release.job_id
                backoff.reset()
            except CALL_ERRORS:
                lost = self._reporting.pause(backoff.next())
            with self._changed:
                self._report_due |= lost
                self._sending = False
                self._changed.notify_all()


def _sendable(text: str) -> str:
    # A file's name in an error may hold surrogates, which Protobuf refuses.
    return text[:_MAX_LINE_LENGTH].encode(errors="backslashreplace").decode()
