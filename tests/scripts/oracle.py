"""Repeats a job of examples/script/train.py in plain PyTorch, from the manual and none of the
package. Only who was dealt which samples is taken from the results."""

import copy
import math
import runpy

import torch
from safetensors.torch import load_file
from torch.optim.lr_scheduler import OneCycleLR
from torch.utils.data import default_collate

from tests.clients.oracle import draws, shuffle
from tests.cluster.gpus import DEVICE
from tools.processes import ROOT

EXAMPLE = runpy.run_path(str(ROOT / "examples/script/train.py"))
SAMPLES = 190
STRATEGIES = {
    "single": {"single": {"epochs": 6}},
    "fedavg": {"fedavg": {"rounds": 6}},
    "local_sgd": {"local_sgd": {"rounds": 6, "sync_every": 4}},
    "diloco": {"diloco": {"rounds": 6, "sync_every": 4}},
}
MESHES = {
    "ddp": {"ddp": {"epochs": 6}},
    "fsdp": {"fsdp": {"epochs": 6}},
    "mesh_local_sgd": {"local_sgd": {"rounds": 6, "sync_every": 4, "transport": "mesh"}},
    "mesh_diloco": {"diloco": {"rounds": 6, "sync_every": 4, "transport": "mesh"}},
}


def job_for(kind, **fields):
    count = 1 if kind == "single" else 2
    config = {"dtype": "float64", "samples": SAMPLES, "width": 4}
    return {
        "seed": 3,
        "model": {"script": {"path": "train.py", "config": config}},
        "batch_size": 16,
        "strategy": (STRATEGIES | MESHES)[kind],
        "workers": {"count": count, "min": count},
    } | fields


class Shard:
    """One worker's own model, optimiser and scheduler, which never stop."""

    def __init__(self, model, total_steps):
        self.model = copy.deepcopy(model)
        self.optimizer = torch.optim.AdamW(EXAMPLE["parameter_groups"](self.model))
        self.scheduler = OneCycleLR(self.optimizer, 0.03, total_steps=total_steps)

    def step(self, data, *batches):
        """On the mean gradient of batches of one size, which start from the same buffers."""
        self.optimizer.zero_grad()
        before, after, total = [b.clone() for b in self.model.buffers()], [], 0
        for indices, seed in batches:
            for buffer, value in zip(self.model.buffers(), before, strict=True):
                buffer.copy_(value)
            torch.manual_seed(seed + 1)
            x, y = default_collate([data[index] for index in indices])
            torch.manual_seed(seed)
            loss = torch.nn.functional.cross_entropy(self.model(x.to(DEVICE)), y.to(DEVICE))
            (loss / len(batches)).backward()
            after.append([b.clone() for b in self.model.buffers()])
            total += loss.item() * len(indices)
        for buffer, *values in zip(self.model.buffers(), *after, strict=True):
            buffer.copy_(sum(values) / len(values))
        torch.nn.utils.clip_grad_norm_(self.model.parameters(), 1)
        self.optimizer.step()
        self.scheduler.step()
        return total


