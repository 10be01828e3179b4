"""Users' own modules in C++ workers, against the same modules in PyTorch."""

import copy

import pytest
import torch
from torch import nn
from torch.nn import functional

from tests.cluster.tables import failure_of, predict
from tests.cluster.test_streamed_data import hdf5_data
from tools.cluster import Cluster
from tools.launch import Launch

pytestmark = [pytest.mark.trainer_only, pytest.mark.filterwarnings("ignore:.*torch.jit")]

ALLOW = "--allow-torchscript"
GENERATOR = torch.Generator().manual_seed(0)
INPUTS = torch.randn(2, 12, 2, 3, 3, generator=GENERATOR)
LABELS = torch.randint(0, 3, (2, 12), generator=GENERATOR)


class Net(nn.Module):
    """With BatchNorm, and with tied, frozen and unused parameters."""

    def __init__(self, dropout=0.0):
        super().__init__()
        self.conv = nn.Conv2d(2, 2, 2, bias=False)
        self.norm = nn.BatchNorm2d(2)
        self.first, self.second = nn.Linear(8, 8), nn.Linear(8, 8)
        self.second.weight = self.first.weight
        self.frozen = nn.Linear(8, 8).requires_grad_(False)
        self.unused = nn.Parameter(torch.ones(2))
        self.dropout = nn.Dropout(dropout)
        self.head = nn.Linear(8, 3)

    def forward(self, x):
        x = self.norm(self.conv(x)).view(-1, 8)
        x = self.second(self.frozen(self.first(x).tanh()))
        return self.head(self.dropout(x))


class Focal(nn.Module):
    def __init__(self, dropout=0.0):
        super().__init__()
        self.net = Net(dropout)

    def forward(self, x, labels):
        logits = self.net(x)
        losses = functional.cross_entropy(logits, labels, reduction="none")
        return (losses * (1 - (-losses).exp()) ** 2).mean(), logits


@pytest.fixture(scope="module")
def allowing(tmp_path_factory):
    with Cluster(tmp_path_factory.mktemp("allowing")) as running:
        running.start_coordinator()
        running.start_workers(2, ALLOW)
        yield running


def script_job(cluster, module, strategy, count=2, **settings):
    """Site i has INPUTS[i] as one batch, to train and to test on."""
    path, stem = cluster.fresh_path("module.pt"), cluster.fresh_path("site").name
    torch.jit.script(module).save(path)
    for site in range(count):
        name = hdf5_data(cluster, x=INPUTS[site], y=LABELS[site])["hdf5"]["path"]
        (cluster.folder / name).rename(cluster.folder / f"{stem}{site}.h5")
    files = dict.fromkeys(["path", "test_path"], stem + "{shard}.h5")
    return {
        "model": {"torchscript": {"path": path.name} | settings},
        "loss": "model" if isinstance(module, Focal) else "cross_entropy",
        "data": {"hdf5": files, "partition": {"local": {}}},
        "optimizer": {"sgd": {"lr": 0.1}},
        "strategy": strategy,
        "workers": {"count": count},
    }


def loss_at(module, site):
    if isinstance(module, Focal):
        return module(INPUTS[site], LABELS[site])[0]
    return functional.cross_entropy(module(INPUTS[site]), LABELS[site])


def averaged_steps(module, rounds, sites=2):
    """With one step of plain SGD a round, every strategy comes to this."""
    for _ in range(rounds):
        states = []
        for site in range(sites):
            local = copy.deepcopy(module).train()
            loss_at(local, site).backward()
            torch.optim.SGD(local.parameters(), lr=0.1).step()
            states.append(local.state_dict())
        module.load_state_dict({name: sum(s[name] for s in states) / sites for name in states[0]})
    return module.eval()


def assert_matches(results, expected, folder=""):
    state = torch.load(results.folder / folder / "model.pt", weights_only=True)
    torch.testing.assert_close(state, dict(expected.state_dict()), atol=2e-5, rtol=0)
    saved = torch.jit.load(results.folder / folder / "module.pt").state_dict()
    torch.testing.assert_close(dict(saved), dict(state), atol=0, rtol=0)
    for site in results.summary["eval"]["clients"]:
        assert site["loss"] == pytest.approx(loss_at(expected, site["shard"]).item(), abs=1e-4)


ONE_STEP = {"rounds": 3, "sync_every": 1}
STRATEGIES = [
    {"single": {"steps": 3}},
    {"fedavg": {"rounds": 3}},
    {"local_sgd": ONE_STEP},
    {
        "diloco": ONE_STEP
        | {"transport": "hub", "outer_optimizer": {"sgd": {"lr": 1, "momentum": 0}}}
    },
    {"ddp": {"steps": 3}},
    {"fsdp": {"steps": 3, "shard": "optimizer"}},
    {"fsdp": {"steps": 3, "shard": "gradients"}},
    {"personalized": {"rounds": 3, "local_steps": 1, "aggregation": "default"}},
]


