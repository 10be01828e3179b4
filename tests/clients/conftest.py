import shutil
import subprocess
import sys
import threading

import pytest
import torch

import regatta
from tests.clients.workload import Net, focal_loss, make_data
from tests.cluster.gpus import DEVICE
from tools.cluster import Cluster, Results
from tools.processes import ROOT

torch.set_num_threads(1)


class Site(Cluster):
    """A cluster with a Python client, and Python workers as processes or threads."""

    def __init__(self, folder):
        super().__init__(folder)
        self.client = regatta.Client(self.address, patience=20)
        self.threads = []
        self.switches = folder / "switches"
        self.switches.mkdir()

    def __exit__(self, *arguments):
        self.stop_threads()
        self.client.close()
        super().__exit__(*arguments)

    def start_python(self, name):
        path = f"PYTHONPATH={ROOT}:{ROOT}/clients/python/src"
        script = [sys.executable, "-m", "tests.clients.workload", name, self.switches]
        return self.start(name, "env", path, *script)

    def start_pythons(self, count):
        workers = [self.start_python(f"w{i}") for i in range(count)]
        for worker in workers:
            worker.expect("alive")
        return workers

    def start_thread(self, model=None, dataset=None, **arguments):
        """Threads share the random generators, so the model has no dropout by default."""
        self.count += 1
        defaults = {
            "name": "net",
            "id": f"t{self.count}",
            "device": DEVICE,
            "coordinator": self.address,
        }
        if "train_step" not in arguments:
            defaults["loss_fn"] = focal_loss
        worker = regatta.Worker(
            Net(dropout=0) if model is None else model,
            make_data() if dataset is None else dataset,
            state_dir=self.folder / "workers",
            **defaults | arguments,
        )
        thread = threading.Thread(target=worker.run, daemon=True)
        thread.start()
        self.threads.append((worker, thread))
        return worker

    def stop_threads(self):
        for worker, _ in self.threads:
            worker.stop()
            worker.stop()
        for _, thread in self.threads:
            thread.join(20)
            assert not thread.is_alive()
        self.threads.clear()

    def finish(self, job_id, seconds=120):
        self.client.wait(job_id, timeout=seconds)
        out = self.fresh_path("out")
        self.client.download(job_id, out)
        return Results(out)

    def submit(self, job):
        return self.client.submit(self.write(job))

    def status(self, job_id):
        return regatta.as_dict(self.client.status(job_id))

    def failure(self, job):
        """The reason for which the job fails."""
        with pytest.raises(regatta.JobFailed) as failed:
            self.train(job)
        return failed.value.status.reason

    def output(self, job_id):
        return "\n".join(entry.text for entry in self.client.log(job_id))


@pytest.fixture(scope="session")
def go_client(tmp_path_factory):
    if not shutil.which("go") or not shutil.which("protoc-gen-go-grpc"):
        pytest.skip("Go or grpc-go is missing; docs/clients.md lists the packages")
    program = tmp_path_factory.mktemp("go") / "regatta-go"
    subprocess.run([ROOT / "clients/go/build", program], check=True, timeout=600)
    return program


@pytest.fixture
def site(tmp_path):
    """No process has been started yet."""
    with Site(tmp_path) as fresh:
        yield fresh


@pytest.fixture
def hub(site):
    """A coordinator without workers."""
    site.start_coordinator()
    return site
