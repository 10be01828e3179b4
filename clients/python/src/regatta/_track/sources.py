"""Where a job's figures come from: a coordinator, or a folder of results."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

from regatta._client import Client
from regatta._errors import RegattaError
from regatta._report import as_dict

Json = dict[str, Any]


@dataclass(frozen=True)
class Job:
    """A job's status and settings, in the form of summary.json and job.json."""

    status: Json
    settings: Json

    @property
    def id(self) -> str:
        return str(self.status["id"])


class Source(Protocol):
    def job(self) -> Job: ...

    def lines(self, after_round: int) -> Iterator[Json]:
        """The metrics of the later rounds, in the form of metrics.jsonl."""

    def is_over(self, job: Job) -> bool: ...


class CoordinatorSource:
    def __init__(self, client: Client, job_id: str) -> None:
        self._client, self._id = client, job_id

    def job(self) -> Job:
        return Job(as_dict(self._client.status(self._id)), self._client.settings(self._id))

    def lines(self, after_round: int) -> Iterator[Json]:
        return map(as_dict, self._client.metrics(self._id, after_round=after_round))

    def is_over(self, job: Job) -> bool:
        return job.status["state"] in ("succeeded", "failed", "cancelled")


class FolderSource:
    def __init__(self, folder: Path) -> None:
        try:
            status, settings = (
                json.loads((folder / name).read_bytes()) for name in ("summary.json", "job.json")
            )
            text = (folder / "metrics.jsonl").read_text(encoding="utf-8-sig")
            self._lines = [json.loads(line) for line in text.split("\n") if line.strip()]
            # A launch's id is only its name, which the launches of a sweep may share.
            if status["submit_time"] is None:
                status["id"] = folder.resolve().name
            else:
                # The folder's run must not replace that of the job itself, which may have got
                # further.
                status["id"] += f"-to-{status['round']}"
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise RegattaError(
                f"{folder} has no whole results ({error}). Name a folder that run, download or "
                "launch wrote."
            ) from None
        self._job = Job(status, settings)

    def job(self) -> Job:
        return self._job

    def lines(self, after_round: int) -> Iterator[Json]:
        return (line for line in self._lines if line["round"] > after_round)

    def is_over(self, job: Job) -> bool:
        return True
