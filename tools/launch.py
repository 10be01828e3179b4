"""The ranks of `worker launch`, started on this machine as torchrun would start them."""

import json
from collections.abc import Callable
from pathlib import Path

from tools.cluster import Cluster, Json, Results
from tools.processes import BIN, Process, free_port


class Launch:
    """`cluster` lends its folder and its environment, and ends whatever is left."""

    def __init__(
        self,
        cluster: Cluster,
        job: Json | Path,
        ranks: int,
        *flags: str,
        out: Path | None = None,
        variables: Callable[[int], list[str]] = lambda _rank: [],
    ) -> None:
        """`variables` gives a rank's own NAME=VALUE entries."""
        self.out = out or cluster.fresh_path("out")
        self.profile = cluster.fresh_path("profile")
        path = job if isinstance(job, Path) else cluster.write(job)
        command = [str(BIN / "worker"), "launch", str(path), f"--out={self.out}", *flags]
        shared = [
            f"WORLD_SIZE={ranks}",
            f"LOCAL_WORLD_SIZE={ranks}",
            f"REGATTA_PROFILE={self.profile}",
        ]
        shared += ["MASTER_ADDR=127.0.0.1", f"MASTER_PORT={free_port()}"]
        self.ranks: list[Process] = [
            cluster.start(
                f"{self.profile.name}-{rank}",
                "env",
                f"RANK={rank}",
                f"LOCAL_RANK={rank}",
                *shared,
                *variables(rank),
                *command,
            )
            for rank in range(ranks)
        ]

    def end(self, code: int, seconds: float = 300) -> str:
        """Waits for every rank to exit with `code`, and gives what they wrote."""
        codes = [rank.wait(seconds) for rank in self.ranks]
        output = "".join(rank.output() for rank in self.ranks)
        if set(codes) != {code}:
            raise AssertionError(f"the ranks exited with {codes}:\n{output}")
        return output

    def finish(self, seconds: float = 300) -> Results:
        self.end(0, seconds)
        return Results(self.out)

    def profiles(self) -> list[Json]:
        paths = [self.profile / f"rank-{rank}.json" for rank in range(len(self.ranks))]
        return [json.loads(path.read_text()) for path in paths]

    def memory(self) -> list[int]:
        """Each rank's peak, in bytes above its idle process."""
        return [p["peak_memory_bytes"] - p["idle_memory_bytes"] for p in self.profiles()]
