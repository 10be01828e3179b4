"""What a Worker takes, refuses and reports. These workers are threads of the test."""

import math
import random
import time

import numpy
import pytest
import torch
from safetensors.torch import save_file
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import regatta
from regatta._loop.device import choose_device
from tests.clients.oracle import Oracle, draws, model_of, shuffle
from tests.clients.workload import FEATURES, Net, focal_loss, job_for, make_data
from tests.cluster.jobs import CLASSES, SIDE, make_images
from tools.processes import until
from tools.reference import Mlp, as_input, read_idx

ALONE = job_for(count=1)


@pytest.mark.parametrize(
    "strategy", [{"fedavg": {"rounds": 2}}, {"local_sgd": {"rounds": 3, "sync_every": 4}}]
)
def test_sites_train_on_their_own_data(hub, strategy):
    sites = [make_data(40, seed=1), make_data(110, seed=2)]
    for name, data in zip("ab", sites, strict=True):
        hub.start_thread(dataset=data, id=name, min_rows=8)
    job = job_for(strategy, data={"partition": {"local": {}}})
    job["workers"]["ids"] = ["a", "b"]
    results = hub.train(job)
    Oracle(job, Net(dropout=0), sites).check(results)
    assert [client["samples"] for client in results.summary["eval"]["clients"]] == [8, 22]


@pytest.mark.parametrize(
    "strategy",
    [
        {"fedavg": {"rounds": 3, "local_steps": 5}},
        {"diloco": {"rounds": 3, "sync_every": 5, "transport": "hub"}},
    ],
)
def test_python_and_cpp_workers_reach_the_same_model(hub, strategy):
    folder = make_images(hub.folder / "images", 150)
    module = Mlp(SIDE, CLASSES, dropout=0)
    save_file(module.state_dict(), hub.folder / "init.safetensors")
    train, test = (read_idx(folder, split) for split in ("train", "t10k"))
    train, test = (TensorDataset(as_input(x, 0, 1), y) for x, y in (train, test))
    hub.start_workers(2)
    for _ in range(2):
        fresh = Mlp(SIDE, CLASSES, dropout=0)
        hub.start_thread(fresh, train, test_dataset=test, loss_fn=nn.CrossEntropyLoss())
    job = job_for(strategy, micro_batch_size=7, compression="int8", data={"limit": 130})
    job["optimizer"] |= {"schedule": {"cosine": {"warmup_steps": 3}}, "clip_grad_norm": 0.5}
    job["model"]["init_from"] = "init.safetensors"
    ours = hub.train(job)
    job["model"] = {"mlp": {"dropout": 0}, "init_from": "init.safetensors"}
    job["data"]["idx"] = {"path": "images"}
    theirs = hub.train(job)

    for name, tensor in model_of(theirs).items():
        assert (model_of(ours)[name] - tensor).abs().median() < 1e-6
        assert (model_of(ours)[name] - tensor).abs().max() < 1e-3
    assert (model_of(ours)["5.weight"] - module.state_dict()["5.weight"]).abs().median() > 1e-4
    assert ours.summary["bytes_sent"] == theirs.summary["bytes_sent"]
    assert ours.summary["eval"]["loss"] == pytest.approx(theirs.summary["eval"]["loss"], rel=1e-4)


def test_fp16_repeats_a_step_that_overflows(hub):
    calls = []

    def loss_fn(logits, labels):
        calls.append(logits.dtype)
        return 100 * focal_loss(logits, labels)

    hub.start_thread(loss_fn=loss_fn)
    job = job_for({"fedavg": {"rounds": 1}}, 1, precision="fp16", optimizer={"sgd": {"lr": 0.001}})
    results = hub.train(job)
    assert calls.count(torch.float16) > 13 == model_of(results)["norm.num_batches_tracked"]
    Oracle(job, Net(dropout=0), loss=loss_fn).check(results, tolerance=1e-3)


class Sentences:
    """Dicts of unequal length, with an augmentation that draws on every generator."""

    def __len__(self):
        return 60

    def __getitem__(self, index):
        noise = random.random() + numpy.random.rand() + torch.rand(()).item()
        return {"words": numpy.arange(1 + index % 5), "score": index % 5 + noise / 10}


