"""Runs the GoogleTest programs, a suite at a time."""

import subprocess

import pytest

from tests.cluster.gpus import REAL
from tools.processes import BUILD

# Without a GPU, they multiply in bfloat16 on the CPU.
LONG = [] if REAL else ["FusedModels", "FusedResNet"]


def suites(program, *marks):
    path = BUILD / "tests" / program
    if not path.exists():
        # Running it then fails, unless it is deselected.
        return [pytest.param(path, "*", id=program, marks=marks)]
    listing = subprocess.check_output([path, "--gtest_list_tests"], text=True, timeout=60)
    names = [line.rstrip(".") for line in listing.splitlines() if line.endswith(".")]
    return [
        pytest.param(path, name, id=name, marks=[*marks, *[pytest.mark.long] * (name in LONG)])
        for name in names
    ]


@pytest.mark.parametrize(
    ("program", "suite"),
    suites("unit_tests")
    + suites("training_tests", pytest.mark.trainer_only)
    + suites("fused_tests", pytest.mark.trainer_only),
)
def test_suite(program, suite):
    done = subprocess.run(
        [program, f"--gtest_filter={suite}.*"],
        capture_output=True,
        text=True,
        errors="replace",
        timeout=3000,
        check=False,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    assert "[       OK ]" in done.stdout
