"""Random kills, freezes, partitions, full disks and restored backups, while real jobs run.

It fails unless every job succeeds, every sample counts once, and every job with a fixed split ends
with the bytes of an undisturbed run. Hub, mesh and masked jobs take turns on the same workers.

The last quarter of the faults falls on a user's script, under one strategy after another. A script
takes seconds to start, and three failures in a row end its job by design. So those faults come in
pairs, and the job must commit a round between one pair and the next.
"""

import argparse
import heapq
import json
import os
import random
import shutil
import signal
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from bench.common import SCRIPT_FLAGS, lend_script, script_of
from tools.cluster import Cluster, Json, Results
from tools.disk import SmallDisk
from tools.network import Network, why_unavailable
from tools.processes import ROOT, Process

WORKERS = ["w0", "w1", "w2", "w3"]
HEARTBEAT_SECONDS = 2
SAMPLES = 8000
SCRIPT_SAMPLES = 2000
DUTY_CYCLE = "--duty-cycle=0.3"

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
MASKED = BASE | {
    "data": BASE["data"] | {"partition": {"local": {}}},
    "strategy": {"fedavg": {"rounds": 12}},
    "privacy": {"secure_aggregation": {}},
}
JOBS |= {
    "masked": MASKED | {"workers": {"count": 3}},
    # Any one of its sites may drop out of a sum.
    "masked-elastic": MASKED | {"workers": {"count": 4, "min": 3}},
}

# It has loader processes, BatchNorm, dropout, a scheduler and a pooled evaluation.
SCRIPT = ROOT / "examples/script/train.py"
SCRIPT_BASE: Json = {
    "seed": 3,
    "model": {"script": {"path": SCRIPT.name, "config": {"samples": SCRIPT_SAMPLES}}},
    "batch_size": 16,
    "workers": {"count": 3, "min": 2},
}
SCRIPT_JOBS: dict[str, Json] = {
    "script-ddp": SCRIPT_BASE
    | OFTEN
    | {"strategy": {"ddp": {"epochs": 12}}, "data": {"partition": {"balanced": {}}}},
    "script-fsdp": SCRIPT_BASE
    | OFTEN
    | {"strategy": {"fsdp": {"epochs": 4}}, "workers": {"count": 2, "min": 2}},
    "script-diloco": SCRIPT_BASE
    | OFTEN
    | {"strategy": {"diloco": {"rounds": 30, "sync_every": 30}}},
    "script-fedavg": SCRIPT_BASE | {"strategy": {"fedavg": {"rounds": 20}}},
}

FIXED_SPLIT = ["strided", "single", "ddp", "fsdp", "masked", "script-fsdp", "script-fedavg"]
PER_ROUND = {
    "strided": 2 * SAMPLES,
    "single": SAMPLES,
    "balanced": 2 * SAMPLES,
    "script-fedavg": SCRIPT_SAMPLES,
}

# The disk is that of the coordinator's state folder.
TARGETS = ["coordinator", "lighthouse", "disk", "worker", "worker", "trainer"]
SCRIPT_TARGETS = ["coordinator", "lighthouse", "disk", "worker", "host", *["script"] * 5]
HOSTS = {"coordinator": "coordinator", "disk": "coordinator", "lighthouse": "lighthouse"}
DISK_BYTES = 256 << 20
# How to find the targets that a worker has started.
OFFSPRING: dict[str, Callable[[Process], int | None]] = {
    "trainer": Process.trainer,
    "host": Process.trainer,
    "script": script_of,
}

Undo = Callable[[], None]


@dataclass
class Report:
    faults: Counter[str] = field(default_factory=Counter)
    jobs: int = 0
    rounds: int = 0
    heals: int = 0
    same_bytes: int = 0

    @property
    def total(self) -> int:
        return self.faults.total()


