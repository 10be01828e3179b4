"""Real processes that a test or benchmark owns, and bounded waits for them."""

import os
import random
import re
import signal
import socket
import subprocess
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
BUILD = Path(os.environ.get("REGATTA_BUILD", ROOT / "build"))
BIN = BUILD / "bin"


def until[T](condition: Callable[[], T | None], what: str, seconds: float = 60) -> T:
    """The first true value of `condition`."""
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        if value := condition():
            return value
        time.sleep(0.03)
    raise TimeoutError(f"waited {seconds} s for {what}")


def free_port() -> int:
    """A free port below the kernel's ephemeral range, so that nothing takes it while its server
    restarts."""
    for port in random.SystemRandom().sample(range(15000, 29000), 100):
        with socket.socket() as probe, suppress(OSError):
            probe.bind(("127.0.0.1", port))
            return port
    raise OSError("no free port")


def children_of(pid: int) -> list[int]:
    lists = []
    # A thread, or the whole process, may end meanwhile.
    with suppress(OSError):
        for thread in Path(f"/proc/{pid}/task").iterdir():
            with suppress(OSError):
                lists.append((thread / "children").read_text())
    return [int(child) for child in " ".join(lists).split()]


def is_running(pid: int) -> bool:
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0] != "Z"
    except OSError:
        return False


def status_field(pid: int, name: str) -> int:
    """A number from /proc/PID/status, such as Threads, or VmHWM in KiB."""
    lines = Path(f"/proc/{pid}/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith(name + ":"))


class Process:
    """A program that can be killed and started again. All its runs share one log."""

    def __init__(self, command: Sequence[str | Path], log: Path, env: dict[str, str]) -> None:
        self.command = command
        self.log = log
        self.env = env
        self.start()

    def start(self) -> None:
        with self.log.open("ab") as log:
            self.log_start = log.tell()
            self.popen = subprocess.Popen(
                self.command, stdin=subprocess.DEVNULL, stdout=log, stderr=log, env=self.env
            )

    @property
    def pid(self) -> int:
        return self.popen.pid

    @property
    def running(self) -> bool:
        return self.popen.poll() is None

    def output(self) -> str:
        """What the program has written since it was last started."""
        return self.log.read_bytes()[self.log_start :].decode(errors="replace")

    def expect(self, pattern: str) -> re.Match[str]:
        return until(lambda: re.search(pattern, self.output()), f"{pattern!r} in {self.log}")

    def addresses(self) -> tuple[str, str]:
        """The addresses of the program's gRPC and HTTP ports."""
        found = self.expect(r"listening on (\S+), http on (\S+)\n")
        return found[1], found[2]

    def trainer(self) -> int | None:
        return next((pid for pid in children_of(self.pid) if is_running(pid)), None)

    def signal(self, number: signal.Signals) -> None:
        self.popen.send_signal(number)

    def freeze(self) -> None:
        self.signal(signal.SIGSTOP)

    def thaw(self) -> None:
        self.signal(signal.SIGCONT)

    def wait(self, seconds: float = 60) -> int:
        return self.popen.wait(seconds)

    def kill(self) -> None:
        self.popen.kill()
        self.wait()

    def restart(self) -> None:
        self.kill()
        self.start()
