"""Cuts a collated batch into parts."""

import copy
from collections.abc import Mapping, MutableMapping
from typing import Any

from regatta._loop.errors import Unfit


def take_rows(batch: Any, rows: slice, size: int) -> Any:
    """`size` is the number of samples in the whole batch."""
    if hasattr(batch, "shape") and len(batch.shape) > 0:
        if batch.shape[0] != size:
            raise Unfit(
                f"run.micro_batches needs one row for each sample, but the batch has {size} "
                f"samples and a tensor of shape {list(batch.shape)}. Put the samples first."
            )
        return batch[rows]
    if isinstance(batch, Mapping):
        part = copy.copy(batch) if isinstance(batch, MutableMapping) else {}
        part.update({key: take_rows(value, rows, size) for key, value in batch.items()})
        return part
    if not isinstance(batch, list | tuple):
        return batch
    # A list may be the batch's fields, or hold one entry for each sample, as one of texts does.
    if len(batch) == size and not any(_has_rows(item, size) for item in batch):
        return batch[rows]
    return getattr(batch, "_make", type(batch))([take_rows(item, rows, size) for item in batch])


def _has_rows(value: Any, size: int) -> bool:
    if isinstance(value, Mapping):
        return all(_has_rows(item, size) for item in value.values())
    if isinstance(value, list | tuple):
        return len(value) == size or all(_has_rows(item, size) for item in value)
    return tuple(getattr(value, "shape", ()))[:1] == (size,)
