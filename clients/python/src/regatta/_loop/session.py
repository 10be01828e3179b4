"""A job's tasks, as the host deals them. `run.batches`, `run.rounds` and `Worker` all train the
rounds that `Session.rounds` yields, or in a mesh the shares of `Session.shares`."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from typing import Any, Protocol

from regatta._chunks import size_of
from regatta._loop.errors import CutShort, Dropped, Ended, Unfit, describe_failure
from regatta._loop.link import Link
from regatta._version import __version__
from regatta.internal.host_pb2 import (
    Answer,
    Batch,
    Batches,
    Call,
    Declaration,
    Done,
    Duty,
    Hello,
    Share,
    Work,
)
from regatta.internal.host_pb2 import Selection as Selection
from regatta.v1.hub_pb2 import Task, TaskResult
from regatta.v1.tensor_pb2 import TensorInfo

# The seconds between two reports of progress. The steps between them make no call to the host.
_TICK_PERIOD = 0.1

ReadInto = Callable[[Sequence[memoryview]], None]
# The reply to a request from the host, and the raw bytes that follow it.
Reply = tuple[Done, Sequence[memoryview]]


class GroupFailed(Exception):
    """A peer has gone, or cannot be reached."""


def why_interrupted(error: GroupFailed | Dropped) -> str:
    return (str(error).splitlines() or ["the attempt is over"])[0]


class State(Protocol):
    """The tensors that a job combines."""

    # Frozen tensors come last.
    layout: list[TensorInfo]

    def frozen_digest(self) -> int: ...
    def outgoing(self, frozen: bool = False) -> list[memoryview]: ...
    def receive(self, read_into: ReadInto) -> None: ...
    def load_given(self, given: list[tuple[TensorInfo, bytearray]]) -> None: ...


class Participant(Protocol):
    """What a session needs of whoever trains, beside the rounds."""

    def on_global_model(self) -> None:
        """Called once the model has the weights that a round starts from."""

    def restore(self, inner: bytearray) -> None:
        """Takes what `Round.commit` was given. No bytes stand for the state that it began with."""

    def evaluate(self, batches: Sequence[Batch]) -> TaskResult: ...
    def pool(self, task: Task.Pool) -> TaskResult: ...


def indices_of(packed: bytes) -> list[int]:
    """Unpacks a batch's sample indices, which take four bytes each."""
    return memoryview(packed).cast("I").tolist()


