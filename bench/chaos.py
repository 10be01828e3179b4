"""Random kills, freezes and partitions of real processes, while jobs run.

It fails unless every job succeeds, every sample counts once, and every job with a fixed split ends
with the bytes of an undisturbed run. Hub and mesh jobs take turns on the same workers.
"""

import argparse
import heapq
import json
import os
import random
import signal
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from tools.cluster import Cluster, Json
from tools.network import Network, why_unavailable

WORKERS = ["w0", "w1", "w2", "w3"]
HEARTBEAT_SECONDS = 2
SAMPLES = 8000

BASE: Json = {
    "seed": 3,
    "model": {"mlp": {"hidden": [64, 32]}},
    "data": {"synthetic": {"samples": 10000, "shape": [48]}},
    "optimizer": {"adamw": {"lr": 0.002}},
    "batch_size": 16,
    "workers": {"count": 3, "min": 2},
}
FEDAVG = {"rounds": 12, "local_epochs": 2, "outer_optimizer": {"sgd": {"momentum": 0.5}}}
DILOCO = {"rounds": 40, "sync_every": 60}
OFTEN: Json = {"checkpoint": {"interval": "1s"}}
JOBS: dict[str, Json] = {
    "strided": BASE | {"strategy": {"fedavg": FEDAVG}},
    "single": BASE | {"strategy": {"single": {"epochs": 16}}, "workers": {"count": 1}},
    "balanced": BASE
    | {"strategy": {"fedavg": FEDAVG}, "data": BASE["data"] | {"partition": {"balanced": {}}}},
}
JOBS |= {
    # With all its workers at every step, a ddp or fsdp job has a fixed split too.
    "ddp": BASE | OFTEN | {"strategy": {"ddp": {"epochs": 3}}, "workers": {"count": 2, "min": 2}},
    "fsdp": BASE | OFTEN | {"strategy": {"fsdp": {"epochs": 1}}, "workers": {"count": 2, "min": 2}},
    "ddp-elastic": BASE | OFTEN | {"strategy": {"ddp": {"epochs": 4}}},
    "diloco-hub": BASE | {"strategy": {"diloco": DILOCO | {"transport": "hub"}}},
    "diloco": BASE | OFTEN | {"strategy": {"diloco": DILOCO}, "compression": "int8"},
}
FIXED_SPLIT = ["strided", "single", "ddp", "fsdp"]
PER_ROUND = {"strided": 2 * SAMPLES, "single": SAMPLES, "balanced": 2 * SAMPLES}

Undo = Callable[[], None]


@dataclass
class Report:
    faults: Counter[str] = field(default_factory=Counter)
    jobs: int = 0
    rounds: int = 0
    heals: int = 0
    same_bytes: int = 0


class Storm:
    """Faults overlap, but each host has one at a time."""

    def __init__(self, cluster: Cluster, network: Network, seed: int) -> None:
        self.cluster = cluster
        self.network = network
        self.random = random.Random(seed)
        self.ongoing: list[tuple[float, str, Undo]] = []

    def strike(self) -> str | None:
        """Gives the fault's name, if there was a target for it."""
        target = self.random.choice(["coordinator", "lighthouse", "worker", "worker", "trainer"])
        host = self.random.choice(WORKERS) if target in ("worker", "trainer") else target
        if host in [busy for _, busy, _ in self.ongoing]:
            return None
        action = self.random.choice(["kill", "kill", "freeze", "freeze", "cut"])
        undo = (
            self._strike_trainer(host, action)
            if target == "trainer"
            else self._strike(host, action)
        )
        if undo is None:
            return None
        # About half of the freezes and cuts outlast the heartbeat timeout.
        seconds = self.random.uniform(0, 1 if action == "kill" else 2 * HEARTBEAT_SECONDS)
        heapq.heappush(self.ongoing, (time.monotonic() + seconds, host, undo))
        return f"{action} {target}"

    def _strike(self, host: str, action: str) -> Undo:
        process = self.cluster.processes[host]
        if not process.running:
            raise AssertionError(f"{host} ended by itself:\n{process.output()[-2000:]}")
        if action == "kill":
            process.kill()
            return process.start
        if action == "freeze":
            process.freeze()
            return process.thaw
        others = ["coordinator", "lighthouse", self.random.choice(WORKERS)]
        other = self.random.choice([None, *(name for name in others if name != host)])
        self.network.cut(host, other)
        return lambda: self.network.mend(host, other)

    def _strike_trainer(self, host: str, action: str) -> Undo | None:
        worker = self.cluster.processes[host]
        pid = worker.trainer()
        if pid is None or action == "cut":
            return None

        def send(number: signal.Signals) -> None:
            with suppress(ProcessLookupError):
                if worker.trainer() == pid:
                    os.kill(pid, number)

        send(signal.SIGKILL if action == "kill" else signal.SIGSTOP)
        return lambda: send(signal.SIGCONT)

    def calm_for(self, seconds: float) -> None:
        """Ends the faults whose time comes meanwhile."""
        end = time.monotonic() + seconds
        while self.ongoing and self.ongoing[0][0] < end:
            due, _, undo = heapq.heappop(self.ongoing)
            time.sleep(max(0, due - time.monotonic()))
            undo()
        time.sleep(max(0, end - time.monotonic()))

    def spares(self, host: str) -> bool:
        return all(busy != host for _, busy, _ in self.ongoing)


