"""A module's state dict, as the protocol sees it."""

import itertools
import zlib
from collections.abc import Set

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

_WRAPPERS = ("_orig_mod.", "module.")


class Model:
    """Tied tensors count once, under their first name. Parameters that need no gradient are
    frozen, and so are buffers that hold infinity, as masks do. Raises Unfit for a module that
    cannot be sent."""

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
        self._masks = {
            info.name: state[info.name].clone()
            for info in self._frozen
            if id(state[info.name]) not in parameters
        }
        self._kept_in_eval = _kept_in_eval(module) if module.training else []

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

    def check_constants(self) -> None:
        """A buffer that began with infinity does not travel, so a change to it would be lost."""
        state = self.module.state_dict() if self._masks else {}
        for name, mask in self._masks.items():
            if not mask.equal(state[name]):
                raise Unfit(
                    f"the model's buffer {name!r} began with infinity, so it must stay constant, "
                    "but training changed it. Start it from a finite value."
                )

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
        unused = dict(_without_wrappers(given, self.module.state_dict().keys()))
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


def _kept_in_eval(module: nn.Module) -> list[nn.Module]:
    """The parts that are in eval mode on purpose, in a module that is in training mode. A part that
    trains may be in it only because `from_pretrained` left it so."""
    kept = []
    for part in module.children():
        if part.training:
            kept += _kept_in_eval(part)
        elif _has_statistics(part) or not _trains(part):
            kept += [inner for inner in part.modules() if not inner.training]
        else:
            norms = (inner for inner in part.modules() if _has_statistics(inner))
            kept += [norm for norm in norms if not norm.training and _is_frozen(norm)]
    return kept


def _has_statistics(part: nn.Module) -> bool:
    return bool(getattr(part, "track_running_stats", False))


def _trains(part: nn.Module) -> bool:
    return any(parameter.requires_grad for parameter in part.parameters())


def _is_frozen(part: nn.Module) -> bool:
    return next(part.parameters(), None) is not None and not _trains(part)


def _without_wrappers(given: Tensors, own: Set[str]) -> Tensors:
    """torch.compile and DistributedDataParallel put a prefix before every name."""
    bare = given
    while not bare.keys() <= own:
        shared = [prefix for prefix in _WRAPPERS if all(name.startswith(prefix) for name in bare)]
        if not shared:
            return given
        bare = {name.removeprefix(shared[0]): value for name, value in bare.items()}
    return bare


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
    role = TENSOR_ROLE_BUFFER
    if is_parameter:
        role = TENSOR_ROLE_PARAMETER if tensor.requires_grad else TENSOR_ROLE_FROZEN
    if not tensor.isfinite().all():
        if role == TENSOR_ROLE_PARAMETER or tensor.isnan().any():
            raise Unfit(
                f"the model's {name!r} holds NaN or infinity. Only a buffer or a frozen parameter "
                "may hold infinity, and only one with persistent=False may hold NaN."
            )
        role = TENSOR_ROLE_FROZEN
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