def pad(samples):
    words = [torch.from_numpy(sample["words"]) for sample in samples]
    scores = torch.tensor([sample["score"] for sample in samples])
    return {"words": nn.utils.rnn.pad_sequence(words, batch_first=True), "scores": scores}


def test_a_train_step_takes_any_batch_and_the_seed_decides_all_randomness(hub):
    def train_step(model, batch):
        return (model(batch["words"]).squeeze(1) - batch["scores"]).square().mean()

    def make_model():
        return nn.Sequential(nn.EmbeddingBag(5, 4), nn.Dropout(0.1), nn.Linear(4, 1))

    hub.start_thread(make_model, Sentences(), train_step=train_step, collate_fn=pad)
    job = job_for({"fedavg": {"rounds": 3, "local_epochs": 3}}, 1)
    job["optimizer"] = {"sgd": {"lr": 0.02}}
    first = hub.train(job)
    assert first.rounds[-1]["train_loss"] < first.rounds[0]["train_loss"]
    assert first.summary["eval"]["accuracy"] is None
    assert hub.train(job).model_bytes() == first.model_bytes()

    still = hub.train(job | {"seed": 8, "optimizer": {"sgd": {"lr": 0}}})
    torch.manual_seed(8)
    torch.testing.assert_close(model_of(still), dict(make_model().state_dict()))


def test_eval_step_scores_the_test_dataset(hub):
    def eval_step(model, batch):
        assert not model.training and not torch.is_grad_enabled()
        return batch[1].float().mean(), (batch[1] == 0).sum()

    hub.start_thread(test_dataset=make_data(300), eval_step=eval_step)
    summary = hub.train(ALONE | {"evaluation": {"max_batches": 12}}).summary
    assert summary["samples"] == 2 * 250
    found = summary["eval"]
    labels = torch.tensor(shuffle(range(300), draws(ALONE["seed"], 7, 1))[:192]) % 3
    wanted = 192, labels.double().mean().item(), (labels == 0).double().mean().item()
    assert (found["samples"], found["loss"], found["accuracy"]) == pytest.approx(wanted)


class Oddities(nn.Module):
    def __init__(self):
        super().__init__()
        # Over one chunk long, and not contiguous.
        self.wide = nn.Parameter(torch.zeros(50000, FEATURES).t())
        self.unused = nn.Parameter(torch.ones(2, dtype=torch.float64))
        self.norm = nn.BatchNorm1d(FEATURES).eval()
        self.register_buffer("calls", torch.tensor(0, dtype=torch.int32))
        self.register_buffer("flags", torch.tensor([True, False, True]))
        self.register_buffer("brain", torch.full([3], 1.5, dtype=torch.bfloat16))
        self.register_buffer("empty", torch.zeros(0, 2))
        self.register_buffer("mask", torch.tensor(-math.inf), persistent=False)

    def forward(self, x):
        self.calls = self.calls + self.training
        return self.norm(x) @ self.wide[:, -3:]


@pytest.mark.parametrize("code", ["none", "int8"])
def test_unusual_tensors_travel(hub, code):
    hub.start_thread(Oddities())
    job = job_for({"fedavg": {"rounds": 2, "proximal_mu": 0.1}}, 1, compression=code)
    results = hub.train(job)
    state, expected = model_of(results), Oddities().state_dict()
    assert results.summary["eval"]["accuracy"] > 0.7
    assert state["calls"] == 2 * 13
    assert state["wide"][:, :-3].count_nonzero() == 0
    for name in ("unused", "flags", "brain", "empty", "norm.running_mean"):
        torch.testing.assert_close(state[name], expected[name])


@pytest.mark.parametrize(
    ("other", "reason"),
    [
        ({"dataset": make_data(seed=1)}, "Give every worker the same files"),
        ({"data_version": "v2"}, "Give every worker the same files"),
        ({"model": Net(seed=2)}, "frozen or pretrained weights"),
    ],
)
def test_workers_must_agree(hub, other, reason):
    hub.start_thread()
    hub.start_thread(**other)
    assert reason in hub.failure(job_for())


