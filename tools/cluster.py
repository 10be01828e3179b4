"""A Regatta cluster of real processes, driven through its command line."""

import json
import os
import signal
import subprocess
import urllib.request
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Self

from regatta import Client, as_dict
from tools.network import Network
from tools.processes import BIN, Process, free_port, until

Json = dict[str, Any]
USER_CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "regatta"


def network_namespace() -> str:
    """The network namespace of the calling thread."""
    return os.readlink("/proc/thread-self/ns/net")


FIRST_NAMESPACE = network_namespace()


class Cluster:
    """The processes run on loopback, or each on its own host of `network`."""

    def __init__(self, folder: Path, network: Network | None = None, offline: bool = True) -> None:
        """While `offline`, builtin data has an empty cache and can reach no server."""
        self.folder = folder
        self.network = network
        self.state = folder / "state"
        self.processes: dict[str, Process] = {}
        self.address = f"{self.host('coordinator')}:{free_port()}"
        self.lighthouse_address = ""
        self.count = 0
        folder.mkdir(parents=True, exist_ok=True)
        self.env = {k: v for k, v in os.environ.items() if not k.startswith("REGATTA_")} | {
            "XDG_STATE_HOME": str(folder / "xdg"),
            "REGATTA_COORDINATOR": self.address,
        }
        if device := os.environ.get("REGATTA_DEVICE"):
            self.env["REGATTA_DEVICE"] = device
        if offline:
            self.env["REGATTA_CACHE_DIR"] = str(folder / "cache")
            self.env["REGATTA_DATA_MIRROR"] = f"file://{folder}/no-mirror"
            if device:
                # Share the user's cached results of the GPU check, or each cluster would check the
                # GPU again.
                verdicts = USER_CACHE / "gpus"
                verdicts.mkdir(parents=True, exist_ok=True)
                (folder / "cache").mkdir(exist_ok=True)
                (folder / "cache/gpus").symlink_to(verdicts)
        elif mirror := os.environ.get("REGATTA_DATA_MIRROR"):
            self.env["REGATTA_DATA_MIRROR"] = mirror

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        # An orderly exit lets the sanitizers look for leaks. The second signal skips the drain.
        for number in (signal.SIGCONT, signal.SIGTERM, signal.SIGINT):
            for process in self.processes.values():
                process.signal(number)
        hung = []
        for name, process in self.processes.items():
            try:
                process.wait(20)
            except subprocess.TimeoutExpired:
                process.kill()
                hung.append(f"{name} did not stop. Its log ends:\n{process.output()[-4000:]}")
        if hung:
            # pytest keeps no folder of a test that fails only here.
            raise AssertionError("\n".join(hung))
        for process in self.processes.values():
            check_for_crash(process.log.read_text(errors="replace"))

    def host(self, name: str) -> str:
        return self.network.address(name) if self.network else "127.0.0.1"

    def on_host(self, name: str, command: Sequence[str | Path]) -> list[str | Path]:
        return [*(self.network.prefix(name) if self.network else []), *command]

    def start(self, name: str, *command: str | Path) -> Process:
        process = Process(self.on_host(name, command), self.folder / f"{name}.log", self.env)
        self.processes[name] = process
        return process

    def start_server(self, name: str, *arguments: str) -> Process:
        process = self.start(
            name, BIN / name, *arguments, *(["--insecure"] if self.network else [])
        )
        process.addresses()
        return process

    def start_lighthouse(self, *flags: str) -> Process:
        self.lighthouse_address = f"{self.host('lighthouse')}:{free_port()}"
        return self.start_server("lighthouse", f"--listen={self.lighthouse_address}", *flags)

    def start_coordinator(self, *flags: str) -> Process:
        if self.lighthouse_address:
            flags = (*flags, f"--lighthouse={self.lighthouse_address}")
        return self.start_server(
            "coordinator", "serve", f"--listen={self.address}", f"--state-dir={self.state}", *flags
        )

    def start_worker(self, name: str, *flags: str, data: Path | None = None) -> Process:
        # On a machine with GPUs, the workers take them in turn.
        flags = (f"--local-rank={len(self.processes)}", *flags)
        command = [f"--id={name}", "--threads=1", f"--data-dir={data or self.folder}", *flags]
        return self.start(
            name, BIN / "worker", *command, *(["--open-mesh"] if self.network else [])
        )

    def start_workers(self, count: int, *flags: str, data: Path | None = None) -> list[Process]:
        workers = [self.start_worker(f"w{i}", *flags, data=data) for i in range(count)]
        for worker in workers:
            worker.expect("alive")
        return workers

    def cli(self, *arguments: str | Path, code: int | None = 0) -> subprocess.CompletedProcess[str]:
        command = self.on_host("coordinator", [BIN / "coordinator", *arguments])
        done = subprocess.run(
            command, capture_output=True, text=True, env=self.env, timeout=600, check=False
        )
        check_for_crash(done.stderr)
        if code is not None and done.returncode != code:
            raise AssertionError(f"{arguments} exited with {done.returncode}:\n{done.stderr}")
        return done

    def fresh_path(self, name: str) -> Path:
        self.count += 1
        return self.folder / f"{self.count}-{name}"

    def write(self, job: Json) -> Path:
        path = self.fresh_path("job.json")
        path.write_text(json.dumps(job))
        return path

    def submit(self, job: Json) -> str:
        return self.cli("submit", self.write(job)).stdout.strip()

    def status(self, job_id: str) -> Json:
        return dict(json.loads(self.cli("status", job_id, "--json").stdout))

    def workers(self) -> dict[str, Json]:
        return {w["id"]: w for w in json.loads(self.cli("workers", "--json").stdout)["workers"]}

    def events(self, job_id: str, kind: str) -> list[Json]:
        entries = map(json.loads, self.cli("events", job_id, "--json").stdout.splitlines())
        return [entry for entry in entries if entry["kind"] == kind]

    @contextmanager
    def status_reader(self) -> Iterator[Callable[[str], Json]]:
        """Gives a function like `status` that uses one connection, since each start of the command
        line costs 30 ms of a core."""
        if self.on_host("coordinator", []) or network_namespace() != FIRST_NAMESPACE:
            # The coordinator is in another network namespace than gRPC's threads.
            yield self.status
            return
        address, credentials = self.env["REGATTA_COORDINATOR"], self.env.get("REGATTA_CREDENTIALS")
        with Client(address, credentials=credentials) as client:
            yield lambda job_id: as_dict(client.status(job_id))

    def until(self, job_id: str, holds: Callable[[Json], object], seconds: float = 90) -> Json:
        """The job's first status of which `holds` is true."""
        seen: Json = {}

        def check() -> Json | None:
            seen.update(status(job_id))
            if holds(seen):
                return seen
            if seen["state"] in ("succeeded", "failed", "cancelled"):
                raise AssertionError(f"the job ended first: {seen}")
            return None

        try:
            with self.status_reader() as status:
                return until(check, "the job", seconds)
        except TimeoutError as error:
            raise TimeoutError(f"{error}, which stands at {seen}") from None

    def reach(self, job_id: str, round_number: int) -> Json:
        return self.until(job_id, lambda status: status["round"] >= round_number)

    def download(self, job_id: str, *flags: str) -> "Results":
        out = self.fresh_path("out")
        self.cli("download", job_id, "--out", out, *flags)
        return Results(out)

    def finish(self, job_id: str, seconds: float = 180) -> "Results":
        self.until(job_id, lambda status: status["state"] == "succeeded", seconds)
        return self.download(job_id)

    def train(self, job: Json, seconds: float = 180) -> "Results":
        return self.finish(self.submit(job), seconds)

    def scrape(self, name: str, path: str = "/metrics") -> str:
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with direct.open(f"http://{self.processes[name].addresses()[1]}{path}", timeout=10) as page:
            return str(page.read().decode())


