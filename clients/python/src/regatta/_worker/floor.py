"""A site's floor: nothing leaves a worker that is about fewer of its rows than `min_rows`, and no
message quotes them. With a floor of zero, everything here passes."""

import os
import traceback

from regatta._worker.errors import Unfit, causes_of
from regatta._worker.plan import is_local, steps_per_round, total_rounds
from regatta.v1.job_pb2 import JobSpec

_DEFAULT_MIN_ROWS = 10


def choose_floor(given: int | None) -> int:
    value = os.environ.get("REGATTA_MIN_ROWS") or _DEFAULT_MIN_ROWS if given is None else given
    if not str(value).isdecimal():
        raise ValueError(f"min_rows: {value!r} is not a whole number of 0 or more.")
    return int(value)


def check_training(job: JobSpec, rows: int, min_rows: int, own_rows: int | None) -> None:
    """The message does not say how many there are, which for one or two is a fact about them.
    `own_rows` is the dataset's length if the cluster is the user's own. A pooled job on the whole
    of it then singles out no row, and is a trial on toy data."""
    shards = 1 if is_local(job) else job.workers.count
    drawn = min(rows, steps_per_round(job, rows) * job.batch_size * shards * total_rounds(job))
    trial = drawn == own_rows and not is_local(job)
    if rows > 0 and drawn < min_rows and not trial:
        raise Unfit(
            f"the job would train on fewer than {min_rows} of this site's rows. Raise data.limit "
            "or the steps, lower evaluation.holdout, or have the site lower its min_rows."
        )


def withholds_evaluation(rows: int, min_rows: int) -> bool:
    return 0 < rows < min_rows


def tell(error: BaseException, min_rows: int) -> str:
    """For whoever submitted the job. The text of an exception that is not ours may quote a sample,
    as those of `float` and of PyTorch's losses do."""
    if min_rows == 0:
        text = str(error)
    elif isinstance(error, OSError) and isinstance(error.errno, int):
        text = os.strerror(error.errno)
    else:
        text = "[withheld by the site]"
    return f"{type(error).__name__}: {text}"


def tell_traceback(error: BaseException, min_rows: int) -> list[str]:
    """Lines of code are no data, so those stay."""
    lines = []
    for link in reversed(causes_of(error)):
        lines += ["Traceback (most recent call last):\n", *traceback.format_tb(link.__traceback__)]
        lines.append(tell(link, 0 if isinstance(link, Unfit) else min_rows) + "\n")
    return "".join(lines).splitlines()
