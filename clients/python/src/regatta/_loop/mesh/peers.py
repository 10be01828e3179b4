"""What a script lends its host to reach the other ranks: a process group, and a launch's store."""

from typing import Any

import torch
from torch._C._distributed_c10d import TCPStore

from regatta._loop.mesh.group import Group
from regatta._loop.session import GroupFailed, Reply, Session
from regatta._loop.tensors import bytes_of
from regatta.internal.host_pb2 import Collective, Done, Seat, StoreCall

_SUMMED = {Collective.KIND_SUM_FLOATS: torch.float32, Collective.KIND_SUM_DOUBLES: torch.float64}


class Peers:
    """Serves the host's requests to join a group, to use the store and to run a collective."""

    def __init__(self, session: Session, device: torch.device, listener: int | None = None) -> None:
        """`listener` is the socket on which rank 0 of a launch is to serve the store."""
        self._session, self._device, self._listener = session, device, listener
        self._store: Any = None
        self._group: Group | None = None
        session.handlers |= {"join": self._join, "store": self._use, "collective": self._run}

    @property
    def joined(self) -> bool:
        return self._group is not None

    @property
    def group(self) -> Group:
        if self._group is None:
            raise GroupFailed("the group did not form")
        return self._group

    def leave(self) -> None:
        if self._group is not None:
            self._group.abandon()
        self._group = None

    def _join(self, seat: Seat) -> Reply:
        self.leave()
        self._group = Group(self._session, seat, self._device)
        return Done(), []

    def _use(self, call: StoreCall) -> Reply:
        done = Done()
        try:
            if call.kind == StoreCall.KIND_OPEN:
                self._store = TCPStore(
                    call.key,
                    call.port,
                    is_master=self._listener is not None,
                    timeout=self._session.job.timeouts.stall.ToTimedelta(),
                    wait_for_workers=False,
                    master_listen_fd=self._listener,
                )
            elif call.kind == StoreCall.KIND_SET:
                self._store.set(call.key, call.value)
            elif call.kind == StoreCall.KIND_GET or self._store.check([call.key]):
                done.value = self._store.get(call.key)
        except RuntimeError as error:
            raise GroupFailed(error) from None
        return done, []

    def _run(self, collective: Collective) -> Reply:
        group, kind = self.group, collective.kind
        values = torch.empty(self._session.raw_bytes, dtype=torch.uint8, device="cpu")
        self._session.read_into([bytes_of(values)])
        if kind in _SUMMED:
            group.begin_sum(values.view(_SUMMED[kind]))()
        elif kind == Collective.KIND_ALL_GATHER:
            group.all_gather(values)
        elif kind == Collective.KIND_ALL_TO_ALL:
            values = group.all_to_all(values)
        else:
            group.broadcast(values)
        return Done(), [bytes_of(values)]
