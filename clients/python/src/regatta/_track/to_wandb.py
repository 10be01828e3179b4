"""A job's run in Weights & Biases, wherever its own settings point."""

import os
from collections.abc import Sequence

import wandb

from regatta._track.points import Point, best_of
from regatta._track.sources import Job


class WandbRun:
    """Always a new run with the whole job, in a group named by the job's id. W&B cannot resume an
    earlier run when it is offline."""

    last: tuple[int, str] | None = None

    def __init__(self, project: str | None, job: Job) -> None:
        # This machine is not the one that trains, so nothing about it is sent.
        settings = wandb.Settings(
            console="off",
            disable_git=True,
            save_code=False,
            x_disable_meta=True,
            x_disable_stats=True,
            x_save_requirements=False,
        )
        self._run = wandb.init(
            project=project or os.environ.get("WANDB_PROJECT") or "regatta",
            name=job.id,
            group=job.id,
            reinit="create_new",
            settings=settings,
        )

    def describe(self, job: Job) -> None:
        self._run.config.update(job.settings, allow_val_change=True)

    def add(self, points: Sequence[Point]) -> None:
        for point in points:
            self._run.log(point.figures, step=point.round, commit=True)

    def close(self, job: Job | None) -> None:
        if job is not None:
            self._run.summary.update(best_of(job.status))
        self._run.finish(exit_code=int(job is not None and job.status["state"] == "failed"))

    def withdraw(self) -> None:
        self._run.tags = (*(self._run.tags or ()), "rolled_back")
        self._run.finish(exit_code=1)