def batches_of(job, update, done):
    """The indices and the seed of each."""
    seed, size = job["seed"], job["batch_size"]
    shard = 0 if update["ranges"] else update["shard"]
    own = range(SAMPLES) if update["ranges"] else range(shard, SAMPLES, job["workers"]["count"])
    spans = [(r["begin"], r["end"]) for r in update["ranges"]]
    for begin, end in spans or [(done * len(own), (done + 1) * len(own))]:
        order = shuffle(own, draws(seed, 1, shard, begin // len(own)))
        for at in range(begin, end, size):
            indices = [order[p % len(own)] for p in range(at, min(at + size, end))]
            yield indices, draws(draws(seed, 2, shard)(), 2, at)()


def combine(model, outer, trained):
    """`trained` has each shard's state dict, and its weight."""
    total = sum(weight for _, weight in trained)
    parameters = dict(model.named_parameters())
    for name, value in model.state_dict().items():
        if not value.is_floating_point():
            value.copy_(max(state[name] for state, _ in trained))
            continue
        mean = sum(state[name] * weight for state, weight in trained) / total
        if name in parameters:
            parameters[name].grad = value - mean
        else:
            value.copy_(mean)
    outer.step()


def figures_of(model):
    test = EXAMPLE["Strokes"](400, seed=2, augment=False)
    with torch.no_grad():
        logits = copy.deepcopy(model).eval()(test.images.to(DEVICE)).cpu()
    found = logits.argmax(1)
    hits, wrong = int((found * test.labels).sum()), int((found != test.labels).sum())
    loss = torch.nn.functional.cross_entropy(logits, test.labels).item()
    return {"loss": loss, "f1": 2 * hits / (2 * hits + wrong)}


def check(job, results):
    torch.set_default_dtype(torch.float64)
    try:
        (_check_steps if job["strategy"].keys() & {"ddp", "fsdp"} else _check)(job, results)
    finally:
        torch.set_default_dtype(torch.float32)


def _check_steps(job, results):
    """Two ranks take the halves of each joined batch."""
    data, joined = EXAMPLE["Strokes"](SAMPLES, seed=1, augment=True), 2 * job["batch_size"]
    torch.manual_seed(job["seed"])
    own = Shard(EXAMPLE["make_model"](4).to(DEVICE), 6 * math.ceil(SAMPLES / joined))
    assert len(results.rounds) == 6
    for epoch, line in enumerate(results.rounds):
        loss, last = 0, (epoch + 1) * SAMPLES
        for begin in range(epoch * SAMPLES, last, joined):
            half = min(joined, last - begin) // 2
            halves = [{"begin": at, "end": at + half} for at in (begin, begin + half)]
            loss += own.step(data, *batches_of(job, {"ranges": halves}, 0))
        assert abs(line["train_loss"] - loss / SAMPLES) < 1e-6
        expected = figures_of(own.model)
        torch.testing.assert_close(line["eval"]["metrics"], expected, rtol=0, atol=1e-6)
    stored = load_file(results.folder / "model.safetensors", DEVICE)
    torch.testing.assert_close(stored, dict(own.model.state_dict()), rtol=0, atol=1e-6)


def _check(job, results):
    [(kind, settings)] = job["strategy"].items()
    count = job["workers"]["count"]
    per_round = settings.get("sync_every") or math.ceil(SAMPLES / count / job["batch_size"])
    data = EXAMPLE["Strokes"](SAMPLES, seed=1, augment=True)
    torch.manual_seed(job["seed"])
    model = EXAMPLE["make_model"](4).to(DEVICE)
    momentum = {"lr": 0.7, "momentum": 0.9, "nesterov": True} if kind == "diloco" else {"lr": 1}
    outer = torch.optim.SGD(model.parameters(), **momentum)
    shards = [Shard(model, 6 * per_round) for _ in range(count)]
    assert [line["round"] for line in results.rounds] == [1, 2, 3, 4, 5, 6]
    for done, line in enumerate(results.rounds):
        trained, loss = [], 0
        for update in line["updates"]:
            shard = shards[update["shard"]]
            shard.model.load_state_dict(model.state_dict())
            if kind == "fedavg":
                shard.optimizer.state.clear()
            batches = list(batches_of(job, update, done))
            assert len(batches) == per_round
            loss += sum(shard.step(data, batch) for batch in batches)
            trained.append((shard.model.state_dict(), sum(len(batch[0]) for batch in batches)))
        combine(model, outer, trained)
        assert abs(line["train_loss"] - loss / line["samples"]) < 1e-6
        torch.testing.assert_close(line["eval"]["metrics"], figures_of(model), rtol=0, atol=1e-6)
    stored = load_file(results.folder / "model.safetensors", DEVICE)
    torch.testing.assert_close(stored, dict(model.state_dict()), rtol=0, atol=1e-6)
