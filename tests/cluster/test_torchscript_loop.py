"""Modules that ask more of a training loop than the usual ones, against a plain PyTorch loop."""

import copy

import pytest
import torch
from torch import nn
from torch.nn import functional

from tests.cluster.oracle import ADAM, first_epoch, make_optimizer
from tests.cluster.tables import failure_of
from tests.cluster.test_streamed_data import hdf5_data
from tests.cluster.test_torchscript import ALLOW, STRATEGIES, script_job
from tools.cluster import Cluster
from tools.launch import Launch

pytestmark = [
    pytest.mark.trainer_only,
    pytest.mark.filterwarnings("ignore:.*torch.jit", "ignore::torch.jit.TracerWarning"),
]

GENERATOR = torch.Generator().manual_seed(0)
X = torch.randn(9, 3, generator=GENERATOR)
Y = torch.arange(9) % 2
TOKENS = torch.randint(0, 5, (9, 4), generator=GENERATOR)
SGD = {"sgd": {"lr": 0.1}}
HEAVY = {"sgd": {"lr": 0.1, "momentum": 0.9, "dampening": 0.5, "weight_decay": 0.1}}


@pytest.fixture(scope="module")
def hub(tmp_path_factory):
    with Cluster(tmp_path_factory.mktemp("hub")) as running:
        running.start_coordinator()
        running.start_workers(2, ALLOW, "--min-rows=0")
        yield running


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(1)


def job_of(cluster, module, x=X, y=Y, save=torch.jit.script, **fields):
    path = cluster.fresh_path("module.pt")
    save(module).save(path)
    return {
        "model": {"torchscript": {"path": path.name}},
        "data": hdf5_data(cluster, x=x, y=y),
        "optimizer": SGD,
        "strategy": {"single": {}},
    } | fields


def state_of(results, folder=""):
    return torch.load(results.folder / folder / "model.pt", weights_only=True)


def assert_state(results, module):
    torch.testing.assert_close(state_of(results), dict(module.state_dict()), atol=1e-5, rtol=0)


def loop(module, batches, settings=SGD, own_loss=False):
    optimizer = make_optimizer(settings, module)
    for x, y in batches:
        optimizer.zero_grad()
        (module(x, y) if own_loss else functional.cross_entropy(module(x), y)).backward()
        optimizer.step()
    return module


def test_frozen_parts_keep_their_mode_and_a_trained_backbone_does_not(hub):
    # A dropout of 1 shows without depending on the seed.
    frozen = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3), nn.Dropout(1.0)).requires_grad_(
        False
    )
    backbone = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3), nn.Dropout(1.0))
    norm = nn.BatchNorm1d(3)
    module = nn.Sequential(frozen.eval(), norm.eval(), backbone.eval(), nn.Linear(3, 2))
    results = hub.train(job_of(hub, module))
    backbone.train()
    assert_state(results, loop(module, [(X, Y)]))

    results = hub.train(job_of(hub, module.eval()))
    assert_state(results, loop(module.train(), [(X, Y)]))


def test_a_last_batch_of_one_uses_running_statistics_only_where_it_must(hub):
    flat = nn.BatchNorm1d(3)
    module = nn.Sequential(nn.Unflatten(1, (1, 3)), nn.BatchNorm1d(1), nn.Flatten(), flat)
    results = hub.train(job_of(hub, module, batch_size=8))
    order = first_epoch(9)
    loop(module, [(X[order[:8]], Y[order[:8]])])
    flat.eval()
    assert_state(results, loop(module, [(X[order[8:]], Y[order[8:]])]))


class Moody(nn.Module):
    """It has a part that it never uses, one for every other step, and a buffer that it replaces."""

    def __init__(self):
        super().__init__()
        self.never, self.always, self.sometimes = (nn.Linear(3, 20) for _ in range(3))
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, x):
        out = self.always(x) * (1 + self.calls)
        if int(self.calls) % 2 == 1:
            out = out + self.sometimes(x)
        self.calls = self.calls + 1
        return out


@pytest.mark.parametrize(
    ("strategy", "optimizer"),
    [
        ({"single": {"steps": 5}}, {"adamw": ADAM}),
        ({"ddp": {"steps": 5}}, HEAVY),
        ({"fsdp": {"steps": 5, "shard": "gradients"}}, {"adam": ADAM | {"amsgrad": True}}),
        ({"local_sgd": {"rounds": 5, "sync_every": 1}}, {"adamw": ADAM}),
    ],
)
def test_a_parameter_moves_only_in_the_steps_that_use_it(hub, strategy, optimizer):
    module = Moody()
    workers = {"count": 2 if "ddp" in strategy or "fsdp" in strategy else 1}
    job = job_of(hub, module, strategy=strategy, optimizer=optimizer, workers=workers)
    assert_state(hub.train(job), loop(module, [(X, Y)] * 5, optimizer))


