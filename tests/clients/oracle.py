"""Repeats an external job in plain PyTorch, from docs/protocol.md and none of the package."""

import copy
import math

import numpy
import torch
from torch.nn.utils import clip_grad_norm_

from tests.clients.workload import Net, focal_loss, make_data
from tests.cluster.oracle import OPTIMIZERS


def draws(seed, *keys):
    state = seed

    def draw():
        nonlocal state
        z = state = (state + 0x9E3779B97F4A7C15) % 2**64
        for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
            z = (z ^ z >> shift) * factor % 2**64
        return z ^ z >> 31

    for key in keys:
        state = draw() ^ key
    state = draw()
    return draw


def shuffle(items, draw):
    items = list(items)
    for i in range(len(items), 1, -1):
        j = draw() * i >> 64
        items[i - 1], items[j] = items[j], items[i - 1]
    return items


def hashes(count):
    return numpy.arange(1, count + 1, dtype=numpy.uint64) * numpy.uint64(0x9E3779B97F4A7C15)


def held_out(count, share=0.2):
    return numpy.flatnonzero((hashes(count) >> 11) * 2.0**-53 < share).tolist()


def optimizer_for(settings, module):
    [kind] = settings.keys() & OPTIMIZERS.keys()
    return OPTIMIZERS[kind](trained(module), **settings[kind])


def trained(module):
    return [parameter for parameter in module.parameters() if parameter.requires_grad]


def lossy(change, code):
    if code == "bf16":
        return change.bfloat16().float()
    blocks = [(block, block.abs().max() / 127) for block in change.flatten().split(256)]
    return torch.cat([(b / scale).round() * scale for b, scale in blocks]).view_as(change)


