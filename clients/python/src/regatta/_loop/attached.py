"""What a script attaches: the tensors that are combined, and the rest of its state."""

import copy
from collections.abc import Sequence
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from regatta._loop import tree
from regatta._loop.errors import Unfit
from regatta._loop.weights import Weights

# What torch.compile puts before the names in a module that it wraps.
_COMPILED = "_orig_mod."
_NAME = "the attached state"


def weights_of(model: nn.Module, others: Sequence[Any] = ()) -> tuple[Weights, list[Any]]:
    """Gives the tensors to combine, and the objects of `others` that are not combined. The tensors
    are the model's, and any others that the optimisers train."""
    if not isinstance(model, nn.Module):
        raise Unfit(f"the model is a {type(model).__name__}. Give the torch.nn.Module first.")
    if isinstance(model, nn.DataParallel):
        model = model.module
    if isinstance(getattr(model, "_orig_mod", model), nn.parallel.DistributedDataParallel):
        raise Unfit("the job combines the workers' models. Remove DistributedDataParallel.")
    trained = {id(p): p for other in others for p in parameters_of(other)}
    parts: dict[str, nn.Module | torch.Tensor] = {"": model}
    rest = []
    for place, other in enumerate(others):
        if not all(callable(getattr(other, n, None)) for n in ("state_dict", "load_state_dict")):
            raise Unfit(
                f"run.attach was given a {type(other).__name__}, which lacks state_dict or "
                "load_state_dict. Give each optimiser, scheduler and the like as an argument."
            )
        if isinstance(other, nn.Module) and any(id(p) in trained for p in other.parameters()):
            parts[f"attached.{place}."] = other
        else:
            rest.append(other)
    owned = {
        id(p) for part in parts.values() if isinstance(part, nn.Module) for p in part.parameters()
    }
    for place, other in enumerate(others):
        for number, parameter in enumerate(parameters_of(other)):
            if id(parameter) not in owned:
                owned.add(id(parameter))
                parts[f"attached.{place}.{number}"] = parameter
    return Weights(parts, hidden=_COMPILED), rest


def with_inner_optimizers(others: Sequence[Any]) -> list[Any]:
    """Adds the optimisers that attached objects hold, since an optimiser may step an inner one, as
    SAM and Lookahead do."""
    found = {id(other): other for other in others}
    inner = {
        id(held): held
        for other in others
        if not isinstance(other, LRScheduler)
        for held in getattr(other, "__dict__", {}).values()
        if isinstance(held, Optimizer) and id(held) not in found
    }
    return [*others, *inner.values()]


def parameters_of(other: object) -> list[torch.Tensor]:
    groups = other.param_groups if isinstance(other, Optimizer) else []
    return [parameter for group in groups for parameter in group["params"]]


def settings_of(optimizer: Optimizer) -> list[dict[str, Any]]:
    """The optimiser's parameter groups, without their parameters."""
    return [{k: v for k, v in group.items() if k != "params"} for group in optimizer.param_groups]


def apply_settings(optimizer: Optimizer, settings: list[dict[str, Any]]) -> None:
    if len(settings) != len(optimizer.param_groups):
        raise Unfit("an optimiser's groups have changed. Add them all before run.attach.")
    for group, stored in zip(optimizer.param_groups, settings, strict=True):
        for key in group.keys() - stored.keys() - {"params"}:
            del group[key]
        group.update(stored)


