"""The user's side of the coordinator."""

import json
import logging
import os
import time
import uuid
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, TypeVar

from regatta._chunks import DamagedStream, chunks_of
from regatta._credentials import Credentials, Location
from regatta._disk import discard
from regatta._errors import CallFailed, InvalidJob, JobFailed, Unreachable
from regatta._handshake import explain
from regatta._proxy import proxy_variable
from regatta._report import as_settings
from regatta._results import BEST, write_results
from regatta._results_folder import replacing_results
from regatta._rpc import (
    CALL_ERRORS,
    CALL_TIMEOUT,
    RETRY_PAUSE,
    TRANSFER_TIMEOUT,
    Backoff,
    cancelling,
    coordinator_address,
    dial,
    hang_up,
    is_connection_error,
    outcome,
)
from regatta._safetensors import TensorFile
from regatta._script_files import OUTPUTS, write_outputs
from regatta._submission import Job, load_job
from regatta.v1 import coordinator_pb2 as pb
from regatta.v1.coordinator_pb2_grpc import CoordinatorServiceStub
from regatta.v1.status_pb2 import (
    JOB_STATE_CANCELLED,
    JOB_STATE_FAILED,
    JOB_STATE_RUNNING,
    JOB_STATE_SUCCEEDED,
    JobStatus,
    LogEntry,
    RoundMetrics,
)

_T = TypeVar("_T")
_ENDED = (JOB_STATE_SUCCEEDED, JOB_STATE_FAILED, JOB_STATE_CANCELLED)
_WATCH_PATIENCE = 600.0
_log = logging.getLogger("regatta")