@pytest.mark.parametrize("kind", [Net, Focal])
@pytest.mark.parametrize("strategy", STRATEGIES, ids=lambda strategy: next(iter(strategy)))
def test_a_module_trains_as_in_pytorch_under_every_strategy(allowing, kind, strategy):
    torch.manual_seed(1)
    module, count = kind(), 1 if "single" in strategy else 2
    results = allowing.train(script_job(allowing, module, strategy, count))
    folder = "client_1" if "personalized" in strategy else ""
    assert_matches(results, averaged_steps(module, 3, count), folder)
    assert results.summary["eval"]["accuracy"] is not None
    if "fedavg" in strategy:
        trained = [p for p in module.parameters() if p.requires_grad] + list(module.buffers())
        assert results.summary["bytes_sent"] == 6 * sum(tensor.nbytes for tensor in trained)
    if "fedavg" in strategy or folder:
        given = allowing.folder / hdf5_data(allowing, x=INPUTS[0])["hdf5"]["path"]
        assert "--allow-torchscript" in predict(allowing, results.folder / folder, given, code=2)
        rows = predict(allowing, results.folder / folder, given, flags=["--allow-torchscript"])
        found = torch.tensor([[float(row[f"probability_{i}"]) for i in range(3)] for row in rows])
        expected = getattr(module, "net", module)(INPUTS[0]).softmax(1)
        torch.testing.assert_close(found, expected, atol=1e-4, rtol=0)


def test_launch_runs_a_module(cluster):
    module = Focal()
    results = Launch(cluster, script_job(cluster, module, {"ddp": {"steps": 3}}), ranks=2).finish()
    assert_matches(results, averaged_steps(module, 3))


@pytest.mark.parametrize("dropout", [0.0, 0.3])
def test_it_survives_a_killed_worker_and_coordinator(cluster, dropout):
    coordinator = cluster.start_coordinator()
    workers = cluster.start_workers(2, ALLOW, "--duty-cycle=0.02")
    torch.manual_seed(2)
    module = Focal(dropout)
    job = script_job(cluster, module, {"fedavg": {"rounds": 25}})
    job_id = cluster.submit(job | {"evaluation": {"every_rounds": 0}})
    cluster.reach(job_id, 3)
    workers[0].restart()
    assert cluster.reach(job_id, cluster.status(job_id)["round"] + 2)["round"] < 25
    coordinator.restart()
    results = cluster.finish(job_id)
    assert results.summary["generation"] > 1
    if dropout == 0:
        assert_matches(results, averaged_steps(module, 25))
        return
    assert results.model_bytes() == cluster.train(job).model_bytes()
    without = script_job(cluster, module.eval(), {"fedavg": {"rounds": 25}}) | {"seed": 1}
    assert results.model_bytes() != cluster.train(without).model_bytes()


@pytest.mark.parametrize(("loss", "outputs"), [("mse", 3), ("bce", 3)])
def test_the_other_losses_take_a_reshaped_sample(allowing, loss, outputs):
    module = nn.Linear(18, outputs)
    job = script_job(allowing, module, {"single": {}}, 1, input_shape=[18]) | {"loss": loss}
    targets = torch.rand(12, outputs)
    job["data"] = hdf5_data(allowing, x=INPUTS[0], y=targets)
    state = torch.load(allowing.train(job).folder / "model.pt", weights_only=True)
    function = functional.mse_loss if loss == "mse" else functional.binary_cross_entropy_with_logits
    function(module(INPUTS[0].flatten(1)), targets).backward()
    torch.optim.SGD(module.parameters(), lr=0.1).step()
    torch.testing.assert_close(state, dict(module.state_dict()))


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_a_module_trains_in_less_precision(allowing, precision):
    module = Focal()
    job = script_job(allowing, module, {"fedavg": {"rounds": 3}}) | {"precision": precision}
    state = torch.load(allowing.train(job).folder / "model.pt", weights_only=True)
    expected = dict(averaged_steps(module, 3).state_dict())
    torch.testing.assert_close(state, expected, atol=2e-2, rtol=0)
    assert (state["net.head.weight"] - expected["net.head.weight"]).abs().max() > 1e-6


@pytest.mark.parametrize(
    ("module", "settings", "messages"),
    [
        (nn.Sequential(nn.Flatten(), nn.Linear(20, 3)), {}, ["[2, 3, 3]", "[3, 20]", "2x18"]),
        (nn.Linear(20, 3), {"input_shape": [20]}, ["input_shape is [20]", "[2, 3, 3]"]),
        (nn.Linear(18, 2), {"input_shape": [18]}, ["gives the shape [2, 2]", "[2, 3]"]),
        (nn.Bilinear(3, 3, 3), {}, ["takes 2 arguments", '"loss": "model"']),
        (nn.Linear(3, 3).double(), {}, ["not float32"]),
        (nn.ReLU(), {}, ["no parameter"]),
    ],
)
def test_a_module_that_does_not_fit_fails_before_any_round(allowing, module, settings, messages):
    reason = failure_of(allowing, script_job(allowing, module, {"single": {}}, 1, **settings))
    assert "three tries" not in reason
    assert [message for message in messages if message not in reason] == []


def test_what_cannot_run_is_refused_and_a_worker_must_allow_the_rest(cluster):
    job = script_job(cluster, Net(), {"fsdp": {}})
    assert 'Use "gradients"' in cluster.cli("validate", cluster.write(job), code=2).stderr
    job = script_job(cluster, Net(), {"single": {}}, count=1)
    cluster.start_coordinator()
    cluster.start_workers(1)
    cluster.until(cluster.submit(job), lambda status: ALLOW in status["waiting_for"])
    torch.save(Net().state_dict(), cluster.folder / job["model"]["torchscript"]["path"])
    assert "is not TorchScript" in cluster.cli("submit", cluster.write(job), code=2).stderr
