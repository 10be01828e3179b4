"""What `run.batches` and `run.epochs` do under every strategy."""

import enum
import math
import zlib
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from regatta._loop.attached import InnerState, weights_of, with_inner_optimizers
from regatta._loop.checks import StepChecks, check_schedulers
from regatta._loop.digest import digest_of
from regatta._loop.errors import Unfit
from regatta._loop.evaluation import Evaluate, Evaluation
from regatta._loop.feed import Feed, Key, is_function, length_of
from regatta._loop.figures import Means
from regatta._loop.generators import seed_generators
from regatta._loop.schedules import Schedules
from regatta._loop.session import Session
from regatta._loop.step_figures import StepFigures
from regatta.internal.host_pb2 import Batch, Declaration
from regatta.v1.hub_pb2 import Task, TaskResult


class Epoch(enum.Enum):
    """Markers among the batches, which say that the script's code before or after an epoch is to
    run."""

    START = enum.auto()
    END = enum.auto()


@dataclass
class Step:
    """The batch that the script is working on."""

    samples: int
    weight: float
    # The current micro-batch's share of the batch.
    share: float = 1.0
    skipped: bool = False
    was_cut: bool = False

    @staticmethod
    def of(batch: Batch) -> "Step":
        return Step(len(batch.indices) // 4, len(batch.indices) // 4)

    def log_weight(self) -> float:
        return self.weight * self.share

    def weigh(self, weight: float) -> None:
        self.weight = weight

    def skip(self) -> None:
        self.skipped = True

    def passes(self, parts: Sequence[tuple[Any, float]]) -> Iterator[tuple[Any, float]]:
        """Goes through the micro-batches, except those whose share is zero."""
        self.was_cut = True
        for part, self.share in parts:
            if self.share:
                yield part, self.share
        self.share = 1.0


def own_shard(session: Session) -> int:
    """The shard whose data stands for the script's."""
    return session.welcome.slot if session.job.data.partition.HasField("local") else 0


def measure(session: Session, dataset: Any, per_shard: bool, ticks: bool = True) -> Declaration:
    """Counts the dataset's samples. Pass `ticks=False` from within the script's loop, since a
    report of progress may end the current task."""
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
    samples = length_of(dataset, session.welcome.most_samples, lambda: ticks and session.tick(0))
    return Declaration(
        samples=samples, data_per_shard=per_shard and not local and session.job.workers.count > 1
    )


class Steps:
    """What a script has attached, and its data. On the hub it is the session's Participant."""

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
        self.session, self.device, self._test, self._evaluate = session, device, test, evaluate
        self.weights, self.others = weights_of(model, with_inner_optimizers(others))
        self._modules = [model, *(other for other in others if isinstance(other, nn.Module))]
        check_schedulers(self.others)
        self.inner = InnerState(self.others, device)
        self.schedules = Schedules(self.others)
        self.figures = StepFigures(self.others, session.welcome.sharded)
        self.evaluation: Evaluation | None = None
        # The dataset that the loop was given. It is set once `self.data` describes it.
        self.dataset: Any = None
        # Whether the script is between an Epoch.START and its END.
        self.in_epoch = False
        self.epoch = 0
        # These three describe the current task and batch, if there is one.
        self.means: Means | None = None
        self.planned: Batch | None = None
        self.step: Step | None = None
        # Whether the script has called `run.stop`, and whether it has then left its loop.
        self.stopping = self.leaving = False
        self.batches_per_epoch = 0

    def on_global_model(self) -> None:
        for parameter in self.weights.parameters:
            parameter.grad = None

    def restore(self, inner: bytearray) -> None:
        self.inner.restore(inner)
        self.schedules.forget()
        self.figures.begin_round()

    def evaluate(self, batches: Sequence[Batch]) -> TaskResult:
        return self.evaluation.run(batches) if self.evaluation else TaskResult()

    def pool(self, task: Task.Pool) -> TaskResult:
        if self.evaluation is None:
            raise Unfit("only the job's other workers have an evaluate. Give all the same script.")
        return self.evaluation.pool(task)

    def events(
        self,
        train: Callable[[int], Iterator[Any]],
        dataset: Any,
        labels: Any,
        data_version: str | None,
        options: Mapping[str, Any],
    ) -> Generator[Any, None, None]:
        """Yields batches and Epoch markers until the job ends. They come from `train`, which is
        called with the data's digest."""
        digest = self._prepare(dataset, labels, data_version, options)
        try:
            with StepChecks(self.weights.parameters, self.others) as self.checks:
                if (optimizer := self.figures.optimizer) is not None:
                    self.checks.enter_context(
                        optimizer.register_step_pre_hook(self.figures.on_step)
                    )
                yield from train(digest)
        finally:
            self.means = self.planned = None
            # This ends the loader's processes.
            self.evaluation = None
            self.feed.close()
        yield from self.end_epoch()

    def _prepare(
        self, dataset: Any, labels: Any, data_version: str | None, options: Mapping[str, Any]
    ) -> int:
        """Declares the model and the data, and gives the data's digest."""
        session, shard, test = self.session, own_shard(self.session), self._test
        if is_function(test):
            if not session.job.data.partition.HasField("local") and session.job.workers.count > 1:
                raise Unfit("test may be a function of the shard only with local data.")
            test = test(shard)
        self.feed = feed = Feed(dataset, test, session.job.seed, options)
        self.data = measure(session, feed.reader.dataset(shard), is_function(dataset))
        self.dataset = dataset
        if self._evaluate is not None:
            self.data.test_samples = length_of(test, tick=lambda: session.tick(0))
            self.evaluation = Evaluation(
                session, feed, self._modules, self._evaluate, self.device, self.data.test_samples
            )
        if labels is not None and session.job.data.partition.HasField("dirichlet"):
            self.data.labels.extend(_class_numbers(labels))
        self.selection = selection = session.declare(self.weights, self.data)
        whole = self.data.data_per_shard or session.job.data.partition.HasField("local")
        joined = session.job.batch_size * (1 if whole else session.job.workers.count)
        self.batches_per_epoch = math.ceil(len(selection.train) / 4 / joined)
        if data_version is not None:
            return zlib.crc32(str(data_version).encode())
        parts = [(shard, selection.train)] + [(None, selection.test)] * (test is not None)
        digests = [feed.digest(own, indices, lambda: session.tick(0)) for own, indices in parts]
        return digest_of([digests, zlib.crc32(repr(list(self.data.labels)).encode())], 0)

    def end_epoch(self, place: Batch | None = None) -> Iterator[Epoch]:
        if self.in_epoch:
            self.in_epoch = False
            if place is not None:
                seed_generators((place.seed + 3) % 2**64, self.device)
            yield Epoch.END

    def start_epoch(self, batch: Batch) -> Iterator[Epoch]:
        if not self.in_epoch:
            self.in_epoch = True
            seed_generators((batch.seed + 2) % 2**64, self.device)
            yield Epoch.START

    def load(self, shard: int, batches: Sequence[Batch]) -> Iterator[Any]:
        feed = self.feed
        if not feed.is_stream(shard):
            yield from feed.load([Key(shard, batch.indices, batch.seed) for batch in batches])
            return
        rows = min(self.data.samples, self.session.job.data.limit or self.data.samples)
        for batch in batches:
            epoch, position = divmod(batch.position, rows)
            yield feed.read_stream(shard, epoch, position, len(batch.indices) // 4)

    def take(self, step: Step, data: Any, seed: int) -> Iterator[Any]:
        """Runs the body of the script's loop."""
        self.checks.before_batch()
        seed_generators(seed, self.device)
        self.step = step
        yield data
        if self.means is not None:
            self.figures.add_to(self.means, step.samples if step.log_weight() else 0)
        self.step = None

    def count(self, step: Step) -> None:
        """Checks a step that the script has taken by itself."""
        if self.leaving and not self.checks.trained:
            step.skipped, step.weight = True, 0
        if not step.skipped:
            self.checks.after_batch()
            self.schedules.after_batch()
            if step.samples > self.session.job.micro_batch_size:
                self.check_cut(step)

    def check_cut(self, step: Step) -> None:
        if not step.was_cut:
            raise Unfit(
                "the job has a micro_batch_size, and the script took the batch whole. Go through "
                "run.micro_batches(batch), or remove micro_batch_size."
            )


def _class_numbers(labels: Any) -> list[int]:
    values = labels.tolist() if hasattr(labels, "tolist") else list(labels)
    if all(isinstance(value, int) and 0 <= value < 2**31 for value in values):
        return list(values)
    try:
        numbers = {value: number for number, value in enumerate(sorted(set(values)))}
    except TypeError:
        raise Unfit("labels must be one class for each sample, as a number or a name.") from None
    return [numbers[value] for value in values]
