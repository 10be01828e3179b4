"""A script's state as its host reads and replaces it, and the evaluations between its steps."""

import zlib
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import torch

from regatta._chunks import size_of
from regatta._loop import tree
from regatta._loop.errors import CutShort, Dropped
from regatta._loop.mesh.buffers import StepBuffers
from regatta._loop.mesh.peers import Peers
from regatta._loop.mesh.shards import gather, shard_like
from regatta._loop.session import GroupFailed, Reply, Session, why_interrupted
from regatta._loop.tensors import DTYPES, Tensors, bytes_of, is_sharded, local_of
from regatta._loop.weights import Weights
from regatta.internal.host_pb2 import Batch, Call, Done, Load, Save, Share
from regatta.v1.hub_pb2 import Task, TaskResult
from regatta.v1.tensor_pb2 import TENSOR_ROLE_FROZEN, TENSOR_ROLE_INNER_STATE, TensorInfo

_INNER = "the attached state"


class Trainer(Protocol):
    """What a replica needs of whoever trains, beside the steps."""

    def inner_state(self) -> Any:
        """The state of the optimiser and the like, as a tree of live values."""

    def load_inner_state(self, state: Any) -> None:
        """None stands for the state that it began with."""

    def evaluate(self, batches: Sequence[Batch]) -> TaskResult: ...
    def pool(self, task: Task.Pool) -> TaskResult: ...


class Replica:
    """Serves the host's requests to read and replace the script's state.

    The inner state travels as tensors of bytes: `inner/0` is the text of its tree, and each of the
    others is one of the tree's values. Shards are always put together, one tensor at a time, so a
    checkpoint loads at any world size.
    """

    def __init__(
        self,
        session: Session,
        peers: Peers,
        weights: Weights,
        trainer: Trainer,
        device: torch.device,
    ) -> None:
        self._session, self._peers, self._weights = session, peers, weights
        self._trainer, self._device = trainer, device
        self._listed: list[tree.Value] = []
        # Where the next Load goes, if not into the model.
        self._copy: Tensors | None = None
        session.handlers |= {
            "save": self._list,
            "give": self._give,
            "load": self._load,
            "pool": lambda task: (Done(result=trainer.pool(task)), []),
        }

    def evaluate(self, share: Share) -> None:
        """Replies to a share of test batches, with the digest by which the ranks compare models."""
        done = Done()
        for tensor in self._weights.travelling().values():
            done.not_finite |= not local_of(tensor).isfinite().all()
            if not is_sharded(tensor):
                done.digest = zlib.crc32(bytes_of(tensor), done.digest)
        # `evaluate` may change the buffers differently on each rank, so they are put back
        # afterwards.
        buffers = StepBuffers(self._weights.buffer_places(), self._device)
        try:
            done.result.CopyFrom(self._trainer.evaluate(share.batches))
        except CutShort:
            pass
        except (GroupFailed, Dropped) as error:
            done.group_error = why_interrupted(error)
        buffers.put_back()
        self._weights.check_frozen()
        self._session.reply(done)

    def hold(self) -> Callable[[], None]:
        """Copies the whole state, and gives a function that puts it back."""
        live = self._weights.travelling()
        model = {name: local_of(t).detach().to("cpu", copy=True) for name, t in live.items()}
        text, values = tree.flatten(self._trainer.inner_state(), _INNER)
        copies = [tree.copy_of(value) for value in values]

        def put_back() -> None:
            self._weights.load(model)
            rest = iter(copies)
            self._trainer.load_inner_state(tree.build(text, lambda _: next(rest), self._device))

        return put_back

    def final_weights(self) -> Tensors:
        """The job's last model, whole and on the CPU, from its checkpoint."""
        copy: Tensors = {}
        self._copy = copy
        try:
            self._session.call_while_finished(Call(final_weights=True))
        finally:
            self._copy = None
        return copy

    def _list(self, save: Save) -> Reply:
        tensors, done = self._weights.tensors(), Done()
        self._listed = []
        for info in self._weights.layout:
            if save.frozen if info.role == TENSOR_ROLE_FROZEN else save.model:
                done.layout.tensors.append(info)
                self._listed.append(tensors[info.name])
        if save.inner:
            text, values = tree.flatten(self._trainer.inner_state(), _INNER)
            for number, value in enumerate([memoryview(text), *values]):
                if size := tree.size_of(value):
                    done.layout.tensors.add(
                        name=f"inner/{number}",
                        dtype="U8",
                        shape=[size],
                        role=TENSOR_ROLE_INNER_STATE,
                    )
                    self._listed.append(value)
        for number, value in enumerate(self._listed if save.discard else []):
            if is_sharded(value):
                self._give(number)
        return done, []

    def _give(self, number: int) -> Reply:
        # Drop the value from the list, which would otherwise keep alive a state that has been
        # replaced.
        value, self._listed[number] = self._listed[number], memoryview(b"")
        if isinstance(value, torch.Tensor):
            value = bytes_of(gather(value, self._peers.group) if is_sharded(value) else value)
        return Done(), [value]

    def _read(self, number: int, into: memoryview) -> None:
        self._session.call(Call(tensor=number))
        self._session.read_into([into])

    def _read_bytes(self, number: int, size: int) -> bytearray:
        data = bytearray(size)
        self._read(number, memoryview(data))
        return data

    def _load(self, load: Load) -> Reply:
        infos = list(enumerate(load.layout.tensors))
        if load.given:
            given = [(info, self._read_bytes(number, size_of(info))) for number, info in infos]
            self._session.load_given(self._weights, given)
            return Done(), []
        inner = [(n, info) for n, info in infos if info.role == TENSOR_ROLE_INNER_STATE]
        model = ((i, self._read_tensor(n, i)) for n, i in infos[: len(infos) - len(inner)])
        if self._copy is not None:
            for info, tensor in model:
                self._copy |= dict.fromkeys([info.name, *info.aliases], tensor)
            return Done(), []
        self._weights.load_each((info.name, tensor) for info, tensor in model)
        for parameter in self._weights.parameters:
            parameter.grad = None
        if load.inner:
            self._trainer.load_inner_state(self._read_tree(inner) if inner else None)
        return Done(), []

    def _read_tensor(self, number: int, info: TensorInfo) -> torch.Tensor:
        tensor = torch.empty(list(info.shape), dtype=DTYPES[info.dtype], device="cpu")
        self._read(number, bytes_of(tensor))
        return tensor

    def _read_tree(self, inner: list[tuple[int, TensorInfo]]) -> Any:
        numbers = iter(number for number, _ in inner)

        def take(size: int) -> bytearray:
            return self._read_bytes(next(numbers), size) if size else bytearray()

        example = next((p for p in self._weights.parameters if is_sharded(p)), None)
        text = take(size_of(inner[0][1]))
        return tree.build(text, take, self._device, lambda whole: shard_like(whole, example))
