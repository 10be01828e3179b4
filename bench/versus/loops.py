"""A user's own training loop: against the plain loop, Flower and pfl-research.

Every process trains on one thread, and the simulations have one process for each core, as
`regatta run` has. Each side gives its samples and the held-out loss of its final model, and a
contest fails unless they agree.
"""

import os
import subprocess
import sys
import time
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import datetime
from functools import partial
from pathlib import Path

import numpy as np
import torch

from bench.common import lend_script
from bench.versus import federated
from bench.versus.contest import OURS, Contest, Costs, figures, finish, install, scratch, script
from bench.versus.federated import between
from bench.versus.scripts.workloads import WORKLOADS
from tools.cluster import Cluster, Results
from tools.processes import ROOT, Process, children_of, free_port, status_field

PFL = "pfl==0.6.0"
PFL_PYTHON = ROOT / ".env-pfl/bin/python"
SIMULATION = "Flower's simulation"
# The sides shuffle, and choose a round's clients, each in its own way.
SAME_WORK = {"samples": 0.0, "loss": 0.1}


@dataclass(frozen=True)
class Federation:
    """FedAvg, in which each client of a round trains for one epoch."""

    workload: str
    clients: int
    per_round: int
    rounds: int

    def arguments(self, cluster: Cluster) -> tuple[object, ...]:
        return self.workload, self.clients, self.per_round, self.rounds, cluster.folder

    def costs(self, start: float, merges: list[float]) -> Costs:
        """A job of one round is timed from its start, and any other between its rounds."""
        if len(merges) != self.rounds:
            raise AssertionError(f"{len(merges)} of {self.rounds} rounds were merged")
        return {"s": merges[0] - start if self.rounds == 1 else between(merges)}

    def peer_work(self, cluster: Cluster) -> Costs:
        """From the model that a peer has stored, and the samples that its processes printed."""
        with np.load(cluster.folder / "model.npz") as stored:
            loss = WORKLOADS[self.workload].held_out_loss(list(stored.values()))
        counts = [sum(figures(process, "samples")) for process in cluster.processes.values()]
        return {"samples": sum(counts), "loss": loss}


def start_as_user(cluster: Cluster, name: str, *arguments: str | Path) -> Process:
    """Starts Python in the cluster's folder, which gets a copy of the script `name`."""
    lend_script(cluster, Path(__file__).parent / "scripts" / name)
    cluster.env["REGATTA_DEVICE"] = "cpu"
    return cluster.start("user", "env", "-C", cluster.folder, sys.executable, *arguments)


def own_loop(kind: str) -> Costs:
    with scratch() as cluster:
        process = finish(start_as_user(cluster, "own_loop.py", "own_loop.py", kind))
        marks = {"s": "seconds", "samples": "samples", "loss": "loss"}
        return {unit: figures(process, mark)[0] for unit, mark in marks.items()}


def peak_of_tree(pid: int) -> float:
    """The sum of the peak resident MiB of a process and its living descendants."""
    # A process may end meanwhile, and one that has ended has no such field.
    with suppress(OSError, StopIteration):
        return status_field(pid, "VmHWM") / 1024 + sum(map(peak_of_tree, children_of(pid)))
    return 0


def our_federation(federation: Federation) -> Costs:
    workload, name = WORKLOADS[federation.workload], "regatta_clients.py"
    fraction = federation.per_round / federation.clients
    job = {
        "model": {"script": {"path": name, "config": {"workload": federation.workload}}},
        "batch_size": workload.batch_size,
        "strategy": {"fedavg": {"rounds": federation.rounds, "fraction": fraction}},
        "workers": {"count": federation.clients},
    }
    with scratch() as cluster:
        start, peak = time.time(), 0.0
        run = start_as_user(cluster, name, "-m", "regatta", "run", cluster.write(job), "--out=out")
        while run.running and time.time() < start + 1800:
            peak = max(peak, peak_of_tree(run.pid))
            with suppress(subprocess.TimeoutExpired):
                run.wait(0.5)
        finish(run)
        end, results = time.time(), Results(cluster.folder / "out")
        merges = [datetime.fromisoformat(line["time"]).timestamp() for line in results.rounds]
        if federation.rounds == 1:
            # The user has the model only when the command has written it and ended.
            merges = [end]
        stored = torch.load(results.folder / "model.pt", weights_only=True)
        loss = workload.held_out_loss([stored[key] for key in workload.model().state_dict()])
        work = {"samples": results.summary["samples"], "loss": loss}
        return federation.costs(start, merges) | work | {"MiB": peak}


