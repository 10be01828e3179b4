"""Against Flower."""

import statistics
import time
from datetime import datetime
from functools import partial
from itertools import pairwise

from bench.common import fashion_mnist_root, wait_quietly
from bench.versus.contest import OURS, Contest, Costs, figures, finish, install, scratch, script
from tools.cluster import Cluster, Json
from tools.processes import ROOT, Process, free_port, status_field

# The extra pins Ray.
FLOWER = "flwr[simulation]==1.28.0"
# Flower pins packages that the development environment has in other versions.
PYTHON = ROOT / ".env-peers/bin/python"
CLIENTS = 4
# An mlp's hidden layers, the values that they make, and the rounds to run.
MODELS = {"256 MiB": ([8192, 8184], 1 << 26, 4), "1.7 MB": ([648, 648], 425_000, 40)}


def flower_server(cluster: Cluster, rounds: int) -> tuple[Process, str]:
    address = f"127.0.0.1:{free_port()}"
    arguments = (address, CLIENTS, rounds, cluster.folder)
    return script(cluster, "flower_server", *arguments, python=PYTHON), address


def our_launch() -> Costs:
    job = {
        "model": {"cnn": {}},
        "data": {"builtin": "fashion_mnist", "normalize": {"mean": [0.286], "std": [0.353]}},
        "optimizer": {"adamw": {"lr": 0.001}},
        "strategy": {"fedavg": {"rounds": 1}},
        "workers": {"count": CLIENTS},
        "evaluation": {"max_batches": 1},
    }
    with scratch() as cluster:
        start = time.time()
        cluster.cli("run", cluster.write(job), "--threads=1", "--out", cluster.folder / "out")
        return {"s": time.time() - start}


def flower_launch(loop: str) -> Costs:
    with scratch() as cluster:
        data = fashion_mnist_root(cluster)
        if loop == "tuned":
            # As Regatta's trainer does, it keeps freed memory, and so spares itself page faults.
            cluster.env |= dict.fromkeys(
                ("MALLOC_MMAP_THRESHOLD_", "MALLOC_TRIM_THRESHOLD_"), str(1 << 30)
            )
        start = time.time()
        server, address = flower_server(cluster, 1)
        for shard in range(CLIENTS):
            script(cluster, "flower_cnn", address, data, shard, CLIENTS, loop, python=PYTHON)
        if " 0 failures" not in finish(server).output():
            raise AssertionError(server.output())
        return {"s": figures(server, "stored")[0] - start}


def between(times: list[float]) -> float:
    return statistics.median(later - earlier for earlier, later in pairwise(times))


def idle_job(hidden: list[int], rounds: int, workers: int = CLIENTS) -> Json:
    """The least that a real worker can do is one step on one sample."""
    return {
        "model": {"mlp": {"hidden": hidden}},
        "data": {"synthetic": {"samples": 80, "shape": [4], "classes": 2}},
        "optimizer": {"sgd": {}},
        "batch_size": 1,
        "strategy": {"fedavg": {"rounds": rounds, "local_steps": 1}},
        "workers": {"count": workers, "min": workers},
        "checkpoint": {"keep": 1},
        "evaluation": {"every_rounds": 0, "holdout": 0},
    }


def our_round(hidden: list[int], rounds: int, workers: int = CLIENTS) -> Costs:
    with scratch() as cluster:
        coordinator = cluster.start_coordinator()
        cluster.start_workers(workers, "--device=cpu")
        lines = wait_quietly(cluster, cluster.submit(idle_job(hidden, rounds, workers))).rounds
        times = [datetime.fromisoformat(line["time"]).timestamp() for line in lines]
        return {"s": between(times), "MiB": status_field(coordinator.pid, "VmHWM") / 1024}


def flower_round(values: int, rounds: int) -> Costs:
    with scratch() as cluster:
        server, address = flower_server(cluster, rounds)
        server.expect("gRPC server running")
        for _ in range(CLIENTS):
            script(cluster, "flower_echo", address, values, python=PYTHON)
        if finish(server).output().count(" 0 failures") != rounds:
            raise AssertionError(server.output())
        return {"s": between(figures(server, "stored")), "MiB": figures(server, "peak")[0]}


def launch() -> Contest:
    install(PYTHON, FLOWER)
    loops = {"Flower, usual loop": ("usual", 2.5), "Flower, tuned loop": ("tuned", 1.8)}
    return Contest(
        "launch to merged cnn",
        {OURS: our_launch}
        | {name: partial(flower_launch, loop) for name, (loop, _) in loops.items()},
        [(name, "s", target, OURS) for name, (_, target) in loops.items()],
    )


def empty_round(size: str) -> Contest:
    install(PYTHON, FLOWER)
    hidden, values, rounds = MODELS[size]
    targets = [("s", 4.0), ("MiB", 5.0)] if size == "256 MiB" else [("s", 2.2)]
    return Contest(
        f"a round of {size}",
        {OURS: partial(our_round, hidden, rounds), "Flower": partial(flower_round, values, rounds)},
        [("Flower", unit, target, OURS) for unit, target in targets],
    )
