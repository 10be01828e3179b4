"""A launcher's signals, which ask a rank to checkpoint and stop."""

import os
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

_SIGNALS = (signal.SIGTERM, signal.SIGUSR1, signal.SIGINT)


@contextmanager
def passing_signals(send: Callable[[int], None]) -> Iterator[None]:
    """Passes those signals to `send`, except for any that the script handles by itself."""
    own = os.getpid()

    def handle(number: int, _: object) -> None:
        if os.getpid() == own:
            send(number)
        else:
            # A process that the script has forked inherits the handler.
            signal.signal(number, signal.SIG_DFL)
            signal.raise_signal(number)

    with ExitStack() as stack:
        for number in _SIGNALS if threading.current_thread() is threading.main_thread() else ():
            if signal.getsignal(number) in (signal.SIG_DFL, signal.default_int_handler):
                stack.callback(signal.signal, number, signal.signal(number, handle))
        yield


def outlast_signals(own_start: Callable[[int], None] | None, number: int) -> None:
    """The `worker_init_fn` of a DataLoader's process. A launcher signals those processes too, but
    the rank needs them until it has checkpointed. So only a signal from the rank itself ends
    them."""
    signal.pthread_sigmask(signal.SIG_BLOCK, _SIGNALS)
    threading.Thread(target=_heed_parent, daemon=True).start()
    if own_start is not None:
        own_start(number)


def _heed_parent() -> None:
    while signal.sigwaitinfo(_SIGNALS).si_pid != os.getppid():
        pass
    os._exit(0)
