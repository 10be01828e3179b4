"""Tiny pretrained models, and mixtures of LoRA experts on them, written naively in PyTorch."""

import copy
import math
import subprocess

import torch
from safetensors.torch import load_file, save_file
from torch.nn.functional import linear, one_hot, softplus
from transformers import GPT2Config, GPT2LMHeadModel, LlamaConfig, LlamaForCausalLM

from tests.cluster.text import LENGTH, TINY, loss_on, windows
from tools.processes import BUILD

VOCABULARY = TINY["vocab_size"]
LLAMA = {
    "vocab_size": VOCABULARY,
    "hidden_size": 24,
    "intermediate_size": 20,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "max_position_embeddings": 64,
}
ATTENTION = {"gpt2": ["c_attn", "c_proj"], "llama": ["q_proj", "k_proj", "v_proj", "o_proj"]}
EXPERT = {"gpt2": ["c_fc", "c_proj"], "llama": ["gate_proj", "up_proj", "down_proj"]}


def save_base(cluster, family, dtype=torch.float32, shard_size="1GB", **config):
    """A module with no weight left at 0 or 1, and a job's `model` that loads it."""
    torch.manual_seed(3)
    if family == "gpt2":
        module = GPT2LMHeadModel(GPT2Config(**TINY | config, bos_token_id=0, eos_token_id=0))
    else:
        module = LlamaForCausalLM(LlamaConfig(**LLAMA | config))
    for parameter in module.parameters():
        parameter.data = (parameter + 0.15 * torch.randn_like(parameter)).detach().to(dtype)
    folder = cluster.fresh_path("base")
    module.save_pretrained(folder, max_shard_size=shard_size)
    for parameter in module.parameters():
        parameter.data = parameter.data.float()
    return module.eval(), {family: {}, "pretrained": {"path": folder.name}}


def save_clients(cluster, family, sizes, validation=4):
    """A folder of token files, a job's `data` for it, and each client's samples by split.

    The last client draws from other tokens than the rest."""
    folder = cluster.fresh_path("tokens") / str(len(sizes))
    folder.mkdir(parents=True)
    generator = torch.Generator().manual_seed(1)

    def write(name, samples, low):
        ids = torch.randint(low, low + 30, (samples * LENGTH + 1,), generator=generator)
        ids.numpy().astype("uint16" if family == "gpt2" else "uint32").tofile(folder / name)
        return windows(ids)

    clients = []
    for i, size in enumerate(sizes):
        low = 60 if i == len(sizes) - 1 else 0
        counts = {"train": size, "valid": validation, "test": 3}
        clients.append({s: write(f"{s}_{i}.bin", n, low) for s, n in counts.items()})
    reference = write("ref.bin", 5, 20)
    data = {
        "tokens": {"path": f"{folder.parent.name}/{folder.name}"},
        "sequence_length": LENGTH,
        "partition": {"local": {}},
    }
    return data, [client | {"reference": reference} for client in clients]


def probe(cluster, model, ids, weights=None):
    """Our logits, loss and gradients for a batch."""
    data = {"synthetic": {"samples": 2}, "sequence_length": ids.shape[1] - 1}
    job = cluster.write({"model": model, "data": data, "strategy": {"single": {}}})
    batch, start, found = (cluster.fresh_path(name) for name in ("batch", "start", "found"))
    save_file({"inputs": ids[:, :-1].clone(), "labels": ids[:, 1:].clone()}, batch)
    if weights:
        save_file({name: value.detach().contiguous() for name, value in weights.items()}, start)
    command = [BUILD / "tests/model_probe", job, start if weights else "-", batch, found]
    subprocess.run(command, check=True, timeout=300, env=cluster.env)
    return load_file(found)


def balance_factors(experts, importance):
    if importance == 0:
        return torch.ones(experts)
    rest = (experts - 1) / (experts * (1 - importance))
    return torch.tensor([1 / (experts * importance)] + [rest] * (experts - 1))


def variation(values):
    return values.var() / (values.mean() ** 2 + 1e-10)


def tail(a, b, active, keep):
    start = max(1, math.floor(keep * active + 1e-9))
    return a[start:active].norm() * b[:, start:active].norm()