def flower_processes(federation: Federation) -> Costs:
    with scratch() as cluster:
        start = time.time()
        server, address = federated.flower_server(cluster, federation.rounds)
        for client in range(federation.clients):
            arguments = (address, federation.workload, client)
            script(cluster, "flower_client", *arguments, python=federated.PYTHON)
        merges = figures(finish(server), "stored")
        return federation.costs(start, merges) | federation.peer_work(cluster)


def keep_ray_local(cluster: Cluster) -> None:
    """By default Ray listens on the network, reports its use, and waits for cloud providers'
    metadata servers. It asks those even with reports off, unless it finds this file."""
    (cluster.folder / "ray_bootstrap_config.yaml").write_text("{}\n")
    cluster.env |= {
        "HOME": str(cluster.folder),
        "RAY_TMPDIR": str(cluster.folder),
        "RAY_USAGE_STATS_ENABLED": "0",
        # Despite its name, this keeps Ray's address on loopback under Linux too.
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    }


def flower_simulation(federation: Federation) -> Costs:
    with scratch() as cluster:
        keep_ray_local(cluster)
        start, arguments = time.time(), federation.arguments(cluster)
        process = finish(script(cluster, "flower_simulation", *arguments, python=federated.PYTHON))
        return federation.costs(start, figures(process, "merged")) | federation.peer_work(cluster)


def pfl_simulation(federation: Federation) -> Costs:
    with scratch() as cluster:
        addresses = [f"127.0.0.1:{free_port()}" for _ in os.sched_getaffinity(0)]
        cluster.env |= {"PFL_WORKER_ADDRESSES": ",".join(addresses), "CUDA_VISIBLE_DEVICES": ""}
        start, arguments, ranks = time.time(), federation.arguments(cluster), []
        for rank in range(len(addresses)):
            cluster.env["PFL_WORKER_RANK"] = str(rank)
            ranks.append(script(cluster, "pfl_simulation", *arguments, python=PFL_PYTHON))
        for process in ranks:
            finish(process)
        return federation.costs(start, figures(ranks[0], "merged")) | federation.peer_work(cluster)


def script_steps() -> Contest:
    return Contest(
        "a step of a script",
        {OURS: partial(own_loop, "regatta"), "the plain loop": partial(own_loop, "plain")},
        [("the plain loop", "s", 0.97, OURS)],
        SAME_WORK,
    )


def script_launch() -> Contest:
    install(federated.PYTHON, federated.FLOWER)
    federation = Federation("cnn", federated.CLIENTS, federated.CLIENTS, rounds=1)
    peers = {"Flower's server and clients": flower_processes, SIMULATION: flower_simulation}
    return Contest(
        "a script's launch to merged cnn",
        {
            name: partial(side, federation)
            for name, side in ({OURS: our_federation} | peers).items()
        },
        [(name, "s", 2.0, OURS) for name in peers],
        SAME_WORK,
    )


def many_clients(model: str, rounds: int) -> Contest:
    install(federated.PYTHON, federated.FLOWER)
    install(PFL_PYTHON, PFL)
    federation = Federation(f"cifar-{model}", clients=1000, per_round=50, rounds=rounds)
    fewer = "Regatta with 100 clients"
    return Contest(
        f"a round of 50 in 1,000 clients, {model}",
        {
            OURS: partial(our_federation, federation),
            SIMULATION: partial(flower_simulation, federation),
            "pfl": partial(pfl_simulation, federation),
            fewer: partial(our_federation, replace(federation, clients=100)),
        },
        [(SIMULATION, "s", 10.0, OURS), ("pfl", "s", 1.0, OURS), (fewer, "MiB", 0.95, OURS)],
        SAME_WORK,
    )
