"""The middle of a step of `ddp` or `fsdp`: from a rank's own gradients to the job's."""

import time

import torch

from regatta._loop.errors import Dropped
from regatta._loop.figures import Means
from regatta._loop.mesh.buffers import StepBuffers
from regatta._loop.mesh.gradients import Buckets, GradientSum, all_finite, total_of
from regatta._loop.mesh.peers import Peers
from regatta._loop.session import GroupFailed, Session, why_interrupted
from regatta._loop.tensors import is_sharded, local_of
from regatta._loop.weights import Weights
from regatta.internal.host_pb2 import Done, Outcome, Share


class Exchange:
    """Each step calls `begin`, `vote` and `end`. FSDP2 sums the gradients of shards by itself, so
    those are only scaled here.

    Attributes:
        whole: The parameters that are not sharded.
        outcome: Of the step in hand, once it has voted.
    """

    def __init__(
        self, session: Session, peers: Peers, weights: Weights, device: torch.device, scaled: bool
    ) -> None:
        """With `scaled`, a gradient scaler expects gradients that overflow."""
        self._session, self._peers, self._device, self._scaled = session, peers, device, scaled
        self.whole = [p for p in weights.parameters if not is_sharded(p)]
        self._sharded = [p for p in weights.parameters if is_sharded(p)]
        self._buckets, self._buffer_places = Buckets(self.whole), weights.buffer_places()
        self._gradients: GradientSum | None = None
        self.outcome: Outcome | None = None
        # The seconds that the last step took after its vote.
        self._tail = 0.0

    def begin(self, share: Share) -> None:
        self._joined = share.joined_samples
        self._samples = sum(len(batch.indices) // 4 for batch in share.batches)
        self.buffers = StepBuffers(self._buffer_places, self._device)
        self._gradients = self.outcome = None
        self._since = time.monotonic()

    def factor(self, weight: float) -> float:
        """Usually the ranks' factors add up to 1, and the sum needs no scaling."""
        return weight / self._joined

    def _sum(self, weight: float) -> GradientSum:
        if self._gradients is None:
            self._gradients = GradientSum(self._buckets, self._peers.group, self.factor(weight))
        return self._gradients

    def add(self, number: int, weight: float) -> None:
        """Call this when the gradient of `whole[number]` is complete."""
        self._sum(weight).add(number)

    def vote(self, weight: float, stop: bool = False, precision: str = "") -> bool:
        """Completes the sums, and waits for the verdict. Gives whether to apply the step."""
        done = Done(weight=weight, busy_seconds=time.monotonic() - self._since + self._tail)
        done.result.samples, done.result.stop = self._samples, stop
        done.result.precision = precision
        try:
            gradients, group = self._sum(weight), self._peers.group
            gradients.add_rest()
            self.buffers.begin(group, self.factor(weight))
            done.not_finite = not self._is_finite(gradients)
            gradients.finish()
            self.buffers.finish()
            done.bytes_sent = gradients.bytes_sent + self._bytes_for_shards(group.size)
        except (GroupFailed, Dropped) as error:
            done.group_error = why_interrupted(error)
        self.outcome = self._session.reply(done).request.outcome
        self._since = time.monotonic()
        return self.outcome.weight > 0

    def _is_finite(self, gradients: GradientSum) -> bool:
        totals = list(self.buffers.own_totals)
        if not self._scaled:
            totals += gradients.own_totals + [total_of(g) for g in self._shard_gradients()]
        return all_finite(totals)

    def _shard_gradients(self) -> list[torch.Tensor]:
        return [local_of(p.grad) for p in self._sharded if p.grad is not None]

    def _bytes_for_shards(self, size: int) -> int:
        """A rank sends its shard to each peer before a pass, and as much again of gradients."""
        passes = 3 if self._session.job.strategy.fsdp.shard == "full" else 2
        return passes * (size - 1) * sum(local_of(p).nbytes for p in self._sharded)

    def install(self) -> None:
        """For a step that is to be applied: the gradients and the buffers become the job's."""
        assert self.outcome is not None and self._gradients is not None
        scale = self._joined / self.outcome.weight
        with torch.no_grad():
            self._gradients.install(scale)
            self.buffers.install(scale)
            for gradient in self._shard_gradients() if scale != 1 else []:
                gradient.mul_(scale)

    def end(self, means: Means) -> None:
        """The step has been applied, or undone."""
        self._gradients, self._tail = None, time.monotonic() - self._since
        done = Done()
        means.write(done.result.metrics)
        self._session.reply(done)
