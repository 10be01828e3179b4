"""A job's run in MLflow, wherever MLflow's own settings point."""

import json
import os
import re
import time
import zlib
from collections.abc import Sequence

from mlflow import MlflowClient
from mlflow.entities import Metric, Param, RunTag

from regatta._track.points import Point, best_of, flatten
from regatta._track.sources import Job

_JOB_TAG = "regatta.job_id"
_LAST_TAG = "regatta.last_round"
_WITHDRAWN_TAG = "regatta.rolled_back"
_STATES = {"succeeded": "FINISHED", "failed": "FAILED"}
_MOST_KEY_CHARACTERS = 200
_MOST_VALUE_CHARACTERS = 6000


def _key(name: str) -> str:
    """Makes a name valid for MLflow, which allows few special characters and nothing that reads as
    another path. A changed name gets a checksum, so that two names never become one."""
    plain = re.sub(r"[^\w ./-]|(?<=[./])[./]|[./]$", "_", name)[:_MOST_KEY_CHARACTERS]
    return name if plain == name else f"{plain}_{zlib.crc32(name.encode()):08x}"


class MlflowRun:
    """It goes on with the job's run from an earlier `track`, if there is one."""

    def __init__(self, project: str | None, job: Job) -> None:
        self._client = client = MlflowClient()
        name = project or os.environ.get("MLFLOW_EXPERIMENT_NAME") or "regatta"
        known = client.get_experiment_by_name(name)
        experiment = known.experiment_id if known else client.create_experiment(name)
        # A folder's name may have quotes, so the search is for a digest.
        digest = f"{zlib.crc32(job.id.encode()):08x}"
        tags = {_JOB_TAG: job.id, "regatta.digest": digest}
        runs = client.search_runs([experiment], f"tags.`regatta.digest` = '{digest}'")
        runs = [
            r for r in runs if r.data.tags[_JOB_TAG] == job.id and _WITHDRAWN_TAG not in r.data.tags
        ]
        if owner := job.status.get("owner"):
            tags["mlflow.user"] = owner
        run = runs[0] if runs else client.create_run(experiment, tags=tags, run_name=job.id)
        self._id, self._params = run.info.run_id, dict(run.data.params)
        client.update_run(self._id, status="RUNNING")
        last = run.data.tags.get(_LAST_TAG)
        self.last: tuple[int, str] | None = tuple(json.loads(last)) if last else None
        self._round = self.last[0] if self.last else 0

    def describe(self, job: Job) -> None:
        """MLflow never changes a parameter, so a later value gets a name of its own."""
        fresh = {}
        for path, setting in flatten(job.settings):
            key, value = _key(path), str(setting)[:_MOST_VALUE_CHARACTERS]
            versions = [key]
            while (later := f"{key}.changed_{len(versions)}") in self._params:
                versions.append(later)
            if self._params.get(versions[-1]) != value:
                fresh[later if key in self._params else key] = value
        self._params |= fresh
        self._client.log_batch(self._id, params=[Param(*param) for param in fresh.items()])

    def add(self, points: Sequence[Point]) -> None:
        metrics = [
            Metric(_key(tag), value, round(point.seconds * 1000), point.round)
            for point in points
            for tag, value in point.figures.items()
        ]
        self._client.log_batch(self._id, metrics=metrics)
        self._round = points[-1].round
        last = RunTag(_LAST_TAG, json.dumps([self._round, points[-1].stamp]))
        self._client.log_batch(self._id, tags=[last])

    def close(self, job: Job | None) -> None:
        if job is None:
            return
        now = round(time.time() * 1000)
        best = [
            Metric(_key(t), value, now, self._round) for t, value in best_of(job.status).items()
        ]
        self._client.log_batch(self._id, metrics=best)
        self._client.set_terminated(self._id, _STATES.get(job.status["state"], "KILLED"))

    def withdraw(self) -> None:
        self._client.set_tag(self._id, _WITHDRAWN_TAG, "true")
        self._client.set_terminated(self._id, "KILLED")
