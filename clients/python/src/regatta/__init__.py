"""Regatta from Python: `Client` runs jobs, and `Worker` trains your own model in them.

Only `Worker` needs PyTorch, and it is imported when first named.
"""

from typing import TYPE_CHECKING

from regatta._client import Client
from regatta._errors import (
    CallFailed,
    InvalidJob,
    JobFailed,
    RegattaError,
    Unreachable,
    WorkerFailed,
)
from regatta._report import as_dict
from regatta._version import __version__
from regatta.v1.status_pb2 import JobState, JobStatus

if TYPE_CHECKING:
    from regatta._worker.api import Worker as Worker
else:

    def __getattr__(name: str) -> object:
        if name != "Worker":
            raise AttributeError(f"module 'regatta' has no attribute {name!r}")
        try:
            from regatta._worker.api import Worker
        except ModuleNotFoundError as error:
            if error.name not in ("torch", "numpy"):
                raise
            raise ImportError(
                f"regatta.Worker needs {error.name}. Run `pip install torch numpy`."
            ) from error
        return Worker


# Without Worker, so that `import *` needs no PyTorch.
__all__ = [
    "CallFailed",
    "Client",
    "InvalidJob",
    "JobFailed",
    "JobState",
    "JobStatus",
    "RegattaError",
    "Unreachable",
    "WorkerFailed",
    "__version__",
    "as_dict",
]
