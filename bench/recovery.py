"""What a killed or frozen peer costs the survivors of a mesh: the longest gap between two commits.

Three workers train a 17 MB model, so that most of a step is spent in the all-reduce. One is struck,
with its trainer, while the lighthouse's commit counter is read every few milliseconds.

With `script`, they run a transformer's script that has two loader processes, under ddp.
"""

import argparse
import os
import random
import re
import signal
import statistics
import time
from collections.abc import Callable
from contextlib import suppress

from bench.common import (
    LANGUAGE_MODEL,
    SCRIPT_FLAGS,
    fresh_cluster,
    language_model_job,
    lend_script,
    script_of,
)
from tools.cluster import Cluster, Json
from tools.processes import Process, children_of

HEARTBEAT_SECONDS = 5
BASE: Json = {
    "model": {"mlp": {"hidden": [2048, 2048]}},
    "data": {"synthetic": {"samples": 2000, "shape": [16]}},
    "optimizer": {"sgd": {}},
    "batch_size": 2,
    "workers": {"count": 3, "min": 2},
    "evaluation": {"every_rounds": 0},
}
STRATEGIES: dict[str, Json] = {
    "ddp": {"steps": 10**9},
    "diloco": {"rounds": 10**9, "sync_every": 1},
}
SCRIPT_SETUP: Json = {
    "width": 256,
    "layers": 4,
    "words": 2048,
    "tokens": 16,
    "batch_size": 4,
    "steps": 5000,
    "ranks": 3,
    "loaders": 2,
}
SCRIPT_JOB = language_model_job(SCRIPT_SETUP, {"ddp": {"steps": 10**9}}) | {
    "data": {"partition": {"balanced": {}}},
    "workers": {"count": 3, "min": 2},
}
HEALED = "healed at round"


class Commits:
    def __init__(self, cluster: Cluster) -> None:
        self.cluster = cluster
        self.count = -1
        self.last = time.monotonic()

    def gaps(self, wanted: int) -> list[float]:
        """Between the last commit that was seen and each of the next ones."""
        gaps: list[float] = []
        while len(gaps) < wanted and time.monotonic() < self.last + 60:
            page = self.cluster.scrape("coordinator")
            found = re.search(r"^regatta_mesh_commits_total\S* (\d+)", page, re.M)
            if found and int(found[1]) != self.count:
                now = time.monotonic()
                gaps.append(now - self.last)
                self.count, self.last = int(found[1]), now
            time.sleep(0.005)
        if len(gaps) < wanted:
            raise TimeoutError("the mesh has stopped")
        return gaps


def time_lost(usual: float, after: list[float]) -> float:
    """The longest step, less a usual one. Two ranks on two cores may step faster than three did."""
    return max(after) - min(usual, statistics.median(after))


def gaps_around(
    commits: Commits, pids: list[int], number: signal.Signals
) -> tuple[float, list[float]]:
    """Signals them at a random point of a step. Gives the usual gap, and the first few after."""
    usual = statistics.median(commits.gaps(12)[1:])
    time.sleep(random.uniform(0, usual))
    for pid in pids:
        # It may have ended with its parent.
        with suppress(ProcessLookupError):
            os.kill(pid, number)
    return usual, commits.gaps(5)


def strike(commits: Commits, victim: Process, number: signal.Signals) -> tuple[float, list[float]]:
    """As `gaps_around`, for a worker and its trainer, which then rejoin."""
    trainer = victim.trainer()
    if trainer is None:
        raise AssertionError("the victim has no trainer")
    blow = gaps_around(commits, [trainer, victim.pid], number)
    victim.restart()
    victim.expect(HEALED)
    return blow


def family_of(pid: int) -> list[int]:
    return [pid, *(member for child in children_of(pid) for member in family_of(child))]


# What is killed, from the ids of a worker and of its script.
VICTIMS: dict[str, Callable[[int, int], list[int]]] = {
    "a script's process": lambda _, script: [script],
    "a worker's own process": lambda worker, _: [worker],
    "a worker with all its processes": lambda worker, _: family_of(worker),
}


def kill_in_script(commits: Commits, victim: Process, what: str) -> tuple[float, float, float]:
    """Gives the usual gap, the time lost to the kill, and that lost to the victim's return."""
    script = script_of(victim)
    if script is None or len(children_of(script)) < SCRIPT_SETUP["loaders"]:
        raise AssertionError("the victim has no script with loader processes")
    pids, heals = VICTIMS[what](victim.pid, script), victim.output().count(HEALED)
    usual, after = gaps_around(commits, pids, signal.SIGKILL)
    if victim.pid in pids:
        victim.restart()
        heals = 0
    meanwhile, deadline = [], time.monotonic() + 120
    while victim.output().count(HEALED) == heals:
        if time.monotonic() > deadline:
            raise TimeoutError(f"the victim has not rejoined:\n{victim.output()[-3000:]}")
        meanwhile += commits.gaps(1)
    meanwhile += commits.gaps(5)
    return usual, time_lost(usual, after), time_lost(usual, meanwhile)


def with_script(repeats: int) -> None:
    with fresh_cluster() as cluster:
        lend_script(cluster, LANGUAGE_MODEL)
        workers = cluster.start_workers(3, *SCRIPT_FLAGS)
        job_id = cluster.submit(SCRIPT_JOB)
        cluster.until(job_id, lambda status: sum(w["samples"] > 0 for w in status["workers"]) == 3)
        commits = Commits(cluster)
        for what in VICTIMS:
            kills = [kill_in_script(commits, workers[i % 3], what) for i in range(repeats)]
            usual, lost, returns = zip(*kills, strict=True)
            print(
                f"{what} killed: a step takes {statistics.median(usual):.2f} s; the survivors lose",
                f"{statistics.median(lost):.2f} s, at worst {max(lost):.2f} s (target 1 s); its",
                f"return costs {statistics.median(returns):.2f} s, at worst {max(returns):.2f} s",
                flush=True,
            )
        cluster.cli("cancel", job_id)


def with_built_in_model(repeats: int) -> None:
    with fresh_cluster() as cluster:
        workers = cluster.start_workers(3)
        for kind, settings in STRATEGIES.items():
            job_id = cluster.submit(BASE | {"strategy": {kind: settings}})
            cluster.reach(job_id, 1)
            commits = Commits(cluster)
            for name, number, limit in (
                ("killed", signal.SIGKILL, 1),
                ("frozen", signal.SIGSTOP, HEARTBEAT_SECONDS + 1),
            ):
                blows = [strike(commits, workers[i % 3], number) for i in range(repeats)]
                usual = [gap for gap, _ in blows]
                longest = [max(after) for _, after in blows]
                print(
                    f"{kind:7}{name}: a step takes {statistics.median(usual):.2f} s; the longest",
                    f"gap is {statistics.median(longest):.2f} s, at worst {max(longest):.2f} s",
                    f"(target {limit} s)",
                    flush=True,
                )
            cluster.cli("cancel", job_id)


def main() -> None:
    measures = {"built-in": with_built_in_model, "script": with_script}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", choices=measures, help="by default, both")
    parser.add_argument("--repeats", type=int, default=5)
    options = parser.parse_args()
    for name in options.models or measures:
        measures[name](options.repeats)


if __name__ == "__main__":
    main()
