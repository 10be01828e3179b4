"""What `cmake --install` writes, once it has been moved."""

import shutil
import subprocess
from pathlib import Path

import pytest

from tests.cluster.jobs import small_job
from tools.processes import BUILD, ROOT, Process, until

pytestmark = [pytest.mark.long, pytest.mark.trainer_only]


def install(prefix, *flags):
    command = ["cmake", "--install", BUILD, "--prefix", prefix, *flags]
    subprocess.run(command, check=True, capture_output=True, timeout=600)


def test_it_trains_with_nothing_of_the_checkout(cluster):
    install(cluster.folder / "staged")
    package = (cluster.folder / "staged").rename(cluster.folder / "moved away")
    try:
        for name in ("coordinator", "lighthouse", "worker"):
            program = package / "bin" / name
            assert subprocess.check_output([program, "--version"], text=True, env={}).startswith(
                name
            )
            assert "Examples:" in subprocess.check_output([program, "--help"], text=True, env={})
        assert (package / "share/regatta/examples/quickstart.json").exists()
        cluster.start_coordinator()
        command = [package / "bin/worker", f"--coordinator={cluster.address}", "--threads=2"]
        worker = Process(command, cluster.folder / "worker.log", {"HOME": str(cluster.folder)})
        cluster.processes["worker"] = worker
        data = {"synthetic": {"samples": 100, "shape": [1, 8, 8]}}
        job_id = cluster.submit(small_job(10**6, 1, model={"cnn": {}}, data=data))
        cluster.reach(job_id, 2)
        for pid in (worker.pid, until(worker.trainer, "a trainer")):
            mapped = Path(f"/proc/{pid}/maps").read_text()
            assert f"{package}/lib/libgrpc" in mapped and f"{ROOT}/" not in mapped
    finally:
        shutil.rmtree(package)


def test_the_servers_alone_have_no_libtorch(tmp_path):
    install(tmp_path, "--component", "server")
    assert {path.name for path in (tmp_path / "bin").iterdir()} == {"coordinator", "lighthouse"}
    assert not list(tmp_path.glob("lib/libtorch*"))
    for program in (tmp_path / "bin").iterdir():
        found = subprocess.check_output(["ldd", program], text=True)
        assert "not found" not in found and f"{ROOT}/" not in found
    shutil.rmtree(tmp_path / "lib")
