"""Finds the programs `coordinator`, `worker` and `lighthouse`."""

import os
import platform
import sys
from collections.abc import Iterator
from pathlib import Path

_PACKAGE = Path(__file__).resolve().parent
# The full wheel has bin/, libexec/ and lib/ here. The pure one has no such folder.
BUNDLE = _PACKAGE / "_native"


def _folders() -> Iterator[Path]:
    yield BUNDLE / "bin"
    if build := os.environ.get("REGATTA_BUILD"):
        yield Path(build, "bin")
    elif _PACKAGE.parts[-4:-1] == ("clients", "python", "src"):
        yield _PACKAGE.parents[3] / "build/bin"
    # An empty entry would mean the working directory.
    yield from (Path(folder) for folder in os.get_exec_path() if folder)


def _is_program(path: Path) -> bool:
    """Scripts do not count: a console script of this package would come back here."""
    try:
        if not path.is_file() or not os.access(path, os.X_OK):
            return False
        with path.open("rb") as file:
            return file.read(4) == b"\x7fELF"
    except OSError:
        return False


def _remedy() -> str:
    if sys.platform == "linux" and platform.machine() == "x86_64":
        return (
            "Install the full wheel of regatta-train, which `pip install .` builds at the "
            "repository's root, or put the folder with the programs on PATH."
        )
    return (
        "The full wheel of regatta-train has it, but only for Linux on x86-64, and this is "
        f"{platform.system()} on {platform.machine()}. On macOS or ARM, train in a linux/amd64 "
        "container or on another machine. regatta.Client works here as it is."
    )


def find(name: str) -> Path:
    """Looks in this package's wheel, in $REGATTA_BUILD or the checkout's build, and on PATH."""
    for folder in _folders():
        if _is_program(folder / name):
            return (folder / name).absolute()
    # Imported only now, as it loads Protobuf, and the console scripts have to start quickly.
    from regatta._errors import RegattaError

    raise RegattaError(
        f"the program `{name}` is not in this package, in a build, or on PATH. {_remedy()}"
    )