def keep_busy(cluster: Cluster, submitted: dict[str, str]) -> None:
    """Has one job of each kind queued or running."""
    jobs = json.loads(cluster.cli("list", "--json").stdout)["jobs"]
    active = {job["name"] for job in jobs if job["state"] in ("queued", "running")}
    # A mesh job goes first, so that even a short run strikes one.
    for name, job in reversed(JOBS.items()):
        if name not in active:
            submitted[cluster.submit(job | {"name": name})] = name


def run(folder: Path, network: Network, faults: int, seed: int) -> Report:
    """`faults` counts the kills and freezes. Partitions come on top."""
    report = Report()
    with Cluster(folder, network) as cluster:
        cluster.start_lighthouse(f"--heartbeat-timeout={HEARTBEAT_SECONDS}s")
        cluster.start_coordinator()
        cluster.start_workers(len(WORKERS), "--duty-cycle=0.3")
        calm = {name: cluster.submit(JOBS[name]) for name in FIXED_SPLIT}
        expected = {name: cluster.finish(job_id).model_bytes() for name, job_id in calm.items()}

        storm = Storm(cluster, network, seed)
        submitted: dict[str, str] = {}
        for _ in range(20 * faults):
            if sum(n for name, n in report.faults.items() if not name.startswith("cut")) == faults:
                break
            if storm.spares("coordinator"):
                keep_busy(cluster, submitted)
            if fault := storm.strike():
                report.faults[fault] += 1
                storm.calm_for(storm.random.uniform(0, 2))
            else:
                storm.calm_for(0.05)
        storm.calm_for(2 * HEARTBEAT_SECONDS)

        for job_id, name in submitted.items():
            results = cluster.finish(job_id)
            if name in PER_ROUND:
                results.check_ledger(PER_ROUND[name])
            else:
                results.check_stream()
            report.jobs += 1
            report.rounds += results.summary["round"]
            report.heals += cluster.cli("logs", job_id).stdout.count("healed at round")
            if name in expected:
                if results.model_bytes() != expected[name]:
                    raise AssertionError(f"{job_id} differs from an undisturbed run")
                report.same_bytes += 1
    return report


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--faults", type=int, default=200)
    parser.add_argument("--seed", type=int, default=1)
    arguments = parser.parse_args()
    if reason := why_unavailable():
        raise SystemExit(reason)
    folder = Path(tempfile.mkdtemp(prefix="regatta-chaos-"))
    print(f"Logs and state are in {folder}", flush=True)
    with Network() as network:
        report = run(folder, network, arguments.faults, arguments.seed)
    for name, count in sorted(report.faults.items()):
        print(f"{count:5} {name}")
    print(f"All {report.jobs} jobs succeeded, and {report.rounds} rounds count each sample once.")
    print(f"Replicas healed from a peer {report.heals} times.")
    print(f"All {report.same_bytes} with a fixed split have the bytes of an undisturbed run.")


if __name__ == "__main__":
    main()
