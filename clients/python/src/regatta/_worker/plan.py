"""What a job's settings mean for one Train task: its batches, and their learning rates."""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from regatta.v1.hub_pb2 import LeaseResponse, Task
from regatta.v1.job_pb2 import JobSpec
from regatta.v1.status_pb2 import SampleRange


class PlannedBatch(NamedTuple):
    # Positions in the sample stream.
    begin: int
    end: int
    # How much of the round lies before it, from 0 to 1.
    progress: float


def is_local(job: JobSpec) -> bool:
    return job.data.partition.HasField("local")


def is_balanced(job: JobSpec) -> bool:
    return job.data.partition.HasField("balanced")


def sync_every(job: JobSpec) -> int:
    """Zero under fedavg."""
    return max(job.strategy.local_sgd.sync_every, job.strategy.diloco.sync_every)


def shares_one_stream(job: JobSpec) -> bool:
    """Whether the coordinator deals out all the samples, rather than each shard having its own."""
    return is_balanced(job) or (sync_every(job) > 0 and not is_local(job))


def _divide_up(count: int, by: int) -> int:
    return -(-count // by)


def steps_per_round(job: JobSpec, shard_size: int) -> int:
    fedavg = job.strategy.fedavg
    per_epoch = _divide_up(shard_size, job.batch_size)
    return sync_every(job) + fedavg.local_steps + fedavg.local_epochs * per_epoch


def total_rounds(job: JobSpec) -> int:
    strategy = job.strategy
    return max(strategy.fedavg.rounds, strategy.local_sgd.rounds, strategy.diloco.rounds)


def plan_batches(
    job: JobSpec, task: Task.Train, epoch_size: int, lease: Callable[[int], LeaseResponse]
) -> Iterator[PlannedBatch]:
    if is_balanced(job):
        return _leased(job.batch_size, lease)
    if shares_one_stream(job):
        return _dealt(job.batch_size, task.ranges)
    return _own_shard(job, task, epoch_size)


def _cut(samples: SampleRange, batch_size: int) -> list[tuple[int, int]]:
    starts = range(samples.begin, samples.end, batch_size)
    return [(begin, min(begin + batch_size, samples.end)) for begin in starts]


def _leased(batch_size: int, lease: Callable[[int], LeaseResponse]) -> Iterator[PlannedBatch]:
    for sequence in itertools.count():
        granted = lease(sequence)
        if granted.range.begin >= granted.range.end:
            return
        for begin, end in _cut(granted.range, batch_size):
            yield PlannedBatch(begin, end, granted.progress)


def _dealt(batch_size: int, ranges: Iterable[SampleRange]) -> Iterator[PlannedBatch]:
    batches = [batch for samples in ranges for batch in _cut(samples, batch_size)]
    for step, (begin, end) in enumerate(batches):
        yield PlannedBatch(begin, end, step / len(batches))


def _own_shard(job: JobSpec, task: Task.Train, size: int) -> Iterator[PlannedBatch]:
    per_round = steps_per_round(job, size) if size else 0
    steps = range(task.from_round * per_round, task.round * per_round)
    for done, step in enumerate(steps):
        epoch, batch = divmod(step, _divide_up(size, job.batch_size))
        begin = epoch * size + batch * job.batch_size
        end = min(begin + job.batch_size, (epoch + 1) * size)
        yield PlannedBatch(begin, end, done / len(steps))


def rate_at(job: JobSpec, task: Task.Train, epoch_size: int, progress: float) -> float:
    """Steps are those of a worker with an equal share, counted over the whole job."""
    optimizer = job.optimizer
    share = _divide_up(epoch_size, job.workers.count) if is_balanced(job) else epoch_size
    per_round = steps_per_round(job, share)
    step = per_round * (task.from_round + progress * (task.round - task.from_round))
    peak = max(optimizer.sgd.lr, optimizer.adam.lr, optimizer.adamw.lr)
    warmup = max(optimizer.schedule.constant.warmup_steps, optimizer.schedule.cosine.warmup_steps)
    if step < warmup:
        return peak * step / warmup
    if not optimizer.schedule.HasField("cosine"):
        return peak
    fallen = min(1.0, (step - warmup) / max(1, total_rounds(job) * per_round - warmup))
    floor = optimizer.schedule.cosine.min_lr
    return floor + (peak - floor) * (1 + math.cos(math.pi * fallen)) / 2
