import json
import shutil
import subprocess
import sys
import textwrap
from contextlib import suppress

import pytest
import torch

import regatta
from tests.cluster.gpus import COLLECTIVES, DEVICE
from tests.scripts.ranks import Ranks
from tools.cluster import Cluster, Results
from tools.processes import ROOT

torch.set_num_threads(1)


class Scripts(Cluster):
    """A cluster whose workers run scripts with the tests' own interpreter."""

    def __init__(self, folder):
        super().__init__(folder)
        self.env |= {
            "REGATTA_PYTHON": sys.executable,
            "PYTHONPATH": str(ROOT / "clients/python/src"),
            "OMP_NUM_THREADS": "1",
        }
        self.env["REGATTA_DEVICE"] = DEVICE
        self.collectives = "gloo"

    def on_host(self, name, command):
        own = ["env", f"NCCL_HOSTID={name}", "NCCL_DEBUG=VERSION"]
        return [*(own if self.collectives == "nccl" else []), *super().on_host(name, command)]

    def copy_examples(self):
        shutil.copytree(ROOT / "examples/script", self.folder, dirs_exist_ok=True)

    def script(self, text, name="train.py"):
        (self.folder / name).write_text(textwrap.dedent(text).lstrip())

    def run(self, job, *flags, code=0):
        out = self.fresh_path("out")
        done = self.cli("run", self.write(job), "--out", out, *flags, code=code)
        return Results(out) if code == 0 else done.stderr

    def python(self, script, **variables):
        env = self.env | variables
        return subprocess.run(
            [sys.executable, script],
            cwd=self.folder,
            env=env,
            capture_output=True,
            text=True,
            timeout=120,
            check=False,
        )

    def failure(self, job):
        """The id of the job, and the reason for which it fails."""
        job_id = self.submit(job)
        return job_id, self.until(job_id, lambda status: status["state"] == "failed")["reason"]


@pytest.fixture
def scripts(tmp_path):
    with Scripts(tmp_path) as cluster:
        yield cluster


class Alone:
    """Runs a loop in the tests' own process, which plays every shard."""

    def __init__(self, folder, monkeypatch):
        self.folder, self.monkeypatch, self.runs = folder, monkeypatch, []
        monkeypatch.chdir(folder)
        monkeypatch.setenv("REGATTA_DEVICE", DEVICE)
        # One of pytest's own processes may have no file, as a notebook has none.
        monkeypatch.setattr("regatta._loop.alone.script_name", lambda: "train.py")
        monkeypatch.setenv("XDG_STATE_HOME", str(folder / "xdg"))

    def init(self, strategy=None, count=1, **fields):
        self.job = {
            "name": f"job{len(self.runs)}",
            "seed": 5,
            "model": {"script": {"path": "train.py"}},
            "batch_size": 8,
            "strategy": strategy or {"single": {"epochs": 2}},
            "workers": {"count": count},
        } | fields
        (self.folder / "job.json").write_text(json.dumps(self.job))
        self.monkeypatch.setenv("REGATTA_JOB", "job.json")
        self.runs.append(regatta.init())
        return self.runs[-1]

    def results(self):
        self.runs[-1].close()
        return Results(self.folder / "runs" / self.job["name"])


@pytest.fixture
def alone(tmp_path, monkeypatch):
    place = Alone(tmp_path, monkeypatch)
    yield place
    for run in place.runs:
        with suppress(ValueError):
            run.close()


@pytest.fixture(params=COLLECTIVES)
def collectives(request):
    return request.param


@pytest.fixture
def ranks(tmp_path, collectives):
    return Ranks(tmp_path, collectives)
