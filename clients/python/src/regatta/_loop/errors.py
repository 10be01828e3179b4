"""How a task or a job ends for a script, and how the script's exceptions are reported."""

import errno
import os
import sysconfig
import traceback
from pathlib import Path

from regatta.internal.host_pb2 import Failure

_SHORTAGES = (errno.ENOSPC, errno.EDQUOT, errno.EMFILE, errno.ENFILE, errno.ENOMEM, errno.EAGAIN)
LIBRARIES = (
    str(Path(__file__).parent.parent),
    *(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")),
    "<frozen",
    "<string>",
)
LEFT_THE_LOOP = (
    "the script left its loop before the job had ended. To end early with the model stored, call "
    "run.stop() before `break`."
)


class Unfit(ValueError):
    """The script, its model or its data does not suit the job, so another try is useless. The
    message is Regatta's own, and quotes no data."""


class Dropped(BaseException):
    """The task is no longer wanted. `except Exception` in the user's code does not catch it."""


class CutShort(Dropped):
    """The job is pausing, so the rest of a mesh's share is to be left undone."""


class Ended(SystemExit):
    """The host has hung up: the job was cancelled or paused, or the worker is leaving."""


def describe_failure(error: BaseException) -> Failure:
    chain = _causes_of(error)
    short = any(isinstance(link, OSError) and link.errno in _SHORTAGES for link in chain)
    failure = Failure(
        text=_tell(error, bare=False),
        bare_text=_tell(error, bare=True),
        line=_line_of(error),
        permanent=isinstance(error, Unfit) and not short,
        transient=short,
    )
    if isinstance(error, Unfit) and not error.__cause__:
        return failure
    for lines, bare in ((failure.traceback, False), (failure.bare_traceback, True)):
        for link in reversed(chain):
            calls = "".join(traceback.format_tb(link.__traceback__))
            text = f"Traceback (most recent call last):\n{calls}{_tell(link, bare)}"
            lines.extend(_valid(text).splitlines())
    return failure


def _causes_of(error: BaseException) -> list[BaseException]:
    """The error, and those that led to it."""
    chain: list[BaseException] = []
    link: BaseException | None = error
    while link is not None and link not in chain:
        chain.append(link)
        link = link.__cause__ if link.__suppress_context__ else link.__context__
    return chain


def _tell(error: BaseException, bare: bool) -> str:
    """The exception in one line. With `bare`, the text of an exception that is not Regatta's is
    withheld, since it may quote a sample, as an error from `float` does."""
    if isinstance(error, Unfit):
        return _valid(f"{error}: {_tell(error.__cause__, bare)}" if error.__cause__ else str(error))
    if not bare:
        text = str(error)
    elif isinstance(error, OSError) and isinstance(error.errno, int):
        text = os.strerror(error.errno)
    else:
        text = "[withheld by the site]"
    return _valid(f"{type(error).__name__}: {text}")


def _line_of(error: BaseException) -> str:
    """The innermost line of the traceback that is in the user's own code, as FILE:LINE."""
    places = [(call.filename, call.lineno) for call in traceback.extract_tb(error.__traceback__)]
    if isinstance(error, SyntaxError) and error.filename:
        places.append((error.filename, error.lineno))
    own = [(file, line) for file, line in places if not file.startswith(LIBRARIES)]
    return _valid(f"{Path(own[-1][0]).name}:{own[-1][1]}") if own else ""


def _valid(text: str) -> str:
    """Protobuf takes no lone surrogates, which the names of files may have."""
    return text.encode(errors="backslashreplace").decode()
