"""What every gRPC call here needs."""

import os
import re
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import grpc

from regatta._credentials import Credentials
from regatta._proxy import is_loopback

# In seconds. For a call that carries no tensors.
CALL_TIMEOUT = 30.0
# For a call that carries tensors. A dead or silent peer ends it sooner, through keepalive.
TRANSFER_TIMEOUT = 12 * 3600.0
# The first pause between attempts to reach a server.
RETRY_PAUSE = 0.1
_CLOSE_PATIENCE = 2.0

_OPTIONS = {
    "grpc.use_local_subchannel_pool": 1,
    # gRPC would otherwise keep a copy of what it sends, to retry with. We retry ourselves.
    "grpc.enable_retries": 0,
    "grpc.initial_reconnect_backoff_ms": 100,
    "grpc.max_reconnect_backoff_ms": 1000,
    # Despite its name, this one limits how long a connection attempt may take.
    "grpc.min_reconnect_backoff_ms": 5000,
    "grpc.dns_min_time_between_resolutions_ms": 1000,
    "grpc.keepalive_time_ms": 5000,
    "grpc.keepalive_timeout_ms": 10000,
    "grpc.http2.ping_timeout_ms": 10000,
    "grpc.http2.max_pings_without_data": 0,
    "grpc.max_receive_message_length": 40 << 20,
}
_OPTIONS_FOR_TENSORS = _OPTIONS | {
    # Behind a slow relay, a ping waits for all the tensors that were sent before it.
    "grpc.keepalive_timeout_ms": 600_000,
    "grpc.http2.ping_timeout_ms": 600_000,
    # Close an idle connection, since one that died unnoticed would hold up the next transfer for as
    # long as those timeouts.
    "grpc.client_idle_timeout_ms": 30_000,
}


def coordinator_address(given: str | None) -> str:
    address = given or os.environ.get("REGATTA_COORDINATOR") or "localhost:29520"
    match = re.fullmatch(r"(?:[\w.-]+|\[[\w.:%]+\]):(\d{1,5})", address, re.ASCII)
    if not match or int(match[1]) > 65535:
        raise ValueError(
            f"coordinator: {address!r} is not HOST:PORT, such as localhost:29520 or [::1]:29520."
        )
    return address


def dial(address: str, credentials: Credentials, *, tensors: bool = False) -> Any:
    """Opens a channel with its own connection, so that heartbeats never queue behind tensors. It
    notices a silent peer within 15 s unless it is for `tensors`, and tries to reconnect at least
    once a second. Except to loopback, it goes through the proxy in grpc_proxy, https_proxy or
    http_proxy."""
    target = f"dns:///{address}"
    options = list((_OPTIONS_FOR_TENSORS if tensors else _OPTIONS).items())
    options.append(("grpc.enable_http_proxy", int(not is_loopback(address))))
    if credentials.for_channel is None:
        return grpc.insecure_channel(target, options)
    return grpc.secure_channel(target, credentials.for_channel, options)


def hang_up(channel: Any) -> None:
    """Cancels the channel's calls and closes it, within a few seconds.

    grpcio's `close` waits without a limit for its own polling thread to see each stream end. That
    thread may never have started, as after a Ctrl-C just as a stream began, or be lost in a fork.
    The calls are cancelled before that wait, so nothing is lost by walking away from it.
    """
    closing = threading.Thread(target=channel.close, name="regatta-close", daemon=True)
    closing.start()
    closing.join(_CLOSE_PATIENCE)


@contextmanager
def connection(address: str, credentials: Credentials) -> Iterator[Any]:
    """A channel that is hung up at the end of the block."""
    channel = dial(address, credentials)
    try:
        yield channel
    finally:
        hang_up(channel)


def is_connection_error(code: str) -> bool:
    """Whether the call may never have reached its server, or its answer may have been lost."""
    return code in ("UNAVAILABLE", "DEADLINE_EXCEEDED", "CANCELLED")


def outcome(error: Any) -> tuple[str, str]:
    """The status code's name and the message of one of CALL_ERRORS."""
    if isinstance(error, grpc.FutureCancelledError):
        return "CANCELLED", "the call was cancelled"
    return error.code().name, error.details() or ""


CALL_ERRORS: tuple[type[Exception], ...] = (grpc.RpcError, grpc.FutureCancelledError)


class Backoff:
    """Pauses between attempts, each twice the one before, up to `longest` seconds."""

    def __init__(self, longest: float = 1.0) -> None:
        self._longest = longest
        self._last = 0.0

    def next(self) -> float:
        self._last = min(max(2 * self._last, RETRY_PAUSE), self._longest)
        return self._last

    def reset(self) -> None:
        self._last = 0.0


@contextmanager
def cancelling(call: Any) -> Iterator[Any]:
    """Cancels a stream or a future at the end of the block, if it is still running."""
    try:
        yield call
    finally:
        call.cancel()
