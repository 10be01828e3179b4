"""The loop behind `run.batches` and `run.epochs`."""

import enum
import math
import zlib
from collections.abc import Generator, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from regatta._loop.attached import InnerState, weights_of, with_inner_optimizers
from regatta._loop.checks import StepChecks, check_schedulers
from regatta._loop.digest import digest_of
from regatta._loop.errors import Dropped, Unfit
from regatta._loop.evaluation import Evaluate, Evaluation
from regatta._loop.feed import Feed, Key, is_function, length_of
from regatta._loop.figures import Means
from regatta._loop.generators import seed_generators
from regatta._loop.schedules import Schedules
from regatta._loop.session import Round, Session
from regatta.internal.host_pb2 import Batch, Declaration
from regatta.v1.hub_pb2 import Task, TaskResult


class Epoch(enum.Enum):
    """Among the batches: the script's code before and after an epoch is to run."""

    START = enum.auto()
    END = enum.auto()


@dataclass
class Step:
    """The batch that the script has."""

    samples: int
    weight: float
    # Of the micro-batch that it has, within the batch.
    share: float = 1.0
    skipped: bool = False
    was_cut: bool = False


def own_shard(session: Session) -> int:
    """The shard whose data stands for the script's."""
    return session.welcome.slot if session.job.data.partition.HasField("local") else 0


def measure(session: Session, dataset: Any, per_shard: bool) -> Declaration:
    local = session.job.data.partition.HasField("local")
    if (
        isinstance(dataset, torch.utils.data.IterableDataset)
        and not local
        and session.job.workers.count > 1
    ):
        raise Unfit(
            "an IterableDataset cannot be dealt out among workers. Give a dataset with __len__ and "
            '__getitem__, or each site its own, with "data": {"partition": {"local": {}}}.'
        )
    samples = length_of(dataset, session.welcome.most_samples, lambda: session.tick(0))
    return Declaration(
        samples=samples, data_per_shard=per_shard and not local and session.job.workers.count > 1
    )


