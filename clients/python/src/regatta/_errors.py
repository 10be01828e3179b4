"""What the package raises."""

from regatta._report import as_dict
from regatta.v1.status_pb2 import JobStatus


class RegattaError(Exception):
    """The base class of this package's errors."""


class InvalidJob(RegattaError):
    """The job or a file that it names was refused. The message names the field."""


class Unreachable(RegattaError):
    """No coordinator answered in time, or TLS or a proxy failed. The message says which."""


class CallFailed(RegattaError):
    """The coordinator refused a call. `code` is gRPC's name for why, such as "NOT_FOUND"."""

    def __init__(self, code: str, message: str) -> None:
        super().__init__(code, message)
        self.code = code

    def __str__(self) -> str:
        return str(self.args[1])


class JobFailed(RegattaError):
    """The job failed or was cancelled. `status` is its last one."""

    def __init__(self, status: JobStatus) -> None:
        super().__init__(status)
        self.status = status

    def __str__(self) -> str:
        return f"job {self.status.id} {as_dict(self.status)['state']}: {self.status.reason}"


class WorkerFailed(RegattaError):
    """The worker cannot go on in this process."""
