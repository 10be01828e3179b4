"""Runs clang-tidy on each unit of a build, unless nothing it reads has changed.

tidy.py BUILD [FOLDER] checks only the sources in FOLDER itself, and none below it.
"""

import functools
import hashlib
import json
import os
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
# Outside the checkout, as ccache's is, so that a fresh clone can use it.
CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "regatta/tidy"


def output_of(*command: str | Path) -> str:
    return subprocess.run(command, check=True, capture_output=True, text=True).stdout


@functools.cache
def digest(path: Path) -> bytes:
    return hashlib.sha256(path.read_bytes()).digest()


def sources(entry: dict[str, str]) -> list[Path]:
    """The unit's own file, or for a unity build the files of one folder that CMake has joined in
    it."""
    unit = Path(entry["file"])
    if unit.parent.name != "Unity":
        return [unit]
    names = re.findall(r'^#include "(.+)"', unit.read_text(), re.MULTILINE)
    # CMake names a generated source from the unit, and any other from the root.
    return [(unit.parent / name).resolve() if name[0] == "." else ROOT / name for name in names]


def fingerprint(build: Path, entry: dict[str, str]) -> str:
    """A digest of the file, all that it includes, its flags, the checks and the tool."""
    target = os.path.relpath(build / entry["output"], build)
    included = output_of("ninja", "-C", build, "-t", "deps", target).splitlines()[1:]
    paths = [build / line.strip() for line in included if line.strip()]
    if not paths:
        raise SystemExit(f"{target} has not been built")
    settings = entry["command"].replace(str(ROOT), "") + output_of("clang-tidy", "--version")
    parts = [
        settings.encode(),
        *map(digest, [ROOT / ".clang-tidy", ROOT / "tests/.clang-tidy", *paths]),
    ]
    return hashlib.sha256(b"".join(parts)).hexdigest()


def check(build: Path, entry: dict[str, str]) -> bool:
    passed = CACHE / fingerprint(build, entry)
    if passed.exists():
        return True
    # Clang must see the environment's headers, which its GCC finds without being told.
    prefix = Path(next(word for word in entry["command"].split() if word.endswith("/g++"))).parents[
        1
    ]
    triple = "x86_64-conda-linux-gnu"
    flags = [
        f"--target={triple}",
        f"--gcc-toolchain={prefix}",
        f"--sysroot={prefix}/{triple}/sysroot",
    ]
    flags += [f"-isystem{prefix}/include", "-Wthread-safety"]
    command = ["clang-tidy", "--quiet", f"-p={build}", *(f"--extra-arg={flag}" for flag in flags)]
    # A joined unit is in the build folder, where clang-tidy would not find the tests' settings.
    if sources(entry)[0].is_relative_to(ROOT / "tests"):
        command.append(f"--config-file={ROOT}/tests/.clang-tidy")
    done = subprocess.run([*command, entry["file"]], capture_output=True, text=True, check=False)
    if done.returncode == 0:
        passed.touch()
    else:
        print(done.stdout or done.stderr, flush=True)
    return done.returncode == 0


def main() -> int:
    build = Path(sys.argv[1]).resolve()
    entries = json.loads((build / "compile_commands.json").read_text())
    folder = ROOT.joinpath(*sys.argv[2:])

    def is_wanted(path: Path) -> bool:
        if folder != ROOT:
            return path.parent == folder
        return path.is_relative_to(ROOT) and not path.is_relative_to(build)

    ours = [entry for entry in entries if all(is_wanted(path) for path in sources(entry))]
    CACHE.mkdir(parents=True, exist_ok=True)
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        clean = list(pool.map(functools.partial(check, build), ours))
    print(f"clang-tidy: {sum(clean)} of {len(clean)} units are clean")
    return 0 if clean and all(clean) else 1


if __name__ == "__main__":
    sys.exit(main())
