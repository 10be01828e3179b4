"""A script's steps of `ddp` and `fsdp`, which all the ranks take together."""

import itertools
import math
from collections.abc import Iterator
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch

from regatta._loop.checks import hook_on
from regatta._loop.errors import Dropped, Unfit
from regatta._loop.feed import Key
from regatta._loop.figures import Means
from regatta._loop.mesh.exchange import Exchange
from regatta._loop.mesh.joint_step import JointStep
from regatta._loop.mesh.steps import MeshSteps
from regatta._loop.session import GroupFailed
from regatta._loop.steps import own_shard
from regatta.internal.host_pb2 import Batch, Call, Share

# The most stand-in batches to try in one step (see `_stand_in`), since a script may skip a stand-in
# as it skips any batch.
_MOST_STAND_INS = 16


class JointSteps(ExitStack):
    """Takes the script through one joint step for each Share. Its hooks on the parameters are in
    place until it is closed."""

    def __init__(self, mesh: MeshSteps) -> None:
        super().__init__()
        self._mesh, self._steps = mesh, mesh.steps
        steps = mesh.steps
        scaled = any(isinstance(o, torch.GradScaler) and o.is_enabled() for o in steps.others)
        self._exchange = Exchange(steps.session, mesh.peers, steps.weights, steps.device, scaled)
        self._shard = own_shard(steps.session)
        # The last batch that the script has trained, which it is least likely to skip.
        self._trained: Batch | None = None
        steps.means = Means({})
        for number, parameter in enumerate(self._exchange.whole):
            register = parameter.register_post_accumulate_grad_hook
            self.enter_context(hook_on(parameter, register, partial(self._on_gradient, number)))
        if mesh.sharding is not None:
            mesh.sharding.on_gradient = self._on_shard_gradient

    def _on_gradient(self, number: int, _: torch.Tensor) -> None:
        if isinstance(step := self._steps.step, JointStep):
            step.on_gradient(number)

    def _on_shard_gradient(self, gradient: torch.Tensor) -> torch.Tensor | None:
        step = self._steps.step
        return step.on_shard_gradient(gradient) if isinstance(step, JointStep) else None

    def train(self, share: Share) -> Iterator[Any]:
        """One step, from its share to the reply that asks for the next."""
        mesh, steps, exchange = self._mesh, self._steps, self._exchange
        place, later = share.place, share.next_place
        steps.planned = place
        if not steps.stopping:
            yield from mesh.enter_epoch(place)
        steps.schedules.before_batch(
            place.schedule_step, may_repeat=later.schedule_step == place.schedule_step
        )
        exchange.begin(share)
        stop, passes = self._agree(share)

        # The vote is within the body, at the end of its backward pass.
        step = None
        for batch in share.batches if not stop else []:
            step = JointStep(mesh, exchange, share, len(batch.indices) // 4, passes)
            yield from self._take(step, self._load(batch), batch.seed)
            if step.exchanged and not step.skipped:
                self._trained = batch
        if not stop and not (step and step.exchanged):
            yield from self._stand_in(share, passes)
        if exchange.outcome is None:
            exchange.vote(0, stop=stop or steps.leaving)

        if exchange.outcome and exchange.outcome.weight > 0:
            steps.planned = later
            steps.schedules.after_batch()
            steps.schedules.settle(later.schedule_step)
            if not steps.stopping:
                yield from mesh.leave_epoch(later)
        means, steps.means = steps.means or Means({}), Means({})
        exchange.end(means)

    def _agree(self, share: Share) -> tuple[bool, int]:
        """Whether the job stops here, and under `fsdp` how many passes every rank makes. A rank
        with shards cannot make a pass alone."""
        if self._mesh.sharding is None:
            return self._steps.stopping, 0
        size = self._steps.session.job.micro_batch_size
        samples = sum(len(batch.indices) // 4 for batch in share.batches)
        try:
            stop, passes = self._mesh.peers.group.largest(
                self._steps.stopping, math.ceil(samples / size) if size else 1
            )
        except (GroupFailed, Dropped):
            # The vote finds the group given up, and says so.
            return True, 0
        return bool(stop), passes

    def _take(self, step: JointStep, data: Any, seed: int) -> Iterator[Any]:
        """Runs the body, and undoes it unless it has applied the job's step."""
        steps, sharding = self._steps, self._mesh.sharding
        if sharding is not None:
            sharding.passed = False
        # The rest of the state is copied at the vote, but a scheduler may step before that.
        put_schedules_back = steps.schedules.hold()
        yield from steps.take(step, data, seed)
        if not steps.leaving:
            self._check(step, passed=sharding is not None and sharding.passed)
        if step.put_back is not None:
            step.put_back()
        if step.put_back is not None or not step.exchanged:
            put_schedules_back()
            self._exchange.buffers.put_back()
            steps.on_global_model()

    def _check(self, step: JointStep, passed: bool) -> None:
        steps = self._steps
        if not step.exchanged and not step.skipped:
            raise Unfit(
                "the batch has had no backward pass, and that is where the ranks exchange "
                "gradients. Call loss.backward(), or run.skip() to leave the batch untrained."
            )
        if not step.exchanged and passed:
            raise Unfit(
                "under fsdp every rank makes the same passes. Call run.skip() before the forward "
                "pass, or go on to backward and the optimiser's step after it."
            )
        if step.exchanged:
            steps.checks.require_step()
            if steps.session.job.micro_batch_size:
                steps.check_cut(step)

    def _stand_in(self, share: Share, passes: int) -> Iterator[Any]:
        """A rank without gradients of its own must still take the optimiser's step, which only the
        script's body can do. So the body gets a stand-in: a batch whose gradients and logs are
        dropped."""
        steps, exchange = self._steps, self._exchange
        if steps.leaving or (not passes and not exchange.vote(0)):
            return
        for samples, data in itertools.islice(self._stand_ins(), _MOST_STAND_INS):
            step = JointStep(self._mesh, exchange, share, samples, passes)
            step.stands_in = True
            yield from self._take(step, data, share.place.seed)
            if step.exchanged or steps.leaving:
                return
        if not passes:
            raise Unfit(
                f"the script has skipped {_MOST_STAND_INS} stand-in batches in a row, while other "
                "ranks took a step. Skip by what a batch holds, or on all the ranks together."
            )

    def _stand_ins(self) -> Iterator[tuple[int, Any]]:
        feed, session = self._steps.feed, self._steps.session
        size, own = session.job.batch_size, self._steps.selection.train
        if feed.is_stream(self._shard):
            stream = itertools.cycle(itertools.islice(feed.reader.dataset(self._shard), 4 * size))
            while True:
                yield size, feed.reader.collate(list(itertools.islice(stream, size)))
        if self._trained is not None:
            yield len(self._trained.indices) // 4, feed.reader[self._key(self._trained)]
        for at in range(0, len(own), 4 * size):
            indices = own[at : at + 4 * size]
            yield len(indices) // 4, feed.reader[Key(self._shard, indices, at)]

    def _key(self, batch: Batch) -> Key:
        return Key(self._shard, batch.indices, batch.seed)

    def _load(self, batch: Batch) -> Any:
        steps = self._steps
        if steps.feed.is_stream(self._shard):
            return next(steps.load(self._shard, [batch]))

        def forecast() -> list[Key]:
            return [self._key(b) for b in steps.session.call(Call(forecast=True)).batches.batches]

        return steps.feed.load_ahead(self._key(batch), forecast)