class Oracle:
    """`module` is the global model. Only who was dealt which samples is taken from the results."""

    def __init__(self, job, module=None, sites=None, loss=focal_loss):
        self.job = job
        self.module = module or Net()
        self.sites = sites
        self.loss = loss
        [(self.kind, self.strategy)] = job["strategy"].items()
        self.count = job["workers"]["count"]
        usual = {"sgd": {"lr": 1}}
        if self.kind == "diloco":
            usual = {"sgd": {"lr": 0.7, "momentum": 0.9, "nesterov": True}}
        self.outer = optimizer_for(self.strategy.get("outer_optimizer", usual), self.module)
        self.replicas = {}

    def split(self, shard):
        """The data, and its indices for training and for testing."""
        data = self.sites[shard] if self.sites else make_data()
        test = held_out(len(data), self.job.get("evaluation", {}).get("holdout", 0.2))
        train = [i for i in range(len(data)) if i not in test]
        return data, train[: self.job.get("data", {}).get("limit")], test

    def batches(self, update, done):
        """Each one's dropout seed, inputs and labels, after `done` rounds."""
        size, seed = self.job["batch_size"], self.job["seed"]
        shard = 0 if update["ranges"] else update["shard"]
        data, own, _ = self.split(shard)
        spans = [(r["begin"], r["end"]) for r in update["ranges"]]
        if not spans:
            own = own if self.sites else own[shard :: self.count]
            spans = [(epoch * len(own), (epoch + 1) * len(own)) for epoch in range(200)]
        cuts = [range(at, min(at + size, end)) for b, end in spans for at in range(b, end, size)]
        if not update["ranges"]:
            steps = self.strategy.get("local_steps") or self.strategy.get("sync_every")
            steps = steps or self.strategy.get("local_epochs", 1) * math.ceil(len(own) / size)
            cuts = cuts[done * steps :][:steps]
        epochs = {p // len(own) for cut in cuts for p in cut}
        orders = {epoch: shuffle(own, draws(seed, 1, shard, epoch)) for epoch in epochs}
        return [
            (
                draws(draws(seed, 2, shard)(), 2, cut[0])(),
                *data[[orders[p // len(own)][p % len(own)] for p in cut]],
            )
            for cut in cuts
        ]

    def rate(self, step, total):
        settings = self.job["optimizer"]
        peak = next(settings[kind]["lr"] for kind in OPTIMIZERS if kind in settings)
        [(shape, schedule)] = settings.get("schedule", {"constant": {}}).items()
        warmup, floor = schedule.get("warmup_steps", 0), schedule.get("min_lr", 0)
        if step < warmup or shape == "constant":
            return peak * (step / warmup if step < warmup else 1)
        wave = (1 + math.cos(math.pi * (step - warmup) / (total - warmup))) / 2
        return floor + (peak - floor) * wave

    def backward(self, replica, inputs, labels):
        micro = self.job.get("micro_batch_size", len(labels))
        half = {"bf16": torch.bfloat16, "fp16": torch.float16}.get(self.job.get("precision"))
        for x, y in zip(inputs.split(micro), labels.split(micro), strict=True):
            replica.norm.train(len(y) > 1)
            with torch.autocast("cpu", half, enabled=half is not None):
                loss = self.loss(replica(x), y)
            (loss * len(y) / len(labels)).backward()

    def step(self, replica, inner, inputs, labels):
        inner.zero_grad()
        self.backward(replica, inputs, labels)
        pairs = zip(trained(replica), trained(self.module), strict=True)
        distance = sum((own - start.detach()).square().sum() for own, start in pairs)
        (self.strategy.get("proximal_mu", 0) / 2 * distance).backward()
        clip_grad_norm_(trained(replica), self.job["optimizer"].get("clip_grad_norm", math.inf))
        inner.step()

    def take_joint_steps(self):
        """Those of `ddp`, in which every worker has a whole batch."""
        module, size, steps = self.module.train(), self.job["batch_size"], self.strategy["steps"]
        inner = optimizer_for(self.job["optimizer"], module)
        for step in range(steps):
            span = {"begin": step * self.count * size, "end": (step + 1) * self.count * size}
            replicas = []
            for seed, inputs, labels in self.batches({"ranges": [span]}, 0):
                replicas.append(copy.deepcopy(module))
                replicas[-1].zero_grad()
                torch.manual_seed(seed)
                self.backward(replicas[-1], inputs, labels)
            for own, *parts in zip(trained(module), *map(trained, replicas), strict=True):
                own.grad = (
                    None if parts[0].grad is None else sum(p.grad for p in parts) / len(parts)
                )
            for own, *parts in zip(module.buffers(), *(r.buffers() for r in replicas), strict=True):
                own.copy_(sum(parts) / len(parts))
            clip_grad_norm_(trained(module), self.job["optimizer"]["clip_grad_norm"])
            inner.param_groups[0]["lr"] = self.rate(step, steps)
            inner.step()
        return module.state_dict()

    def work(self, update, done):
        """One worker's samples, its changes to the parameters, and its buffers."""
        if self.kind == "fedavg" or update["worker"] not in self.replicas:
            replica = copy.deepcopy(self.module).train()
            unsent = [torch.zeros_like(parameter) for parameter in trained(replica)]
            inner = optimizer_for(self.job["optimizer"], replica)
            self.replicas[update["worker"]] = replica, inner, unsent
        replica, inner, unsent = self.replicas[update["worker"]]
        replica.load_state_dict(self.module.state_dict())
        batches = self.batches(update, done)
        for step, (seed, inputs, labels) in enumerate(batches, done * len(batches)):
            torch.manual_seed(seed)
            inner.param_groups[0]["lr"] = self.rate(step, self.strategy["rounds"] * len(batches))
            self.step(replica, inner, inputs, labels)
        changes = []
        for start, own, rest in zip(trained(self.module), trained(replica), unsent, strict=True):
            change = start.detach().double() - own.detach()
            if code := self.job.get("compression"):
                change = lossy(rest.add_(change.float()), code)
                rest.sub_(change)
            changes.append(change.double())
        return sum(len(labels) for *_, labels in batches), changes, list(replica.buffers())

    def rows(self, update):
        """What an update weighs: its shard's rows, or its share of a stream that all have."""
        if update["ranges"]:
            return update["samples"]
        own = self.split(update["shard"])[1]
        return len(own if self.sites else own[update["shard"] :: self.count])

    def replay(self, results):
        for done, line in enumerate(results.rounds):
            samples, changes, buffers = zip(
                *(self.work(update, done) for update in line["updates"]), strict=True
            )
            assert list(samples) == [update["samples"] for update in line["updates"]]
            rows = [self.rows(update) for update in line["updates"]]
            weights = torch.tensor(rows).double() / sum(rows)
            for parameter, *parts in zip(trained(self.module), *changes, strict=True):
                parameter.grad = (torch.stack(parts, -1) @ weights).float()
            self.outer.step()
            for buffer, *parts in zip(self.module.buffers(), *buffers, strict=True):
                stack = torch.stack(parts, -1)
                buffer.copy_(stack.double() @ weights if stack.is_floating_point() else stack.max())
        return self.module.state_dict()

    def check(self, results, tolerance=2e-5):
        """The model and its evaluation."""
        assert results.summary["round"] == len(results.rounds) == self.strategy["rounds"]
        before = self.module.head.weight.detach().clone()
        expected = dict(self.replay(results))
        assert (self.module.head.weight - before).abs().max() > 20 * tolerance
        torch.testing.assert_close(model_of(results), expected, atol=tolerance, rtol=0)

        self.module.load_state_dict(model_of(results))
        splits = [self.split(shard) for shard in range(len(self.sites or [0]))]
        inputs, labels = map(torch.cat, zip(*(d[test] for d, _, test in splits), strict=True))
        with torch.no_grad():
            logits = self.module.eval()(inputs)
        found = results.summary["eval"]
        assert found["samples"] == len(labels)
        assert math.isclose(found["loss"], self.loss(logits, labels), rel_tol=1e-5)
        assert found["accuracy"] == (logits.argmax(1) == labels).double().mean()


def model_of(results):
    return dict(torch.load(results.folder / "model.pt", weights_only=True))
