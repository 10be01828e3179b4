"""What the tests that repeat a job in PyTorch share."""

import copy

import torch
from safetensors.torch import load_file, save_file
from torch.nn.functional import cross_entropy

from tests.cluster.jobs import CLASSES, SIDE, make_images
from tools.reference import Cnn, Mlp, as_input, read_idx

MEAN, STD = 0.4, 0.25
SITES = [11, 40, 97]
OPTIMIZERS = {"sgd": torch.optim.SGD, "adam": torch.optim.Adam, "adamw": torch.optim.AdamW}
SGD = {"sgd": {"lr": 0.05}}
# With the default eps, Adam turns a gradient's rounding error near zero into a whole step.
ADAM = {"lr": 0.002, "eps": 1e-4, "weight_decay": 0.1}


def make_sites(cluster):
    for shard, size in enumerate(SITES):
        make_images(cluster.folder / f"site{shard}", size, seed=shard)


def load(cluster, site, split="train"):
    images, labels = read_idx(cluster.folder / site, split)
    return as_input(images, MEAN, STD), labels


def start(cluster, kind):
    """A module, and the fields of a job that starts from its weights."""
    torch.manual_seed(3)
    module = Cnn(SIDE, CLASSES) if kind == "cnn" else Mlp(SIDE, CLASSES, dropout=0)
    path = cluster.fresh_path("init.safetensors")
    save_file(module.state_dict(), path)
    return module, {kind: {"dropout": 0} if kind == "mlp" else {}, "init_from": path.name}


def job_for(model, path, partition, strategy, count, **fields):
    data = {"idx": {"path": path}, "normalize": {"mean": [MEAN], "std": [STD]}}
    return {
        "model": model,
        "data": data | {"partition": {partition: {}}},
        "optimizer": SGD,
        "batch_size": 128,
        "strategy": strategy,
        "workers": {"count": count},
    } | fields


def make_optimizer(settings, module):
    [(kind, arguments)] = settings.items()
    return OPTIMIZERS[kind](module.parameters(), **arguments)


def flat(module):
    return torch.nn.utils.parameters_to_vector(module.parameters()).detach()


def assert_matches(results, module, before):
    assert (flat(module) - before).abs().max() > 1e-3
    ours = load_file(results.folder / "model.safetensors")
    torch.testing.assert_close(ours, dict(module.state_dict()), atol=1e-5, rtol=0)


def step_on(optimizer, module, gradient):
    parts = gradient.split([p.numel() for p in module.parameters()])
    for parameter, part in zip(module.parameters(), parts, strict=True):
        parameter.grad = part.view_as(parameter)
    optimizer.step()


class LocalSteps:
    """LocalSGD, or with `outer` DiLoCo, on full batches. `module` is the global model."""

    def __init__(self, module, shards, inner, outer=None):
        self.module = module
        self.shards = shards
        self.replicas = [copy.deepcopy(module) for _ in shards]
        self.inner = [make_optimizer(inner, replica) for replica in self.replicas]
        self.outer = make_optimizer(outer or {"sgd": {"lr": 1}}, module)

    def round(self, steps):
        total = sum(len(labels) for _, labels in self.shards)
        mean = 0
        for replica, inner, (inputs, labels) in zip(
            self.replicas, self.inner, self.shards, strict=True
        ):
            replica.load_state_dict(self.module.state_dict())
            for _ in range(steps):
                inner.zero_grad()
                cross_entropy(replica(inputs), labels).backward()
                inner.step()
            mean += flat(replica).double() * len(labels) / total
        step_on(self.outer, self.module, (flat(self.module) - mean).float())

    def heal(self, joiner, source):
        self.inner[joiner].load_state_dict(copy.deepcopy(self.inner[source].state_dict()))


def first_epoch(size):
    """The order in which a job with seed 0 deals its samples: Fisher-Yates on SplitMix64."""
    state = 0

    def draw():
        nonlocal state
        z = state = (state + 0x9E3779B97F4A7C15) % 2**64
        for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
            z = (z ^ z >> shift) * factor % 2**64
        return z ^ z >> 31

    # The purpose, the shard and the epoch, and one more turn.
    for coordinate in (1, 0, 0, 0):
        state = draw() ^ coordinate
    order = list(range(size))
    for i in range(size, 1, -1):
        j = draw() * i >> 64
        order[i - 1], order[j] = order[j], order[i - 1]
    return order
