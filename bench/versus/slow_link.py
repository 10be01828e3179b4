"""A proxy on loopback whose connections share 100 Mbit/s each way, with a round trip of 50 ms."""

import queue
import socket
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

BYTES_PER_SECOND = 100e6 / 8
ONE_WAY_SECONDS = 0.025


class Direction:
    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.free_at = 0.0

    def carry(self, source: socket.socket, sink: socket.socket) -> None:
        in_flight: queue.SimpleQueue[tuple[float, bytes]] = queue.SimpleQueue()

        def take() -> None:
            with suppress(OSError):
                while data := source.recv(1 << 16):
                    with self.lock:
                        self.free_at = (
                            max(self.free_at, time.monotonic()) + len(data) / BYTES_PER_SECOND
                        )
                        in_flight.put((self.free_at + ONE_WAY_SECONDS, data))
            in_flight.put((0, b""))

        def deliver() -> None:
            with suppress(OSError):
                for arrival, data in iter(in_flight.get, (0, b"")):
                    time.sleep(max(0, arrival - time.monotonic()))
                    sink.sendall(data)
                sink.shutdown(socket.SHUT_RDWR)

        sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        for work in (take, deliver):
            threading.Thread(target=work, daemon=True).start()


@contextmanager
def slow_link(target: str) -> Iterator[str]:
    """Gives the address that leads to `target`."""
    host, port = target.rsplit(":", 1)
    up, down = Direction(), Direction()

    def accept() -> None:
        with suppress(OSError):
            while True:
                near = listener.accept()[0]
                far = socket.create_connection((host, int(port)))
                up.carry(near, far)
                down.carry(far, near)

    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=accept, daemon=True).start()
        yield f"127.0.0.1:{listener.getsockname()[1]}"
        listener.shutdown(socket.SHUT_RDWR)
