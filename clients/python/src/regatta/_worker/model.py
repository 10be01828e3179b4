"""A module's state dict, as the protocol sees it."""

import itertools
import zlib

import torch
from torch import nn

from regatta._chunks import Layout
from regatta._worker.errors import Unfit
from regatta._worker.tensors import DTYPE_NAMES, Bundle, Tensors, bytes_of, describe
from regatta.v1.tensor_pb2 import (
    TENSOR_ROLE_BUFFER,
    TENSOR_ROLE_FROZEN,
    TENSOR_ROLE_PARAMETER,
    TensorInfo,
    TensorRole,
)


class Model:
    """Tied tensors count once, under their first name. Parameters that need no gradient are
    frozen. Raises Unfit for a module that cannot be sent."""

    def __init__(self, module: nn.Module, device: torch.device) -> None:
        self.module = module.to(device)
        infos: dict[int, TensorInfo] = {}
        state = module.state_dict(keep_vars=True)
        parameters = {id(parameter) for parameter in module.parameters()}
        for name, tensor in state.items():
            if id(tensor) in infos:
                infos[id(tensor)].aliases.append(name)
            else:
                infos[id(tensor)] = _describe(name, tensor, id(tensor) in parameters)
        # What passes to and from the coordinator in each round.
        self.layout = [info for info in infos.values() if info.role != TENSOR_ROLE_FROZEN]
        self._frozen = [info for info in infos.values() if info.role == TENSOR_ROLE_FROZEN]
        self.parameters = [state[i.name] for i in self.layout if i.role == TENSOR_ROLE_PARAMETER]
        if not self.parameters:
            raise Unfit("the model has nothing to train: no parameter has requires_grad.")
        # A part that was put in eval mode on purpose, such as a frozen BatchNorm, stays in it.
        self._kept_in_eval = [m for m in module.modules() if module.training and not m.training]

    def set_training(self, training: bool) -> None:
        self.module.train(training)
        for part in self._kept_in_eval:
            part.training = False

    def _bundle(self, layout: Layout) -> Bundle:
        # Looked up each time, since a forward pass may replace a buffer.
        state = self.module.state_dict()
        return Bundle(layout, {info.name: state[info.name] for info in layout})

    def travelling(self) -> Bundle:
        """The live tensors, not copies."""
        return self._bundle(self.layout)

    def whole(self) -> Bundle:
        return self._bundle(self.layout + self._frozen)

    def frozen_digest(self) -> int:
        digest = 0
        for name, tensor in self._bundle(self._frozen).values.items():
            digest = zlib.crc32(bytes_of(tensor), zlib.crc32(name.encode(), digest))
        return digest

    def load(self, values: Tensors) -> None:
        """Takes the tensors of `layout`."""
        state = {name: values[i.name] for i in self.layout for name in (i.name, *i.aliases)}
        self.module.load_state_dict(state, strict=False)

    def check_layout(self, theirs: Layout) -> None:
        for own, other in itertools.zip_longest(self.layout, theirs):
            if own != other:
                raise Unfit(
                    f"the job's model has {_spell(other)} where this worker's has {_spell(own)}. "
                    "Give every worker of this name the same model."
                )

    def load_given(self, given: Tensors) -> None:
        """Takes a user's state dict. A tied tensor may have any of its names. A frozen one may be
        left out, and cannot be changed, since no other worker would hear of it."""
        unused = dict(given)
        layout, own = self.whole()
        values = {}
        for info in layout:
            found = [unused.pop(name) for name in (info.name, *info.aliases) if name in unused]
            if not found and info.role != TENSOR_ROLE_FROZEN:
                raise Unfit(f"it lacks the model's tensor {info.name!r}.")
            if found:
                values[info.name] = _fit(info, found, own[info.name])
        if unused:
            raise Unfit(f"its tensor {next(iter(unused))!r} is not part of the model.")
        self.load(values)


def _describe(name: str, tensor: object, is_parameter: bool) -> TensorInfo:
    if not isinstance(tensor, torch.Tensor):
        raise Unfit(f"the model's {name!r} is not a tensor. Keep such state in a buffer.")
    if nn.parameter.is_lazy(tensor):
        raise Unfit(f"the model's {name!r} is lazy. Run a batch through the model first.")
    if tensor.dtype not in DTYPE_NAMES or tensor.layout != torch.strided:
        raise Unfit(
            f"the model's {name!r} is a {tensor.layout} tensor of {tensor.dtype}, which cannot be "
            "sent. Use dense, real tensors."
        )
    if not tensor.isfinite().all():
        raise Unfit(
            f"the model's {name!r} holds NaN or infinity. If it is a constant, such as a mask, "
            "register it with persistent=False."
        )
    role = TENSOR_ROLE_BUFFER
    if is_parameter:
        role = TENSOR_ROLE_PARAMETER if tensor.requires_grad else TENSOR_ROLE_FROZEN
    return TensorInfo(name=name, dtype=DTYPE_NAMES[tensor.dtype], shape=tensor.shape, role=role)


def _spell(info: TensorInfo | None) -> str:
    if info is None:
        return "no more tensors"
    role = TensorRole.Name(info.role).removeprefix("TENSOR_ROLE_").lower()
    ties = f" tied to {list(info.aliases)}" if info.aliases else ""
    return f"the {role} {info.name!r} of {describe(info)}{ties}"


def _fit(info: TensorInfo, found: list[torch.Tensor], own: torch.Tensor) -> torch.Tensor:
    """`found` is what a file has under the tensor's names."""
    if found[0].shape != own.shape:
        raise Unfit(
            f"its tensor {info.name!r} has shape {list(found[0].shape)}, but the model's has "
            f"{list(own.shape)}."
        )
    value = found[0].to(own.dtype)
    if not all(value.equal(other.to(own.dtype)) for other in found[1:]):
        raise Unfit(f"the model ties {info.name!r} to {list(info.aliases)}, but here they differ.")
    if info.role == TENSOR_ROLE_FROZEN and not value.equal(own.cpu()):
        raise Unfit(
            f"its tensor {info.name!r} differs from the model's, which is frozen. Load frozen "
            "weights in each worker's script, or leave them out of the file."
        )
    return value
