"""The console scripts, in a copy of the package whose programs are copies of `env`."""

import json
import shutil
import signal
import subprocess
import sys

import pytest

from regatta import RegattaError, _programs
from tests.package.support import run
from tools.processes import BIN, BUILD, ROOT

RUNTIME = "nvidia-cuda-runtime-cu12"
PYPI_TORCH = ("torch", "2.10.0", f'{RUNTIME}==12.8.90; platform_system == "Linux"')
EXTRA = 'pip install "regatta-train[builtin]"'


@pytest.fixture
def site(tmp_path):
    package = shutil.copytree(ROOT / "clients/python/src/regatta", tmp_path / "site/regatta")
    (package / "__init__.py").write_text("")
    (package / "_native/bin").mkdir(parents=True)
    for name in ("coordinator", "worker"):
        shutil.copy(shutil.which("env"), package / "_native/bin" / name)
    (package / "_native/trainer.json").write_text(json.dumps({"torch": "2.10.0", "cuda": "12.8"}))
    return package.parent


def install(site, name, version, *requires):
    folder = site / f"{name.replace('-', '_')}-{version}.dist-info"
    folder.mkdir(parents=True)
    lines = [f"Name: {name}", f"Version: {version}", *(f"Requires-Dist: {r}" for r in requires)]
    (folder / "METADATA").write_text("\n".join(lines))


def launch(sites, *arguments, **variables):
    """With -S there are no other packages, so no PyTorch but those that a test makes up."""
    variables["PYTHONPATH"] = ":".join(map(str, sites))
    return run(sys.executable, "-S", "-m", "regatta", *arguments, env=variables)


def variables_of_worker(*sites, **variables):
    return dict(line.split("=", 1) for line in launch(sites, "worker", **variables).splitlines())


def test_scripts_run_in_the_launchers_python_unless_another_is_named(site):
    assert variables_of_worker(site)["REGATTA_PYTHON"] == sys.executable
    assert variables_of_worker(site, REGATTA_PYTHON="/other")["REGATTA_PYTHON"] == "/other"


@pytest.mark.parametrize(
    ("torch", "cause"),
    [
        (None, "need PyTorch 2.10.0, and none is installed"),
        (("torch", "2.6.0"), "need PyTorch 2.10.0, and 2.6.0 is installed"),
        (("torch", "2.10.0+cpu"), "for CUDA 12.8, and another build of it is installed"),
        (("torch", "2.10.0+cu126", f"{RUNTIME}==12.6.77"), "another build"),
        (PYPI_TORCH, f"{RUNTIME} is not installed"),
    ],
)
def test_a_torch_that_the_trainer_cannot_load_is_named_with_the_extra(site, torch, cause):
    if torch:
        install(site, *torch)
    refusal = variables_of_worker(site)["REGATTA_NO_BUILTIN"]
    assert cause in refusal and refusal.endswith(EXTRA)


def test_only_the_trainer_is_told_where_torch_is(site, tmp_path):
    other = tmp_path / "other"
    install(other, *PYPI_TORCH)
    install(other, RUNTIME, "12.8.90")
    variables = variables_of_worker(site, other)
    assert not {"REGATTA_NO_BUILTIN", "LD_LIBRARY_PATH"} & set(variables)
    wanted = f"{other}/torch/lib:{other}/nvidia/cuda_runtime/lib"
    assert variables["REGATTA_TRAINER_LIBRARIES"] == wanted


def test_a_trainer_without_cuda_takes_the_cpus_torch(site):
    (site / "regatta/_native/trainer.json").write_text('{"torch": "2.10.0", "cuda": null}')
    install(site, "torch", "2.10.0+cpu")
    assert "REGATTA_NO_BUILTIN" not in variables_of_worker(site)


def test_the_program_does_not_inherit_the_signals_that_python_ignores(site):
    line = launch([site], shutil.which("grep"), "SigIgn", "/proc/self/status")
    assert not int(line.split()[1], 16) >> (signal.SIGPIPE - 1) & 1


def test_the_help_lists_all_three_programs():
    lines = run(sys.executable, "-m", "regatta", "--help", cwd=ROOT / "clients/python/src")
    subcommands = lines.split("SUBCOMMANDS:\n")[1].split("\n\n")[0].splitlines()
    assert {"run", "submit", "worker", "lighthouse"} <= {line.split()[0] for line in subcommands}
    assert "  regatta run " in lines


def test_the_exit_code_is_the_programs():
    command = [sys.executable, "-m", "regatta", "lighthouse", "--no-such-flag"]
    done = subprocess.run(command, cwd=ROOT / "clients/python/src", check=False, timeout=60)
    assert done.returncode == 2


def test_a_build_comes_before_path_and_scripts_on_path_are_passed_over(tmp_path, monkeypatch):
    (tmp_path / "worker").write_text("#!/bin/sh\n")
    (tmp_path / "worker").chmod(0o755)
    shutil.copy(shutil.which("env"), tmp_path / "lighthouse")
    monkeypatch.setenv("PATH", f"{tmp_path}:{BIN}")
    monkeypatch.setenv("REGATTA_BUILD", str(BUILD))
    assert _programs.find("lighthouse") == BIN / "lighthouse"
    monkeypatch.setenv("REGATTA_BUILD", str(tmp_path))
    assert _programs.find("lighthouse") == tmp_path / "lighthouse"
    assert _programs.find("worker") == BIN / "worker"


@pytest.mark.parametrize(
    ("machine", "remedy"), [("x86_64", "Install the full wheel"), ("aarch64", "On macOS or ARM")]
)
def test_a_missing_program_is_named_with_the_remedy(tmp_path, monkeypatch, machine, remedy):
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setenv("REGATTA_BUILD", str(tmp_path))
    monkeypatch.setattr("platform.machine", lambda: machine)
    with pytest.raises(RegattaError, match=f"`worker` is not .*{remedy}"):
        _programs.find("worker")
