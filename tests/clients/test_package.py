"""The package as users install it: into a clean environment, with its dependencies from PyPI."""

import shutil
import subprocess
import sys
import sysconfig
import zipfile

import pytest

import regatta
from tools.cluster import Results
from tools.processes import BIN, ROOT, until

SOURCES = ["clients/python", "protos", ".gitignore"]


def run(*command, **arguments):
    done = subprocess.run(
        command, capture_output=True, text=True, timeout=300, check=False, **arguments
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture
def repository(tmp_path):
    """The working tree's package, as a clone would have it."""
    folder = tmp_path / "repository"
    listing = ["git", "ls-files", "--cached", "--others", "--exclude-standard", *SOURCES]
    for name in run(*listing, cwd=ROOT).splitlines():
        if (ROOT / name).exists():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, folder / name)
    git = ["git", "-c", "user.name=Test", "-c", "user.email=test@example.org"]
    for command in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "-m", "Copy"]):
        run(*git, *command, cwd=folder)
    return folder


@pytest.mark.long
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_it_installs_and_runs_its_example(hub, repository, source):
    pip = [sys.executable, "-m", "pip"]
    wanted = f"git+file://{repository}#subdirectory=clients/python"
    if source == "wheel":
        run(*pip, "wheel", "--no-deps", "-w", hub.folder, repository / "clients/python")
        [wanted] = hub.folder.glob("regatta-*.whl")
        names = zipfile.ZipFile(wanted).namelist()
        assert {"regatta/py.typed", "regatta/v1/hub_pb2.pyi"} <= set(names)
    venv = hub.folder / "venv"
    python = venv / "bin/python"
    run(sys.executable, "-m", "venv", "--without-pip", venv)
    run(*pip, "--python", python, "install", "--no-compile", wanted)
    example = shutil.copytree(repository / "clients/python/example", hub.folder / "example")
    shutil.rmtree(repository)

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
    command = ["env", "-C", example, "OMP_NUM_THREADS=1", python, "-I", "worker.py"]
    workers = [hub.start(f"worker{i}", *command) for i in range(2)]
    until(lambda: not all(p.running for p in (submitter, *workers)), "the example", 180)
    assert submitter.wait(5) == 0, submitter.output()
    assert Results(example / "spirals").summary["eval"]["accuracy"] > 0.9


def test_its_version_is_the_clusters():
    assert regatta.__version__ in run(BIN / "coordinator", "--version").split()
