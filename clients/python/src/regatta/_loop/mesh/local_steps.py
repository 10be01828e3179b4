"""A script's rounds of `local_sgd` and `diloco` in a mesh. Its host exchanges the changes."""

import collections
import time
from collections.abc import Iterator
from typing import Any

from regatta._loop.errors import CutShort, Dropped
from regatta._loop.figures import Means
from regatta._loop.mesh.steps import MeshSteps
from regatta._loop.session import why_interrupted
from regatta._loop.steps import Step, own_shard
from regatta.internal.host_pb2 import Batch, Done, Share


class LocalSteps:
    """Trains a Share, which here is a whole round. It keeps its place in the share, since the next
    attempt may go on from there."""

    def __init__(self, mesh: MeshSteps) -> None:
        self._mesh, self._steps = mesh, mesh.steps
        self._rest: collections.deque[Batch] = collections.deque()
        self._done, self._means = Done(), Means({})

    def train(self, share: Share) -> Iterator[Any]:
        steps, started = self._steps, time.monotonic()
        if not share.continued:
            self._rest, self._done = collections.deque(share.batches), Done()
            steps.means = self._means = Means({})
        done = self._done
        done.ClearField("group_error")
        try:
            yield from self._take_steps(share)
            steps.checks.after_round(first=share.round == 0 and not steps.stopping)
            steps.schedules.settle(share.next_place.schedule_step)
            if not steps.stopping:
                yield from self._mesh.leave_epoch(share.next_place)
        except CutShort:
            pass
        except Dropped as error:
            done.group_error = why_interrupted(error)
        steps.weights.check_frozen()
        done.busy_seconds += time.monotonic() - started
        done.result.stop = steps.stopping
        self._means.write(done.result.metrics)
        steps.session.reply(done)

    def _take_steps(self, share: Share) -> Iterator[Any]:
        steps, rest, done = self._steps, self._rest, self._done
        # Where samples are dealt, each worker's share must be trained whole.
        may_cut = steps.session.job.data.partition.HasField("local")
        loaded = steps.load(own_shard(steps.session), list(rest))
        while rest and not (steps.stopping and may_cut):
            steps.planned = batch = rest[0]
            yield from self._mesh.enter_epoch(batch)
            steps.session.tick(batch.progress)
            later = rest[1] if len(rest) > 1 else share.next_place
            steps.schedules.before_batch(
                batch.schedule_step, may_repeat=later.schedule_step == batch.schedule_step
            )
            step = Step.of(batch)
            yield from steps.take(step, next(loaded), batch.seed)
            steps.count(step)
            rest.popleft()
            steps.planned = Batch(step=batch.step + 1)
            if step.weight or not (steps.leaving and may_cut):
                done.result.samples += step.samples
                done.weight += step.weight
