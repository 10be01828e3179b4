"""`run.batches` in a mesh: what every strategy there does around its steps."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau
from torch.optim.swa_utils import AveragedModel

from regatta._loop.errors import Unfit
from regatta._loop.figures import Means
from regatta._loop.mesh.fsdp import Sharding
from regatta._loop.mesh.peers import Peers
from regatta._loop.mesh.replica import Replica
from regatta._loop.steps import Epoch, Steps
from regatta.internal.host_pb2 import Batch, Share
from regatta.v1.hub_pb2 import Task, TaskResult


def _is_harmless(other: object) -> bool:
    """Whether an attached object's state follows from gradients and weights, which leave a site
    anyway. A ReduceLROnPlateau holds whatever figure the script gives it."""
    kinds = (Optimizer, LRScheduler, torch.GradScaler, AveragedModel)
    return isinstance(other, kinds) and not isinstance(other, ReduceLROnPlateau)


class MeshSteps:
    """Runs a script's epochs and evaluations in a mesh. It is the replica's `Trainer`."""

    def __init__(self, steps: Steps, peers: Peers, sharding: Sharding | None) -> None:
        self.steps, self.peers, self.sharding = steps, peers, sharding
        self.replica = Replica(steps.session, peers, steps.weights, self, steps.device)
        # The epoch whose opening code has had its effect on the state, and whose closing code has
        # not. It is part of the state, so that the code around each epoch counts once, whoever
        # heals from whom.
        self._open_epoch: int | None = None
        self._first_schedules = steps.schedules.state()
        strays = [other for other in steps.others if not _is_harmless(other)]
        if strays and steps.session.welcome.guards_state:
            raise Unfit(
                f"a mesh copies what is attached between sites, and a {type(strays[0]).__name__} "
                "may hold this site's data. Use the hub, which keeps it at the site, or start the "
                "worker with --min-rows 0."
            )

    def inner_state(self) -> Any:
        return {
            "attached": self.steps.inner.states(memories=True),
            "epoch": self._open_epoch,
            "schedules": self.steps.schedules.state(),
        }

    def load_inner_state(self, state: Any) -> None:
        if state is None:
            self.steps.restore(bytearray())
        else:
            self.steps.inner.load(state["attached"])
        self._open_epoch = state["epoch"] if state else None
        self.steps.schedules.load(state["schedules"] if state else self._first_schedules)

    def evaluate(self, batches: Sequence[Batch]) -> TaskResult:
        evaluation = self.steps.evaluation
        if evaluation is None or self.sharding is None:
            return self.steps.evaluate(batches)
        result = evaluation.run_in_step(batches, self.peers.group.largest)
        self.sharding.reshard()
        return result

    def pool(self, task: Task.Pool) -> TaskResult:
        return self.steps.pool(task)

    def events(self, train: Callable[[Share], Iterator[Any]], digest: int) -> Iterator[Any]:
        """`train` yields a share's batches, and replies to it."""
        for share in self.steps.session.shares(self.steps.weights, digest):
            if share.evaluate:
                self.replica.evaluate(share)
            else:
                yield from train(share)

    def enter_epoch(self, place: Batch) -> Iterator[Epoch]:
        """Has the script run the code between the epoch of its state and that of `place`."""
        yield from self.leave_epoch(place)
        yield from self._catch_up(place)
        self.steps.epoch = self._open_epoch = place.epoch
        yield from self.steps.start_epoch(place)

    def leave_epoch(self, place: Batch) -> Iterator[Epoch]:
        """The first half of `enter_epoch`: closes the open epoch, unless `place` is in it."""
        if self._open_epoch not in (None, place.epoch):
            yield from self._catch_up(place)
            yield from self.steps.end_epoch(place)
            self._open_epoch = None

    def _catch_up(self, place: Batch) -> Iterator[Epoch]:
        """A process that has been given a state may be in another epoch, or on the other side of an
        epoch's edge. This moves the script to where the state is, and undoes what that does to the
        attached objects."""
        steps = self.steps
        if (steps.epoch if steps.in_epoch else None) == self._open_epoch:
            return
        put_back, means, steps.means = self.replica.hold(), steps.means, Means({})
        yield from steps.end_epoch(place)
        if self._open_epoch is not None:
            steps.epoch = self._open_epoch
            yield from steps.start_epoch(place)
        put_back()
        steps.means = means
