"""One batch of a script under `ddp` or `fsdp`, as its loop's body goes through it."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from regatta._loop.errors import Unfit
from regatta._loop.generators import seed_generators
from regatta._loop.mesh.exchange import Exchange
from regatta._loop.mesh.steps import MeshSteps
from regatta._loop.steps import Step
from regatta.internal.host_pb2 import Share

_AFTER_BACKWARD = (
    "run.{} has come after backward, when the gradients have been exchanged. Call it before."
)


class JointStep(Step):
    """The gradients' hooks call this during the backward pass, and the rank votes when that pass
    ends.

    Attributes:
        exchanged: Whether its last backward pass has ended.
        put_back: What undoes the rest of the body, if that is to have no effect.
    """

    def __init__(
        self, mesh: MeshSteps, exchange: Exchange, share: Share, samples: int, passes: int
    ) -> None:
        """Under `fsdp` every rank makes `passes` passes. Otherwise that is zero."""
        super().__init__(samples, samples)
        self._mesh, self._exchange, self._share, self._passes = mesh, exchange, share, passes
        self.stands_in = self.exchanged = False
        self.put_back: Callable[[], None] | None = None
        self._accumulating = self._has_gradients = self._in_backward = False

    @property
    def own_weight(self) -> float:
        return 0 if self.skipped or self.stands_in else self.weight

    def log_weight(self) -> float:
        return 0 if self.stands_in else super().log_weight()

    def weigh(self, weight: float) -> None:
        if self._has_gradients:
            raise Unfit(_AFTER_BACKWARD.format("weight"))
        super().weigh(weight)

    def skip(self) -> None:
        if self.exchanged or (self._has_gradients and self._passes):
            raise Unfit(_AFTER_BACKWARD.format("skip"))
        super().skip()
        self.put_back = self.put_back or self._mesh.replica.hold()

    def passes(self, parts: Sequence[tuple[Any, float]]) -> Iterator[tuple[Any, float]]:
        """Passes that are made only to keep step with the other ranks come first."""
        self.was_cut = True
        own = [part for part in parts if part[1]][: 1 if self.stands_in else None]
        idle = [(parts[0][0], 0.0)] * (self._passes - len(own))
        for done, (part, self.share) in enumerate(idle + own):
            if idle and done == len(idle):
                self._exchange.buffers.put_back()
            self._accumulating = done + 1 < len(idle + own)
            yield part, self.share
        self.share = 1.0
        # The script may have left its last part out.
        if self._has_gradients and not self.exchanged:
            self._exchange_gradients()

    def on_gradient(self, number: int) -> None:
        """Called when the unsharded parameter `number` has its gradient of this pass."""
        self._note_backward()
        if not self._accumulating and self._exchange.outcome is None:
            self._exchange.add(number, self.own_weight)

    def on_shard_gradient(self, gradient: torch.Tensor) -> torch.Tensor | None:
        """FSDP2 takes the plain mean over the ranks, so each rank scales its gradient by its weight
        first."""
        self._note_backward()
        if not self.own_weight or not self.share:
            return torch.zeros_like(gradient)
        factor = self._exchange.factor(self.own_weight * self._mesh.peers.group.size)
        return None if factor == 1 else gradient * factor

    def _note_backward(self) -> None:
        if self.exchanged:
            raise Unfit(
                "the batch has had a second backward pass, and the ranks exchange gradients once. "
                "Add the losses up, accumulate with run.micro_batches, or use local_sgd or diloco."
            )
        self._has_gradients = True
        if not self._accumulating and not self._in_backward:
            self._in_backward = True
            _after_backward(self._exchange_gradients)

    def _exchange_gradients(self) -> None:
        exchange, self.exchanged = self._exchange, True
        if exchange.outcome is None:
            exchange.vote(self.own_weight)
        assert exchange.outcome is not None
        if exchange.outcome.weight > 0:
            self.put_back = None
            exchange.install()
        # Without a commit, shards come from the checkpoint again.
        elif exchange.outcome.committed or not self._passes:
            self.put_back = self.put_back or self._mesh.replica.hold()
        # Whatever the body draws from here on, such as noise for the gradients, all ranks draw.
        seed_generators(self._share.place.seed, self._mesh.steps.device)


def _after_backward(callback: Callable[[], None]) -> None:
    """Calls `callback` at the end of the current backward pass. Reentrant checkpointing runs a
    nested pass within a node of the script's pass, and then the end of the outer pass counts."""
    engine: Any = torch.autograd.Variable._execution_engine

    def at_end() -> None:
        if (node := torch._C._current_autograd_node()) is None:
            # FSDP2's own callback, which sums the last gradients, may be next in the queue.
            engine.queue_callback(callback)
        else:
            node.register_hook(lambda *_: engine.queue_callback(at_end))

    engine.queue_callback(at_end)
