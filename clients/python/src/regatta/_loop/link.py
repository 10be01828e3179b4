"""The socket to the host, with the framing that host.proto describes."""

import os
import socket
import struct
import weakref
from collections.abc import Callable, Iterable

from google.protobuf.message import Message

from regatta._loop.errors import Ended
from regatta.internal.host_pb2 import Answer, Call

# The most buffers that one system call takes.
_MOST_BUFFERS = 1024
_open: weakref.WeakSet[socket.socket] = weakref.WeakSet()


def keep_from_forks(sock: socket.socket) -> socket.socket:
    """Keeps the socket from child processes. If a DataLoader's process held it open, the other side
    would not notice this process's end."""
    sock.settimeout(None)
    sock.set_inheritable(False)
    _open.add(sock)
    return sock


def wake_often(sock: socket.socket) -> socket.socket:
    """Makes the socket's reads raise BlockingIOError after a tenth of a second, so that signals are
    handled. Python runs handlers on the main thread, but does not wake that thread for a signal
    that another thread has received."""
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, struct.pack("ll", 0, 100_000))
    return sock


def _close_in_fork() -> None:
    for sock in list(_open):
        sock.close()


os.register_at_fork(after_in_child=_close_in_fork)


def frame(message: Message) -> bytes:
    data = message.SerializeToString()
    return len(data).to_bytes(4, "little") + data


class Link:
    """Every method raises what `on_hang_up` gives, once the host has gone."""

    def __init__(self, sock: socket.socket, on_hang_up: Callable[[], Ended] = Ended) -> None:
        self._socket = wake_often(keep_from_forks(sock))
        self._on_hang_up = on_hang_up
        self.hung_up = False
        self._unread = 0

    @property
    def unread(self) -> int:
        """How many of the raw bytes that follow the last answer have yet to be read."""
        return self._unread

    def close(self) -> None:
        self._socket.close()

    def call(self, call: Call, raw: Iterable[memoryview] = ()) -> Answer:
        # An exception may have come between the last answer and its bytes.
        while self._unread > 0:
            self.read(min(self._unread, 1 << 20))
        self._move(self._send, [memoryview(frame(call)), *raw])
        answer = Answer.FromString(bytes(self.read(int.from_bytes(self.read(4), "little"))))
        self._unread = answer.raw_bytes
        return answer

    def read(self, count: int) -> bytearray:
        data = bytearray(count)
        self.read_into([memoryview(data)])
        return data

    def read_into(self, buffers: Iterable[memoryview]) -> None:
        self._move(self._receive, buffers)

    def _send(self, buffers: list[memoryview]) -> int:
        return self._socket.sendmsg(buffers, (), socket.MSG_NOSIGNAL)

    def _receive(self, buffers: list[memoryview]) -> int:
        count = self._socket.recvmsg_into(buffers, 0, socket.MSG_WAITALL)[0]
        self._unread -= count
        return count

    def _move(self, move: Callable[[list[memoryview]], int], buffers: Iterable[memoryview]) -> None:
        rest, first = [buffer for buffer in buffers if buffer.nbytes], 0
        while first < len(rest):
            try:
                moved = move(rest[first : first + _MOST_BUFFERS])
            except BlockingIOError:
                continue
            except ConnectionError:
                moved = 0
            if moved == 0:
                self.hung_up = True
                raise self._on_hang_up()
            while moved and moved >= rest[first].nbytes:
                moved, first = moved - rest[first].nbytes, first + 1
            if moved:
                rest[first] = rest[first][moved:]
