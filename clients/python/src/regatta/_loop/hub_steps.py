"""A script's rounds on the hub."""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from regatta._loop.errors import Dropped
from regatta._loop.feed import length_of
from regatta._loop.figures import Means
from regatta._loop.session import Round
from regatta._loop.steps import Epoch, Step, Steps, own_shard
from regatta.internal.host_pb2 import Batch
from regatta.v1.hub_pb2 import TaskResult


def hub_events(steps: Steps, digest: int) -> Iterator[Any]:
    for work in steps.session.rounds(steps.weights, steps, digest):
        with suppress(Dropped):
            yield from _train(steps, work)
        steps.means = steps.planned = steps.step = None


def _enter(steps: Steps, work: Round, batch: Batch, opens_epoch: bool) -> Iterator[Epoch]:
    """Brings the script to the round's first batch. The code that the script runs around an epoch
    must count exactly once in the state that commits. So any such code that runs only because this
    process was in another epoch runs before the round's state is loaded."""
    if opens_epoch or steps.epoch != batch.epoch:
        yield from steps.end_epoch()
    steps.epoch = batch.epoch
    if not opens_epoch:
        yield from steps.start_epoch(batch)
    steps.restore(work.inner)
    work.inner = bytearray()
    steps.means = Means(work.work.result.metrics)
    steps.schedules.learn(
        [*work.task.batch_schedulers, *work.work.result.batch_schedulers],
        job_has_trained=work.task.from_round > 0 or work.work.steps > 1,
    )
    yield from steps.start_epoch(batch)


def _train(steps: Steps, work: Round) -> Iterator[Any]:
    session, result, per_shard = steps.session, work.work.result, steps.data.data_per_shard
    shard = work.task.shard if per_shard else own_shard(session)
    samples = length_of(steps.feed.reader.dataset(shard)) if per_shard else 0
    # Where samples are dealt, each worker's share must be trained whole.
    may_cut = not work.task.span.end
    for page in work.pages(samples):
        loaded = steps.load(shard, page.batches)
        for at, batch in enumerate(page.batches):
            steps.planned = batch
            if steps.means is None:
                yield from _enter(steps, work, batch, page.opens_epoch)
            elif batch.epoch != steps.epoch:
                yield from steps.end_epoch()
                steps.epoch = batch.epoch
                yield from steps.start_epoch(batch)
            if steps.leaving and may_cut:
                break
            later = page.batches[at + 1].step if at + 1 < len(page.batches) else batch.step
            steps.schedules.before_batch(batch.step, may_repeat=later == batch.step)
            # No snapshot is taken before the first batch. It would hold the effect of the code that
            # opens an epoch, which would then run again.
            if session.tick(batch.progress) and work.work.steps:
                _note(steps, result)
                work.save(steps.inner.capture(memories=True))
            step = Step.of(batch)
            yield from steps.take(step, next(loaded), batch.seed)
            steps.count(step)
            if step.weight or not (steps.leaving and may_cut):
                _add_up(step, work)
            steps.planned = Batch(step=batch.step + 1)
            if steps.stopping and may_cut:
                break
        if steps.stopping and may_cut:
            break
    if steps.means is None:
        # The task had no batches, so the shard's state stays as it is.
        steps.restore(work.inner)
    elif page.next_epoch > steps.epoch and not steps.stopping:
        yield from steps.end_epoch()
    steps.weights.check_frozen()
    steps.checks.after_round(first=work.task.from_round == 0 and not steps.stopping)
    _note(steps, result)
    work.commit(
        steps.inner.capture(memories=not session.job.strategy.HasField("fedavg")),
        steps.inner.encode(memories=False) if session.welcome.wants_portable_state else b"",
    )


def _add_up(step: Step, work: Round) -> None:
    result = work.work.result
    if step.weight != step.samples or result.HasField("weight_per_sample"):
        mean = result.weight_per_sample if result.HasField("weight_per_sample") else 1.0
        result.weight_per_sample = (mean * result.samples + step.weight) / (
            result.samples + step.samples
        )
    work.count(step.samples)


def _note(steps: Steps, result: TaskResult) -> None:
    result.stop |= steps.stopping
    result.batch_schedulers[:] = steps.schedules.per_batch
    if steps.means is not None:
        steps.means.write(result.metrics)
