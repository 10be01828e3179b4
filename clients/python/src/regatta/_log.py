"""A log for threads that must not block when nobody reads the output, as behind a full pipe.

Its records reach the logger "regatta" from a thread of their own, and are dropped while too many
are waiting.
"""

import logging
import queue
import threading

_MAX_WAITING = 10000
# In seconds.
_FLUSH_PATIENCE = 2.0
_target = logging.getLogger("regatta")


class _Relay(logging.Handler):
    def __init__(self) -> None:
        super().__init__()
        self._waiting: queue.SimpleQueue[logging.LogRecord | threading.Event] = queue.SimpleQueue()
        self._dropped = 0
        self._thread: threading.Thread | None = None

    def emit(self, record: logging.LogRecord) -> None:
        if not _target.isEnabledFor(record.levelno):
            return
        if self._waiting.qsize() >= _MAX_WAITING:
            self._dropped += 1
            return
        if self._dropped:
            note = f"({self._dropped} lines were dropped, as nobody read the log)"
            record.msg, record.args, self._dropped = f"{record.getMessage()} {note}", None, 0
        self._waiting.put(record)
        if self._thread is None or not self._thread.is_alive():
            self._thread = threading.Thread(target=self._pass_on, name="regatta-log", daemon=True)
            self._thread.start()

    def flush(self) -> None:
        """Waits a moment for what has been logged so far."""
        if self._thread is not None and self._thread.is_alive():
            self._waiting.put(reached := threading.Event())
            reached.wait(_FLUSH_PATIENCE)

    def _pass_on(self) -> None:
        while True:
            item = self._waiting.get()
            if isinstance(item, threading.Event):
                item.set()
            else:
                _target.handle(item)


_relay = _Relay()
flush_log = _relay.flush
# Not from getLogger, so that it stays out of the program's own settings.
log = logging.Logger(_target.name)
log.addHandler(_relay)
