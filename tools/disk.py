"""A small file system in memory, which can be filled. Mounting it needs root."""

import subprocess
from contextlib import suppress
from pathlib import Path
from typing import Self


class SmallDisk:
    def __init__(self, path: Path, size: int) -> None:
        self.path = path
        self.size = size

    def __enter__(self) -> Self:
        """Raises CalledProcessError if it cannot be mounted."""
        self.path.mkdir(parents=True)
        mount = ["mount", "-t", "tmpfs", "-o", f"size={self.size}", "tmpfs", str(self.path)]
        subprocess.run(mount, capture_output=True, timeout=30, check=True)
        return self

    def __exit__(self, *_: object) -> None:
        subprocess.run(["umount", "--lazy", self.path], timeout=30, check=True)

    def fill(self) -> None:
        with (self.path / "filler").open("ab", buffering=0) as filler, suppress(OSError):
            for _ in range(self.size // 4096):
                filler.write(bytes(4096))

    def free(self) -> None:
        (self.path / "filler").unlink()