class Results:
    """A folder that `run`, `download` or `launch` wrote."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.summary: Json = json.loads((folder / "summary.json").read_text())
        lines = (folder / "metrics.jsonl").read_text().splitlines()
        self.rounds: list[Json] = [json.loads(line) for line in lines]

    def model_bytes(self) -> bytes:
        return (self.folder / "model.safetensors").read_bytes()

    def check_stream(self) -> int:
        """For jobs whose workers share one stream: no position was trained on twice, and none was
        passed over unless a worker was lost in the last two lines. Gives how many were trained."""
        rounds = [line["round"] for line in self.rounds]
        if rounds != sorted(set(rounds)) or rounds[-1] != self.summary["round"]:
            raise AssertionError("a round is missing or repeated")
        spans = []
        for line in self.rounds:
            ranges = line["ranges"] or [r for update in line["updates"] for r in update["ranges"]]
            if sum(r["end"] - r["begin"] for r in ranges) != line["samples"]:
                raise AssertionError(f"other samples were trained than were dealt in {line}")
            spans.append([(r["begin"], r["end"]) for r in ranges])
        settled = max((end for line in spans[:-2] for _, end in line), default=0)
        reached = 0
        for begin, end in sorted(span for line in spans for span in line):
            if begin < reached or reached < min(begin, settled):
                raise AssertionError(f"position {min(begin, reached)} is missing or repeated")
            reached = end
        total = sum(line["samples"] for line in self.rounds)
        if total != self.summary["samples"]:
            raise AssertionError(f"{self.summary['samples']} samples are counted, not {total}")
        return int(total)

    def check_ledger(self, per_round: int) -> None:
        """Every round is there once, and trained each of its samples once."""
        if [line["round"] for line in self.rounds] != list(range(1, self.summary["round"] + 1)):
            raise AssertionError("a round is missing or repeated")
        if self.summary["samples"] != per_round * len(self.rounds):
            raise AssertionError(f"{self.summary['samples']} samples are counted")
        for index, line in enumerate(self.rounds):
            updates = line["updates"]
            spans = sorted((r["begin"], r["end"]) for update in updates for r in update["ranges"])
            if spans:
                edges = [index * per_round, *(end for _, end in spans)]
                once = edges == [*(begin for begin, _ in spans), (index + 1) * per_round]
            else:
                once = [update["shard"] for update in updates] == list(range(len(updates)))
            if not once or sum(update["samples"] for update in updates) != per_round:
                raise AssertionError(f"a sample is missing or repeated in {line}")


def check_for_crash(log: str) -> None:
    for sign in ("Sanitizer", "runtime error:", "terminate called", "Check failed"):
        if sign in log:
            raise AssertionError(log[max(0, log.index(sign) - 200) :][:8000])
