"""Training and evaluation over a task's samples. `on_batch` hears of progress, and may raise."""

import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass

import torch

from regatta._worker.data import Split
from regatta._worker.errors import Unfit
from regatta._worker.learner import Learner
from regatta._worker.order import SampleStream
from regatta._worker.plan import PlannedBatch
from regatta._worker.snapshot import Snapshot
from regatta.v1.hub_pb2 import TaskResult
from regatta.v1.status_pb2 import SampleRange

# The coordinator cuts test data at multiples of it, so batches are the same whoever has them.
_EVALUATION_BATCH = 128


@dataclass(frozen=True)
class Training:
    split: Split
    stream: SampleStream
    plan: Iterable[PlannedBatch]
    # The learning rate at a batch's progress.
    rate: Callable[[float], float]
    snapshot: Snapshot


def train(learner: Learner, work: Training, on_batch: Callable[[float], None]) -> TaskResult:
    """The learner must hold the round's starting weights."""
    learner.anchor()
    restored_steps, restored_loss = work.snapshot.restore()
    loss_sum = torch.tensor(restored_loss, dtype=torch.float64, device=learner.device)
    learner.model.set_training(True)
    start = time.monotonic()
    samples = samples_now = 0
    for step, (begin, end, progress) in enumerate(work.plan):
        samples += end - begin
        if step < restored_steps:
            continue
        indices, seed = work.stream.slice(begin, end), work.stream.seed_at(begin)
        with torch.enable_grad():
            loss_sum += learner.step(work.split, indices, seed, work.rate(progress))
        samples_now += end - begin
        work.snapshot.save_if_due(step + 1, loss_sum)
        on_batch(progress)
    result = TaskResult(samples=samples, loss_sum=loss_sum.item(), precision=learner.precision)
    if samples_now:
        result.samples_per_second = samples_now / (time.monotonic() - start)
    return result


def evaluate(
    learner: Learner, split: Split, samples: SampleRange, on_batch: Callable[[float], None]
) -> TaskResult:
    learner.model.set_training(False)
    end = min(samples.end, len(split.indices))
    result = TaskResult()
    for begin in range(samples.begin, end, _EVALUATION_BATCH):
        indices = split.indices[begin : min(begin + _EVALUATION_BATCH, end)]
        loss_sum, correct = learner.score(split, indices, seed=begin)
        result.samples += len(indices)
        result.loss_sum += loss_sum
        if correct is not None:
            if not 0 <= correct <= len(indices):
                raise Unfit(
                    "eval_step counted more right than the batch has samples, or fewer than none. "
                    "Count samples, not tokens or pixels."
                )
            result.correct += correct
        on_batch(result.samples / (end - samples.begin))
    return result