class Masked(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("mask", torch.tensor([0, 0, 0, -torch.inf]))
        self.head = nn.Linear(18, 4)

    def forward(self, x):
        return (self.head(x.flatten(1)) + self.mask).softmax(1)[:, :3]


CLIPPED = {"fedavg": {"aggregator": {"norm_clip": {"max_norm": 0.01}}}}


@pytest.mark.parametrize("strategy", [*STRATEGIES, CLIPPED], ids=lambda kind: next(iter(kind)))
def test_a_mask_of_minus_infinity_stays(hub, strategy):
    module = Masked()
    results = hub.train(script_job(hub, module, strategy, 1 if "single" in strategy else 2))
    state = state_of(results, "client_1" if "personalized" in strategy else "")
    assert state["mask"].equal(module.mask)
    assert not state["head.weight"].equal(module.head.weight)


def test_a_mask_stays_under_launch(cluster):
    module = Masked()
    job = script_job(cluster, module, {"single": {}}, count=1)
    assert state_of(Launch(cluster, job, ranks=1).finish())["mask"].equal(module.mask)


@pytest.mark.parametrize("first", [nn.Embedding(5, 2), nn.Linear(4, 8)], ids=["ids", "counts"])
def test_integers_reach_a_module_as_it_takes_them(hub, first):
    module = nn.Sequential(first, nn.Flatten(), nn.Linear(8, 2))
    results = hub.train(job_of(hub, module, x=TOKENS))
    x = TOKENS if isinstance(first, nn.Embedding) else TOKENS.float()
    assert_state(results, loop(module, [(x, Y)]))


class Tagger(nn.Module):
    def __init__(self, loss):
        super().__init__()
        self.embedding = nn.Embedding(5, 3)
        self.loss = loss

    def forward(self, x, labels):
        return self.loss(self.embedding(x).transpose(1, 2), labels)


def padded_tags():
    tags = TOKENS.flip(0) % 3
    tags[:6, 1:] = -100
    tags[:3] = -100
    return tags


@pytest.mark.parametrize(
    ("strategy", "micro"),
    [
        ({"single": {"steps": 2}}, 1),
        ({"single": {"steps": 2}}, 4),
        ({"fsdp": {"steps": 2, "shard": "gradients"}}, 2),
    ],
)
def test_micro_batches_change_neither_the_step_nor_the_losses(hub, strategy, micro):
    module, tags = Tagger(nn.CrossEntropyLoss(torch.tensor([1.0, 2, 20]))), padded_tags()
    job = job_of(hub, module, TOKENS, tags, loss="model", micro_batch_size=micro, strategy=strategy)
    results = hub.train(job)
    first_loss = module(TOKENS, tags).item()
    assert_state(results, loop(module, [(TOKENS, tags)] * 2, own_loss=True))
    assert results.rounds[0]["train_loss"] == pytest.approx(first_loss, abs=1e-5)
    assert results.summary["eval"]["loss"] == pytest.approx(module(TOKENS, tags).item(), abs=1e-5)


def test_a_batch_without_targets_trains_as_in_pytorch(hub):
    module, tags = Tagger(nn.CrossEntropyLoss()), padded_tags()
    results = hub.train(
        job_of(hub, module, TOKENS, tags, loss="model", batch_size=1, optimizer=HEAVY)
    )
    batches = [(TOKENS[[i]], tags[[i]]) for i in first_epoch(9)]
    assert_state(results, loop(module, batches, HEAVY, own_loss=True))


class Counter(nn.Module):
    """Its loss takes only real labels."""

    def __init__(self, root=False):
        super().__init__()
        self.head = nn.Linear(3, 4)
        self.root = root

    def forward(self, x, labels):
        loss = functional.mse_loss(self.head(x), labels)
        return loss.sqrt() if self.root else 2 * loss


def test_integer_labels_are_floats_for_a_loss_that_needs_those(hub):
    module = Counter()
    results = hub.train(job_of(hub, module, y=TOKENS, loss="model", micro_batch_size=4))
    assert_state(results, loop(module, [(X, TOKENS.float())], own_loss=True))


def test_micro_batches_of_another_loss_than_a_mean_are_refused(hub):
    job = job_of(hub, Counter(root=True), y=TOKENS, loss="model", micro_batch_size=4)
    assert "Remove micro_batch_size" in failure_of(hub, job)


def trace(module):
    return torch.jit.trace(copy.deepcopy(module), X, check_trace=False)


@pytest.mark.parametrize("layer", [nn.Dropout(0.5), nn.BatchNorm1d(3)], ids=["dropout", "norm"])
def test_a_trace_of_training_mode_is_refused(hub, layer):
    module = nn.Sequential(layer, nn.Linear(3, 2))
    assert "torch.jit.script" in failure_of(hub, job_of(hub, module.train(), save=trace))


def test_a_trace_that_has_no_mode_trains(hub):
    norm = nn.BatchNorm1d(3, track_running_stats=False)
    module = nn.Sequential(norm, nn.Dropout(0), nn.Linear(3, 2))
    assert_state(hub.train(job_of(hub, module, save=trace)), loop(module, [(X, Y)]))


class Sequence(nn.Module):
    def __init__(self):
        super().__init__()
        self.recurrent = nn.LSTM(1, 4, 2, batch_first=True, dropout=1.0)
        self.attention = nn.TransformerEncoderLayer(4, 2, 4, dropout=0.0, batch_first=True)

    def forward(self, x):
        return self.attention(self.recurrent(x.unsqueeze(2))[0]).mean(1)


def test_recurrent_and_attention_layers_train(hub):
    module = Sequence()
    assert_state(hub.train(job_of(hub, module)), loop(module, [(X, Y)]))


class Lowest(nn.Linear):
    def __init__(self):
        super().__init__(3, 2)
        self.register_buffer("lowest", torch.tensor(torch.inf))

    def forward(self, x):
        self.lowest.copy_(self.lowest.minimum(x.min()))
        return functional.linear(x, self.weight, self.bias)


def test_an_infinite_buffer_that_changes_is_refused(hub):
    assert '"lowest" holds NaN or infinity' in failure_of(hub, job_of(hub, Lowest()))