class InnerState:
    """Saves and loads the state of the attached objects that are not combined, such as optimisers
    and schedulers. An optimiser's "memories" are its `optimizer.state`, such as momentum."""

    def __init__(self, others: Sequence[Any], device: torch.device) -> None:
        self._others = others
        self._device = device
        self._start = self._copy(memories=True)
        self._bare_start = self._copy(memories=False)
        self._start_memories = [
            copy.deepcopy(_memories_of(other)) if isinstance(other, Optimizer) else None
            for other in others
        ]
        # An object that cannot take its own state back is found now, and not after a crash.
        self._load_copy(self._start)

    def _copy(self, memories: bool) -> tuple[bytes, list[Any]]:
        text, values = tree.flatten(self.states(memories), _NAME)
        return text, [tree.copy_of(value) for value in values]

    def _load_copy(self, held: tuple[bytes, list[Any]]) -> None:
        values = iter(held[1])
        self.load(tree.build(held[0], lambda _: _fresh(next(values)), self._device))

    def capture(self, memories: bool) -> bytes:
        """Encodes the state, or gives no bytes if it is as it was at the start. Without `memories`,
        it leaves out `optimizer.state`."""
        data = self.encode(memories)
        text, values = self._start if memories else self._bare_start
        return b"" if data == tree.join(text, values) else data

    def restore(self, data: bytes | bytearray) -> None:
        if data:
            self.load(tree.decode(data, self._device))
        else:
            self._load_copy(self._bare_start)

    def load(self, states: dict[str, Any]) -> None:
        names = [type(other).__name__ for other in self._others]
        if list(states) != [f"{place} {name}" for place, name in enumerate(names)]:
            stored = [key.split()[1] for key in states]
            raise Unfit(
                f"the job's stored state is of {stored}, but the script "
                f"attaches {names}. Attach what it did when the job began."
            )
        for other, state, start in zip(
            self._others, states.values(), self._start_memories, strict=True
        ):
            if not isinstance(other, Optimizer):
                other.load_state_dict(state)
                continue
            _load_memories(
                other, copy.deepcopy(start) if state["state"] is None else state["state"]
            )
            apply_settings(other, state["groups"])

    def encode(self, memories: bool) -> bytes:
        return tree.encode(self.states(memories), _NAME)

    def states(self, memories: bool) -> dict[str, Any]:
        """The state of each attached object. The values are the live ones, not copies."""
        states = {}
        for place, other in enumerate(self._others):
            states[f"{place} {type(other).__name__}"] = (
                {"groups": settings_of(other), "state": _memories_of(other) if memories else None}
                if isinstance(other, Optimizer)
                else other.state_dict()
            )
        return states


def _fresh(value: Any) -> Any:
    """The optimiser would otherwise change a shard's copy in place."""
    return value.clone() if isinstance(value, torch.Tensor) else value


def _is_ordinary(optimizer: Optimizer) -> bool:
    """Whether the optimiser inherits PyTorch's `state_dict` and `load_state_dict`. Those are then
    bypassed, because loading casts the state to the parameters' types. That would make a round that
    starts from stored state differ from a loop that never stopped."""
    kind = type(optimizer)
    return (
        kind.state_dict is Optimizer.state_dict
        and kind.load_state_dict is Optimizer.load_state_dict
    )


def _memories_of(optimizer: Optimizer) -> Any:
    if not _is_ordinary(optimizer):
        return optimizer.state_dict()
    state = optimizer.state
    return {i: state[p] for i, p in enumerate(parameters_of(optimizer)) if p in state}


def _load_memories(optimizer: Optimizer, memories: Any) -> None:
    if not _is_ordinary(optimizer):
        optimizer.load_state_dict(memories)
        return
    optimizer.state.clear()
    parameters = parameters_of(optimizer) if memories else []
    for index, memory in memories.items():
        parameter = parameters[index]
        # The state may come from a worker with another device. Only `step` stays on the CPU.
        for name, value in memory.items():
            if isinstance(value, torch.Tensor) and value.device != parameter.device:
                on_cpu = name == "step" and not _counts_on_device(optimizer, parameter)
                memory[name] = value if on_cpu else value.to(parameter.device)
        optimizer.state[parameter] = memory


def _counts_on_device(optimizer: Optimizer, parameter: torch.Tensor) -> bool:
    return any(
        (group.get("fused") or group.get("capturable"))
        and any(p is parameter for p in group["params"])
        for group in optimizer.param_groups
    )
