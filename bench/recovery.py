"""What a killed or frozen peer costs the survivors of a mesh: the longest gap between two commits.

Three workers train a 17 MB model, so that most of a step is spent in the all-reduce. One is struck,
with its trainer, while the lighthouse's commit counter is read every few milliseconds.
"""

import argparse
import os
import random
import re
import signal
import statistics
import time

from bench.common import fresh_cluster
from tools.cluster import Cluster, Json
from tools.processes import Process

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


def strike(commits: Commits, victim: Process, number: signal.Signals) -> tuple[float, list[float]]:
    """Gives the usual gap, and the first few after the blow."""
    trainer = victim.trainer()
    if trainer is None:
        raise AssertionError("the victim has no trainer")
    usual = statistics.median(commits.gaps(12)[1:])
    time.sleep(random.uniform(0, usual))
    os.kill(trainer, number)
    victim.signal(number)
    after = commits.gaps(5)
    victim.restart()
    victim.expect("healed at round")
    return usual, after


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=5)
    repeats = parser.parse_args().repeats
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


if __name__ == "__main__":
    main()
