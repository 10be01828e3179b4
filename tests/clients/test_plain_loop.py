"""One step or evaluation of a Python worker, against the same lines of plain PyTorch."""

import copy
import math

import pytest
import torch
from safetensors.torch import save_file
from torch import nn
from torch.nn import functional
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import TensorDataset, default_collate

from regatta._worker.model import Model
from tests.clients.conftest import Site
from tests.clients.oracle import model_of
from tests.clients.workload import job_for

ROWS = 12
WEIGHTS = torch.tensor([1.0, 0.0, 20.0])
SGD = {"lr": 0.5, "momentum": 0.9, "weight_decay": 0.1}


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    with Site(tmp_path_factory.mktemp("plain")) as site:
        site.start_coordinator()
        yield site


@pytest.fixture
def hub(shared):
    """Each test's workers have a name of their own, so no job waits for one that has gone."""
    torch.manual_seed(0)
    shared.name = f"n{shared.count}"
    yield shared
    shared.stop_threads()


def start(hub, module, samples, **arguments):
    arguments = {"test_dataset": samples, "min_rows": 0} | arguments
    hub.start_thread(copy.deepcopy(module), samples, name=hub.name, **arguments)


def job_of(hub, steps=2, **fields):
    fields = {"batch_size": ROWS, "optimizer": {"sgd": SGD}} | fields
    job = job_for({"fedavg": {"rounds": 1, "local_steps": steps}}, 1, **fields)
    job["model"] = {"external": {"name": hub.name}}
    return job


def plain_loop(module, loss_of, steps=2):
    """Gives the losses."""
    optimizer, losses = torch.optim.SGD(module.parameters(), **SGD), []
    for _ in range(steps):
        optimizer.zero_grad()
        loss = loss_of(module.train())
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


class Tagger(nn.Module):
    """With integer inputs, a mask of -inf, a frozen part and an unused one."""

    def __init__(self):
        super().__init__()
        self.words = nn.Embedding(9, 4).requires_grad_(False)
        self.mix, self.head, self.unused = nn.Linear(4, 4), nn.Linear(4, 3), nn.Linear(2, 2)
        self.register_buffer("mask", torch.full((6, 6), -math.inf).triu(1))

    def forward(self, ids):
        x, length = self.mix(self.words(ids)), ids.shape[1]
        attention = (x @ x.mT + self.mask[:length, :length]).softmax(2)
        return self.head(attention @ x).mT


def sentences():
    """Of one to six words. Every fourth has only ignored tags."""
    lengths = [1 + (5 * i) % 6 for i in range(ROWS)]
    samples = [(torch.randint(9, [n]), torch.randint(3, [n])) for n in lengths]
    for _, tags in samples[::4]:
        tags.fill_(-100)
    return samples


def pad(samples):
    words, tags = zip(*samples, strict=True)
    return pad_sequence(words, True), pad_sequence(tags, True, -100)


def not_a_mean_of_samples(logits, tags):
    return functional.cross_entropy(logits, tags) + logits.mean().square()


LOSSES = {
    "ignored": nn.CrossEntropyLoss(),
    "weighted": nn.CrossEntropyLoss(WEIGHTS),
    "smoothed_with_a_weight_of_zero": nn.CrossEntropyLoss(WEIGHTS, label_smoothing=0.2),
    "smoothed": nn.CrossEntropyLoss(WEIGHTS + 1, label_smoothing=0.2),
    "function": not_a_mean_of_samples,
}


@pytest.mark.parametrize("name", LOSSES)
def test_any_micro_batch_gives_the_step_of_the_whole_batch(hub, name):
    module, samples, loss_fn = Tagger(), sentences(), LOSSES[name]
    start(hub, module, samples, loss_fn=loss_fn, collate_fn=pad)
    words, tags = pad(samples)
    losses = plain_loop(module, lambda m: loss_fn(m(words), tags))
    for micro in (ROWS, 5, 1):
        results = hub.train(job_of(hub, micro_batch_size=micro))
        torch.testing.assert_close(model_of(results), dict(module.state_dict()))
        assert results.rounds[0]["train_loss"] == pytest.approx(sum(losses) / 2, rel=1e-5)
        wanted = loss_fn(module(words), tags).item()
        assert results.summary["eval"]["loss"] == pytest.approx(wanted, rel=1e-5)


def test_a_train_step_says_what_its_loss_is_the_mean_of(hub):
    def train_step(model, batch):
        return functional.cross_entropy(model(batch[0]), batch[1]), (batch[1] >= 0).sum()

    module, samples = Tagger(), sentences()
    start(hub, module, samples, train_step=train_step, collate_fn=pad)
    plain_loop(module, lambda m: train_step(m, pad(samples))[0])
    results = hub.train(job_of(hub, micro_batch_size=1))
    torch.testing.assert_close(model_of(results), dict(module.state_dict()))
    wanted = train_step(module, pad(samples))[0].item()
    assert results.summary["eval"]["loss"] == pytest.approx(wanted, rel=1e-5)


def time_first(samples):
    inputs, labels = default_collate(samples)
    return inputs.transpose(0, 1), labels


