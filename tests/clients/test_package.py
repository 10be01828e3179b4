"""The pure wheel as users install it: into a clean environment, with its dependencies from PyPI."""

import shutil
import sys
import sysconfig
import tomllib
import zipfile

import pytest

import regatta
from tests.package.support import commit_working_tree, run
from tools.cluster import Results
from tools.processes import BIN, ROOT, until


@pytest.fixture
def repository(tmp_path):
    return commit_working_tree(tmp_path / "repository", "clients/python", "protos", ".gitignore")


@pytest.mark.long
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_it_installs_and_runs_its_example(hub, repository, source):
    pip = [sys.executable, "-m", "pip"]
    wanted = f"git+file://{repository}#subdirectory=clients/python"
    if source == "wheel":
        run(*pip, "wheel", "--no-deps", "-w", hub.folder, repository / "clients/python")
        [wanted] = hub.folder.glob("regatta_train-*-py3-none-any.whl")
        names = zipfile.ZipFile(wanted).namelist()
        stubs = {"regatta/v1/hub_pb2.pyi", "regatta/internal/host_pb2.py"}
        assert {"regatta/py.typed", *stubs} <= set(names)
    venv = hub.folder / "venv"
    python = venv / "bin/python"
    run(sys.executable, "-m", "venv", "--without-pip", venv)
    run(*pip, "--python", python, "install", "--no-compile", wanted)
    example = shutil.copytree(repository / "clients/python/example", hub.folder / "example")
    shutil.rmtree(repository)
    assert not (venv / "bin/worker").exists()
    path = f"PATH={venv / 'bin'}:{BIN}"
    assert run("env", "-i", path, "regatta", "worker", "--version").startswith("worker ")

    # The submitter runs before PyTorch is there.
    probe = (
        "import regatta\ntry: regatta.Worker\nexcept ImportError as e: print(e, regatta.__file__)"
    )
    missing = run(python, "-I", "-c", probe)
    assert "pip install torch" in missing and str(venv) in missing
    submitter = hub.start("submit", "env", "-C", example, python, "-I", "-u", "submit.py")
    submitter.expect("round 0")

    # PyTorch is too large to download, so it is lent by the tests' own environment.
    [packages] = venv.glob("lib/*/site-packages")
    (packages / "torch.pth").write_text(sysconfig.get_path("purelib"))
    command = ["env", "-C", example, path, "OMP_NUM_THREADS=1", python, "-I", "worker.py"]
    workers = [hub.start(f"worker{i}", *command) for i in range(2)]
    until(lambda: not all(p.running for p in (submitter, *workers)), "the example", 180)
    assert submitter.wait(5) == 0, submitter.output()
    assert Results(example / "spirals").summary["eval"]["accuracy"] > 0.9


def test_its_version_is_the_clusters():
    assert regatta.__version__ in run(BIN / "coordinator", "--version").split()


def test_both_wheels_are_one_distribution():
    full, pure = (
        tomllib.loads((ROOT / folder / "pyproject.toml").read_text())
        for folder in (".", "clients/python")
    )
    assert full["build-system"] == pure["build-system"]
    for key in ("name", "requires-python", "dependencies"):
        assert full["project"][key] == pure["project"][key]
    extras = pure["project"]["optional-dependencies"]
    assert extras.items() <= full["project"]["optional-dependencies"].items()
