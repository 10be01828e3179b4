"""The adapters and routed experts of `model.lora`, on a GPT-2 or a Llama of transformers."""

import copy
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from regatta.v1.model_pb2 import Lora

_ATTENTION = ("c_attn", "c_proj", "q_proj", "k_proj", "v_proj", "o_proj")
_FEED_FORWARD = ("c_fc", "c_proj", "gate_proj", "up_proj", "down_proj")


class Adapted(nn.Module):
    """A frozen linear layer with its low-rank change."""

    def __init__(
        self, layer: nn.Module, a: Tensor, b: Tensor, scale: float, dropout: float
    ) -> None:
        super().__init__()
        self.layer, self.scale, self.dropout = layer, scale, nn.Dropout(dropout)
        self.a, self.b = nn.Parameter(a), nn.Parameter(b)

    def forward(self, x: Tensor) -> Any:
        low = functional.linear(self.dropout(x), self.a)
        return self.layer(x) + self.scale * functional.linear(low, self.b)


class Experts(nn.Module):
    """Copies of one feed-forward layer, which share its frozen weights. It routes as an evaluation
    does, without noise. Without a router, it takes the experts' mean."""

    def __init__(self, experts: list[nn.Module], router: list[Tensor], top_k: int) -> None:
        super().__init__()
        self.experts, self.router = nn.ModuleList(experts), nn.ParameterList(router)
        self.top_k = min(top_k, len(experts))

    def forward(self, x: Tensor) -> Tensor:
        outputs = torch.stack([expert(x) for expert in self.experts], -1)
        if not self.router:
            return outputs.mean(-1)
        logits = functional.linear(x, self.router[0])
        if len(self.router) > 1:
            logits = functional.linear(logits.tanh(), self.router[1])
        best, chosen = logits.topk(self.top_k)
        gates = torch.zeros_like(logits).scatter(-1, chosen, best.softmax(-1))
        return (outputs * gates.unsqueeze(-2)).sum(-1)


def add_adapters(
    model: Any, tensors: Mapping[str, Tensor], lora: Lora, experts: int, scale: float
) -> None:
    """Raises KeyError for a tensor that is missing."""

    def adapt(scope: str, name: str, layer: nn.Module) -> Adapted:
        a, b = (tensors[f"{scope}.{name}.lora_{factor}.weight"] for factor in "AB")
        return Adapted(layer, a, b, scale, lora.dropout)

    layers = 2 if model.config.model_type == "llama" else 1
    routed = experts > 1 and not lora.router.HasField("none")
    for path, module in list(model.named_modules()):
        if path.endswith((".attn", ".self_attn")):
            model.set_submodule(path, _adapted(module, _ATTENTION, partial(adapt, path)))
        elif path.endswith(".mlp"):
            scopes = [f"{path}.experts.{number}" for number in range(experts)]
            copies = [_adapted(module, _FEED_FORWARD, partial(adapt, scope)) for scope in scopes]
            router = [tensors[f"{path}.router.{at}.weight"] for at in range(layers * routed)]
            model.set_submodule(path, Experts(copies, router, lora.top_k))


def _adapted(
    module: nn.Module, names: tuple[str, ...], adapt: Callable[[str, nn.Module], Adapted]
) -> nn.Module:
    """A shallow copy, in which the layers of those names have adapters."""
    twin = copy.copy(module)
    twin._modules = {
        name: adapt(name, layer) if name in names else layer
        for name, layer in module.named_children()
    }
    return twin
