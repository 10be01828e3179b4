"""Training and evaluation over a task's samples. `on_batch` hears of progress, and may raise."""

import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

import torch

from regatta._worker.data import Split
from regatta._worker.floor import withholds_evaluation
from regatta._worker.learner import Learner
from regatta._worker.mean import Mean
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
    restored_steps, losses = work.snapshot.restore()
    learner.model.set_training(True)
    start = time.monotonic()
    samples = samples_now = 0
    for step, (begin, end, progress) in enumerate(work.plan):
        samples += end - begin
        if step < restored_steps:
            continue
        indices, seed = work.stream.slice(begin, end), work.stream.seed_at(begin)
        with torch.enable_grad():
            loss = learner.step(work.split, indices, seed, work.rate(progress))
        if loss is not None:
            losses.add(loss, len(indices))
        samples_now += end - begin
        work.snapshot.save_if_due(step + 1, losses)
        on_batch(progress)
    result = TaskResult(
        samples=samples,
        loss_sum=losses.value() * samples,
        precision=learner.precision,
        shard_samples=work.stream.epoch_size,
    )
    if samples_now:
        result.samples_per_second = samples_now / (time.monotonic() - start)
    return result


class Evaluation:
    """Of one job's test samples. Those whose targets are all ignored do not count."""

    def __init__(self, split: Split) -> None:
        self._split = split
        # The rows that count in all of the test samples, and their weight in the loss.
        self._totals: tuple[int, float] | None = None

    def run(
        self, learner: Learner, samples: SampleRange, on_batch: Callable[[float], None]
    ) -> TaskResult:
        learner.model.set_training(False)
        begin, end = samples.begin, min(samples.end, len(self._split.indices))
        result, losses, by_targets = TaskResult(), Mean(), False
        for at, indices in self._batches(begin, end):
            for score in learner.score(self._split, indices, seed=at):
                result.samples += score.rows
                losses.add(score.loss, score.rows if score.weight is None else score.weight)
                by_targets |= score.weight is not None
                if score.correct is not None:
                    result.correct += score.correct
            on_batch((at + len(indices) - begin) / (end - begin))
        rows, weight = result.samples, losses.weight
        if by_targets and end - begin < len(self._split.indices):
            rows, weight = self._totals = self._totals or self._weigh(learner, on_batch)
        if not weight or (by_targets and withholds_evaluation(rows, self._split.workload.min_rows)):
            return TaskResult()
        # The coordinator adds up the workers' sums, and divides by their rows.
        result.loss_sum = losses.total * (rows / weight)
        return result

    def _batches(self, begin: int, end: int) -> Iterable[tuple[int, Sequence[int]]]:
        for at in range(begin, end, _EVALUATION_BATCH):
            yield at, self._split.indices[at : min(at + _EVALUATION_BATCH, end)]

    def _weigh(self, learner: Learner, on_batch: Callable[[float], None]) -> tuple[int, float]:
        rows, weight = 0, 0.0
        for at, indices in self._batches(0, len(self._split.indices)):
            for own_rows, own_weight in learner.weigh(self._split, indices, seed=at):
                rows, weight = rows + own_rows, weight + own_weight
            on_batch(1)
        return rows, weight
