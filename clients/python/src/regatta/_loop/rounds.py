"""The loop behind `run.rounds`."""

import sys
from collections.abc import Generator, Mapping, MutableMapping, Sequence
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


class RoundTask:
    """One shard's part of a round. The model has the global weights.

    Attributes:
        round: The round that is to be trained, from 1.
        shard: Whose data to train on. A process may be given any shard, unless its data is local.
        config: The job's, as in `run.config`.
        batch_size: The job's.
        local_epochs: The job's, or 0 if it counts in steps.
        local_steps: The job's, or 0 if it counts in epochs.
    """

    def __init__(self, rounds: "Rounds", work: Round, config: Mapping[str, Any]) -> None:
        job = rounds.session.job
        self._rounds, self._work = rounds, work
        self.round, self.shard, self.config = work.task.round, work.task.shard, config
        self.batch_size, self.local_steps = job.batch_size, job.strategy.fedavg.local_steps
        self.local_epochs = job.strategy.fedavg.local_epochs or int(not self.local_steps)

    def send(self, samples: int, metrics: Mapping[str, Any] | None = None) -> None:
        """Sends the model as it is. It weighs as `samples`, and so do the means in `metrics`."""
        means = self._rounds.means
        if means is None or self._rounds.task is not self:
            raise Unfit("this task has been sent already. Call send once for each.")
        if isinstance(samples, bool) or not isinstance(samples, Integral) or samples < 0:
            raise Unfit("send needs samples as a whole number, such as len(dataset).")
        result = self._work.work.result
        for name, value in (metrics or {}).items():
            means.add(name, value, int(samples))
        means.write(result.metrics)
        result.samples, result.stop = int(samples), self._rounds.stopping
        self._rounds.weights.check_frozen()
        self._rounds.means = None
        with suppress(Dropped):
            self._work.commit(b"")


class Rounds:
    """It is the session's Participant, with no state and no test data of its own."""

    def __init__(self, session: Session, model: Any, device: "torch.device | None") -> None:
        self.session, self._device = session, device
        self.weights: Arrays | Weights
        if isinstance(model, MutableMapping):
            from regatta._loop import arrays

            self.weights = arrays.Arrays(model)
        else:
            from regatta._loop.attached import weights_of

            self.weights = weights_of(model)[0]
        self.task: RoundTask | None = None
        # Of the task in hand, until it is sent.
        self.means: Means | None = None
        # The script has asked for the end, and has left its loop.
        self.stopping = self.leaving = False

    def on_global_model(self) -> None:
        for parameter in getattr(self.weights, "parameters", ()):
            parameter.grad = None

    def restore(self, inner: bytearray) -> None:
        raise Unfit("the job began with a script that uses run.batches. Keep to that.")

    def evaluate(self, batches: Sequence[Batch]) -> TaskResult:
        return TaskResult()

    def pool(self, task: Task.Pool) -> TaskResult:
        return TaskResult()

    def tick(self, *_: object) -> None:
        """A task that has been taken back is noticed when it is sent."""
        with suppress(Dropped):
            self.session.tick(0)

    def tasks(self, config: Mapping[str, Any]) -> Generator[RoundTask, None, None]:
        session = self.session
        session.declare(self.weights, Declaration(own_loop=True))
        with ExitStack() as hooks:
            if "torch" in sys.modules:
                from torch.optim.optimizer import register_optimizer_step_post_hook

                hooks.enter_context(register_optimizer_step_post_hook(self.tick))
            for work in session.rounds(self.weights, self, digest=0):
                self.task, self.means = RoundTask(self, work, config), Means({})
                seed_generators(session.duty.seed, self._device)
                yield self.task
                if self.leaving and self.means is not None:
                    self.task.send(samples=0)
                if self.means is not None:
                    raise Unfit(
                        "the next round was asked for, and the last was not sent. "
                        "Call task.send(samples=...)."
                    )