def test_another_model_under_the_same_name_is_named(hub):
    hub.start_thread(nn.Linear(FEATURES, 3))
    hub.start_thread(nn.Linear(FEATURES, 4))
    status = hub.until(hub.submit(job_for()), lambda status: "dropped" in status["waiting_for"])
    reason = status["waiting_for"]
    assert all(part in reason for part in ('tensor "weight"', "F32[3, 6]", "F32[4, 6]"))


class Opaque:
    def __len__(self):
        return 20

    def __getitem__(self, index):
        return object()


class Missing(Opaque):
    def __getitem__(self, index):
        raise FileNotFoundError("cat.png")


@pytest.mark.parametrize(
    ("arguments", "reason"),
    [
        ({"dataset": Missing(), "min_rows": 0}, "cannot be read: FileNotFoundError: cat.png"),
        ({"dataset": Missing()}, "cannot be read: FileNotFoundError: [withheld by the site]"),
        ({"dataset": Opaque()}, "data_version="),
        ({"dataset": []}, "there are no training samples"),
        ({"dataset": [torch.ones(FEATURES)] * 20}, "give train_step(model, batch)"),
        ({"loss_fn": lambda out, _: out.sum(1)}, "the loss has shape [16]"),
        ({"loss_fn": lambda out, _: out.sum().item()}, "the loss is a float"),
        ({"loss_fn": lambda out, _: out.sum().detach()}, "the loss has no gradient"),
        ({"loss_fn": lambda out, _: out.sum() * math.nan}, "NaN"),
        ({"eval_step": lambda *_: (torch.ones(()), 99)}, "Count samples, not tokens"),
        ({"model": lambda: None}, "gave a NoneType, not a Module"),
    ],
)
def test_a_bad_workload_fails_the_job_with_its_cause(hub, arguments, reason):
    hub.start_thread(**arguments)
    assert reason in hub.failure(ALONE)


def test_an_exception_is_tried_three_times_and_its_traceback_is_in_the_log(hub):
    hub.start_thread(nn.Linear(FEATURES + 1, 3), min_rows=0)
    job_id = hub.submit(ALONE)
    with pytest.raises(regatta.JobFailed, match=r"three tries.*RuntimeError.*16x6 and 7x3"):
        hub.client.wait(job_id, timeout=60)
    assert hub.output(job_id).count("Traceback") == 3
    assert hub.workers()["t1"]["state"] == "idle"


def test_neither_a_failed_nor_a_rejected_attempt_leaves_a_trace(hub):
    # By step: one fails midway through round 2, and one spoils an update that is then rejected.
    factors = iter(())

    def loss_fn(logits, labels):
        return focal_loss(logits, labels) * (next(factors, 1) if logits.requires_grad else 1)

    hub.start_thread(loss_fn=loss_fn)
    job = job_for({"diloco": {"rounds": 4, "sync_every": 3}}, 1, compression="int8")
    calm = hub.train(job)
    factors = iter([*[1] * 5, None, *[1] * 5, math.nan])
    results = hub.train(job)
    assert "TypeError" in hub.output(results.summary["id"])
    assert results.summary["rejected_updates"] == {"non_finite": 1}
    assert results.model_bytes() == calm.model_bytes()


def test_a_damaged_snapshot_is_passed_over(hub):
    snapshot = hub.folder / "workers/w.snapshot"
    damage = []

    def loss_fn(logits, labels):
        if not damage and snapshot.exists():
            content = bytearray(snapshot.read_bytes())
            damage.append(len(content) - 1000)
            content[damage[0]] ^= 0x10
            snapshot.write_bytes(content)
            raise OSError("once")
        time.sleep(0 if damage else 0.05)
        return focal_loss(logits, labels)

    hub.start_thread(loss_fn=loss_fn, id="w")
    results = hub.train(ALONE)
    assert damage
    assert "going on from" not in hub.output(results.summary["id"])
    Oracle(ALONE, Net(dropout=0)).check(results)


