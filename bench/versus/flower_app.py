"""The app of examples/flower, unchanged: under `regatta run`, and in Flower's own simulation."""

import shutil
import sys
import time
from pathlib import Path

import torch

from bench.versus.contest import OURS, Contest, Costs, finish, install, scratch, script
from bench.versus.loops import SIMULATION, keep_ray_local
from tools.cluster import Cluster
from tools.processes import ROOT

# The release that the recipe is tested with.
FLOWER = "flwr[simulation]==1.42.0"
PYTHON = ROOT / ".env-flower/bin/python"
CLIENTS = 3


def copy_app(cluster: Cluster) -> Path:
    cluster.env |= {"FLWR_TELEMETRY_ENABLED": "0", "REGATTA_DEVICE": "cpu"}
    return Path(shutil.copytree(ROOT / "examples/flower", cluster.folder / "app"))


def costs_of(start: float, model: Path) -> Costs:
    seconds = time.time() - start
    weights = torch.cat([t.flatten() for t in torch.load(model, weights_only=True).values()])
    return {"s": seconds, "norm": weights.norm().item()}


def ours() -> Costs:
    with scratch() as cluster:
        app, start = copy_app(cluster), time.time()
        cluster.env["PYTHONPATH"] = str(ROOT / "clients/python/src")
        command = ["-m", "regatta", "run", "job.json", "--out=out", "--set=model.flower.config={}"]
        finish(cluster.start("user", "env", "-C", app, sys.executable, *command))
        return costs_of(start, app / "out/model.pt")


def simulation() -> Costs:
    with scratch() as cluster:
        keep_ray_local(cluster)
        app, start = copy_app(cluster), time.time()
        finish(script(cluster, "flower_app", app, CLIENTS, python=PYTHON))
        return costs_of(start, app / "final_model.pt")


def launch() -> Contest:
    install(PYTHON, FLOWER)
    return Contest(
        "a Flower app, from launch to result",
        {OURS: ours, SIMULATION: simulation},
        [(SIMULATION, "s", 2.0, OURS)],
        {"norm": 1e-5},
    )