class Steps:
    """It is the session's Participant."""

    def __init__(
        self,
        session: Session,
        device: torch.device,
        model: nn.Module,
        others: Sequence[Any],
        test: Any,
        evaluate: Evaluate | None,
    ) -> None:
        if (test is None) != (evaluate is None):
            raise Unfit("run.attach takes test and evaluate together. Give both, or neither.")
        self._session, self._device, self._test, self._evaluate = session, device, test, evaluate
        self._weights, self._others = weights_of(model, with_inner_optimizers(others))
        self._modules = [model, *(other for other in others if isinstance(other, nn.Module))]
        check_schedulers(self._others)
        self._inner = InnerState(self._others, device)
        self._schedules = Schedules(self._others)
        self._evaluation: Evaluation | None = None
        # Whether the script is between an Epoch.START and its END.
        self._in_epoch = False
        self.epoch = 0
        # These three are of the task and the batch in hand, if there is one.
        self.means: Means | None = None
        self.planned: Batch | None = None
        self.step: Step | None = None
        # The script has asked for the end, and has left its loop.
        self.stopping = self.leaving = False
        self.batches_per_epoch = 0

    def on_global_model(self) -> None:
        for parameter in self._weights.parameters:
            parameter.grad = None

    def restore(self, inner: bytearray) -> None:
        self._inner.restore(inner)
        self._schedules.forget()

    def evaluate(self, batches: Sequence[Batch]) -> TaskResult:
        return self._evaluation.run(batches) if self._evaluation else TaskResult()

    def pool(self, task: Task.Pool) -> TaskResult:
        if self._evaluation is None:
            raise Unfit("only the job's other workers have an evaluate. Give all the same script.")
        return self._evaluation.pool(task)

    def events(
        self, dataset: Any, labels: Any, data_version: str | None, options: Mapping[str, Any]
    ) -> Generator[Any, None, None]:
        """Batches and Epochs, until the job ends."""
        digest = self._prepare(dataset, labels, data_version, options)
        try:
            with StepChecks(self._weights.parameters, self._others) as self._checks:
                for work in self._session.rounds(self._weights, self, digest):
                    with suppress(Dropped):
                        yield from self._train(work)
                    self.means = self.planned = self.step = None
        finally:
            # This ends the loader's processes.
            self._evaluation = None
            del self._feed
        yield from self._end_epoch()

    def _prepare(
        self, dataset: Any, labels: Any, data_version: str | None, options: Mapping[str, Any]
    ) -> int:
        """Declares the model and the data, and gives the digest of that."""
        session, shard, test = self._session, own_shard(self._session), self._test
        if is_function(test):
            if not session.job.data.partition.HasField("local") and session.job.workers.count > 1:
                raise Unfit("test may be a function of the shard only with local data.")
            test = test(shard)
        self._feed = feed = Feed(dataset, test, session.job.seed, options)
        self._data = measure(session, feed.reader.dataset(shard), is_function(dataset))
        if self._evaluate is not None:
            self._data.test_samples = length_of(test, tick=lambda: session.tick(0))
            self._evaluation = Evaluation(
                session, feed, self._modules, self._evaluate, self._device, self._data.test_samples
            )
        if labels is not None and session.job.data.partition.HasField("dirichlet"):
            self._data.labels.extend(_class_numbers(labels))
        selection = session.declare(self._weights, self._data)
        whole = self._data.data_per_shard or session.job.data.partition.HasField("local")
        joined = session.job.batch_size * (1 if whole else session.job.workers.count)
        self.batches_per_epoch = math.ceil(len(selection.train) / 4 / joined)
        if data_version is not None:
            return zlib.crc32(str(data_version).encode())
        parts = [(shard, selection.train)] + [(None, selection.test)] * (test is not None)
        digests = [feed.digest(own, indices, lambda: session.tick(0)) for own, indices in parts]
        return digest_of([digests, zlib.crc32(repr(list(self._data.labels)).encode())], 0)

    def _end_epoch(self) -> Iterator[Epoch]:
        if self._in_epoch:
            self._in_epoch = False
            yield Epoch.END

    def _start_epoch(self, batch: Batch) -> Iterator[Epoch]:
        if not self._in_epoch:
            self._in_epoch = True
            seed_generators((batch.seed + 2) % 2**64, self._device)
            yield Epoch.START

    def _enter(self, work: Round, batch: Batch, opens_epoch: bool) -> Iterator[Epoch]:
        """What the script does around an epoch must count once in the state that commits. So
        what it does only because this process was elsewhere comes before the state is loaded."""
        self.epoch = batch.epoch
        yield from self._end_epoch() if opens_epoch else self._start_epoch(batch)
        self.restore(work.inner)
        work.inner = bytearray()
        self.means = Means(work.work.result.metrics)
        self._schedules.learn(
            [*work.task.batch_schedulers, *work.work.result.batch_schedulers],
            job_has_trained=work.task.from_round > 0 or work.work.steps > 1,
        )
        yield from self._start_epoch(batch)

    def _train(self, work: Round) -> Iterator[Any]:
        session, feed, result = self._session, self._feed, work.work.result
        shard = work.task.shard if self._data.data_per_shard else own_shard(session)
        samples = length_of(feed.reader.dataset(shard)) if self._data.data_per_shard else 0
        # Where samples are dealt, each worker's share must be trained whole.
        may_cut = not work.task.span.end
        for page in work.pages(samples):
            loaded = self._load(shard, page.batches)
            for at, batch in enumerate(page.batches):
                self.planned = batch
                if self.means is None:
                    yield from self._enter(work, batch, page.opens_epoch)
                elif batch.epoch != self.epoch:
                    yield from self._end_epoch()
                    self.epoch = batch.epoch
                    yield from self._start_epoch(batch)
                if self.leaving and may_cut:
                    break
                later = page.batches[at + 1].step if at + 1 < len(page.batches) else batch.step
                self._schedules.before_batch(batch.step, may_repeat=later == batch.step)
                # One before the first batch would hold the code above an epoch, which then reran.
                if session.tick(batch.progress) and work.work.steps:
                    self._note(result)
                    work.save(self._inner.capture(memories=True))
                yield from self._take_step(work, batch, next(loaded))
                self.planned = Batch(step=batch.step + 1)
                if self.stopping and may_cut:
                    break
            if self.stopping and may_cut:
                break
        if self.means is None:
            # It has no batches, so the shard's state stays as it is.
            self.restore(work.inner)
        elif page.next_epoch > self.epoch and not self.stopping:
            yield from self._end_epoch()
        self._weights.check_frozen()
        self._checks.after_round(first=work.task.from_round == 0 and not self.stopping)
        self._note(result)
        work.commit(
            self._inner.capture(memories=not session.job.strategy.HasField("fedavg")),
            self._inner.encode(memories=False) if session.welcome.wants_portable_state else b"",
        )

    def _load(self, shard: int, batches: Sequence[Batch]) -> Iterator[Any]:
        feed = self._feed
        if not feed.is_stream(shard):
            yield from feed.load([Key(shard, batch.indices, batch.seed) for batch in batches])
            return
        rows = min(self._data.samples, self._session.job.data.limit or self._data.samples)
        for batch in batches:
            epoch, position = divmod(batch.position, rows)
            yield feed.read_stream(shard, epoch, position, len(batch.indices) // 4)

    def _take_step(self, work: Round, batch: Batch, data: Any) -> Iterator[Any]:
        samples = len(batch.indices) // 4
        self._checks.before_batch()
        seed_generators(batch.seed, self._device)
        self.step = step = Step(samples, samples)
        yield data
        self.step = None
        if self.leaving and not self._checks.trained:
            step.skipped, step.weight = True, 0
        if not step.skipped:
            self._checks.after_batch()
            self._schedules.after_batch()
        if samples > self._session.job.micro_batch_size and not (step.was_cut or step.skipped):
            raise Unfit(
                "the job has a micro_batch_size, and the script took the batch whole. Go through "
                "run.micro_batches(batch), or remove micro_batch_size."
            )
        if self.leaving and not step.weight and not work.task.span.end:
            return
        result = work.work.result
        if step.weight != samples or result.HasField("weight_per_sample"):
            mean = result.weight_per_sample if result.HasField("weight_per_sample") else 1.0
            result.weight_per_sample = (mean * result.samples + step.weight) / (
                result.samples + samples
            )
        work.count(samples)

    def _note(self, result: TaskResult) -> None:
        result.stop |= self.stopping
        result.batch_schedulers[:] = self._schedules.per_batch
        if self.means is not None:
            self.means.write(result.metrics)


def _class_numbers(labels: Any) -> list[int]:
    values = labels.tolist() if hasattr(labels, "tolist") else list(labels)
    if all(isinstance(value, int) and 0 <= value < 2**31 for value in values):
        return list(values)
    try:
        numbers = {value: number for number, value in enumerate(sorted(set(values)))}
    except TypeError:
        raise Unfit("labels must be one class for each sample, as a number or a name.") from None
    return [numbers[value] for value in values]
