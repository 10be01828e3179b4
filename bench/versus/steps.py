"""A training step, against PyTorch and torchft. Each rank has one thread."""

import os
import random
import signal
import statistics
import time
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import datetime
from functools import partial
from itertools import pairwise

import torch

from bench import recovery, sweep, training
from bench.common import wait_quietly
from bench.versus.contest import OURS, Contest, Costs, figures, finish, scratch, script
from bench.versus.federated import between
from tools.cluster import Cluster
from tools.processes import Process, free_port, until

# In a step's matrix products: forward, and both gradients except the first layer's input's.
CNN_FLOPS = 2 * (2 * 28 * 28 * 32 * 9 + 3 * (14 * 14 * 64 * 32 * 9 + 3136 * 128 + 128 * 10))
LARGE_BATCH, LARGE_STEPS = 8, 3
DDP_STEPS = 1500


@contextmanager
def one_core() -> Iterator[None]:
    cores = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {min(cores)})
    torch.set_num_threads(1)
    try:
        yield
    finally:
        os.sched_setaffinity(0, cores)


def cnn_step(side: str) -> Costs:
    with one_core(), scratch() as cluster:
        if side == "ours":
            cluster.start_coordinator()
            cluster.start_workers(1, "--device=cpu")
            return {"ms": 1000 * training.BATCH / training.regatta_speed(cluster, "cnn")}
        if side == "usual":
            loader = training.usual_loader(cluster, "cnn")
            speed = training.python_speed("cnn", list(loader)[:10], loader)
            return {"ms": 1000 * training.BATCH / speed}
        matrix, times = torch.randn(1024, 1024), []
        for _ in range(30):
            start = time.perf_counter()
            matrix @ matrix
            times.append(time.perf_counter() - start)
        return {"ms": 1000 * training.BATCH * CNN_FLOPS * min(times) / (2 * 1024**3)}


def our_large_step(workload: str, strategy: str) -> Costs:
    options = sweep.parse(
        [f"--batch-size={LARGE_BATCH}", f"--steps={LARGE_STEPS}", "--warmup=1", "--threads=1"]
    )
    row = sweep.measure(workload, strategy, options)
    return {
        "s": row["step_seconds"]["p50"],
        "MiB": max(row["peak_memory_above_idle_bytes"]) / sweep.MIB,
    }


def start_torchft_lighthouse(cluster: Cluster, port: int) -> None:
    # A short wait for stragglers is what lets it go on soon after a death.
    flags = [
        f"--bind=127.0.0.1:{port}",
        "--min_replicas=2",
        "--join_timeout_ms=100",
        "--quorum_tick_ms=10",
    ]
    cluster.start("torchft", "torchft_lighthouse", *flags).expect("listening")
    cluster.env["TORCHFT_LIGHTHOUSE"] = f"http://127.0.0.1:{port}"


def start_ranks(
    cluster: Cluster, model: str, wrapper: str, batch: int, steps: int, ranks: int
) -> list[Process]:
    port = free_port()
    if wrapper == "torchft":
        start_torchft_lighthouse(cluster, port)
    return [
        script(cluster, "torch_rank", model, wrapper, batch, steps, rank, ranks, port)
        for rank in range(ranks)
    ]


