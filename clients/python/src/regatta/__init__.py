"""Regatta from Python.

`init` makes a training script part of a job, and `Client` runs jobs. `Worker` trains a module with
the loop that a job describes, and `load` opens a job's results. Each is imported when it is first
named, so using one does not need the others' dependencies.
"""

import importlib
import os
from typing import TYPE_CHECKING

from regatta._version import __version__

# gRPC's own resolver knows nothing of names from mDNS, LDAP or NIS. gRPC reads this variable once,
# for the whole process.
os.environ.setdefault("GRPC_DNS_RESOLVER", "native")

if TYPE_CHECKING:
    from regatta._client import Client
    from regatta._errors import (
        CallFailed,
        InvalidJob,
        JobFailed,
        RegattaError,
        Unreachable,
        WorkerFailed,
    )
    from regatta._load.results import load as load
    from regatta._loop.figures import Pooled
    from regatta._loop.run import Run, init
    from regatta._report import as_dict
    from regatta._worker.api import Worker as Worker
    from regatta.v1.status_pb2 import JobState, JobStatus
else:
    _HOMES = {
        "Client": "_client",
        "JobState": "v1.status_pb2",
        "JobStatus": "v1.status_pb2",
        "Pooled": "_loop.figures",
        "Run": "_loop.run",
        "Worker": "_worker.api",
        "as_dict": "_report",
        "init": "_loop.run",
        "load": "_load.results",
        **dict.fromkeys(["CallFailed", "InvalidJob", "JobFailed", "RegattaError"], "_errors"),
        **dict.fromkeys(["Unreachable", "WorkerFailed"], "_errors"),
    }

    def __getattr__(name: str) -> object:
        if name == "v1":
            importlib.import_module("regatta._client")
            return importlib.import_module("regatta.v1")
        if name not in _HOMES:
            raise AttributeError(f"module 'regatta' has no attribute {name!r}")
        try:
            return getattr(importlib.import_module(f"regatta.{_HOMES[name]}"), name)
        except ModuleNotFoundError as error:
            if error.name not in ("torch", "numpy"):
                raise
            raise ImportError(
                f"regatta.{name} needs {error.name}. Run `pip install torch numpy`."
            ) from error

    def __dir__() -> list[str]:
        return __all__


# Without Worker and load, so that `import *` needs no PyTorch.
__all__ = [
    "CallFailed",
    "Client",
    "InvalidJob",
    "JobFailed",
    "JobState",
    "JobStatus",
    "Pooled",
    "RegattaError",
    "Run",
    "Unreachable",
    "WorkerFailed",
    "__version__",
    "as_dict",
    "init",
]
