"""Connects to a `worker` that this process starts itself. This process is then the worker's
"caller", and does its training."""

import socket

from regatta._loop.link import frame, keep_from_forks, wake_often
from regatta._version import __version__
from regatta.internal.host_pb2 import Introduction
from regatta.v1.status_pb2 import Device


def introduce(capability: str, device: Device) -> tuple[socket.socket, socket.socket]:
    """Gives our end of a new socket, and the end to pass as the worker's --caller. The worker exits
    when our end is closed."""
    ours, theirs = socket.socketpair()
    ours.sendall(frame(Introduction(version=__version__, capability=capability, device=device)))
    return wake_often(keep_from_forks(ours)), theirs


def await_host(ours: socket.socket) -> list[socket.socket]:
    """The sockets that `Introduction` names, once the worker has a job. Empty if the worker has
    gone."""
    descriptors: list[int] | None = None
    while descriptors is None:
        try:
            _, descriptors, _, _ = socket.recv_fds(ours, 1, 3)
        except BlockingIOError:
            pass
        except ConnectionError:
            return []
    return [keep_from_forks(socket.socket(fileno=number)) for number in descriptors]
