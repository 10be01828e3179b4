"""How a worker presents itself."""

import fcntl
import itertools
import os
import re
import secrets
import socket
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

import torch

from regatta._errors import WorkerFailed
from regatta._version import __version__
from regatta._worker.device import describe_device
from regatta.v1.status_pb2 import WorkerInfo

_CAPABILITIES = [
    *(f"strategy:{kind}" for kind in ("fedavg", "local_sgd", "diloco")),
    *(f"partition:{kind}" for kind in ("strided", "balanced", "local")),
    *(f"compression:{kind}" for kind in ("bf16", "int8")),
]
_MAX_LABELS = 64
_MAX_LABEL_BYTES = 256


def check_id(argument: str, text: str) -> str:
    if not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9._-]{0,127}", text):
        raise ValueError(
            f"{argument}: {text!r} is not valid. Use 1 to 128 letters, digits, '.', '_' and '-', "
            "starting with a letter or digit."
        )
    return text


def check_labels(labels: Mapping[str, str]) -> dict[str, str]:
    texts: list[object] = [*labels, *labels.values()]
    if len(labels) > _MAX_LABELS or not all(
        isinstance(text, str) and 0 < len(text.encode()) <= _MAX_LABEL_BYTES for text in texts
    ):
        raise ValueError(
            f"labels: give at most {_MAX_LABELS}, as strings of 1 to {_MAX_LABEL_BYTES} bytes."
        )
    return dict(labels)


def default_state_dir() -> Path:
    return Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local/state", "regatta/worker")


@contextmanager
def claim_default_id(name: str, state_dir: Path) -> Iterator[str]:
    """HOST-NAME-N, with the lowest N that no running worker has. So a restarted worker gets its
    id back, and with it its snapshot."""
    host = re.sub(r"[^A-Za-z0-9._-]", "-", socket.gethostname()).lstrip("._-") or "host"
    for number in itertools.count():
        worker_id = f"{host[:64]}-{name[:50]}-{number}"
        try:
            state_dir.mkdir(parents=True, exist_ok=True)
            with (state_dir / f"{worker_id}.lock").open("w") as file:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                lock = os.dup(file.fileno())
        except BlockingIOError:
            continue
        except OSError as error:
            raise WorkerFailed(f"cannot choose an id: {error}. Give id or state_dir.") from None
        try:
            yield worker_id
        finally:
            os.close(lock)
        return


def describe_worker(
    worker_id: str, name: str, device: torch.device, labels: Mapping[str, str]
) -> WorkerInfo:
    return WorkerInfo(
        id=worker_id,
        incarnation=secrets.randbits(64) | 1,
        version=__version__,
        device=describe_device(device),
        labels=labels,
        capabilities=[f"external:{name}", *_CAPABILITIES],
    )
