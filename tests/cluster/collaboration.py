"""Whole rounds of `personalized` in PyTorch, for clients whose samples make one batch."""

import math

import torch
from torch.nn.functional import cosine_similarity, pad

from tests.cluster.adapters import Adapted, tail


def is_shared(share, name):
    if ".router." in name:
        return share in ("all", "ffalora", "fedsalora")
    if ".experts." not in name:
        return True
    expert = int(name.split(".experts.")[1].split(".")[0])
    return {
        "expert_0": expert == 0,
        "expert_01": expert < 2,
        "ffalora": "lora_B" in name,
        "fedsalora": "lora_A" in name,
    }.get(share, True)


def adamw(tensors, settings):
    return torch.optim.AdamW(
        tensors, **{key: settings[key] for key in ("lr", "betas", "eps", "weight_decay")}
    )


class Client:
    def __init__(self, job, base, tensors, samples, index):
        self.job, self.samples, self.tensors = job, samples, tensors
        self.lora = job["model"]["lora"]
        self.share = job["strategy"]["personalized"]["share"]
        self.model = Adapted(base, self.lora, tensors, index)
        self.shared = [n for n in tensors if is_shared(self.share, n) and "active_rank" not in n]
        self.turns = self.lora.get("router", {}).get("alternating")
        trained = {
            name: tensor.requires_grad_()
            for name, tensor in tensors.items()
            if tensor.is_floating_point() and (self.share != "ffalora" or name in self.shared)
        }
        routers = [name for name in trained if self.turns and ".router." in name]
        settings = job["optimizer"]["adamw"]
        self.optimizer = adamw([t for n, t in trained.items() if n not in routers], settings)
        if routers:
            rate = {"lr": settings["lr"] * self.turns["lr_scale"]}
            self.router_optimizer = adamw([trained[name] for name in routers], settings | rate)
        self.turns = routers and self.turns
        self.steps = 0

    def active_ranks(self):
        suffix = ".active_rank"
        return {n.removesuffix(suffix): t for n, t in self.tensors.items() if n.endswith(suffix)}

    def mask(self):
        for layer, active in self.active_ranks().items():
            a, b = self.model.factors(layer)
            a.data[active:] = 0
            b.data[:, active:] = 0

    def tails(self):
        return {
            layer: tail(*self.model.factors(layer), int(active), self.lora["pruning"]["keep"])
            for layer, active in self.active_ranks().items()
        }

    def train(self):
        settings = self.job["strategy"]["personalized"]
        total, peak = (
            settings["rounds"] * settings["local_steps"],
            self.job["optimizer"]["adamw"]["lr"],
        )
        before = self.tails()
        for _ in range(settings["local_steps"]):
            rate = peak / 10 + 0.9 * peak * (1 + math.cos(math.pi * self.steps / total)) / 2
            self.optimizer.param_groups[0]["lr"] = rate
            self.model.backward(self.samples["train"])
            self.optimizer.step()
            self.mask()
            self.steps += 1
            if self.turns and self.steps % self.turns["every"] == 0:
                for _ in range(self.turns["steps"]):
                    self.model.backward(self.samples[self.turns["data"][:5]])
                    self.router_optimizer.step()
        for layer, size in self.tails().items():
            if size < before[layer]:
                active = self.active_ranks()[layer]
                active.fill_(max(1, math.floor(self.lora["pruning"]["keep"] * int(active))))
        self.mask()

    def load(self, tensors):
        for name, value in tensors.items():
            own = self.tensors[name]
            own.data.copy_(value[: own.shape[0], : own.shape[1]])

    def snapshot(self):
        return {name: self.tensors[name].detach().clone() for name in self.shared}


def score(rule, clients, snapshot):
    if "weights" in rule:
        names = [name for name in snapshot[0] if "lora_" in name]
        return [
            [torch.cat([cosine_similarity(x[n], y[n], 0) for n in names]).mean() for y in snapshot]
            for x in snapshot
        ]
    if "predictions" in rule:
        kept = []
        for client in clients:
            best = client.model.logits(client.samples["reference"][:, :-1])[:, -1].softmax(1)
            kept.append(best * (best >= best.topk(100).values[:, -1:]))
        distances = torch.tensor([[(x - y).abs().sum(1).mean() for y in kept] for x in kept])
        return (-10 * distances / distances.sum(1, keepdim=True)).tolist()
    rows = []
    for client in clients:
        losses = []
        for tensors in snapshot:
            client.load(tensors)
            losses.append(client.model.loss(client.samples["valid"]))
        raw = rule["validation"]["score"] == "perplexity"
        rows.append([-math.exp(loss) if raw else -loss for loss in losses])
    return rows


def trust_matrix(rule, clients, snapshot):
    if "oracle" in rule:
        topics = torch.tensor(rule["oracle"]["topics"], dtype=torch.float32)
        overlap = topics @ topics.T
        return overlap / overlap.sum(1, keepdim=True)
    scores = torch.tensor(score(rule, clients, snapshot))
    bar = scores.topk(rule.get("top_k", len(clients))).values[:, -1:]
    return (scores.masked_fill(scores < bar, -math.inf) / rule["temperature"]).softmax(1)


def padded_sum(tensors, weights):
    rows, columns = (max(t.shape[d] for t in tensors) for d in (0, 1))
    return sum(
        w * pad(t, (0, columns - t.shape[1], 0, rows - t.shape[0]))
        for t, w in zip(tensors, weights, strict=True)
    )


def aggregate(rule, clients, snapshot):
    for name in snapshot[0]:
        tensors = [tensors[name] for tensors in snapshot]
        weights = torch.ones(len(clients))
        if rule == "hetlora" and ".experts." in name:
            weights = torch.tensor([tensor.norm() for tensor in tensors])
        for client in clients:
            client.load({name: padded_sum(tensors, weights / weights.sum())})
    for client in clients:
        client.mask()
    if rule != "flexlora":
        return
    sizes = torch.tensor([len(client.samples["train"]) for client in clients])
    for a in (name for name in snapshot[0] if ".experts." in name and "lora_A" in name):
        b = a.replace("lora_A", "lora_B")
        change = sum(
            size / sizes.sum() * client.model.scale * tensors[b].double() @ tensors[a].double()
            for size, client, tensors in zip(sizes, clients, snapshot, strict=True)
        )
        u, sigma, v = torch.linalg.svd(change, full_matrices=False)
        # A singular vector's sign is free. Ours has its largest entry positive.
        signs = v.gather(1, v.abs().argmax(1, keepdim=True)).sign()
        for client in clients:
            client.load({a: signs * v, b: u * sigma * signs.T / client.model.scale})


def run_rounds(job, base, starts, samples):
    """Gives the clients at the end, and each round's trust matrix."""
    settings = job["strategy"]["personalized"]
    clients = [Client(job, base, starts[i], samples[i], i) for i in range(len(starts))]
    matrices = []
    for _ in range(settings["rounds"]):
        for client in clients:
            client.train()
        snapshot = [client.snapshot() for client in clients]
        if "aggregation" in settings:
            aggregate(settings["aggregation"], clients, snapshot)
            continue
        matrices.append(trust_matrix(settings["trust"], clients, snapshot))
        for client, row in zip(clients, matrices[-1], strict=True):
            client.load({n: padded_sum([s[n] for s in snapshot], row) for n in client.shared})
    return clients, matrices
