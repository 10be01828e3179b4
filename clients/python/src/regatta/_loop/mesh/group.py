"""A process group of one quorum, whose waits can be given up."""

import atexit
import os
import queue
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import suppress
from datetime import timedelta
from typing import Any
from uuid import UUID, uuid5

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import HashStore, PrefixStore, Store

from regatta._loop.errors import Unfit
from regatta._loop.session import GroupFailed, Session
from regatta.internal.host_pb2 import Call, Seat, StoreCall

# How often to ask the host whether a wait should go on.
_POLL = timedelta(milliseconds=20)
# Up to this many bytes, a rank sends its values to all the others at once. A ring would send fewer,
# but in several turns.
_DIRECT_BYTES = 1 << 19
# A tag with which nothing is ever sent, so that a receive with it times out. See `_close`.
_ABORT_TAG = 3
# The names of threads, and how long the process waits for them when it ends.
_CONNECTING, _ABANDONING = "regatta-connect", "regatta-abandon"
_EXIT_SECONDS = 2
# By default, PyTorch ends the whole process when NCCL loses a peer. A survivor is to go on.
_NCCL_SWITCHES = (
    "TORCH_NCCL_ASYNC_ERROR_HANDLING",
    "TORCH_NCCL_ENABLE_MONITORING",
    "TORCH_NCCL_RETHROW_CUDA_ERRORS",
    "TORCH_NCCL_DUMP_ON_TIMEOUT",
    "TORCH_NCCL_PROPAGATE_ERROR",
    "TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC",
)


class _RelayedStore(Store):
    """Relays a store's calls to the host. Only the script's own thread may call the host, so calls
    wait in `asked` until that thread serves them."""

    def __init__(self) -> None:
        super().__init__()
        self.asked: queue.SimpleQueue[tuple[StoreCall, Future[bytes]] | None] = queue.SimpleQueue()
        self.closed = False
        self._known: dict[str, bytes] = {}

    def _ask(self, call: StoreCall) -> bytes:
        answer: Future[bytes] = Future()
        self.asked.put((call, answer))
        while not wait([answer], _POLL.total_seconds()).done:
            if self.closed:
                raise RuntimeError("the group has formed, or has been given up.")
        return answer.result()

    def set(self, key: str, value: Any) -> None:
        self._ask(StoreCall(kind=StoreCall.KIND_SET, key=key, value=value))

    def get(self, key: str) -> bytes:
        if key not in self._known:
            self._known[key] = self._ask(StoreCall(kind=StoreCall.KIND_GET, key=key))
        return self._known[key]

    def wait(self, keys: list[str], timeout: object = None) -> None:
        for key in keys:
            self.get(key)

    def check(self, keys: list[str]) -> bool:
        """NCCL's monitor asks whether a peer wants a debug dump."""
        return False