def torch_step(model: str, wrapper: str, batch: int, steps: int) -> Costs:
    with scratch() as cluster:
        ranks = start_ranks(
            cluster, model, wrapper, batch, steps + 1, 1 if wrapper == "none" else 2
        )
        peak = max(figures(finish(rank), "peak")[0] for rank in ranks)
        times = figures(ranks[0], "step")
        for process in cluster.processes.values():
            process.kill()
    settled = times[len(times) // 3 :]
    mean = (settled[-1] - settled[0]) / (len(settled) - 1)
    return {"s": between(times), "ms": 1000 * mean, "MiB": peak}


def our_ddp_step() -> Costs:
    job = {
        "model": {"mlp": {}},
        "data": {"synthetic": {"samples": 12800}},
        "optimizer": {"sgd": {"lr": 1e-4}},
        "strategy": {"ddp": {"steps": DDP_STEPS}},
        "workers": {"count": 2, "min": 2},
        "evaluation": {"every_rounds": 0, "holdout": 0},
    }
    with scratch() as cluster:
        cluster.start_coordinator()
        cluster.start_workers(2, "--device=cpu")
        lines = wait_quietly(cluster, cluster.submit(job)).rounds
    first, last = lines[len(lines) // 3], lines[-1]
    elapsed = datetime.fromisoformat(last["time"]) - datetime.fromisoformat(first["time"])
    return {"ms": 1000 * elapsed.total_seconds() / (last["round"] - first["round"])}


def our_loss(number: signal.Signals) -> Costs:
    with scratch() as cluster:
        cluster.start_coordinator()
        workers = cluster.start_workers(3, "--device=cpu")
        cluster.reach(cluster.submit(recovery.BASE | {"strategy": {"ddp": {"steps": 10**9}}}), 1)
        blow = recovery.strike(recovery.Commits(cluster), workers[2], number)
        return {"s": recovery.time_lost(*blow)}


def torchft_loss(number: signal.Signals) -> Costs:
    with scratch() as cluster:
        survivor, _, victim = start_ranks(cluster, "wide", "torchft", 2, 10**9, 3)
        until(lambda: len(figures(victim, "step")) > 15, "torchft's steps", 120)
        usual = statistics.median(b - a for a, b in pairwise(figures(survivor, "step")[-12:]))
        time.sleep(random.uniform(0, usual))
        seen = len(figures(survivor, "step"))
        victim.signal(number)
        until(lambda: len(figures(survivor, "step")) > seen + 5, "torchft to go on", 180)
        after = [b - a for a, b in pairwise(figures(survivor, "step")[seen - 1 :])]
        for process in cluster.processes.values():
            process.kill()
        return {"s": recovery.time_lost(usual, after)}


def cnn() -> Contest:
    sides = {OURS: "ours", "the usual loop": "usual", "the core's peak": "peak"}
    return Contest(
        "cnn step",
        {name: partial(cnn_step, side) for name, side in sides.items()},
        [("the usual loop", "ms", 2, OURS), ("the core's peak", "ms", 0.72, OURS)],
    )


def large(model: str) -> Contest:
    workload, peer, target = (
        ("text", "transformers", 1.3) if model == "gpt2" else ("vision", "torchvision", 1.2)
    )
    theirs = partial(torch_step, model, "none", LARGE_BATCH, LARGE_STEPS)
    sides = {OURS: partial(our_large_step, workload, "single"), peer: theirs}
    return Contest(f"{model} step", dict(sides), [(peer, "s", target, OURS)])


def ddp() -> Contest:
    peers = {"torchft": ("torchft", 1.5), "PyTorch DDP": ("ddp", 1.2)}
    return Contest(
        "ddp step of the mlp",
        {OURS: our_ddp_step}
        | {
            name: partial(torch_step, "mlp", wrapper, 128, DDP_STEPS)
            for name, (wrapper, _) in peers.items()
        },
        [(name, "ms", target, OURS) for name, (_, target) in peers.items()],
    )


def fsdp() -> Contest:
    peer = "PyTorch FSDP"
    return Contest(
        "fsdp step of gpt2",
        {
            OURS: partial(our_large_step, "text", "fsdp-full"),
            peer: partial(torch_step, "gpt2", "fsdp", LARGE_BATCH, LARGE_STEPS),
        },
        [(peer, "s", 1.3, OURS), (peer, "MiB", 1, OURS)],
    )


def lost_peer(fate: str) -> Contest:
    number, target = (signal.SIGKILL, 1) if fate == "killed" else (signal.SIGSTOP, 2)
    return Contest(
        f"time lost to a {fate} peer",
        {OURS: partial(our_loss, number), "torchft": partial(torchft_loss, number)},
        [("torchft", "s", target, OURS)],
    )