class Storm:
    """Faults overlap, but each host has one at a time."""

    def __init__(self, cluster: Cluster, network: Network, disk: SmallDisk, seed: int) -> None:
        self.cluster = cluster
        self.disk = disk
        self.network = network
        self.random = random.Random(seed)
        self.ongoing: list[tuple[float, str, Undo]] = []

    def strike(self, targets: list[str]) -> str | None:
        """Gives the fault's name, if there was a target for it."""
        target = self.random.choice(targets)
        host = HOSTS.get(target) or self.random.choice(WORKERS)
        if host in [busy for _, busy, _ in self.ongoing]:
            return None
        actions = ["fill", "restore"] if target == "disk" else ["kill", "freeze"] * 2 + ["cut"]
        action = self.random.choice(actions)
        undo = (
            self._strike_offspring(host, action, OFFSPRING[target])
            if target in OFFSPRING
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
            log = process.output()[-2000:]
            raise AssertionError(f"{host} ended by itself, with {process.wait()}:\n{log}")
        if action == "kill":
            process.kill()
            return process.start
        if action == "freeze":
            process.freeze()
            return process.thaw
        if action == "fill":
            self.disk.fill()
            return self.disk.free
        if action == "restore":
            return self._back_up(process)
        others = ["coordinator", "lighthouse", self.random.choice(WORKERS)]
        other = self.random.choice([None, *(name for name in others if name != host)])
        self.network.cut(host, other)
        return lambda: self.network.mend(host, other)

    def _back_up(self, coordinator: Process) -> Undo:
        """The jobs go on after the backup, until the undoing restores it."""
        state = self.cluster.state
        coordinator.kill()
        backup = shutil.copytree(state, self.cluster.fresh_path("backup"))
        coordinator.start()

        def restore() -> None:
            coordinator.kill()
            shutil.rmtree(state)
            shutil.move(backup, state)
            coordinator.start()

        return restore

    def _strike_offspring(
        self, host: str, action: str, find: Callable[[Process], int | None]
    ) -> Undo | None:
        worker = self.cluster.processes[host]
        pid = find(worker)
        if pid is None or action == "cut":
            return None

        def send(number: signal.Signals) -> None:
            with suppress(ProcessLookupError):
                if find(worker) == pid:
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

    def end_faults(self) -> None:
        while self.ongoing:
            self.calm_for(0.1)

    def spares(self, host: str) -> bool:
        return all(busy != host for _, busy, _ in self.ongoing)


def check_sums(results: Results) -> None:
    """Every round of a masked job is there once, and has each of its sites' samples once."""
    if [line["round"] for line in results.rounds] != list(range(1, results.summary["round"] + 1)):
        raise AssertionError("a round is missing or repeated")
    for line in results.rounds:
        if line["samples"] != SAMPLES * len({update["shard"] for update in line["updates"]}):
            raise AssertionError(f"a sample is missing or repeated in {line}")


class Trial:
    """Some kinds of job in a storm. Those with a fixed split first run undisturbed."""

    def __init__(self, storm: Storm, jobs: dict[str, Json], report: Report) -> None:
        self.storm, self.cluster, self.jobs, self.report = storm, storm.cluster, jobs, report
        calm = {name: self.cluster.submit(jobs[name]) for name in FIXED_SPLIT if name in jobs}
        self.expected = {name: self.cluster.finish(calm[name]).model_bytes() for name in calm}
        # The kind of each job, by its id.
        self.submitted: dict[str, str] = {}

    def keep_busy(self) -> list[Json]:
        """Has one job of each kind queued or running. Gives those that were so already."""
        jobs = json.loads(self.cluster.cli("list", "--json").stdout)["jobs"]
        # A job pauses while the disk is full.
        going = ("queued", "running", "paused")
        active = {job["name"]: job for job in jobs if job["state"] in going}
        # A mesh job goes first, so that even a short run strikes one.
        for name, job in reversed(self.jobs.items()):
            if name not in active:
                self.submitted[self.cluster.submit(job | {"name": name})] = name
        return list(active.values())

    def strike(self, faults: int, targets: list[str]) -> None:
        goal = self.report.total + faults
        while self.report.total < goal:
            if self.storm.spares("coordinator"):
                self.keep_busy()
            if fault := self.storm.strike(targets):
                self.report.faults[fault] += 1
                self.storm.calm_for(self.storm.random.uniform(0, 2))
            else:
                self.storm.calm_for(0.05)
        self.storm.end_faults()

    def await_commit(self) -> None:
        """Returns once a job that is still running has committed another round."""
        rounds: dict[str, int] = {}
        deadline = time.monotonic() + 180
        while time.monotonic() < deadline:
            for job in self.keep_busy():
                if job["round"] > rounds.get(job["id"], job["round"]):
                    return
                rounds[job["id"]] = job["round"]
            time.sleep(0.3)
        raise TimeoutError(f"no round of {self.submitted} has committed since the last fault")

    def check(self) -> None:
        for job_id, name in self.submitted.items():
            results = self.cluster.finish(job_id)
            if name in PER_ROUND:
                results.check_ledger(PER_ROUND[name])
            elif "privacy" in self.jobs[name]:
                check_sums(results)
            else:
                results.check_stream()
            self.report.jobs += 1
            self.report.rounds += results.summary["round"]
            self.report.heals += self.cluster.cli("logs", job_id).stdout.count("healed at round")
            if name in self.expected:
                if results.model_bytes() != self.expected[name]:
                    raise AssertionError(f"{job_id} differs from an undisturbed run")
                self.report.same_bytes += 1


def strike_scripts(storm: Storm, report: Report, faults: int) -> None:
    """`faults` is for each kind of job."""
    lend_script(storm.cluster, SCRIPT)
    storm.cluster.start_workers(len(WORKERS), DUTY_CYCLE, *SCRIPT_FLAGS)
    for name, job in SCRIPT_JOBS.items():
        trial = Trial(storm, {name: job}, report)
        for done in range(0, faults, 2):
            trial.await_commit()
            trial.strike(min(2, faults - done), SCRIPT_TARGETS)
        trial.check()


def strike_built_in_models(storm: Storm, report: Report, faults: int) -> None:
    """Its workers end with it, since those for scripts have other flags."""
    workers = storm.cluster.start_workers(len(WORKERS), DUTY_CYCLE)
    trial = Trial(storm, JOBS, report)
    trial.strike(faults, TARGETS)
    trial.check()
    for worker in workers:
        worker.signal(signal.SIGTERM)
        worker.wait()


def run(
    folder: Path, network: Network, faults: int, seed: int, script_share: float = 0.25
) -> Report:
    report = Report()
    per_script = int(faults * script_share) // len(SCRIPT_JOBS)
    with SmallDisk(folder / "disk", DISK_BYTES) as disk, Cluster(folder, network) as cluster:
        cluster.state = disk.path / "state"
        cluster.start_lighthouse(f"--heartbeat-timeout={HEARTBEAT_SECONDS}s")
        cluster.start_coordinator()
        storm = Storm(cluster, network, disk, seed)
        if others := faults - per_script * len(SCRIPT_JOBS):
            strike_built_in_models(storm, report, others)
        if per_script:
            strike_scripts(storm, report, per_script)
    return report


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--faults", type=int, default=200)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--script-share", type=float, default=0.25, help="of the faults")
    arguments = parser.parse_args()
    if reason := why_unavailable():
        raise SystemExit(reason)
    folder = Path(tempfile.mkdtemp(prefix="regatta-chaos-"))
    print(f"The logs are in {folder}", flush=True)
    with Network() as network:
        report = run(folder, network, arguments.faults, arguments.seed, arguments.script_share)
    for name, count in sorted(report.faults.items()):
        print(f"{count:5} {name}")
    print(f"All {report.jobs} jobs succeeded, and {report.rounds} rounds count each sample once.")
    print(f"Replicas healed from a peer {report.heals} times.")
    print(f"All {report.same_bytes} with a fixed split have the bytes of an undisturbed run.")


if __name__ == "__main__":
    main()
