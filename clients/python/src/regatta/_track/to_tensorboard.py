"""A job's run in a folder that TensorBoard reads."""

import json
import time
from collections.abc import Sequence
from pathlib import Path

from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.plugins.hparams.summary_v2 import hparams_pb
from tensorboard.plugins.text.summary_v2 import text_pb
from tensorboard.summary.writer.event_file_writer import EventFileWriter

from regatta._track.points import Point, best_of, flatten
from regatta._track.sources import Job

_SUFFIX = ".regatta-track"


class TensorBoardRun:
    """Writes the whole job again, into a new event file. A running TensorBoard moves on to the file
    with the latest name, whose first event makes it forget the earlier files' data."""

    last: tuple[int, str] | None = None

    def __init__(self, logdir: Path, job: Job) -> None:
        folder = logdir / job.id
        earlier = list(folder.glob(f"events.out.tfevents.*{_SUFFIX}"))
        # A file's name starts with the second in which it was made.
        if any(str(int(time.time())) in path.name for path in earlier):
            time.sleep(1)
        self._writer = EventFileWriter(str(folder), filename_suffix=_SUFFIX)
        self._round = 0
        self._write(session_log=SessionLog(status=SessionLog.START))
        self._writer.flush()
        # Earlier files are emptied rather than removed, since TensorBoard's Python loader never
        # gets past a file that has gone.
        for path in earlier:
            path.write_bytes(b"")

    def _write(self, seconds: float | None = None, **contents: object) -> None:
        self._writer.add_event(
            Event(wall_time=seconds or time.time(), step=self._round, **contents)
        )

    def _write_figures(self, figures: dict[str, float], seconds: float | None = None) -> None:
        values = [Summary.Value(tag=tag, simple_value=value) for tag, value in figures.items()]
        self._write(seconds, summary=Summary(value=values))

    def describe(self, job: Job) -> None:
        self._write(summary=hparams_pb(dict(flatten(job.settings)), trial_id=job.id))
        # Markdown takes indented text for code, and so shows it as it is.
        lines = json.dumps(job.settings, indent=2, ensure_ascii=False).split("\n")
        self._write(summary=text_pb("job", "\n".join(f"    {line}" for line in lines)))
        self._writer.flush()

    def add(self, points: Sequence[Point]) -> None:
        for point in points:
            self._round = point.round
            self._write_figures(point.figures, point.seconds)
        self._writer.flush()

    def close(self, job: Job | None) -> None:
        if job is not None:
            self._write_figures(best_of(job.status))
        self._writer.close()

    def withdraw(self) -> None:
        self._writer.close()