@pytest.mark.parametrize(
    ("arguments", "reason"),
    [
        ({"train_step": lambda model, batch: model(batch[0]).mean()}, "Return (loss, count)"),
        ({"loss_fn": nn.MSELoss(), "collate_fn": time_first}, "one row for each sample"),
    ],
)
def test_micro_batches_that_cannot_be_combined_are_refused(hub, arguments, reason):
    samples = TensorDataset(torch.randn(ROWS, ROWS, 1), torch.randn(ROWS, ROWS, 1))
    start(hub, nn.Linear(1, 1), samples, **arguments)
    assert reason in hub.failure(job_of(hub, micro_batch_size=4))


def test_a_loss_that_goes_around_the_outputs_is_refused(hub):
    module, hidden = nn.Sequential(nn.Linear(1, 2), nn.Linear(2, 1)), []
    module[0].register_forward_hook(lambda *call: hidden.append(call[2]))
    samples = TensorDataset(torch.randn(ROWS, 1), torch.randn(ROWS, 1))
    start(hub, module, samples, loss_fn=lambda y, t: (y - t).square().mean() + hidden[-1].mean())
    assert "only what the model returns" in hub.failure(job_of(hub, micro_batch_size=4))


@pytest.mark.parametrize("loss_fn", [nn.CrossEntropyLoss(), functional.cross_entropy])
def test_a_batch_without_targets_is_no_failure(hub, loss_fn):
    module, samples = Tagger(), [(torch.tensor([1, 2]), torch.tensor([-100, -100]))] * ROWS
    start(hub, module, samples, loss_fn=loss_fn)
    words, tags = pad(samples)
    plain_loop(module, lambda m: loss_fn(m(words), tags))
    for micro in (ROWS, 5):
        results = hub.train(job_of(hub, micro_batch_size=micro))
        torch.testing.assert_close(model_of(results), dict(module.state_dict()))
        assert results.summary["eval"] is None


def test_an_evaluation_on_two_workers_is_that_of_one_batch(hub):
    inputs, labels = torch.randn(400, 4), torch.randint(3, [400])
    labels[:150:2], labels[300:] = -100, 2
    module, loss_fn = nn.Linear(4, 3), nn.CrossEntropyLoss(WEIGHTS)
    for _ in range(2):
        start(hub, module, TensorDataset(inputs, labels), loss_fn=loss_fn)
    results = hub.train(job_of(hub, workers={"count": 2, "min": 2}, micro_batch_size=1))
    module.load_state_dict(model_of(results))
    found, right = results.summary["eval"], (module(inputs).argmax(1) == labels).sum().item()
    assert (found["samples"], found["accuracy"]) == (325, right / 325)
    assert found["loss"] == pytest.approx(loss_fn(module(inputs), labels).item(), rel=1e-5)


def test_an_unused_parameter_stays_under_a_proximal_term(hub):
    module = Tagger()
    start(hub, module, sentences(), loss_fn=nn.CrossEntropyLoss(), collate_fn=pad)
    job = job_of(hub)
    job["strategy"]["fedavg"]["proximal_mu"] = 0.5
    state = model_of(hub.train(job))
    assert state["unused.weight"].equal(module.unused.weight)
    assert not state["head.weight"].equal(module.head.weight)


class Watcher(nn.Linear):
    def __init__(self):
        super().__init__(1, 1)
        self.register_buffer("least", torch.tensor(math.inf))

    def forward(self, x):
        self.least = torch.minimum(self.least, x.min())
        return super().forward(x)


def test_a_buffer_of_infinity_that_changes_is_refused(hub):
    samples = TensorDataset(torch.randn(ROWS, 1), torch.randn(ROWS, 1))
    start(hub, Watcher(), samples, loss_fn=nn.MSELoss())
    assert "'least' began with infinity" in hub.failure(job_of(hub))


def test_init_from_may_have_the_prefixes_of_wrappers(hub):
    module, samples = nn.Linear(1, 1), TensorDataset(torch.randn(ROWS, 1), torch.randn(ROWS, 1))
    start(hub, nn.Linear(1, 1), samples, loss_fn=nn.MSELoss())
    saved = {f"module._orig_mod.{name}": value for name, value in module.state_dict().items()}
    save_file(saved, hub.folder / "wrapped.safetensors")
    job = job_of(hub)
    job["model"]["init_from"] = "wrapped.safetensors"
    plain_loop(module, lambda m: functional.mse_loss(m(samples.tensors[0]), samples.tensors[1]))
    torch.testing.assert_close(model_of(hub.train(job)), dict(module.state_dict()))


def test_only_frozen_parts_and_norms_stay_in_eval_mode():
    def backbone():
        frozen_norm = nn.BatchNorm1d(2).requires_grad_(False)
        return nn.Sequential(nn.Linear(2, 2), nn.Dropout(), nn.BatchNorm1d(2), frozen_norm).eval()

    parts = {
        "trained": backbone(),
        "frozen": backbone().requires_grad_(False),
        "norm": nn.BatchNorm1d(2).eval(),
        "dropout": nn.Dropout().eval(),
    }
    module = nn.ModuleDict(parts)
    model = Model(module, torch.device("cpu"))
    model.set_training(False)
    model.set_training(True)
    training = {name for name, part in module.named_modules() if part.training}
    assert training == {"", "trained", "trained.0", "trained.1", "trained.2"}
