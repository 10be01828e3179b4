"""Flower apps of both styles, against Flower's own FedAvg."""

import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import numpy
import pytest
from safetensors.numpy import load_file, save_file

import regatta
from tests.scripts.test_example import script_of
from tools.processes import ROOT, until

OLDER_CLIENT = """
import torch
from flwr.app import ConfigRecord
from flwr.client import ClientApp, NumPyClient
from moons import task

def weights_of(model):
    return [value.numpy() for value in model.state_dict().values()]

class Client(NumPyClient):
    def __init__(self, context):
        self.context, self.model = context, task.make_model()
        self.training, self.test = task.load_data(context.node_config["partition-id"])

    def take(self, arrays):
        self.model.load_state_dict(dict(zip(self.model.state_dict(), map(torch.tensor, arrays))))

    def fit(self, parameters, config):
        self.take(parameters)
        memory = self.context.state.setdefault("memory", ConfigRecord({"rounds": 0}))
        rate = config["lr"] * 0.9 ** memory["rounds"]
        loss = task.train(self.model, self.training, self.context.run_config["local-epochs"], rate)
        memory["rounds"] += 1
        return weights_of(self.model), len(self.training.dataset), {"train_loss": loss}

    def evaluate(self, parameters, config):
        self.take(parameters)
        loss, accuracy = task.test(self.model, self.test)
        # It shows whose state the evaluation has.
        loss += self.context.state["memory"]["rounds"] * self.context.node_config["partition-id"]
        return loss, len(self.training.dataset), {"accuracy": accuracy}

app = ClientApp(lambda context: Client(context).to_client())
"""
OLDER_SERVER = """
import torch
from flwr.common import ndarrays_to_parameters
from flwr.server import ServerApp, ServerAppComponents, ServerConfig
from flwr.server.strategy import FedAvg
from moons.client_app import weights_of
from moons.task import make_model

def server_fn(context):
    torch.manual_seed(0)
    strategy = FedAvg(
        min_available_clients=3,
        initial_parameters=ndarrays_to_parameters(weights_of(make_model())),
        on_fit_config_fn=lambda number: {"lr": context.run_config["learning-rate"] / number},
        evaluate_fn=lambda *_: None,
    )
    config = ServerConfig(num_rounds=context.run_config["num-server-rounds"])
    return ServerAppComponents(strategy=strategy, config=config)

app = ServerApp(server_fn=server_fn)
"""
# A worker waits in its third round until there is a file `hurry`.
WAITS = """
import os, time
_train, _calls = train, []
def train(*arguments):
    _calls.append(1)
    while len(_calls) > 2 and not os.path.exists(os.environ.get("HURRY", ".")):
        time.sleep(0.05)
    return _train(*arguments)
"""
JOB = {
    "model": {"flower": {"app": "app"}},
    "strategy": {"fedavg": {"rounds": 5}},
    "workers": {"count": 3},
}


def copy_app(scripts, style="messages"):
    app = shutil.copytree(ROOT / "examples/flower", scripts.folder / "app")
    if style == "older":
        (app / "moons/client_app.py").write_text(OLDER_CLIENT)
        (app / "moons/server_app.py").write_text(OLDER_SERVER)
    return app


def edit(path, old, new):
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new))


def check(scripts, results):
    app, oracle = scripts.folder / "app", Path(__file__).with_name("under_flower.py")
    done = subprocess.run(
        [sys.executable, oracle, "3"],
        cwd=app,
        env=scripts.env,
        capture_output=True,
        text=True,
        timeout=120,
        check=False,
    )
    assert done.returncode == 0, done.stderr
    ours, theirs = load_file(results.folder / "model.safetensors"), numpy.load(app / "oracle.npz")
    assert ours.keys() == set(theirs)
    for name, array in ours.items():
        numpy.testing.assert_allclose(array, theirs[name], rtol=0, atol=1e-6)
    assert results.summary["eval"]["loss"] == pytest.approx(float(done.stdout), abs=1e-5)
    assert results.summary["eval"]["accuracy"] > 0.8 and results.summary["train_loss"] > 0


@pytest.mark.parametrize("style", ["messages", "older"])
def test_an_app_gives_flowers_weights_with_a_worker_and_the_coordinator_killed(scripts, style):
    app = copy_app(scripts, style)
    calm = scripts.run(JOB, "--processes=1")
    with (app / "moons/task.py").open("a") as file:
        file.write(WAITS)
    scripts.env["HURRY"] = str(scripts.folder / "hurry")
    coordinator = scripts.start_coordinator()
    workers = scripts.start_workers(2, "--allow-scripts")
    job_id = scripts.submit(JOB | {"workers": {"count": 3, "processes": 2}})
    scripts.reach(job_id, 1)
    os.kill(until(lambda: script_of(workers[0]), "the app"), signal.SIGKILL)
    workers[1].restart()
    scripts.reach(job_id, 2)
    coordinator.restart()
    (scripts.folder / "hurry").touch()
    results = scripts.finish(job_id)
    assert scripts.events(job_id, "left") and scripts.events(job_id, "restarted")
    assert results.model_bytes() == calm.model_bytes()
    check(scripts, results)
    notes = " ".join(event["text"] for event in scripts.events(job_id, "data"))
    assert "after training is not run" in notes
    assert ("evaluate_fn is not run" in notes) == (style == "older")


