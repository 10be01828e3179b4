"""Time and memory at a usual size and at ten times that: workers, replicas, model and queue."""

import argparse
import json
import statistics
import time
from collections.abc import Callable
from datetime import datetime

from bench.common import wait_quietly
from bench.versus.contest import LOAD, Costs, scratch
from bench.versus.federated import between, idle_job, our_round
from bench.versus.wire import quorum_step
from regatta import Client
from tools.cluster import Cluster, Json
from tools.processes import status_field, until


def peak(cluster: Cluster) -> float:
    return status_field(cluster.processes["coordinator"].pid, "VmHWM") / 1024


def light_job(rounds: int, count: int) -> Json:
    return idle_job([1], rounds, count) | {"timeouts": {"join": "600s"}}


def workers(count: int) -> Costs:
    """A round, in which each fetches and hands back one value."""
    with scratch() as cluster:
        cluster.start_coordinator("--heartbeat-timeout=60s")
        cluster.start("workers", LOAD, "workers", cluster.address, str(count))
        until(lambda: len(cluster.workers()) == count, "the workers", 300)
        lines = wait_quietly(cluster, cluster.submit(light_job(8, count))).rounds
        times = [datetime.fromisoformat(line["time"]).timestamp() for line in lines]
        return {"s": between(times), "MiB": peak(cluster)}


def replicas(count: int) -> Costs:
    """A step of them all, in meshes of 500, as a job's mesh has at most 512."""
    return quorum_step("ours", "mesh", count, f"--meshes={count // 500}")


def one_mesh(count: int) -> Costs:
    return quorum_step("ours", "mesh", count)


def model(mib: int) -> Costs:
    """A round of one real worker."""
    return our_round([4096] * (mib // 64 + 1), rounds=3, workers=1)


def queue(count: int) -> Costs:
    """Working off that many jobs of one round, on one light worker."""
    with scratch() as cluster:
        cluster.start_coordinator()
        job = cluster.write(light_job(1, 1))
        last = [cluster.cli("submit", job).stdout.strip() for _ in range(count)][-1]
        start = time.monotonic()
        cluster.start("workers", LOAD, "workers", cluster.address, "1")
        cluster.cli("wait", last)
        costs = {"s": time.monotonic() - start, "MiB": peak(cluster)}
        if {job["state"] for job in json.loads(cluster.cli("list", "--json").stdout)["jobs"]} != {
            "succeeded"
        }:
            raise AssertionError("a job has not succeeded")
        return costs


def submissions(count: int) -> Costs:
    """Queuing that many jobs, while a worker that none of them can use is free."""
    with scratch() as cluster, Client(cluster.address) as client:
        cluster.start_coordinator()
        cluster.start("workers", LOAD, "workers", cluster.address, "1")
        until(cluster.workers, "the worker")
        job = light_job(1, 1) | {"workers": {"count": 1, "labels": {"rack": "absent"}}}
        start = time.monotonic()
        for _ in range(count):
            client.submit(job)
        return {"s": time.monotonic() - start, "MiB": peak(cluster)}


AXES: dict[str, tuple[int, Callable[[int], Costs]]] = {
    "workers": (100, workers),
    "replicas": (1000, replicas),
    "mesh": (100, one_mesh),
    "model": (256, model),
    "queue": (100, queue),
    "submissions": (999, submissions),
}


def medians(runs: tuple[Costs, ...]) -> Costs:
    return {unit: statistics.median(costs[unit] for costs in runs) for unit in runs[0]}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("axes", nargs="*", choices=AXES, help="by default, all")
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    for name in options.axes or AXES:
        size, measure = AXES[name]
        pairs = [(measure(size), measure(10 * size)) for _ in range(options.repeats)]
        small, large = (medians(runs) for runs in zip(*pairs, strict=True))
        cells = [f"{small[u]:.3g}, {large[u]:.3g} {u} ({large[u] / small[u]:.1f}x)" for u in small]
        print(f"| {name}: {size:,} and {10 * size:,} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
