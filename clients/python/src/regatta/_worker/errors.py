"""How a task ends without a result. Any other exception is a failure that is worth another try."""

import errno

_SHORTAGES = (errno.ENOSPC, errno.EDQUOT, errno.EMFILE, errno.ENFILE, errno.ENOMEM, errno.EAGAIN)


class TakenBack(Exception):
    """The task is no longer wanted, and there is nothing to report."""


class Unfit(ValueError):
    """The model or the data does not suit the job, so trying again on this worker is useless."""


class Rejected(Exception):
    """The coordinator refused the call for good."""


class CutOff(ConnectionError):
    """The coordinator is out of reach, or transfers keep being damaged."""


def causes_of(error: BaseException) -> list[BaseException]:
    """The error, and those that led to it."""
    chain: list[BaseException] = []
    link: BaseException | None = error
    while link is not None and link not in chain:
        chain.append(link)
        link = link.__cause__ if link.__suppress_context__ else link.__context__
    return chain


def is_shortage(error: BaseException) -> bool:
    """Whether something was short that may soon be back."""
    return any(isinstance(e, OSError) and e.errno in _SHORTAGES for e in causes_of(error))
