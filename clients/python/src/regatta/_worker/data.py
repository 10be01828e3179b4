"""The user's data, as one job uses it."""

import dataclasses
import zlib
from collections.abc import Callable, Sequence, Sized
from contextlib import suppress
from typing import Any

from torch.utils.data import IterableDataset

from regatta._loop.digest import digest_of
from regatta._loop.errors import Unfit
from regatta._loop.generators import seed_generators
from regatta._loop.session import Selection, indices_of
from regatta._worker.device import move
from regatta._worker.workload import Samples, Workload


def length_of(dataset: Samples) -> int:
    indexed = hasattr(dataset, "__getitem__") and not isinstance(dataset, IterableDataset)
    if not indexed or not isinstance(dataset, Sized):
        raise TypeError(
            f"a {type(dataset).__name__} cannot be dealt out by index. Give a dataset with "
            "__len__ and __getitem__, such as a DataLoader's `dataset`."
        )
    return len(dataset)


@dataclasses.dataclass(frozen=True)
class Split:
    """The training samples, or the test samples."""

    workload: Workload
    dataset: Samples

    def batch(self, indices: Sequence[int]) -> Any:
        """Collates the samples at these indices of the dataset, and moves the batch to the
        device."""
        samples = [self.dataset[index] for index in indices]
        return move(self.workload.collate(samples), self.workload.device)


def test_samples_of(workload: Workload) -> Samples:
    return workload.dataset if workload.test_dataset is None else workload.test_dataset


def digest_data(
    workload: Workload, selection: Selection, seed: int, tick: Callable[[float], object]
) -> int:
    """Reads each sample once, unless the user vouches for them with a version."""
    if workload.data_version is not None:
        return zlib.crc32(workload.data_version.encode())
    # Random augmentations then come out the same on every worker.
    seed_generators(seed, workload.device)
    parts = [
        (workload.dataset, indices_of(selection.train)),
        (test_samples_of(workload), indices_of(selection.test)),
    ]
    total = sum(len(indices) for _, indices in parts)
    digest = done = 0
    for dataset, indices in parts:
        for index in indices:
            tick(done / total)
            try:
                sample = dataset[index]
            except Exception as error:
                raise Unfit(f"sample {index} cannot be read") from error
            digest, done = digest_of(sample, digest), done + 1
    return digest


def tag_of(workload: Workload) -> str:
    """A short tag that tells most datasets apart, without reading them through."""
    if workload.data_version is not None:
        return f"{digest_of(workload.data_version, 0):08x}"
    digest = digest_of(length_of(workload.dataset), 0)
    seed_generators(0, workload.device)
    with suppress(Exception):  # A job tells what is wrong with a sample.
        digest = digest_of(workload.dataset[0], digest)
    return f"{digest:08x}"