def test_a_job_waits_for_its_own_name_and_labels(hub):
    hub.start_thread(name="other", labels={"site": "a"})
    hub.start_thread(labels={"site": "b"})
    until(lambda: len(hub.workers()) == 2, "the workers")
    job_id = hub.submit(ALONE | {"workers": {"labels": {"site": "a"}}})
    with pytest.raises(TimeoutError, match="It is waiting for"):
        hub.client.wait(job_id, timeout=1)
    hub.start_thread(labels={"site": "a"}, id="fits")
    assert [worker["id"] for worker in hub.finish(job_id).summary["workers"]] == ["fits"]


def test_ids_are_unique_and_a_drained_worker_returns(site):
    site.start_coordinator("--heartbeat-timeout=1s")
    for _ in range(2):
        site.start_thread(id=None)
    until(lambda: [w["state"] for w in site.workers().values()] == ["idle"] * 2, "the workers")
    first, second = sorted(site.workers())
    assert first.endswith("-net-0") and second.endswith("-net-1")

    settings = {"loss_fn": focal_loss, "name": "net", "coordinator": site.address, "id": first}
    with pytest.raises(regatta.WorkerFailed, match=first):
        regatta.Worker(Net(), make_data(), exit_when_idle=30, **settings).run()

    site.cli("drain", second)
    until(lambda: sum(thread.is_alive() for _, thread in site.threads) == 1, "one to return")


def test_a_worker_without_a_coordinator_returns_when_idle(site):
    site.start_thread(exit_when_idle=0.3)
    [(_, thread)] = site.threads
    thread.join(20)
    assert not thread.is_alive()


def masked():
    module = nn.Linear(1, 1)
    module.register_buffer("mask", torch.tensor(math.nan))
    return module


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"loss_fn": None}, "give either loss_fn"),
        ({"train_step": focal_loss}, "and not both"),
        ({"loss_fn": nn.MSELoss(reduction="sum")}, 'reduction="mean"'),
        ({"name": "my model"}, "name: 'my model' is not valid"),
        ({"id": "../w"}, "id: '../w' is not valid"),
        ({"coordinator": "127.0.0.1"}, "is not HOST:PORT"),
        ({"device": "cuda:99"}, "there is no cuda:99"),
        ({"labels": {"gpus": 2}}, "labels: give at most 64, as strings"),
        ({"min_rows": -1}, "min_rows: -1 is not"),
        ({"grace": math.nan}, "grace must be"),
        ({"dataset": DataLoader(make_data())}, "a DataLoader cannot be dealt out by index"),
        ({"model": Net().requires_grad_(False)}, "nothing to train"),
        ({"model": nn.LazyLinear(3)}, "Run a batch through the model first"),
        ({"model": nn.Linear(1, 1, dtype=torch.complex64)}, "cannot be sent"),
        ({"model": masked()}, "persistent=False"),
    ],
)
def test_bad_arguments_are_refused_at_once(arguments, message):
    usual = {"model": Net(), "dataset": make_data(), "loss_fn": focal_loss, "name": "net"}
    with pytest.raises((ValueError, TypeError)) as refused:
        regatta.Worker(**usual | arguments)
    assert message in str(refused.value)


@pytest.mark.parametrize(
    ("complaint", "refused"),
    [
        ("Found no NVIDIA driver on your system. Please check that you have an NVIDIA GPU", False),
        ("No CUDA GPUs are available", False),
        ("The NVIDIA driver on your system is too old (found version 12040).", True),
        ("Unexpected error from cudaGetDeviceCount(). Error 803: system has unsupported", True),
    ],
)
def test_auto_takes_the_cpu_only_where_there_is_no_gpu(monkeypatch, complaint, refused):
    def init():
        raise RuntimeError(complaint)

    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.setattr(torch.cuda, "init", init)
    if refused:
        with pytest.raises(ValueError, match=r'NVIDIA\'s driver: .*device="cpu"'):
            choose_device("auto")
    else:
        assert choose_device("auto") == torch.device("cpu")
