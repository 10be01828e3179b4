"""Runs a script's `evaluate`."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn
from torch.utils.data import Subset

from regatta._loop.errors import Unfit
from regatta._loop.feed import Feed, Key
from regatta._loop.figures import Pooled, check_name, number
from regatta._loop.generators import keeping_generators, seed_generators
from regatta._loop.session import Session, indices_of
from regatta.internal.host_pb2 import Batch
from regatta.v1.hub_pb2 import Task, TaskResult

Evaluate = Callable[[Any, Any], Mapping[str, Any]]


def _pass_size(session: Session) -> int:
    return session.job.micro_batch_size or session.job.batch_size


class TestBatches:
    """The batches that the script's `evaluate` gets. It may iterate over them more than once."""

    def __init__(self, session: Session, feed: Feed, planned: Sequence[Batch]) -> None:
        self._session, self._feed = session, feed
        size = 4 * _pass_size(session)
        self._batches = [
            (Key(None, batch.indices[at : at + size], batch.seed + at // 4), batch.progress)
            for batch in planned
            for at in range(0, len(batch.indices), size)
        ]
        self._planned = planned
        self.samples = sum(len(batch.indices) // 4 for batch in planned)
        self.taken = 0

    def __len__(self) -> int:
        return len(self._batches)

    @property
    def dataset(self) -> Subset[Any]:
        """The samples of these batches."""
        indices = indices_of(b"".join(batch.indices for batch in self._planned))
        return Subset(self._feed.reader.dataset(None), indices)

    def __iter__(self) -> Iterator[Any]:
        feed, keys = self._feed, [key for key, _ in self._batches]
        if feed.is_stream(None):
            loaded: Iterator[Any] = (
                feed.read_stream(None, 0, k.seed, len(k.indices) // 4) for k in keys
            )
        else:
            loaded = feed.load(keys)
        for done, ((key, progress), batch) in enumerate(zip(self._batches, loaded, strict=False)):
            self._session.tick(progress)
            seed_generators(key.seed)
            self.taken = max(self.taken, done + 1)
            yield batch


class Evaluation:
    def __init__(
        self,
        session: Session,
        feed: Feed,
        modules: Sequence[nn.Module],
        evaluate: Evaluate,
        device: torch.device,
        samples: int,
    ) -> None:
        """The first of `modules` is the model, and `samples` is the size of the whole test set."""
        self._session, self._feed, self._device = session, feed, device
        self._modules, self._evaluate = modules, evaluate
        self._pooled: dict[str, Pooled] = {}
        self._samples = samples
        self._has_means = False

    def _call(self, batches: TestBatches, seed: int) -> Mapping[str, Any]:
        with _evaluating(self._modules), keeping_generators(self._device), torch.no_grad():
            seed_generators(seed, self._device)
            figures: object = self._evaluate(self._modules[0], batches)
        if not isinstance(figures, Mapping) or not figures:
            raise Unfit('evaluate must return a dict of figures, such as {"loss": mean_loss}.')
        if batches.taken < len(batches):
            raise Unfit(
                "evaluate did not go through all the batches that it was given, so its figures "
                "cannot be pooled. For fewer, set the job's evaluation.max_batches."
            )
        return figures

    def _check_means(self, batch: Batch) -> None:
        """Checks that the figures are means, which stay the same if a batch is given twice. A
        figure such as `correct / len(test_set)` doubles instead, and would be wrong for a share of
        the test set."""
        once, twice = (
            self._call(TestBatches(self._session, self._feed, [batch] * n), batch.seed)
            for n in (1, 2)
        )
        plain = {k: number(k, v) for k, v in once.items() if not isinstance(v, Pooled)}
        for name, value in plain.items():
            if 0 < abs(value) < math.inf and math.isclose(
                number(name, twice.get(name, value)), 2 * value, rel_tol=0.01
            ):
                raise Unfit(
                    f"evaluate's {name!r} grows with the samples that it is given, which are only "
                    "a part of the test set. Divide by len(batches.dataset), or give a count as "
                    "regatta.Pooled(count, float)."
                )
        # A figure of zero proves nothing, since it doubles to zero, so check again next time.
        self._has_means = all(plain.values())

    def run(self, planned: Sequence[Batch], check: bool = True) -> TaskResult:
        batches = TestBatches(self._session, self._feed, planned)
        result = TaskResult(samples=batches.samples)
        if not batches.samples:
            return result
        if check and batches.samples < self._samples and not self._has_means:
            self._check_means(planned[0])
        figures = self._call(batches, planned[0].seed)
        for name, value in figures.items():
            check_name(name, len(result.metrics))
            part = result.metrics[name]
            if isinstance(value, Pooled):
                self._pooled[name] = value
                part.counts.extend(value.counts(name))
                part.figure = value.figure(name, part.counts)
            else:
                part.sum, part.weight = number(name, value) * batches.samples, batches.samples
        return result

    def run_in_step(
        self, planned: Sequence[Batch], largest: Callable[..., list[int]]
    ) -> TaskResult:
        """Evaluates under `fsdp`, where every rank must make as many forward passes as the others.
        A rank with too few makes up the rest on a stand-in batch. `largest` gives each number's
        maximum over the ranks."""
        own = TestBatches(self._session, self._feed, planned)
        unchecked = 0 < own.samples < self._samples and not self._has_means
        most, fewest, check = largest(len(own), -len(own), unchecked)
        if not most:
            return TaskResult()
        firsts = self._session.all_tests()
        if not firsts:
            raise Unfit("under fsdp all sites evaluate together. Give this one test samples too.")
        stand_in = Batch(indices=firsts[0].indices[: 4 * _pass_size(self._session)])
        if check:
            self._check_means(stand_in)
        result = self.run(planned or [stand_in], check=False)
        if most != -fewest:
            # Every rank calls `evaluate` again, as `evaluate` may make passes of its own with each
            # call.
            self.run([stand_in] * (most + 1 - max(len(own), 1)), check=False)
        return result if planned else TaskResult()

    def pool(self, task: Task.Pool) -> TaskResult:
        # A script that has just been started again evaluates a few samples to get its `Pooled`
        # functions.
        if not self._pooled.keys() >= task.sums.keys():
            self.run(self._session.all_tests()[:1], check=False)
        result = TaskResult()
        for name, total in task.sums.items():
            if name not in self._pooled:
                raise Unfit(f"evaluate gave {name!r} as Pooled only on another worker.")
            result.metrics[name].figure = self._pooled[name].figure(name, total.counts)
        return result


@contextmanager
def _evaluating(modules: Sequence[nn.Module]) -> Iterator[None]:
    modes = [(part, part.training) for module in modules for part in module.modules()]
    for module in modules:
        module.eval()
    try:
        yield
    finally:
        # Some layers do work in `train`, such as merging an adapter.
        for module in modules:
            module.train(next(mode for part, mode in modes if part is module))
        for part, mode in modes:
            part.training = mode
