"""The loop behind `run.rounds`."""

import sys
from collections.abc import Callable, Generator, Mapping, MutableMapping, Sequence
from contextlib import ExitStack, suppress
from numbers import Integral
from typing import TYPE_CHECKING, Any

from regatta._loop.errors import Dropped, Unfit
from regatta._loop.figures import Means
from regatta._loop.generators import seed_generators
from regatta._loop.session import Round, Session
from regatta.internal.host_pb2 import Batch, Declaration
from regatta.v1.hub_pb2 import Task, TaskResult

if TYPE_CHECKING:
    import torch

    from regatta._loop.arrays import Arrays
    from regatta._loop.weights import Weights


class ShardTask:
    """Something to do on one shard's data. The model has the global weights.

    Attributes:
        round: The round that is to be trained, or that has been, from 1.
        shard: Whose data to take. A process may be given any shard, unless its data is local.
        config: The job's, as in `run.config`.
        state: The bytes that this shard last sent with a round, or none.
    """

    def __init__(self, number: int, shard: int, config: Mapping[str, Any], state: bytes) -> None:
        self.round, self.shard, self.config, self.state = number, shard, config, state


# Gives the number of test samples, and means over them.
EvaluateShard = Callable[[ShardTask], tuple[int, Mapping[str, Any]]]


class RoundTask(ShardTask):
    """One shard's part of a round. Its `state` may be replaced, and commits with the round.

    Attributes:
        batch_size: The job's.
        local_epochs: The job's, or 0 if it counts in steps.
        local_steps: The job's, or 0 if it counts in epochs.
    """

    def __init__(self, rounds: "Rounds", work: Round) -> None:
        super().__init__(work.task.round, work.task.shard, rounds.config, bytes(work.inner))
        job = rounds.session.job
        self._rounds, self._work = rounds, work
        self.batch_size, self.local_steps = job.batch_size, job.strategy.fedavg.local_steps
        self.local_epochs = job.strategy.fedavg.local_epochs or int(not self.local_steps)

    def send(self, samples: int, metrics: Mapping[str, Any] | None = None) -> None:
        """Sends the model as it is. `samples` is the weight of the update, and of the means in
        `metrics`."""
        means = self._rounds.means
        if means is None or self._rounds.task is not self:
            raise Unfit("this task has been sent already. Call send once for each.")
        state: object = self.state
        if not isinstance(state, bytes):
            raise Unfit(f"task.state is a {type(state).__name__}. Give it bytes.")
        result = self._work.work.result
        _fill(result, means, samples, metrics or {})
        result.stop = self._rounds.stopping
        self._rounds.weights.check_frozen()
        self._rounds.means = None
        with suppress(Dropped):
            self._work.commit(state)


def _fill(result: TaskResult, means: Means, samples: int, metrics: Mapping[str, Any]) -> None:
    if isinstance(samples, bool) or not isinstance(samples, Integral) or samples < 0:
        raise Unfit("a task needs samples as a whole number, such as len(dataset).")
    for name, value in metrics.items():
        means.add(name, value, int(samples))
    means.write(result.metrics)
    result.samples = int(samples)


class Rounds:
    """Yields the tasks of `run.rounds`. It is the session's `Participant`."""

    def __init__(
        self,
        session: Session,
        model: Any,
        device: "torch.device | None",
        config: Mapping[str, Any],
        evaluate: EvaluateShard | None,
    ) -> None:
        self.session, self.config, self._device, self._evaluate = session, config, device, evaluate
        self.weights: Arrays | Weights
        if isinstance(model, MutableMapping):
            from regatta._loop import arrays

            self.weights = arrays.Arrays(model)
        else:
            from regatta._loop.attached import weights_of

            self.weights = weights_of(model)[0]
        self.task: RoundTask | None = None
        # The figures of the current task. None once the task has been sent.
        self.means: Means | None = None
        # Whether the script has called `run.stop`, and whether it has then left its loop.
        self.stopping = self.leaving = False
        # The shard's state, for the evaluation that comes next.
        self._state = b""

    def on_global_model(self) -> None:
        for parameter in getattr(self.weights, "parameters", ()):
            parameter.grad = None

    def restore(self, inner: bytearray) -> None:
        self._state = bytes(inner)

    def evaluate(self, batches: Sequence[Batch]) -> TaskResult:
        result, wanted = TaskResult(), self.session.duty.task.evaluate
        task = ShardTask(wanted.round, wanted.shard, self.config, self._state)
        self._state = b""
        if self._evaluate is not None:
            seed_generators((self.session.job.seed + task.shard) % 2**64, self._device)
            _fill(result, Means({}), *self._evaluate(task))
        return result

    def pool(self, task: Task.Pool) -> TaskResult:
        return TaskResult()

    def tick(self, *_: object) -> None:
        """Tells the host that the script is alive. If the task has been taken back, `send` notices
        that later."""
        with suppress(Dropped):
            self.session.tick(0)

    def tasks(self) -> Generator[RoundTask, None, None]:
        session = self.session
        session.declare(
            self.weights, Declaration(own_loop=True, test_samples=int(self._evaluate is not None))
        )
        with ExitStack() as hooks:
            if "torch" in sys.modules:
                from torch.optim.optimizer import register_optimizer_step_post_hook

                hooks.enter_context(register_optimizer_step_post_hook(self.tick))
            for work in session.rounds(self.weights, self, digest=0):
                self.task, self.means = RoundTask(self, work), Means({})
                seed_generators(session.duty.seed, self._device)
                yield self.task
                if self.leaving and self.means is not None:
                    self.task.send(samples=0)
                if self.means is not None:
                    raise Unfit(
                        "the next round was asked for, and the last was not sent. "
                        "Call task.send(samples=...)."
                    )
