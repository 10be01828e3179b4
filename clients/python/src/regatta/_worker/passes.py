"""How a batch goes through the module, one micro-batch at a time."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map, tree_unflatten

from regatta._loop.errors import Unfit
from regatta._loop.generators import keeping_generators

_NO_ROWS = (
    "micro_batch_size needs {} that are tensors with one row for each sample. Leave it out of the "
    "job, or give a train_step that returns the loss and its number of targets."
)


def cut(indices: Sequence[int], size: int) -> list[Sequence[int]]:
    return [indices[begin : begin + size] for begin in range(0, len(indices), size)]


@dataclass(frozen=True)
class Passes:
    module: nn.Module
    # Collates the samples with those indices.
    load: Callable[[Sequence[int]], Any]
    # The most samples in one pass.
    size: int
    device: torch.device
    autocast: torch.dtype | None

    @contextmanager
    def forward(self, rows: int) -> Iterator[None]:
        """The context for any computation on `rows` samples."""
        with ExitStack() as stack:
            if self.autocast:
                stack.enter_context(torch.autocast(self.device.type, self.autocast))
            if rows == 1:
                stack.enter_context(_allowing_lone_values(self.module))
            yield

    @contextmanager
    def rehearsal(self) -> Iterator[None]:
        """Passes within the block leave the buffers unchanged, and draw the same random numbers as
        the next passes will."""
        buffers = {name: buffer.clone() for name, buffer in self.module.named_buffers()}
        with keeping_generators(self.device):
            yield
        with torch.no_grad():
            for name, buffer in self.module.named_buffers():
                before = buffers.get(name, buffer)
                if before.shape == buffer.shape and not before.equal(buffer):
                    buffer.copy_(before)

    def split(self, batch: Any, indices: Sequence[int], side: int) -> list[tuple[int, Any]]:
        """The inputs (side 0) or the targets (side 1) of each micro-batch, with its size. They are
        cut from the whole batch, so they keep its padding."""
        count = len(indices)
        if count <= self.size:
            return [(count, batch[side])]
        fits = _has_rows(batch[side], count)
        if fits and any(t is not None and count in t.shape[1:] for t in tree_leaves(batch[side])):
            # The samples may lie along that other dimension.
            with keeping_generators(self.device):
                fits = _has_rows(self.load(indices[:1])[side], 1)
        if not fits:
            raise Unfit(_NO_ROWS.format(("inputs", "targets")[side]))
        return [(len(rows), _take(batch[side], rows)) for rows in cut(range(count), self.size)]


def join(parts: list[tuple[int, Any]]) -> Any:
    """The outputs of a batch, from those of its micro-batches and their sizes."""
    if len(parts) == 1:
        return parts[0][1]
    if not all(_has_rows(outputs, rows) for rows, outputs in parts):
        raise Unfit(_NO_ROWS.format("outputs"))
    leaves, shapes = zip(*(tree_flatten(outputs) for _, outputs in parts), strict=True)
    columns = list(zip(*leaves, strict=False))
    sizes = [{None if t is None else t.shape[1:] for t in column} for column in columns]
    if any(shape != shapes[0] for shape in shapes) or any(len(size) > 1 for size in sizes):
        raise Unfit(_NO_ROWS.format("outputs of one shape"))
    return tree_unflatten([None if c[0] is None else torch.cat(c) for c in columns], shapes[0])


def detached_outputs(module: nn.Module, inputs: Any) -> Any:
    """The module's outputs, detached. Those that would need a gradient collect one in `grad`. The
    activations are not kept, so a loss that reaches them in another way, as through an attribute of
    the module, is refused."""
    saved: list[torch.Tensor] = []

    def pack(tensor: torch.Tensor) -> int:
        saved.append(tensor.detach())
        return len(saved) - 1

    def unpack(index: int) -> torch.Tensor:
        if not saved:
            raise Unfit(
                "with micro_batch_size, loss_fn may use only what the model returns. Return the "
                "rest too, or give a train_step that returns the loss and its number of targets."
            )
        return saved[index]

    def detach(leaf: Any) -> Any:
        if not isinstance(leaf, torch.Tensor):
            return leaf
        return leaf.detach().requires_grad_(leaf.requires_grad)

    with torch.autograd.graph.saved_tensors_hooks(pack, unpack):
        outputs = module(inputs)
    saved.clear()
    return tree_map(detach, outputs)


def backward_from(outputs: Any, twins: Any) -> None:
    """Carries on with the gradients that have reached `twins`, from `detached_outputs`."""
    pairs = zip(tree_leaves(outputs), tree_leaves(twins), strict=True)
    reached = [(own, twin.grad) for own, twin in pairs if own is not None and twin.grad is not None]
    torch.autograd.backward([own for own, _ in reached], [gradient for _, gradient in reached])


def _has_rows(values: Any, rows: int) -> bool:
    return all(
        leaf is None or (isinstance(leaf, torch.Tensor) and leaf.shape[:1] == (rows,))
        for leaf in tree_leaves(values)
    )


def _take(values: Any, rows: Sequence[int]) -> Any:
    """A copy, since a module may change its input in place."""
    span = slice(rows[0], rows[-1] + 1)
    return tree_map(lambda leaf: None if leaf is None else leaf[span].clone(), values)


@contextmanager
def _allowing_lone_values(module: nn.Module) -> Iterator[None]:
    """BatchNorm refuses to train on one value per channel, and an epoch's last batch may be just
    that. Such a layer then uses its running statistics."""

    def before(layer: nn.Module, inputs: tuple[torch.Tensor, ...]) -> None:
        layer.training = not inputs or inputs[0].numel() > inputs[0].shape[1]

    kinds = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm)
    with ExitStack() as stack:
        for layer in module.modules():
            if isinstance(layer, kinds) and layer.training:
                stack.enter_context(layer.register_forward_pre_hook(before))
                stack.callback(layer.train)
        yield
