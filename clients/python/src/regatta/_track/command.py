"""The command line of `regatta track`."""

import argparse
import signal
import sys
import time
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path

from regatta._client import Client
from regatta._errors import CallFailed, RegattaError
from regatta._extras import missing_extra
from regatta._track.follower import Follower, Run
from regatta._track.sources import CoordinatorSource, FolderSource, Job, Source

# In seconds.
_PERIOD = 1.0
_PATIENCE = 600.0


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "regatta track",
        description="Sends jobs' settings and figures to one or more tools, until the jobs end.",
    )
    add = parser.add_argument
    add("jobs", metavar="JOB", nargs="+", help="a job's id or name, or a folder of results")
    add("--tensorboard", metavar="DIR", type=Path, help="write a run for each job into this folder")
    add("--mlflow", action="store_true", help="log to MLFLOW_TRACKING_URI, or MLflow's local store")
    add(
        "--wandb",
        action="store_true",
        help="log to Weights & Biases, as WANDB_MODE and the like say",
    )
    add("--project", help="MLflow's experiment and W&B's project (default: regatta)")
    add("--coordinator", help="the coordinator's HOST:PORT")
    for flag in ("--credentials", "--tls-ca", "--tls-cert", "--tls-key", "--token-file"):
        add(flag, metavar="PATH", help="as for the other commands")
    return parser


def _tools(options: argparse.Namespace) -> list[Callable[[Job], Run]]:
    """Each library is imported only if it is wanted."""
    for name in ("tensorboard", "mlflow", "wandb"):
        if getattr(options, name) and (remedy := missing_extra(name, name)):
            raise RegattaError(remedy)
    tools: list[Callable[[Job], Run]] = []
    if options.tensorboard:
        from regatta._track.to_tensorboard import TensorBoardRun

        tools.append(partial(TensorBoardRun, options.tensorboard))
    if options.mlflow:
        from regatta._track.to_mlflow import MlflowRun

        tools.append(partial(MlflowRun, options.project))
    if options.wandb:
        from regatta._track.to_wandb import WandbRun

        tools.append(partial(WandbRun, options.project))
    return tools


def _sources(options: argparse.Namespace, stack: ExitStack) -> list[Source]:
    names = ("credentials", "tls_ca", "tls_cert", "tls_key", "token_file")
    connect = partial(Client, options.coordinator, **{n: getattr(options, n) for n in names})
    sources: dict[str | Path, Source] = {}
    patient = None
    for job in options.jobs:
        if Path(job, "summary.json").exists() or ("/" in job and Path(job).is_dir()):
            sources[Path(job).resolve()] = FolderSource(Path(job))
            continue
        # A wrong address is told at once. Only a coordinator that has answered is waited for.
        with connect() as client:
            job_id = client.status(job).id
        patient = patient or stack.enter_context(connect(patience=_PATIENCE))
        sources[job_id] = CoordinatorSource(patient, job_id)
    return list(sources.values())


def _say(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


def _follow(following: dict[Source, list[Follower]]) -> int:
    """Follows the jobs, and removes each from `following` once it has ended. Gives how many were
    deleted meanwhile."""
    deleted = 0
    while following:
        for source, followers in list(following.items()):
            try:
                # The status comes first, so that an ended job's last lines are not missed.
                job = source.job()
                if [follower for follower in followers if follower.catch_up(job)]:
                    _say(f"Job {job.id} was rolled back, so its run is written anew.")
            except CallFailed as error:
                if error.code != "NOT_FOUND":
                    raise
                _say(f"error: {error}")
                deleted += 1
                _close(following.pop(source), None)
                continue
            if source.is_over(job):
                _close(following.pop(source), job)
                _say(f"Job {job.id}: {job.status['state']} at round {job.status['round']}.")
        if following:
            time.sleep(_PERIOD)
    return deleted


def _close(followers: list[Follower], job: Job | None) -> None:
    for follower in followers:
        follower.run.close(job)


def track(arguments: list[str]) -> int:
    parser = _parser()
    options = parser.parse_args(arguments)
    if not (options.tensorboard or options.mlflow or options.wandb):
        parser.error("name a tool: --tensorboard DIR, --mlflow or --wandb")
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    following: dict[Source, list[Follower]] = {}
    try:
        with ExitStack() as stack:
            sources, tools = _sources(options, stack), _tools(options)
            for source in sources:
                job, followers = source.job(), following.setdefault(source, [])
                followers.extend(Follower(source, job, tool) for tool in tools)
                if not source.is_over(job):
                    _say(f"Tracking job {job.id}. Ctrl-C stops that, and leaves the job running.")
            return 1 if _follow(following) else 0
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except Exception as error:
        # The three libraries have no kind of error in common.
        kind = "" if isinstance(error, RegattaError | ValueError) else f"{type(error).__name__}: "
        _say(f"error: {kind}{error}")
        return 1
    finally:
        for followers in following.values():
            _close(followers, None)
