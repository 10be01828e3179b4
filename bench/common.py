"""What the benchmarks share."""

import os
import shutil
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import datetime
from pathlib import Path

from tools.cluster import USER_CACHE, Cluster, Json, Results
from tools.processes import BUILD, ROOT, Process, children_of, is_running

# MNIST is read from here if it is there, and downloaded otherwise.
SHARED_DATA = ROOT.parent / "shared/data"
DATA_DIR = SHARED_DATA if SHARED_DATA.exists() else ROOT

LANGUAGE_MODEL = ROOT / "bench/versus/scripts/language_model.py"
# For a worker that runs scripts. Without a device, it would first ask PyTorch for one.
SCRIPT_FLAGS = ("--allow-scripts", "--device=cpu", f"--python={sys.executable}")


@contextmanager
def fresh_cluster() -> Iterator[Cluster]:
    """With a coordinator running, and the user's own cache and mirror for builtin data."""
    with tempfile.TemporaryDirectory() as folder, Cluster(Path(folder), offline=False) as cluster:
        cluster.start_coordinator()
        yield cluster


def fashion_mnist_root(cluster: Cluster) -> Path:
    """As torchvision wants it, of the files that a Regatta job has cached."""
    raw = cluster.fresh_path("torchvision") / "FashionMNIST/raw"
    raw.parent.mkdir(parents=True)
    raw.symlink_to(USER_CACHE / "fashion_mnist")
    return raw.parents[1]


def mnist_job(model: str, partition: str, rounds: int) -> Json:
    """The reference FedAvg job, evaluated only at the end."""
    return {
        "seed": 1,
        "model": {model: {}},
        "data": {
            "builtin": "mnist",
            "normalize": {"mean": [0.1307], "std": [0.3081]},
            "partition": {partition: {}},
        },
        "optimizer": {"adamw": {"lr": 0.001}} if model == "cnn" else {"sgd": {"lr": 0.01}},
        "strategy": {"fedavg": {"rounds": rounds}},
        "workers": {"count": 4},
        "evaluation": {"every_rounds": 0},
    }


def mesh_job(model: str, strategy: Json) -> Json:
    return mnist_job(model, "strided", rounds=1) | {"strategy": strategy}


def lend_script(cluster: Cluster, script: Path) -> None:
    """Puts a copy beside the cluster's job files. Processes that start from now on can run it."""
    shutil.copy(script, cluster.folder)
    cluster.env |= {
        "PYTHONPATH": os.pathsep.join([str(ROOT), str(ROOT / "clients/python/src")]),
        "REGATTA_BUILD": str(BUILD.absolute()),
    }


def script_of(worker: Process) -> int | None:
    """A script's host is the worker's trainer, and the oldest child of that is the script."""
    host = worker.trainer()
    return next(filter(is_running, children_of(host)), None) if host else None


def language_model_job(setup: Json, strategy: Json) -> Json:
    return {
        "model": {"script": {"path": LANGUAGE_MODEL.name, "config": setup}},
        "batch_size": setup["batch_size"],
        "strategy": strategy,
        "workers": {"count": setup["ranks"]},
    }


def committed_per_second(results: Results) -> float:
    """From the start of the first round to the last commit, with all that lies between."""
    first, last = (datetime.fromisoformat(results.rounds[i]["time"]) for i in (0, -1))
    seconds = (last - first).total_seconds() + results.rounds[0]["seconds"]
    return float(results.summary["samples"] / seconds)


def wait_quietly(cluster: Cluster, job_id: str) -> Results:
    """Without the polling that would take time from the workers."""
    cluster.cli("wait", job_id)
    return cluster.download(job_id)
