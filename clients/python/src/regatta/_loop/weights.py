"""A PyTorch model's tensors, as a job combines them."""

import itertools
import zlib
from collections.abc import Iterable, Mapping, Set

import torch
from torch import nn

from regatta._chunks import size_of
from regatta._loop.errors import Unfit
from regatta._loop.session import ReadInto
from regatta._loop.tensors import (
    DTYPE_NAMES,
    DTYPES,
    Tensors,
    bytes_of,
    from_bytes,
    is_plain,
    local_of,
    own_rows,
)
from regatta.v1.tensor_pb2 import (
    TENSOR_ROLE_BUFFER,
    TENSOR_ROLE_FROZEN,
    TENSOR_ROLE_PARAMETER,
    TensorInfo,
)

_WRAPPERS = ("_orig_mod.", "module.")
# Frozen tensors are compared byte for byte after each round, up to this size together. Beyond it,
# only PyTorch's version counters are compared.
_MOST_COMPARED_BYTES = 64 << 20


class Weights:
    """The session's `State` for a PyTorch model. `parts` maps a prefix of tensor names to a module
    or a lone parameter. Tied tensors count once, under their first name. Parameters that need no
    gradient are frozen, and so are buffers that hold infinity, as masks do. Raises Unfit for what
    cannot be sent."""

    def __init__(self, parts: Mapping[str, nn.Module | torch.Tensor], hidden: str = "") -> None:
        self._parts = parts
        # Text that is removed from the tensors' names.
        self._hidden = hidden
        modules = [part for part in parts.values() if isinstance(part, nn.Module)]
        lone = [part for part in parts.values() if isinstance(part, torch.Tensor)]
        parameters = {id(p) for p in itertools.chain(lone, *(m.parameters() for m in modules))}
        own = parameters | {id(buffer) for module in modules for buffer in module.buffers()}
        state = self._state()
        # A state dict may hold copies, which only the module's own code can load.
        self._in_place = all(id(tensor) in own for tensor in state.values())
        infos: dict[int, TensorInfo] = {}
        for name, tensor in state.items():
            if id(tensor) in infos:
                infos[id(tensor)].aliases.append(name)
            else:
                infos[id(tensor)] = _describe(name, tensor, id(tensor) in parameters)
        self._travelling = [info for info in infos.values() if info.role != TENSOR_ROLE_FROZEN]
        self._frozen = [info for info in infos.values() if info.role == TENSOR_ROLE_FROZEN]
        self.layout = self._travelling + self._frozen
        self._forms = {i.name: (DTYPES[i.dtype], tuple(i.shape)) for i in self._travelling}
        self.parameters = [state[i.name] for i in self.layout if i.role == TENSOR_ROLE_PARAMETER]
        if not self.parameters:
            raise Unfit("the model has nothing to train: no parameter has requires_grad.")
        self._masks = {i.name for i in self._frozen if id(state[i.name]) not in parameters}
        small = sum(size_of(info) for info in self._frozen) <= _MOST_COMPARED_BYTES
        self._compared = {info.name for info in self._frozen} if small else self._masks
        self._marks = self._mark(state)

    def _dicts(self) -> list[tuple[str, nn.Module | None, Tensors]]:
        # Looked up each time, since a forward pass may replace a buffer.
        return [
            (prefix, part, part.state_dict(keep_vars=True))
            if isinstance(part, nn.Module)
            else (prefix, None, {"": part})
            for prefix, part in self._parts.items()
        ]

    def _state(self, dicts: list[tuple[str, nn.Module | None, Tensors]] | None = None) -> Tensors:
        return {
            prefix + name.replace(self._hidden, ""): tensor
            for prefix, _, own in dicts or self._dicts()
            for name, tensor in own.items()
        }

    def _select(self, state: Tensors) -> list[torch.Tensor]:
        for name, form in self._forms.items():
            if name not in state or (state[name].dtype, state[name].shape) != form:
                raise Unfit(
                    f"the model's {name!r} has changed its type or shape, or has gone. Give the "
                    "model its final form before it is attached."
                )
        return [state[name] for name in self._forms]

    def _mark(self, state: Tensors) -> dict[str, int]:
        return {
            name: zlib.crc32(bytes_of(local_of(state[name])))
            if name in self._compared
            else state[name]._version
            for name in (info.name for info in self._frozen)
        }

    def travelling(self) -> Tensors:
        """The tensors that are sent and combined. They are the live ones, not copies."""
        return dict(zip(self._forms, self._select(self._state()), strict=True))

    def tensors(self) -> Tensors:
        """All the live tensors, including the frozen ones, and a tied tensor under each of its
        names."""
        state = self._state()
        self._select(state)
        return state

    def buffer_places(self) -> list[tuple[nn.Module, str]]:
        """The module and the attribute of each buffer that travels."""
        state = self._state()
        wanted = {id(state[i.name]) for i in self._travelling if i.role == TENSOR_ROLE_BUFFER}
        return [
            (module, name)
            for part in self._parts.values()
            if isinstance(part, nn.Module)
            for module in part.modules()
            for name, buffer in module.named_buffers(recurse=False)
            if id(buffer) in wanted
        ]

    def frozen_digest(self) -> int:
        state, digest = self._state(), 0
        for name in (info.name for info in self._frozen):
            digest = zlib.crc32(bytes_of(state[name]), zlib.crc32(name.encode(), digest))
        return digest

    def outgoing(self, frozen: bool = False) -> list[memoryview]:
        state = self._state()
        rest = [state[info.name] for info in self._frozen] if frozen else []
        return [bytes_of(tensor) for tensor in self._select(state) + rest]

    def check_frozen(self) -> None:
        """Refuses a change to a frozen tensor. Such tensors are not sent, so the change would be
        lost."""
        for name, mark in (self._mark(self._state()) if self._frozen else {}).items():
            if mark != self._marks[name] and name in self._masks:
                raise Unfit(
                    f"the model's buffer {name!r} began with infinity, so it must stay constant, "
                    "but training changed it. Start it from a finite value."
                )
            if mark != self._marks[name]:
                raise Unfit(
                    f"the model's {name!r} had no requires_grad at the start, so it must stay "
                    "constant, but training changed it. Freeze it only once the model is attached."
                )

    def receive(self, read_into: ReadInto) -> None:
        dicts = self._dicts()
        tensors = self._select(self._state(dicts))
        plain: list[memoryview] = []
        for tensor in tensors:
            if is_plain(tensor):
                plain.append(bytes_of(tensor))
                continue
            staged = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu")
            read_into([*plain, bytes_of(staged)])
            plain.clear()
            tensor.detach().copy_(staged)
        read_into(plain)
        self._settle(dicts)

    def load(self, values: Tensors) -> None:
        """Loads the tensors that `travelling` names. For a sharded tensor, `values` has this rank's
        rows."""
        dicts = self._dicts()
        for name, tensor in zip(self._forms, self._select(self._state(dicts)), strict=True):
            local_of(tensor).detach().copy_(values[name])
        self._settle(dicts)

    def load_each(self, values: Iterable[tuple[str, torch.Tensor]]) -> None:
        """Takes whole tensors one at a time, frozen ones too."""
        dicts, frozen = self._dicts(), False
        state = self._state(dicts)
        self._select(state)
        for name, whole in values:
            local_of(state[name]).detach().copy_(own_rows(whole, state[name]))
            frozen |= name not in self._forms
        self._settle(dicts)
        if frozen:
            self._marks = self._mark(state)

    def _settle(self, dicts: list[tuple[str, nn.Module | None, Tensors]]) -> None:
        for _, module, own in [] if self._in_place else dicts:
            if module is not None:
                module.load_state_dict(own, strict=False)
        if not self._in_place:
            self._marks = self._mark(self._state())

    def load_given(self, given: list[tuple[TensorInfo, bytearray]]) -> None:
        """Takes a user's state dict. A tied tensor may have any of its names. A frozen one may be
        left out, and cannot be changed, since no other worker would hear of it."""
        own = self._state()
        file = {info.name: from_bytes(data, DTYPES[info.dtype], info.shape) for info, data in given}
        unused = dict(_without_wrappers(file, own.keys()))
        values = {}
        for info in self.layout:
            found = [unused.pop(name) for name in (info.name, *info.aliases) if name in unused]
            if not found and info.role != TENSOR_ROLE_FROZEN:
                raise Unfit(f"it lacks the model's tensor {info.name!r}.")
            if found:
                values[info.name] = _fit(info, found, own[info.name])
        if unused:
            raise Unfit(f"its tensor {next(iter(unused))!r} is not part of the model.")
        self.load(values)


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
    if not local_of(tensor).isfinite().all():
        if role == TENSOR_ROLE_PARAMETER or local_of(tensor).isnan().any():
            raise Unfit(
                f"the model's {name!r} holds NaN or infinity. Only a buffer or a frozen parameter "
                "may hold infinity, and only one with persistent=False may hold NaN."
            )
        role = TENSOR_ROLE_FROZEN
    return TensorInfo(name=name, dtype=DTYPE_NAMES[tensor.dtype], shape=tensor.shape, role=role)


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
    value = own_rows(value, own)
    if info.role == TENSOR_ROLE_FROZEN and not value.equal(local_of(own).cpu()):
        raise Unfit(
            f"its tensor {info.name!r} differs from the model's, which is frozen. Load frozen "
            "weights in each worker's script, or leave them out of the file."
        )
    return value
