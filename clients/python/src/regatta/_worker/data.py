"""The user's data, as one job uses it."""

import dataclasses
import zlib
from collections.abc import Callable, Mapping, Sequence, Sized
from contextlib import suppress
from functools import partial
from typing import Any

import numpy
import torch
from torch.utils.data import IterableDataset

from regatta._worker.device import move, seed_generators
from regatta._worker.errors import Unfit
from regatta._worker.floor import check_training, withholds_evaluation
from regatta._worker.order import Purpose, Random, SampleStream, hold_out, hold_out_by_seed
from regatta._worker.plan import is_local, shares_one_stream
from regatta._worker.tensors import bytes_of
from regatta._worker.workload import Samples, Workload
from regatta.v1.job_pb2 import JobSpec

# DataSummary.format of a job that begins today.
DATA_FORMAT = 2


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
    """Some of a dataset's samples."""

    workload: Workload
    dataset: Samples
    indices: Sequence[int]

    def batch(self, indices: Sequence[int]) -> Any:
        """By the dataset's own indices, on the device."""
        samples = [self.dataset[index] for index in indices]
        return move(self.workload.collate(samples), self.workload.device)


class JobData:
    def __init__(self, job: JobSpec, workload: Workload, data_format: int) -> None:
        self._job = job
        self._workload = workload
        self._stream: SampleStream | None = None
        count = length_of(workload.dataset)
        if workload.test_dataset is None:
            split = partial(hold_out_by_seed, job.seed) if data_format == 0 else hold_out
            train, test = split(job.evaluation.holdout, count)
            self.test = Split(workload, workload.dataset, test)
        else:
            train, test = range(count), range(length_of(workload.test_dataset))
            self.test = Split(workload, workload.test_dataset, test)
        if job.data.HasField("limit"):
            train = train[: job.data.limit]
        self.train = Split(workload, workload.dataset, train)
        # It is the submitter who chooses the partition, so the floor holds under each.
        check_training(job, len(train), workload.min_rows, count if workload.own_cluster else None)
        # The test samples that are evaluated on, in the order that the coordinator deals them.
        self.evaluated = self.test
        if job.evaluation.HasField("max_batches"):
            most = job.evaluation.max_batches * job.batch_size
            if data_format != 0 and most < len(test):
                test = sorted(Random(job.seed, Purpose.HOLDOUT, 1).shuffled(test)[:most])
            self.evaluated = dataclasses.replace(self.test, indices=test[:most])
        self.evaluation_withheld = withholds_evaluation(
            len(self.evaluated.indices), workload.min_rows
        )

    def stream(self, shard: int) -> SampleStream:
        job, indices = self._job, self.train.indices
        if shares_one_stream(job):
            shard = 0
        if self._stream is None or self._stream.shard != shard:
            if not shares_one_stream(job) and not is_local(job):
                indices = indices[shard :: job.workers.count]
            self._stream = SampleStream(indices, job.seed, shard)
        return self._stream

    def digest(self, on_sample: Callable[[float], None]) -> int:
        """Reads each sample once, unless the user vouches for them with a version."""
        if self._workload.data_version is not None:
            return zlib.crc32(self._workload.data_version.encode())
        # Random augmentations then come out the same on every worker.
        seed_generators(self._job.seed, self._workload.device)
        total = len(self.train.indices) + len(self.test.indices)
        digest = done = 0
        for split in (self.train, self.test):
            for index in split.indices:
                on_sample(done / total)
                try:
                    sample = split.dataset[index]
                except Exception as error:
                    raise Unfit(f"sample {index} cannot be read") from error
                digest, done = _digest(sample, digest), done + 1
        return digest


def tag_of(workload: Workload) -> str:
    """Tells most datasets apart, without reading them through."""
    if workload.data_version is not None:
        return f"{_digest(workload.data_version, 0):08x}"
    digest = _digest(length_of(workload.dataset), 0)
    seed_generators(0, workload.device)
    with suppress(Exception):  # A job tells what is wrong with a sample.
        digest = _digest(workload.dataset[0], digest)
    return f"{digest:08x}"


def _digest(value: Any, digest: int) -> int:
    if isinstance(value, torch.Tensor) and value.layout == torch.strided:
        return zlib.crc32(bytes_of(value), _digest(f"{value.dtype}{list(value.shape)}", digest))
    if isinstance(value, numpy.generic):
        value = value.item()
    if value is None or isinstance(value, str | int | float):
        return zlib.crc32(f"{value!r},".encode(), digest)
    if isinstance(value, bytes):
        return zlib.crc32(value, _digest(len(value), digest))
    if hasattr(value, "__array_interface__"):  # PIL's images have one too.
        array = numpy.asarray(value)
        content = array.tolist() if array.dtype.hasobject else array.tobytes()
        return _digest([array.dtype.str, array.shape, content], digest)
    if dataclasses.is_dataclass(value):
        value = [getattr(value, field.name) for field in dataclasses.fields(value)]
    if isinstance(value, Mapping):
        value = sorted(value.items(), key=lambda item: str(item[0]))
    if not isinstance(value, Sequence):
        raise Unfit(
            f"a sample holds a {type(value).__name__}, which cannot be compared between workers. "
            'Name the data instead, as in Worker(..., data_version="2024-06").'
        )
    for item in value:
        digest = _digest(item, digest)
    return _digest(len(value), digest)