def test_sites_keep_their_state_and_the_python_client_submits_an_app(scripts):
    copy_app(scripts)
    scripts.start_coordinator()
    scripts.start_workers(3, "--allow-scripts")
    path = scripts.write(JOB | {"data": {"partition": {"local": {}}}})
    with regatta.Client(scripts.address) as client:
        results = scripts.finish(client.submit(path))
    check(scripts, results)
    assert len(results.summary["eval"]["clients"]) == 3


def test_a_site_withholds_an_evaluation_of_too_few_examples(scripts):
    copy_app(scripts)
    scripts.start_coordinator()
    for name, floor in (("open", 50), ("shy", 51)):
        scripts.start_worker(name, "--allow-scripts", f"--min-rows={floor}")
    job = JOB | {"data": {"partition": {"local": {}}}, "workers": {"count": 2}}
    assert [one["worker"] for one in scripts.train(job).summary["eval"]["clients"]] == ["open"]


WORKFLOW = """
from flwr.server import LegacyContext
from flwr.server.workflow import DefaultWorkflow, SecAggPlusWorkflow as Other
def fit_workflow():
    return None
app = ServerApp()
@app.main()
def main(grid, context):
    parts = server_fn(context)
    DefaultWorkflow(fit_workflow())(grid, LegacyContext(context, parts.config, parts.strategy))
"""


def test_a_workflow_gives_its_config_unless_it_protects_the_sites(scripts):
    server = copy_app(scripts, "older") / "moons/server_app.py"
    server.write_text(OLDER_SERVER + WORKFLOW)
    results = scripts.run(JOB, "--processes=1")
    edit(server, "return None", "return Other(3, 2)")
    assert "uses SecAggPlusWorkflow" in scripts.run(JOB, "--processes=1", code=1)
    server.write_text(OLDER_SERVER)
    check(scripts, results)


def test_what_the_server_would_do_otherwise_is_named_first(scripts):
    app = copy_app(scripts)
    edit(app / "moons/server_app.py", "import FedAvg", "import FedMedian as FedAvg")
    edit(app / "moons/server_app.py", "FedAvg()", "FedAvg(fraction_train=0.5)")
    job = JOB | {"strategy": {"fedavg": {"rounds": 1, "aggregator": {"median": {}}}}}
    said = scripts.cli("run", scripts.write(job), "--processes=1", "--out", app / "out").stderr
    before = said[: said.index("round 1")]
    for note in ("strategy FedMedian is not run", "not the app's 5", "not the app's 0.5"):
        assert note in before


def test_without_a_server_the_first_weights_are_given_and_the_config_is_laid_over(scripts):
    app = copy_app(scripts)
    edit(app / "pyproject.toml", 'serverapp = "moons.server_app:app"', "")
    (app / "moons/client_app.py").write_text(
        """
from flwr.app import ArrayRecord, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
app = ClientApp()
@app.train()
def train(message, context):
    rate = context.run_config["learning-rate"]
    assert type(rate) is float and "torch" not in __import__("sys").modules
    arrays = [array + rate for array in message.content["arrays"].to_numpy_ndarrays()]
    content = {"a": ArrayRecord(arrays), "m": MetricRecord({"num-examples": 1})}
    return Message(RecordDict(content), reply_to=message)
"""
    )
    job = JOB | {"model": {"flower": {"app": "app", "config": {"learning-rate": 2}}}}
    assert "in model.init_from" in scripts.run(job, code=1)
    save_file({str(at): numpy.full(2, float(at)) for at in range(11)}, app / "start.safetensors")
    job["model"]["init_from"] = "app/start.safetensors"
    trained = load_file(scripts.run(job).folder / "model.safetensors")
    assert [trained[str(at)][0] for at in range(11)] == pytest.approx(list(range(10, 21)))


MISTAKES = {
    "no client": ("pyproject.toml", 'clientapp = "moons.client_app:app"', "", "has no client"),
    "no object": ("pyproject.toml", "client_app:app", "client_app:ap", "is no such object"),
    "protection": ("moons/server_app.py", "torch.save(", "SecAggPlusWorkflow(", "job `privacy`"),
}


@pytest.mark.parametrize("mistake", MISTAKES)
def test_an_app_that_cannot_run_gets_one_message(scripts, mistake):
    name, old, new, message = MISTAKES[mistake]
    edit(copy_app(scripts) / name, old, new)
    said = scripts.run(JOB, "--processes=1", code=1)
    assert message in said.splitlines()[-1] and "Traceback" not in said


@pytest.mark.parametrize(
    ("module", "extra", "job"),
    [
        ("flwr", "flower", JOB),
        (
            "peft",
            "huggingface",
            JOB | {"model": {"huggingface": {"name": "m"}}, "data": {"dataset": {"path": "d"}}},
        ),
    ],
)
def test_a_missing_extra_is_named(scripts, module, extra, job):
    copy_app(scripts)
    scripts.script(f"import sys; sys.modules[{module!r}] = None", "sitecustomize.py")
    scripts.env["PYTHONPATH"] += f":{scripts.folder}"
    said = scripts.run(job, code=1)
    assert f'pip install "regatta-train[{extra}]"' in said and "Traceback" not in said


def test_an_app_gives_flowers_weights_under_secure_aggregation(scripts):
    copy_app(scripts)
    private = {"data": {"partition": {"local": {}}}, "privacy": {"secure_aggregation": {}}}
    results = scripts.run(JOB | private)
    check(scripts, results)
    assert not results.summary["eval"]["clients"]