class Group:
    """The process group of one quorum. A method that waits may raise GroupFailed or Dropped, after
    which the group is of no use.

    Attributes:
        for_shards: A backend of its own for FSDP2, whose collectives come in their own order.
    """

    def __init__(self, session: Session, seat: Seat, device: torch.device) -> None:
        self.rank, self.size, self.device = seat.rank, seat.size, device
        self._session, self._seat = session, seat
        # Twice the stall timeout, so that a stalled rank's own host reports the stall first.
        self._timeout = 2 * session.job.timeouts.stall.ToTimedelta()
        self._gloo: Any = None
        self._nccl: Any = None
        self.for_shards: Any = None
        self._store: Any = _RelayedStore() if self.size > 1 else HashStore()
        if self.size == 1:
            self._connect()
        else:
            self._relay_for(self._connect)

    def _relay_for(self, connect: Callable[[], None]) -> None:
        """A peer may freeze while it connects, so that happens on a thread that can be
        abandoned."""
        store, errors = self._store, []

        def run() -> None:
            try:
                connect()
            except Exception as error:
                errors.append(error)
            store.asked.put(None)

        threading.Thread(target=run, name=_CONNECTING, daemon=True).start()
        try:
            while True:
                try:
                    asked = store.asked.get(timeout=_POLL.total_seconds())
                except queue.Empty:
                    self._session.call(Call(poll=True))
                    continue
                if asked is None:
                    break
                asked[1].set_result(self._session.call(Call(share=asked[0])).value)
        finally:
            store.closed = True
        if errors:
            raise errors[0] if isinstance(errors[0], Unfit) else GroupFailed(errors[0])

    def _connect(self) -> None:
        sharded = self._session.welcome.sharded
        if self.size == 1 and not sharded:
            return
        self._gloo = self._make_gloo("gloo")
        make = self._make_nccl if self._suits_nccl() else self._make_gloo
        if make == self._make_nccl:
            self._nccl = make("nccl")
        if sharded:
            self.for_shards = make("shards")

    def _make_gloo(self, name: str) -> Any:
        gloo: Any = dist.ProcessGroupGloo
        options = gloo._Options()
        with ThreadPoolExecutor(1, initializer=_never_preempt) as creator:
            host = self._seat.host or "127.0.0.1"
            options._devices = [creator.submit(gloo.create_device, hostname=host).result()]
        options._timeout = self._timeout
        return gloo(PrefixStore(name, self._store), self.rank, self.size, options)

    def _suits_nccl(self) -> bool:
        """NCCL refuses two ranks on one GPU, unless their NCCL_HOSTIDs name different machines."""
        own = torch.zeros(16, dtype=torch.uint8, device="cpu")
        if self.device.type == "cuda" and dist.is_nccl_available():
            gpu = UUID(str(torch.cuda.get_device_properties(self.device).uuid))
            own = own.new_tensor(list(uuid5(gpu, os.environ.get("NCCL_HOSTID", "")).bytes))
        gpus = [torch.empty_like(own) for _ in range(self.size)]
        self._gloo.allgather([gpus], [own]).wait()
        suits = len({tuple(gpu.tolist()) for gpu in gpus if gpu.any()}) == self.size
        if self._seat.collectives == "nccl" and not suits:
            raise Unfit("REGATTA_BACKEND: nccl needs a GPU of its own for each rank. Use gloo.")
        return suits and self._seat.collectives != "gloo"

    def _make_nccl(self, name: str) -> Any:
        # The ranks of a launch end together, so there PyTorch may end the process as usual.
        if not self._session.launched:
            os.environ.update(dict.fromkeys(_NCCL_SWITCHES, "0"))
        nccl: Any = dist.ProcessGroupNCCL
        options = nccl.Options()
        options._timeout = self._timeout
        with torch.cuda.device(self.device):
            backend = nccl(PrefixStore(name, self._store), self.rank, self.size, options)
            # NCCL connects at its first collective, and the store is served only while the group
            # forms.
            backend.allreduce([torch.zeros(1, device=self.device)]).wait()
        return backend

    def begin_sum(self, values: torch.Tensor, largest: bool = False) -> Callable[[], None]:
        """Begins an all-reduce in place. Gives a function that waits for it."""
        if self.size == 1:
            return lambda: None
        on_nccl = self._nccl is not None and values.is_cuda
        # Over Gloo the ranks may have different devices, and all must take the same way.
        if not on_nccl and self._is_small(values):
            parts, work = self._begin_copies(values.cpu())
            return lambda: self._combine(work, parts, values, largest)
        options = dist.AllreduceOptions()
        options.reduceOp = dist.ReduceOp.MAX if largest else dist.ReduceOp.SUM  # type: ignore[assignment]
        work = (self._nccl if on_nccl else self._gloo).allreduce([values], options)
        return lambda: self._wait(work, on_nccl)

    def _is_small(self, own: torch.Tensor) -> bool:
        return own.nbytes * (self.size - 1) <= _DIRECT_BYTES

    def _begin_copies(self, own: torch.Tensor) -> tuple[torch.Tensor, Any]:
        """Sends `own` straight to every rank. Gives the tensor in which the ranks' rows arrive, and
        the work to wait for."""
        sent = own.expand(self.size, -1).contiguous()
        received = torch.empty_like(sent)
        return received, self._gloo.alltoall_base(received, sent, [], [], dist.AllToAllOptions())

    def _combine(self, work: Any, parts: torch.Tensor, out: torch.Tensor, largest: bool) -> None:
        """Combines the parts in the order of the ranks, so that all get the same bytes."""
        self._wait(work)
        total, *others = parts.to(out.device).unbind()
        for part in others:
            total = (torch.maximum if largest else torch.add)(total, part, out=out)

    def _wait(self, work: Any, on_nccl: bool = False) -> None:
        try:
            while not (_is_done_on_gpu(work) if on_nccl else _is_done(work)):
                self._session.call(Call(poll=True))
            work.wait()
        except BaseException as error:
            self.abandon()
            raise GroupFailed(error) if isinstance(error, RuntimeError) else error from None

    def largest(self, *numbers: int) -> list[int]:
        """Each number's maximum over all the ranks."""
        values = torch.tensor(numbers, dtype=torch.int64, device="cpu")
        self.begin_sum(values, largest=True)()
        return values.tolist()

    def gather(self, own: torch.Tensor) -> torch.Tensor:
        """Gathers CPU tensors of equal size. Rank 0 gets them all, one after the other."""
        if self.size == 1:
            return own
        whole = own.new_empty(self.size if self.rank == 0 else 0, *own.shape)
        parts = [list(whole)] if self.rank == 0 else []
        self._wait(self._gloo.gather(parts, [own], dist.GatherOptions()))
        return whole

    def all_gather(self, whole: torch.Tensor) -> None:
        parts = list(whole.chunk(self.size))
        if not self._is_small(parts[self.rank]):
            return self._wait(self._gloo.allgather([parts], [parts[self.rank].clone()]))
        received, work = self._begin_copies(parts[self.rank])
        self._wait(work)
        whole.copy_(received.view(-1))

    def all_to_all(self, parts: torch.Tensor) -> torch.Tensor:
        received = torch.empty_like(parts)
        options = dist.AllToAllOptions()
        self._wait(self._gloo.alltoall_base(received, parts, [], [], options))
        return received

    def broadcast(self, values: torch.Tensor) -> None:
        self._wait(self._gloo.broadcast([values], dist.BroadcastOptions()))

    def abandon(self) -> None:
        """Gives the group up. Closing it may block on a frozen peer, so that happens on another
        thread."""
        if self._gloo is None or self.size == 1:
            return
        backends, self._gloo, self._nccl = [self._gloo, self._nccl], _Gone(), None
        peers = [rank for rank in range(self.size) if rank != self.rank]
        threading.Thread(
            target=_close, args=(backends, peers), name=_ABANDONING, daemon=True
        ).start()


