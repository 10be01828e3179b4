"""What the benchmarks share."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import datetime
from pathlib import Path

from tools.cluster import USER_CACHE, Cluster, Json, Results
from tools.processes import ROOT

# MNIST is read from here if it is there, and downloaded otherwise.
SHARED_DATA = ROOT.parent / "shared/data"
DATA_DIR = SHARED_DATA if SHARED_DATA.exists() else ROOT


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


def committed_per_second(results: Results) -> float:
    """From the start of the first round to the last commit, with all that lies between."""
    first, last = (datetime.fromisoformat(results.rounds[i]["time"]) for i in (0, -1))
    seconds = (last - first).total_seconds() + results.rounds[0]["seconds"]
    return float(results.summary["samples"] / seconds)


def wait_quietly(cluster: Cluster, job_id: str) -> Results:
    """Without the polling that would take time from the workers."""
    cluster.cli("wait", job_id)
    return cluster.download(job_id)