class Session:
    """A script's conversation with its host. A method that concerns a task raises Dropped once the
    task is no longer wanted."""

    def __init__(self, link: Link) -> None:
        self._link = link
        # The handler for each kind of Request that needs nothing of the script's loop.
        self.handlers: dict[str, Callable[[Any], Reply]] = {}
        self.welcome = link.call(Call(hello=Hello(version=__version__))).welcome
        self.job = self.welcome.job
        # The latest Duty from the host. It is empty until the first arrives.
        self.duty = Duty(main=self.welcome.main)
        # What a recipe declares beside its model and its data.
        self.of_recipe = Declaration()
        self._ticked_at = time.monotonic()
        self._digest = 0
        self._answer = Answer()
        self._steps: dict[tuple[int, bool], int] = {}

    @property
    def finished(self) -> bool:
        return self.duty.task.HasField("finish")

    @property
    def hung_up(self) -> bool:
        return self._link.hung_up

    @property
    def launched(self) -> bool:
        """Whether the script is a rank of a launch."""
        return self.welcome.HasField("local_rank")

    @property
    def raw_bytes(self) -> int:
        """The number of raw bytes after the last answer that `read_into` has yet to read."""
        return self._link.unread

    def read_into(self, buffers: Sequence[memoryview]) -> None:
        self._link.read_into(buffers)

    def close(self) -> None:
        self._link.close()

    def call(self, call: Call, raw: Sequence[memoryview] = ()) -> Answer:
        answer = self._link.call(call, raw)
        while (kind := answer.request.WhichOneof("kind") or "") in self.handlers:
            try:
                done, raw = self.handlers[kind](getattr(answer.request, kind))
            except (GroupFailed, Dropped) as error:
                done, raw = Done(group_error=why_interrupted(error)), ()
            answer = self._link.call(Call(done=done), raw)
        if answer.refusal:
            raise Unfit(answer.refusal)
        if answer.dropped:
            raise Dropped
        return answer

    def count_steps(self, data: Declaration) -> int:
        """The job's total steps on this data. The answer is cached, because the script has sized a
        schedule by it."""
        key = data.samples, data.data_per_shard
        if key not in self._steps:
            asked = Declaration(samples=data.samples, data_per_shard=data.data_per_shard)
            self._steps[key] = self.call(Call(count_steps=asked)).steps
        return self._steps[key]

    def declare(self, state: State, data: Declaration) -> Selection:
        data.layout.tensors.extend(state.layout)
        # Frozen shards come from the checkpoint, as no rank has them all to compare.
        data.frozen_digest = 0 if self.welcome.sharded else state.frozen_digest()
        declared = Declaration()
        declared.CopyFrom(data)
        declared.MergeFrom(self.of_recipe)
        return self.call(Call(declare=declared)).selection

    def all_tests(self) -> Sequence[Batch]:
        return self.call(Call(all_tests=True)).batches.batches

    def tick(self, progress: float) -> bool:
        """Tells the host that the script is making progress. Gives whether a snapshot is due."""
        if time.monotonic() - self._ticked_at < _TICK_PERIOD:
            return False
        self._ticked_at = time.monotonic()
        answer = self.call(Call(tick=progress))
        if answer.cut_short:
            raise CutShort
        return answer.snapshot_due

    def fail(self, error: BaseException) -> None:
        self._link.call(Call(fail=describe_failure(error)))

    def commit(self, result: TaskResult | None = None, raw: Sequence[memoryview] = ()) -> None:
        with suppress(Dropped):
            self.call(Call(commit=Work(result=result)), raw)

    def call_while_finished(self, call: Call) -> None:
        """Calls again if the Finish task was taken back. Raises Ended if the job has gone back to
        training."""
        while self.finished:
            with suppress(Dropped):
                self.call(call)
                return
            self.duty = self.call(Call(next=self._digest)).duty
        raise Ended

    def shares(self, state: State, digest: int) -> Iterator[Share]:
        """Yields this rank's shares of work in a mesh. Each must be answered with `reply`. It ends
        with the job's last model loaded."""
        self._digest = digest
        while not self.finished:
            self._answer = self.call(Call(next=digest))
            while self._answer.HasField("request"):
                share = self._answer.request.share
                self.duty = Duty(main=share.main, step=share.place.step)
                self.duty.task.eval_metrics.update(share.eval_metrics)
                yield share
            self.duty = self._answer.duty
            if self.duty.task.HasField("initialize"):
                self._initialize(state)

    def reply(self, done: Done) -> Answer:
        """Replies to the current Share or Outcome."""
        self._answer = self.call(Call(done=done))
        return self._answer

    def rounds(self, state: State, participant: Participant, digest: int) -> Iterator["Round"]:
        """Yields the hub's rounds to train, and does the other tasks between them by itself. It
        ends with the job's last model loaded."""
        self._digest = digest
        while not self.finished:
            self.duty = duty = self.call(Call(next=digest)).duty
            task = duty.task
            if task.HasField("initialize"):
                self._initialize(state)
                continue
            if not task.HasField("pool"):
                state.receive(self._link.read_into)
            if task.HasField("train"):
                participant.on_global_model()
            if duty.HasField("resumed"):
                state.receive(self._link.read_into)
            inner = self._link.read(duty.state_bytes)
            if task.HasField("train"):
                yield Round(self, state, inner)
                continue
            if inner:
                participant.restore(inner)
            with suppress(Dropped):
                if task.HasField("evaluate"):
                    self.commit(participant.evaluate(self.call(Call(batches=0)).batches.batches))
                elif task.HasField("pool"):
                    self.commit(participant.pool(task.pool))

    def load_given(self, state: State, given: list[tuple[TensorInfo, bytearray]]) -> None:
        try:
            state.load_given(given)
        except Unfit as error:
            raise Unfit(f"model.init_from {self.job.model.init_from!r}: {error}") from None

    def _initialize(self, state: State) -> None:
        if self.duty.HasField("given"):
            given = [(info, self._link.read(size_of(info))) for info in self.duty.given.tensors]
            self.load_given(state, given)
        self.commit(raw=state.outgoing(frozen=True))


class Round:
    """One Train task. The model already has the weights that the round starts from."""

    def __init__(self, session: Session, state: State, inner: bytearray) -> None:
        self._session, self._state = session, state
        self.task = session.duty.task.train
        # For `Participant.restore`.
        self.inner = inner
        # What has been trained so far. After a restart, it begins with the work in the snapshot.
        self.work = session.duty.resumed

    def pages(self, shard_samples: int = 0) -> Iterator[Batches]:
        """The task's batches, a list at a time. Take the next once those have been trained."""
        while True:
            page = self._session.call(Call(batches=shard_samples)).batches
            yield page
            if page.last:
                return

    def count(self, samples: int) -> None:
        self.work.steps += 1
        self.work.result.samples += samples

    def save(self, inner: bytes) -> None:
        """Stores a snapshot of `work`."""
        self.work.state_bytes = len(inner)
        self._session.call(Call(save=self.work), [*self._state.outgoing(), memoryview(inner)])

    def commit(self, inner: bytes, portable: bytes = b"") -> None:
        self.work.state_bytes, self.work.portable_bytes = len(inner), len(portable)
        raw = [*self._state.outgoing(), memoryview(inner), memoryview(portable)]
        self._session.call(Call(commit=self.work), raw)
