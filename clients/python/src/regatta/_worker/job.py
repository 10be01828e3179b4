"""One job of a Worker."""

from collections.abc import Sequence
from contextlib import suppress

import torch

from regatta._loop import tree
from regatta._loop.errors import Dropped
from regatta._loop.figures import Means
from regatta._loop.session import Round, Session, indices_of
from regatta._loop.tensors import Tensors
from regatta._worker.data import Split, digest_data, length_of, test_samples_of
from regatta._worker.learner import Learner
from regatta._worker.mesh import MeshJob
from regatta._worker.workload import Workload
from regatta.internal.host_pb2 import Batch, Declaration
from regatta.v1.hub_pb2 import Task, TaskResult


class Job:
    """It is the session's Participant, or in a mesh the replica's Trainer. Every task sets the
    weights and the optimiser's state that it starts from, whatever the one before it did."""

    def __init__(self, session: Session, workload: Workload) -> None:
        self._session, self._workload = session, workload
        self._train = Split(workload, workload.dataset)
        self._test = Split(workload, test_samples_of(workload))
        self._learner = Learner(session.job, workload, workload.fresh_model(session.job.seed))
        data = Declaration(samples=length_of(workload.dataset), own_cluster=workload.own_cluster)
        if workload.test_dataset is not None:
            data.test_samples = length_of(workload.test_dataset)
        selection = session.declare(self._learner.model.weights, data)
        self._digest = digest_data(workload, selection, session.job.seed, session.tick)
        # How many of all the test samples have a target. None until they have been counted.
        self._counted: int | None = None
        self._mesh = None
        if session.welcome.mesh:
            self._mesh = MeshJob(session, self._learner, self._train, self)

    def serve(self) -> None:
        """Does the job's tasks until the host hangs up. It may be called again after an
        exception."""
        if self._mesh is not None:
            return self._mesh.serve(self._digest)
        for work in self._session.rounds(self._learner.model.weights, self, self._digest):
            with suppress(Dropped), torch.enable_grad():
                self._train_round(work)

    def on_global_model(self) -> None:
        self._learner.anchor()

    def restore(self, inner: bytearray) -> None:
        self.load_inner_state(tree.decode(inner, self._workload.device) if inner else None)

    def inner_state(self) -> Tensors:
        return self._learner.inner_state()

    def load_inner_state(self, state: Tensors | None) -> None:
        self._learner.load_inner_state(state or {})

    def _inner(self) -> bytes:
        return tree.encode(self._learner.inner_state(), "the optimiser's state")

    def _train_round(self, work: Round) -> None:
        learner, result = self._learner, work.work.result
        self.restore(work.inner)
        learner.model.set_training(True)
        losses = Means(result.metrics)
        result.precision = learner.precision
        for page in work.pages():
            for batch in page.batches:
                indices = indices_of(batch.indices)
                loss = learner.backward(self._train, indices, batch.seed)
                learner.step(batch.rate, losses, len(indices))
                if loss is not None:
                    losses.add("loss", loss, len(indices))
                work.count(len(indices))
                if self._session.tick(batch.progress):
                    losses.write(result.metrics)
                    work.save(self._inner())
        learner.model.weights.check_frozen()
        losses.write(result.metrics)
        # Batches without targets are left out of the mean.
        part = result.metrics["loss"]
        part.sum, part.weight = part.sum / (part.weight or 1) * result.samples, result.samples
        # Under fedavg no optimiser state is kept between rounds, so a shard's update is the same
        # whoever trains it.
        work.commit(b"" if self._session.job.strategy.HasField("fedavg") else self._inner())

    def evaluate(self, batches: Sequence[Batch]) -> TaskResult:
        """Test samples whose targets are all ignored do not count."""
        self._learner.model.set_training(False)
        result, means, by_targets = TaskResult(), Means({}), False
        for batch in batches:
            for score in self._learner.score(self._test, indices_of(batch.indices), batch.seed):
                result.samples += score.rows
                means.add("loss", score.loss, score.rows if score.weight is None else score.weight)
                by_targets |= score.weight is not None
                if score.correct is not None and score.rows:
                    result.metrics["accuracy"].sum += score.correct
            self._session.tick(batch.progress)
        means.write(result.metrics)
        if "loss" not in result.metrics or (by_targets and self._has_too_few(result.samples)):
            return TaskResult()
        if "accuracy" in result.metrics:
            result.metrics["accuracy"].weight = result.samples
        if self._session.job.data.partition.HasField("local"):
            # Each site's loss is weighted by its samples.
            loss = result.metrics["loss"]
            loss.sum, loss.weight = loss.sum * (result.samples / loss.weight), result.samples
        return result

    def _has_too_few(self, rows: int) -> bool:
        """Whether all the test samples, of which these rows are a part, are below the floor."""
        if rows >= self._session.welcome.min_rows:
            return False
        if self._counted is None:
            counted = 0
            for batch in self._session.all_tests():
                counted += self._learner.count(self._test, indices_of(batch.indices), batch.seed)
                self._session.tick(1)
            self._counted = counted
        return self._counted < self._session.welcome.min_rows

    def pool(self, task: Task.Pool) -> TaskResult:
        """Never called, since all of a Worker's figures are means."""
        return TaskResult()
