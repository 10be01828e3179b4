"""The full wheel as users install it: into fresh virtual environments outside the checkout.

Every build here goes through the wheel's build cache, so only the first compiles. uv installs
PyTorch by hard links from a cache of its own.
"""

import json
import os
import re
import shutil
import subprocess
import sys
import zipfile

import pytest

from tests.package.support import commit_working_tree, run
from tools.cluster import Results
from tools.processes import ROOT

pytestmark = pytest.mark.long

BUILD_SECONDS = 3400
OBJDUMP = shutil.which("x86_64-conda-linux-gnu-objdump") or "objdump"
# All that manylinux promises and the programs use, and what the extra `builtin` installs.
GLIBC = r"ld-linux-x86-64|lib(c|dl|m|pthread|resolv|rt|util)\.so"
PYTORCH = r"lib(torch_cpu|torch_cuda|c10|c10_cuda|gomp|cudart)\.so"
BUILTIN_JOB = {
    "name": "builtin",
    "model": {"mlp": {}},
    "data": {"synthetic": {"samples": 600, "shape": [8], "classes": 3}},
    "strategy": {"fedavg": {"rounds": 3, "local_epochs": 1}},
    "workers": {"count": 2},
}


class Venv:
    """Its commands see nothing of the checkout or of the tests' environment."""

    def __init__(self, folder):
        self.folder = folder
        self.python = folder / "venv/bin/python"
        self.variables = {"PATH": f"{self.python.parent}:/usr/bin:/bin", "HOME": str(folder)}
        run(sys.executable, "-m", "venv", "--without-pip", folder / "venv")
        shutil.copytree(ROOT / "examples", folder / "examples")
        (folder / "builtin.json").write_text(json.dumps(BUILTIN_JOB))

    def install(self, *requirements):
        uv = [sys.executable, "-m", "uv", "pip", "install", "--python", self.python]
        run(*uv, *requirements, timeout=1800, cwd=self.folder, env=without_checkout())
        return self

    def run(self, *command, **variables):
        return run(*command, cwd=self.folder, env=self.variables | variables)

    def train(self, job, **variables):
        out = self.folder / f"results-{len(list(self.folder.iterdir()))}"
        self.run("regatta", "run", job, "--out", out, "--device", "cpu", **variables)
        return Results(out)

    def refusal_of_builtin_job(self):
        done = subprocess.run(
            ["regatta", "run", "builtin.json", "--device", "cpu"],
            cwd=self.folder,
            env=self.variables,
            capture_output=True,
            text=True,
            timeout=120,
            check=False,
        )
        assert done.returncode in (1, 2), done.stderr
        return done.stderr


def without_checkout():
    return {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}


def pip(*arguments):
    run(sys.executable, "-m", "pip", *arguments, timeout=BUILD_SECONDS, env=without_checkout())


def assert_learned(results):
    assert results.summary["state"] == "succeeded"
    assert 0 < results.rounds[-1]["train_loss"] < results.rounds[0]["train_loss"]


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    pip("wheel", "--no-deps", "-w", folder, ROOT)
    [path] = folder.glob("*.whl")
    return path


@pytest.fixture(scope="module", params=["wheel", "git"])
def installed(request, wheel, tmp_path_factory):
    """With the extra `builtin`."""
    venv = Venv(tmp_path_factory.mktemp(request.param))
    if request.param == "wheel":
        return venv.install(f"{wheel}[builtin]")
    repository = commit_working_tree(tmp_path_factory.mktemp("repository"))
    pip("--python", venv.python, "install", "--no-deps", f"git+file://{repository}")
    shutil.rmtree(repository)
    # uv keeps what pip installed, and adds its dependencies.
    return venv.install("regatta-train[builtin]")


def test_the_wheel_is_small_enough_for_pypi_and_has_the_stubs(wheel):
    assert wheel.name.endswith("-py3-none-manylinux_2_28_x86_64.whl")
    assert wheel.stat().st_size < 100_000_000
    stubs = {"regatta/v1/hub_pb2.pyi", "regatta/internal/host_pb2.py"}
    assert stubs <= set(zipfile.ZipFile(wheel).namelist())


def test_it_needs_only_glibc_2_28_and_only_its_trainer_needs_torch(wheel, tmp_path):
    zipfile.ZipFile(wheel).extractall(tmp_path)
    native = tmp_path / "regatta/_native"
    files = [p for p in tmp_path.rglob("*") if p.is_file() and p.read_bytes()[:4] == b"\x7fELF"]
    assert {native / "bin/worker", native / "libexec/trainer"} < set(files)
    versions = set()
    for path in files:
        headers = run(OBJDUMP, "-p", path)
        for version in re.findall(r"\bGLIBC_(\S+)", headers):
            assert re.fullmatch(r"2(\.\d+)+", version), f"{path.name} needs {version}"
            versions.add((tuple(map(int, version.split("."))), path.name))
        allowed = f"{GLIBC}|{PYTORCH}" if path.name == "trainer" else GLIBC
        for library in re.findall(r"NEEDED +(\S+)", headers):
            bundled = (native / "lib" / library).exists()
            assert bundled or re.match(allowed, library), f"{path.name} needs {library}"
        for folders in re.findall(r"R(?:UN)?PATH +(\S+)", headers):
            assert all(f.startswith("$ORIGIN") for f in folders.split(":")), path.name
    assert max(versions)[0] <= (2, 28), max(versions)


def test_a_builtin_job_trains(installed):
    assert_learned(installed.train("builtin.json"))


def test_a_scripts_job_trains(installed):
    assert_learned(installed.train("examples/script/job.json"))


def test_without_torch_the_programs_start_and_a_builtin_job_names_the_extra(wheel, tmp_path):
    venv = Venv(tmp_path).install(wheel)
    for name in ("coordinator", "worker", "lighthouse"):
        assert venv.run(name, "--version").startswith(f"{name} ")
    assert 'pip install "regatta-train[builtin]"' in venv.refusal_of_builtin_job()


def test_the_trainer_finds_torch_in_another_folder(wheel, tmp_path):
    venv = Venv(tmp_path).install(wheel)
    venv.install("--target", tmp_path / "other", f"{wheel}[builtin]")
    venv.run("rm", "-r", "other/regatta")
    assert_learned(venv.train("builtin.json", PYTHONPATH=str(tmp_path / "other")))


@pytest.mark.parametrize("torch", ["torch==2.6.0", "torch>2.10.0"], ids=["oldest", "newest"])
def test_a_script_runs_on_any_torch(wheel, tmp_path, torch):
    venv = Venv(tmp_path).install(f"{wheel}[torch]", torch)
    venv.run("python", "examples/script/train.py")
    assert_learned(venv.train("examples/script/job.json"))
    version = venv.run("python", "-c", "import importlib.metadata as m; print(m.version('torch'))")
    assert f"and {version.strip()} is installed" in venv.refusal_of_builtin_job()