class Adapted:
    """`tensors` on a frozen module. Each expert is a whole copy of the feed-forward layers.

    `lora` is the job's, with its defaults."""

    def __init__(self, base, lora, tensors, client=0):
        self.module = copy.deepcopy(base).requires_grad_(False)
        self.family = base.config.model_type
        self.lora = lora
        self.tensors = tensors
        rank, self.experts = (lora[key][client % len(lora[key])] for key in ("ranks", "experts"))
        self.scale = lora["alpha"] / (rank if lora["scaling"] == "rank" else math.sqrt(rank))
        self.penalties = []
        self.training = False
        for name, layer in list(self.module.named_modules()):
            if name.endswith((".attn", ".self_attn")):
                self.adapt(layer, name, ATTENTION[self.family])
            if name.endswith(".mlp"):
                copies = [copy.deepcopy(layer) for _ in range(self.experts)]
                for e, expert in enumerate(copies):
                    self.adapt(expert, f"{name}.experts.{e}", EXPERT[self.family])
                layer.forward = lambda h, name=name, copies=copies: self.mix(name, copies, h)

    def factors(self, layer):
        return self.tensors[f"{layer}.lora_A.weight"], self.tensors[f"{layer}.lora_B.weight"]

    def adapt(self, module, scope, names):
        for name in names:

            def add(_, inputs, output, layer=f"{scope}.{name}"):
                a, b = self.factors(layer)
                if ".experts." in layer and "pruning" in self.lora:
                    active = int(self.tensors.get(f"{layer}.active_rank", len(a)))
                    pruning = self.lora["pruning"]
                    self.penalties.append(pruning["weight"] * tail(a, b, active, pruning["keep"]))
                return output + self.scale * inputs[0] @ a.T @ b.T

            getattr(module, name).register_forward_hook(add)

    def mix(self, scope, copies, h):
        outputs = torch.stack([expert(h) for expert in copies], -1)
        if self.experts == 1 or "none" in self.lora["router"]:
            return outputs.mean(-1)
        logits = linear(h.flatten(0, 1), self.tensors[f"{scope}.router.0.weight"])
        if self.family == "llama":
            logits = linear(logits.tanh(), self.tensors[f"{scope}.router.1.weight"])
        return (outputs * self.gates(logits).view(*h.shape[:2], 1, -1)).sum(-1)

    def gates(self, clean):
        k, router = min(self.lora["top_k"], self.experts), self.lora["router"]
        sigma = softplus(torch.tensor(0.0)) + 0.01
        noisy = self.family == "llama" and self.training
        logits = clean + sigma * torch.randn_like(clean) if noisy else clean
        chosen = one_hot(logits.topk(k).indices, self.experts).sum(1).bool()
        if k == 1:
            gates = chosen * logits.softmax(1) / logits.softmax(1).detach()
        else:
            gates = logits.masked_fill(~chosen, -math.inf).softmax(1)
        c = balance_factors(self.experts, router["expert0_importance"])
        if self.family == "gpt2":
            shares = chosen.sum(0) / chosen.sum()
            loss = self.experts * (c * shares * logits.softmax(1).mean(0)).sum()
            loss = loss / self.module.config.n_layer
        else:
            load = chosen.sum(0).float()
            if k < self.experts:
                ranked = logits.sort(descending=True).values
                bar = torch.where(chosen, ranked[:, k, None], ranked[:, k - 1, None])
                load = torch.distributions.Normal(0, 1).cdf((clean - bar) / sigma).sum(0)
            loss = variation(c * gates.sum(0)) + variation(c * load)
        self.penalties.append(router["balance_weight"] * loss)
        return gates

    def logits(self, ids):
        self.training = False
        with torch.no_grad():
            return self.module(ids).logits

    def loss(self, samples):
        self.training = False
        with torch.no_grad():
            return loss_on(self.module, samples).item()

    def backward(self, samples):
        """Leaves each trained tensor with only this batch's gradient. Gives the reported loss."""
        self.training, self.penalties = True, []
        for tensor in self.tensors.values():
            tensor.grad = None
        loss = loss_on(self.module, samples)
        (loss + sum(self.penalties)).backward()
        return loss.detach()