class Client:
    """Talks to the coordinator at HOST:PORT, by default REGATTA_COORDINATOR or localhost:29520.

    A call tries for `patience` seconds before it raises Unreachable. A call that the coordinator
    refuses raises CallFailed. Threads may share a client. A job's name, or the start of its id,
    serves as its id if it fits only one job.

    `credentials` is a folder that `coordinator credentials` made. It gives the defaults of
    `tls_ca`, `tls_cert`, `tls_key` and `token_file`, which are paths too. Each of these arguments
    has an environment variable, such as REGATTA_CREDENTIALS. Any of them turns on TLS. Raises
    ValueError if one of the files cannot be used.
    """

    def __init__(
        self,
        coordinator: str | None = None,
        *,
        credentials: Location = None,
        tls_ca: Location = None,
        tls_cert: Location = None,
        tls_key: Location = None,
        token_file: Location = None,
        patience: float = 3,
    ) -> None:
        self.coordinator = coordinator_address(coordinator)
        self._patience = patience
        self._credentials = Credentials(credentials, tls_ca, tls_cert, tls_key, token_file)
        self._channel = dial(self.coordinator, self._credentials)
        self._stub: Any = CoordinatorServiceStub(self._channel)
        self._tensor_channel = dial(self.coordinator, self._credentials, tensors=True)
        self._tensor_stub: Any = CoordinatorServiceStub(self._tensor_channel)

    def __enter__(self) -> "Client":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        hang_up(self._channel)
        hang_up(self._tensor_channel)

    def submit(self, job: Job, *, request_id: str | None = None) -> str:
        """Gives the id of the job, which is on the coordinator's disk by then.

        `job` is a dict, a JobSpec or the path of a job file. A user who repeats a `request_id` with
        the same job and upload gets the job that it first created. Raises InvalidJob.
        """
        spec, uploads, preprocess = load_job(job)
        first = pb.SubmitJobRequest(
            job=spec, request_id=request_id or uuid.uuid4().hex, init_preprocess=preprocess
        )
        origins = [(file, tensor) for file in uploads for tensor in range(len(file.layout))]
        layout = [file.layout[tensor] for file, tensor in origins]
        if uploads:
            first.init_layout.SetInParent()
            first.init_layout.tensors.extend(layout)

        def requests() -> Iterator[pb.SubmitJobRequest]:
            yield first
            for chunk in chunks_of(layout, lambda i: TensorFile.read(*origins[i])):
                yield pb.SubmitJobRequest(chunk=chunk)

        stub = self._tensor_stub if uploads else self._stub
        timeout = TRANSFER_TIMEOUT if uploads else CALL_TIMEOUT
        try:
            return str(self._retry(lambda: stub.SubmitJob(requests(), timeout)).job_id)
        except CallFailed as error:
            if error.code == "INVALID_ARGUMENT":
                raise InvalidJob(str(error)) from None
            raise

    def status(self, job_id: str) -> JobStatus:
        response: pb.GetJobResponse = self._call(self._stub.GetJob, pb.GetJobRequest(job_id=job_id))
        return response.status

    def settings(self, job_id: str) -> dict[str, Any]:
        """The job as it stands, with its defaults, in the form of a job file."""
        return as_settings(self._call(self._stub.GetJob, pb.GetJobRequest(job_id=job_id)).job)

    def jobs(
        self, *, states: Iterable[str] = (), owner: str = "", name: str = ""
    ) -> list[JobStatus]:
        """Lists the jobs, oldest first. The arguments are filters: `states` has names such as
        "queued", and `name` is a prefix of the jobs' names."""
        names = [f"JOB_STATE_{state.upper()}" for state in states]
        request = pb.ListJobsRequest(states=names, owner=owner, name=name)
        return list(self._call(self._stub.ListJobs, request).jobs)

    def metrics(self, job_id: str, *, after_round: int = 0) -> Iterator[RoundMetrics]:
        """The job's stored lines of metrics. A round that has yet to be evaluated is left out."""
        request = pb.ReadMetricsRequest(job_id=self._id_of(job_id), after_round=after_round)
        last = None
        while lines := list(self._call(self._stub.ReadMetrics, request).rounds):
            # Each page starts with the last line of the one before, unless that was rolled back.
            if last is not None and (lines.pop(0).time != last.time or not lines):
                return
            yield from lines
            last = lines[-1]
            request.after_round = last.round - 1

    def watch(self, job_id: str, *, timeout: float | None = None) -> Iterator[JobStatus]:
        """Yields the job's status now, after changes and at least once a second, until the job has
        ended.

        It waits ten minutes for a coordinator that goes away, and outlasts a token that has been
        replaced. After `timeout` seconds in all it raises TimeoutError, and the job goes on.
        """
        deadline = None if timeout is None else time.monotonic() + timeout
        status = self.status(job_id)
        heard, problem = time.monotonic(), "it closed the stream"
        request = pb.WatchJobRequest(job_id=status.id)
        refused, backoff = False, Backoff()
        while time.monotonic() < heard + max(_WATCH_PATIENCE, self._patience):
            # However little time is left, one more status may tell that the job has ended.
            left = None if deadline is None else max(deadline - time.monotonic(), RETRY_PAUSE)
            try:
                with cancelling(self._stub.WatchJob(request, left)) as responses:
                    for response in responses:
                        status = response.status
                        yield status
                        if status.state in _ENDED:
                            return
                        heard, refused = time.monotonic(), False
                        backoff.reset()
            except CALL_ERRORS as error:
                code, problem = outcome(error)
                if code == "UNAUTHENTICATED" and not refused:
                    refused = True  # The file may hold a newer token than the stream began with.
                elif not is_connection_error(code):
                    raise CallFailed(code, problem) from None
            if deadline is not None and time.monotonic() >= deadline:
                waiting = status.waiting_for and f" It is waiting for {status.waiting_for}"
                raise TimeoutError(
                    f"job {job_id} is at round {status.round} after {timeout:g} s.{waiting}"
                )
            _sleep(backoff.next(), deadline)
        problem = explain(self.coordinator, self._credentials) or problem
        raise Unreachable(f"gave up on the coordinator at {self.coordinator}: {problem}")

    def wait(self, job_id: str, *, timeout: float | None = None) -> JobStatus:
        """Waits for the job to end, and gives its last status. Raises JobFailed unless the job
        succeeded."""
        last = JobStatus()
        for status in self.watch(job_id, timeout=timeout):
            last = status
        if last.state != JOB_STATE_SUCCEEDED:
            raise JobFailed(last)
        return last

    def cancel(self, job_id: str) -> None:
        self._call(self._stub.CancelJob, pb.CancelJobRequest(job_id=self._id_of(job_id)))

    def pause(self, job_id: str) -> None:
        """Returns once the job has stopped, with its checkpoint stored."""
        job_id = self._id_of(job_id)
        # The call returns after 20 s, even if a mesh is still storing its checkpoint.
        while True:
            self._call(self._stub.PauseJob, pb.PauseJobRequest(job_id=job_id))
            if self.status(job_id).state != JOB_STATE_RUNNING:
                return

    def resume(self, job_id: str, settings: Mapping[str, Any] | None = None) -> None:
        """Queues a paused, failed or cancelled job again, to go on from its last round.

        `settings`, such as {"strategy.fedavg.rounds": 8}, extend or retune it first. They also
        apply to a job that is queued or has succeeded. Raises InvalidJob if a setting cannot be
        changed.
        """
        if settings:
            return self._change(job_id, settings, resume=True)
        self._call(self._stub.ResumeJob, pb.ResumeJobRequest(job_id=self._id_of(job_id)))

    def set_priority(self, job_id: str, priority: int) -> None:
        self._change(job_id, {"priority": priority}, resume=False)

    def _change(self, job_id: str, settings: Mapping[str, Any], resume: bool) -> None:
        texts = [f"{path}={json.dumps(value)}" for path, value in settings.items()]
        request = pb.ChangeJobRequest(job_id=self._id_of(job_id), settings=texts, resume=resume)
        try:
            self._call(self._stub.ChangeJob, request)
        except CallFailed as error:
            if error.code == "INVALID_ARGUMENT":
                raise InvalidJob(str(error)) from None
            raise

    def log(self, job_id: str) -> Iterator[LogEntry]:
        """The job's events and its workers' output so far, oldest first."""
        request = pb.ReadLogRequest(job_id=self._id_of(job_id))
        while entries := self._call(self._stub.ReadLog, request).entries:
            yield from entries
            request.after_sequence = entries[-1].sequence

    def download(
        self,
        job_id: str,
        out: str | os.PathLike[str],
        *,
        round: int | None = None,
        best: bool = False,
        overwrite: bool = False,
    ) -> JobStatus:
        """Writes the results into the folder `out`, and gives the status as of their round.

        It downloads `round` if that is given, or with `best` the round with the best evaluation.
        Otherwise it downloads the latest round, and also puts the best one in best/ if that is
        earlier. Another job's results are replaced only with `overwrite`. A file that Regatta did
        not write, or that the job reads, is never replaced. Either refusal raises FileExistsError.
        """
        if best and round is not None:
            raise ValueError("round and best exclude each other. Keep one of them.")
        found = self._call(self._stub.GetJob, pb.GetJobRequest(job_id=job_id))
        request = pb.DownloadRequest(job_id=found.status.id, round=round, best=best or None)
        with replacing_results(Path(out), found.status.id, found.job, overwrite) as staging:
            header = self._receive(request, staging)
            if round is None and not best and 0 < header.best_round < header.status.round:
                request.round = header.best_round
                self._receive_best(request, staging / BEST)
        return header.status

    def _receive_best(self, request: pb.DownloadRequest, staging: Path) -> None:
        staging.mkdir()
        try:
            self._receive(request, staging)
        except CallFailed as error:
            # The best round is damaged, or a running job has replaced it meanwhile.
            if error.code not in ("DATA_LOSS", "NOT_FOUND"):
                raise
            discard(staging)
            _log.warning("there is no best/ beside it: %s", error)

    def _receive(self, request: pb.DownloadRequest, staging: Path) -> pb.DownloadHeader:
        def attempt() -> pb.DownloadHeader:
            call = self._tensor_stub.Download(request, TRANSFER_TIMEOUT)
            with cancelling(call) as responses:
                return write_results(responses, staging)

        try:
            header = self._retry(attempt)
            if header.outputs:
                self._receive_outputs(header, staging)
        except DamagedStream as error:
            raise CallFailed("DATA_LOSS", f"{error} Download it again.") from None
        for warning in header.warnings:
            _log.warning("%s. This is round %d.", warning, header.status.round)
        return header

    def _receive_outputs(self, header: pb.DownloadHeader, staging: Path) -> None:
        """The model is worth having without the script's files, so their loss is only a warning."""
        status = header.status
        request = pb.DownloadRequest(job_id=status.id, round=status.round, outputs=True)

        def attempt() -> None:
            call = self._tensor_stub.Download(request, TRANSFER_TIMEOUT)
            with cancelling(call) as responses:
                write_outputs(responses, staging)

        try:
            self._retry(attempt)
        except CallFailed as error:
            if error.code != "DATA_LOSS":
                raise
            discard(staging / OUTPUTS)
            header.warnings.append(f"there is no out/, as the script's files are damaged ({error})")

    def _id_of(self, job: str) -> str:
        """Gives the id of the job that `job` names. Part of a name is refused, as the user may have
        meant a job that has been deleted."""
        status = self.status(job)
        if job != status.name and len(job) <= status.id.rfind("-"):
            raise ValueError(f"no job has the name {job!r}. If you mean {status.id}, give that id.")
        return status.id

    def _call(self, method: Any, request: object) -> Any:
        return self._retry(lambda: method(request, CALL_TIMEOUT))

    def _retry(self, attempt: Callable[[], _T]) -> _T:
        give_up, backoff = None, Backoff()
        while True:
            try:
                return attempt()
            except CALL_ERRORS as error:
                code, message = outcome(error)
            if not is_connection_error(code):
                raise CallFailed(code, message)
            give_up = give_up or time.monotonic() + self._patience
            if time.monotonic() >= give_up:
                if cause := explain(self.coordinator, self._credentials):
                    # Only gRPC knows what a proxy answered.
                    detail = f" ({message})" if proxy_variable(self.coordinator) else ""
                    raise Unreachable(
                        f"cannot use the coordinator at {self.coordinator}: {cause}.{detail}"
                    )
                raise Unreachable(
                    f"no coordinator answers at {self.coordinator}. Start one with `coordinator "
                    f"serve`, or name it with Client(address) or REGATTA_COORDINATOR. ({message})"
                )
            _sleep(backoff.next(), give_up)


def _sleep(seconds: float, deadline: float | None) -> None:
    time.sleep(seconds if deadline is None else max(0, min(seconds, deadline - time.monotonic())))
