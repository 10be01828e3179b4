"""Applies PyTorch's FSDP2 to a script's model."""

import collections
from collections.abc import Callable, Iterable
from typing import Any
from weakref import WeakValueDictionary

import torch
import torch.distributed as dist
from torch import nn
from torch._C._distributed_c10d import HashStore
from torch.utils._pytree import tree_map_only

from regatta._loop.attached import parameters_of
from regatta._loop.checks import hook_on
from regatta._loop.errors import Unfit
from regatta._loop.mesh.group import Group
from regatta._loop.tensors import is_sharded

_BACKEND = "regatta"


class Sharding:
    """The modules that FSDP2 has been applied to.

    Attributes:
        on_gradient: Gets each whole gradient before the ranks sum it, and may give another.
        passed: Whether the model has made a forward pass since this was last cleared.
    """

    def __init__(self) -> None:
        self._units: list[Any] = []
        self._mesh: Any = None
        self._hooked: set[int] = set()
        # The original parameters that shards have replaced, for as long as anything still refers to
        # them.
        self._replaced: WeakValueDictionary[int, nn.Parameter] = WeakValueDictionary()
        self.on_gradient: Callable[[torch.Tensor], torch.Tensor | None] = lambda _: None
        self.passed = False

    def apply(self, model: nn.Module, blocks: Any, group: Group, regather: bool) -> None:
        """With `regather`, a block's parameters are freed between its forward and backward
        passes."""
        from torch.distributed.fsdp import fully_shard

        model = getattr(model, "_orig_mod", model)
        self._replaced.update({id(p): p for p in model.parameters() if not is_sharded(p)})
        self._mesh = self._mesh or _device_mesh(group)
        for unit in [*_blocks_of(model, blocks), model]:
            # The root's backward pass follows its forward pass at once.
            fully_shard(unit, mesh=self._mesh, reshard_after_forward=regather and unit is not model)
            if unit is not model:
                unit.register_forward_hook(_without_views, prepend=True)
            self._units.append(unit)
            self._watch(unit)

    def check_optimizers(self, attached: Iterable[object]) -> None:
        if any(id(p) in self._replaced for other in attached for p in parameters_of(other)):
            raise Unfit(
                "an optimiser has the model's parameters from before it was sharded, and would "
                "train nothing. Write run.fully_shard(model) before the optimiser is made."
            )

    def _watch(self, unit: nn.Module) -> None:
        """Hooks the unit's unsharded parameters during its first forward pass. They are in the
        module only during a pass, but are the same objects in each."""
        first = True

        @torch.compiler.disable  # type: ignore[untyped-decorator]
        def before_forward(*_: object) -> None:
            nonlocal first
            self.passed = True
            for parameter in unit.parameters() if first else []:
                if not is_sharded(parameter) and id(parameter) not in self._hooked:
                    self._hooked.add(id(parameter))
                    hook_on(parameter, parameter.register_hook, self._pass_on)
            first = False

        unit.register_forward_pre_hook(before_forward)

    def _pass_on(self, gradient: torch.Tensor) -> torch.Tensor | None:
        return self.on_gradient(gradient)

    def reshard(self) -> None:
        """A forward pass without a backward pass leaves some parameters whole."""
        for unit in self._units:
            unit.reshard()


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _without_views(_unit: nn.Module, _inputs: Any, output: Any) -> Any:
    """FSDP2 gathers a block for its backward pass by a hook on its output. A view loses that hook
    if it is then changed in place, as by ReLU(inplace=True) after a Linear."""

    def own(tensor: torch.Tensor) -> torch.Tensor:
        return tensor.clone() if tensor.requires_grad and tensor._is_view() else tensor

    if isinstance(output, torch.Tensor):
        return own(output)
    return tree_map_only(torch.Tensor, own, output) if type(output) is tuple else None


def _device_mesh(group: Group) -> Any:
    """FSDP2 takes its rank from the default process group, so that must be this one."""
    from torch.distributed.device_mesh import DeviceMesh

    if dist.is_initialized():
        raise Unfit("under fsdp, the job makes the process group. Remove init_process_group.")
    kind = group.device.type
    dist.Backend.register_backend(_BACKEND, lambda *_: group.for_shards, devices=[kind])
    dist.init_process_group(_BACKEND, store=HashStore(), rank=group.rank, world_size=group.size)
    return DeviceMesh.from_group(dist.distributed_c10d._get_default_group(), kind)


def _blocks_of(model: nn.Module, blocks: Any) -> list[nn.Module]:
    """The modules to shard, inner ones first. A block that shares a parameter with another part is
    left to the module around it, since FSDP2 would untie the two."""
    if blocks is None:
        chosen = list(_layers_of(model))
    elif isinstance(blocks, type) or (
        isinstance(blocks, tuple) and all(isinstance(kind, type) for kind in blocks)
    ):
        chosen = [module for module in model.modules() if isinstance(module, blocks)]
    else:
        chosen = list(blocks)
    order = {id(module): at for at, module in enumerate(model.modules())}
    if not all(id(block) in order for block in chosen):
        raise Unfit("blocks must be modules of the model, as in model.layers, or their class.")
    everywhere = _uses_of(model)
    own = {
        order[id(block)]: block
        for block in chosen
        if block is not model
        and (uses := _uses_of(block))
        and all(everywhere[key] == count for key, count in uses.items())
    }
    return [own[at] for at in sorted(own, reverse=True)]


def _uses_of(module: nn.Module) -> collections.Counter[int]:
    return collections.Counter(id(p) for _, p in module.named_parameters(remove_duplicate=False))


def _layers_of(module: nn.Module) -> Iterable[nn.Module]:
    """The entries of its outermost lists of modules."""
    for child in module.children():
        is_list = isinstance(child, nn.ModuleList | nn.ModuleDict)
        if isinstance(module, nn.ModuleList | nn.Sequential) and not is_list:
            yield child
        else:
            yield from _layers_of(child)