@atexit.register
def _await_threads() -> None:
    """A thread that returns from PyTorch while the interpreter is ending aborts the process."""
    end = time.monotonic() + _EXIT_SECONDS
    for thread in threading.enumerate():
        if thread.name in (_CONNECTING, _ABANDONING):
            thread.join(max(end - time.monotonic(), 0))


class _Gone:
    """Stands for the backend of a group that has been given up."""

    def __getattr__(self, _: str) -> Any:
        raise GroupFailed("the group has been given up")


def _never_preempt() -> None:
    """For the thread that makes a Gloo device, whose own thread inherits the policy.

    That thread serves the sockets, and spins while a sender holds a socket's lock. If it preempted
    the sender when it woke, it would spin for a whole time slice.
    """
    with suppress(OSError):
        if os.sched_getscheduler(0) == os.SCHED_OTHER:
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))


def _is_done(work: Any) -> bool:
    with suppress(RuntimeError):
        work.wait(_POLL)
    return bool(work.is_completed())


def _is_done_on_gpu(work: Any) -> bool:
    """Polls instead of waiting, because an NCCL wait that times out ends the process."""
    end = time.monotonic() + _POLL.total_seconds()
    while not work.is_completed() and time.monotonic() < end:
        time.sleep(0)
    return bool(work.is_completed())


def _close(backends: list[Any], peers: list[int]) -> None:
    if backends[1] is not None:
        backends[1].abort()
    # Gloo has no call to abort, but closes all its connections when a receive times out.
    for peer in peers:
        with suppress(RuntimeError, GroupFailed):
            never = [torch.empty(1, device="cpu")]
            backends[0].recv(never, peer, _ABORT_TAG).wait(timedelta(milliseconds=1))
    backends.clear()
