"""A Worker's steps in a mesh."""

import collections
import time

import torch

from regatta._loop.errors import CutShort, Dropped
from regatta._loop.figures import Means
from regatta._loop.mesh.exchange import Exchange
from regatta._loop.mesh.peers import Peers
from regatta._loop.mesh.replica import Replica, Trainer
from regatta._loop.session import Session, indices_of, why_interrupted
from regatta._worker.data import Split
from regatta._worker.learner import Learner
from regatta.internal.host_pb2 import Batch, Done, Share


class MeshJob:
    def __init__(self, session: Session, learner: Learner, train: Split, trainer: Trainer) -> None:
        self._session, self._learner, self._train = session, learner, train
        weights, device = learner.model.weights, learner.device
        self._peers = Peers(session, device)
        self._replica = Replica(session, self._peers, weights, trainer, device)
        self._exchange = Exchange(session, self._peers, weights, device, scaled=False)
        # The untrained batches of a share of local steps, which the next attempt may go on with.
        self._rest: collections.deque[Batch] = collections.deque()
        self._done, self._losses = Done(), Means({})

    def serve(self, digest: int) -> None:
        together = self._session.welcome.steps_together
        try:
            for share in self._session.shares(self._learner.model.weights, digest):
                if share.evaluate:
                    self._replica.evaluate(share)
                    continue
                self._learner.model.set_training(True)
                with torch.enable_grad():
                    (self._step_together if together else self._step_alone)(share)
        finally:
            self._peers.leave()

    def _backward(self, batch: Batch, losses: Means) -> int:
        """Gives the batch's samples."""
        indices = indices_of(batch.indices)
        loss = self._learner.backward(self._train, indices, batch.seed)
        if loss is not None:
            losses.add("loss", loss, len(indices))
        return len(indices)

    def _step_together(self, share: Share) -> None:
        exchange, losses = self._exchange, Means({})
        exchange.begin(share)
        samples = sum(self._backward(batch, losses) for batch in share.batches)
        if exchange.vote(samples, precision=self._learner.precision):
            exchange.install()
            self._learner.step(share.place.rate, losses, samples)
        else:
            exchange.buffers.put_back()
        exchange.end(losses)

    def _step_alone(self, share: Share) -> None:
        if not share.continued:
            self._rest, self._done = collections.deque(share.batches), Done()
            self._losses = Means({})
        done, started = self._done, time.monotonic()
        done.ClearField("group_error")
        try:
            while self._rest:
                self._session.tick(self._rest[0].progress)
                batch = self._rest.popleft()
                samples = self._backward(batch, self._losses)
                done.result.samples += samples
                self._learner.step(batch.rate, self._losses, samples)
        except CutShort:
            pass
        except Dropped as error:
            done.group_error = why_interrupted(error)
        self._learner.model.weights.check_frozen()
        done.weight, done.result.precision = done.result.samples, self._learner.precision
        done.busy_seconds += time.monotonic() - started
        self._losses.write(done.result.metrics)
        self._session.reply(done)
