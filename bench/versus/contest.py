"""One piece of work, done in turn by each side."""

import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from tools.cluster import Cluster, Json
from tools.processes import BUILD, ROOT, Process

OURS = "Regatta"
LOAD = BUILD / "bench/load"

# By unit. Less is better.
Costs = dict[str, float]


@dataclass
class Contest:
    work: str
    sides: dict[str, Callable[[], Costs]]
    # (peer, unit, the least ratio of its cost to ours, our side)
    targets: list[tuple[str, str, float, str]]
    # Figures that show the work to be the same, with the share by which a run may differ from ours.
    tolerances: dict[str, float] = field(default_factory=dict)
    # By unit: another of our figures that is a part of that cost, and is shown beside it.
    parts: dict[str, str] = field(default_factory=dict)

    def check_work(self, runs: dict[str, list[Costs]]) -> None:
        for name, tolerance in self.tolerances.items():
            seen = {side: [costs[name] for costs in runs[side]] for side in runs}
            ours = seen[OURS][0]
            values = (value for values in seen.values() for value in values)
            if not all(abs(value - ours) <= tolerance * ours for value in values):
                raise AssertionError(f"{self.work}: the sides differ in their {name}: {seen}")

    def run(self, repeats: int) -> list[Json]:
        runs: dict[str, list[Costs]] = {name: [] for name in self.sides}
        for _ in range(repeats):
            for name, measure in self.sides.items():
                runs[name].append(measure())
            self.check_work(runs)

        def spread(side: str, unit: str) -> Json:
            values = [costs[unit] for costs in runs[side]]
            return {"median": statistics.median(values), "min": min(values), "max": max(values)}

        def part(side: str, unit: str) -> Json:
            return {"name": self.parts[unit]} | spread(side, self.parts[unit])

        return [
            {
                "work": self.work if side == OURS else f"{self.work}, {side}",
                "peer": peer,
                "unit": unit,
                "ours": spread(side, unit),
                "theirs": spread(peer, unit),
                "ratio": spread(peer, unit)["median"] / spread(side, unit)["median"],
                "target": target,
            }
            | ({"part": part(side, unit)} if unit in self.parts else {})
            for peer, unit, target, side in self.targets
        ]


def install(python: Path, requirement: str) -> None:
    """Into the virtual environment of `python`, which also sees this interpreter's PyTorch."""
    if not python.exists():
        subprocess.run(
            [sys.executable, "-m", "venv", "--system-site-packages", python.parents[1]], check=True
        )
    subprocess.run(
        [python, "-m", "pip", "install", "-q", "--no-warn-conflicts", requirement], check=True
    )


@contextmanager
def scratch() -> Iterator[Cluster]:
    """With nothing running. Whatever is started in it ends with it, and has one thread."""
    with tempfile.TemporaryDirectory() as folder, Cluster(Path(folder), offline=False) as cluster:
        cluster.env |= {
            "PYTHONPATH": str(ROOT),
            "OMP_NUM_THREADS": "1",
            "GLOO_SOCKET_IFNAME": "lo",
            "FLWR_TELEMETRY_ENABLED": "0",
            "FLWR_DISABLE_UPDATE_CHECK": "1",
            "FLWR_HOME": folder,
            "TORCHFT_USE_OTEL": "false",
            "no_proxy": "localhost,127.0.0.1",
        }
        yield cluster


def script(cluster: Cluster, name: str, *arguments: object, python: Path | None = None) -> Process:
    """Starts a module of bench/versus/scripts."""
    command = [python or sys.executable, "-m", f"bench.versus.scripts.{name}", *map(str, arguments)]
    return cluster.start(cluster.fresh_path(name).name, *command)


def figures(process: Process, mark: str) -> list[float]:
    """From its lines of "MARK NUMBER", or for a worker from those of its script."""
    lines = [line.rpartition("] trainer: ")[2] for line in process.output().splitlines()]
    return [float(line.split()[1]) for line in lines if line.startswith(mark + " ")]


def finish(process: Process) -> Process:
    if process.wait(1800) != 0:
        raise AssertionError(process.output()[-3000:])
    return process


def load(*arguments: object) -> float:
    return float(subprocess.check_output([LOAD, *map(str, arguments)], timeout=1800))
