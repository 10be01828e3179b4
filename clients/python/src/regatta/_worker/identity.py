"""How a worker presents itself."""

import errno
import hashlib
import itertools
import os
import re
import socket
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path

from regatta._disk import make_private_folders, open_private, try_lock
from regatta._errors import WorkerFailed

_DEFAULT_MIN_ROWS = 10
_MAX_LABELS = 64
_MAX_LABEL_BYTES = 256
# The size of `sun_path` in a Unix socket's address. The zeros that pad it are part of an abstract
# name.
_SOCKET_NAME_BYTES = 108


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


def choose_floor(given: int | None) -> int:
    value = os.environ.get("REGATTA_MIN_ROWS") or _DEFAULT_MIN_ROWS if given is None else given
    if not str(value).isdecimal():
        raise ValueError(f"min_rows: {value!r} is not a whole number of 0 or more.")
    return int(value)


def default_state_dir() -> Path:
    return Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local/state", "regatta/worker")


@contextmanager
def claim_default_id(name: str, data_tag: str, state_dir: Path) -> Iterator[str]:
    """Claims an id of the form HOST-NAME-N. A local shard belongs to an id, so the state folder
    remembers which data each id has served. Workers that restart thus get their own ids back, in
    any order. A new worker gets the lowest N that is neither remembered nor held by a worker on
    this machine."""
    # Not default-ids/, where the program `worker` would take these ids for its own.
    notes, own = state_dir / "python-ids", f"{name} {data_tag}".encode()
    host = re.sub(r"[^A-Za-z0-9._-]", "-", socket.gethostname()).lstrip("._-") or "host"
    numbered = (notes / f"{host[:64]}-{name[:50]}-{n}" for n in itertools.count())
    with ExitStack() as claim:
        try:
            make_private_folders(notes)
            served = [note for note in sorted(notes.iterdir()) if note.read_bytes() == own]
            for note in itertools.chain(served, (n for n in numbered if not n.exists())):
                if _hold_name(note.name, claim):
                    file = claim.enter_context(open(note, "ab", 0, opener=open_private))
                    if try_lock(file.fileno()):
                        file.write(b"" if file.tell() else own)
                        break
                claim.close()
        except OSError as error:
            raise WorkerFailed(f"cannot choose an id: {error}. Give id or state_dir.") from None
        yield note.name


def _hold_name(worker_id: str, claim: ExitStack) -> bool:
    """Takes the lock that `worker` takes too, whatever its state folder: a name in Linux's abstract
    socket namespace."""
    name = f"\0regatta-worker-{hashlib.sha256(worker_id.encode()).hexdigest()}"
    lock = claim.enter_context(socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM))
    try:
        lock.bind(name.encode().ljust(_SOCKET_NAME_BYTES, b"\0"))
    except OSError as error:
        return error.errno != errno.EADDRINUSE
    return True
