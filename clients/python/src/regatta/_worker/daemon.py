"""The `worker` process that holds a Worker's place in the cluster."""

import json
import logging
import os
import signal
import socket
import subprocess
import sys
import threading
import traceback
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress

from regatta import _programs
from regatta._errors import WorkerFailed
from regatta._log import flush_log, log
from regatta._loop.caller import await_host, introduce
from regatta._loop.link import Link
from regatta.v1.status_pb2 import Device

# The signal that interrupts a stalled job. Few programs use SIGURG, and it is ignored by default,
# so one that comes late does no harm.
INTERRUPT = signal.SIGURG
# The seconds that an interrupted step may take to end. A signal waits for PyTorch's operation.
_UNWIND = 5.0
_STUCK = "the stalled task cannot be interrupted. Start the worker again."
_LEVELS = {"info": logging.INFO, "warning": logging.WARNING, "error": logging.ERROR}


class Interrupted(BaseException):
    """Raised wherever the job happens to be. `except Exception` in the user's code does not catch
    it."""


class Daemon:
    """Starts and watches the `worker` process. The thread that makes this object must serve its
    jobs."""

    def __init__(self, capability: str, device: Device, flags: Sequence[str]) -> None:
        self.on_main_thread = threading.current_thread() is threading.main_thread()
        self._thread = threading.get_ident()
        self._error = ""
        self._interrupting = self._stuck = False
        # Set while the thread is in no job.
        self._idle = threading.Event()
        self._idle.set()
        self._socket, theirs = introduce(capability, device)
        # The Worker has read its own variables already, and the others are not meant for the
        # daemon.
        environment = {
            k: v for k, v in os.environ.items() if not k.startswith(("REGATTA_", "NOTIFY_SOCKET"))
        }
        with theirs:
            own = [f"--caller={theirs.fileno()}", "--log-format=json"]
            # The daemon gets its own session, so that Ctrl-C reaches it only through `stop`.
            self._process = subprocess.Popen(
                [str(_programs.find("worker")), *own, *flags],
                stdin=subprocess.DEVNULL,
                stderr=subprocess.PIPE,
                env=environment,
                pass_fds=[theirs.fileno()],
                start_new_session=True,
            )
        self._reader = threading.Thread(target=self._read_log, name="regatta-daemon", daemon=True)
        self._reader.start()

    def ask_to_leave(self, again: bool) -> None:
        # Two signals of one kind could arrive as one.
        self._process.send_signal(signal.SIGINT if again else signal.SIGTERM)

    @contextmanager
    def next_job(self) -> Iterator[Link | None]:
        """Gives the link to the next job's host, or None once the daemon has left. Interrupted may
        be raised within the block, and is caught at its end."""
        sockets = await_host(self._socket)
        if not sockets:
            yield None
            return
        calls, alarm = sockets
        self._idle = idle = threading.Event()
        threading.Thread(
            target=self._heed, args=(alarm, idle), name="regatta-alarm", daemon=True
        ).start()
        try:
            with suppress(Interrupted):
                try:
                    yield Link(calls)
                finally:
                    self._interrupting = False
        finally:
            idle.set()
            calls.close()

    def on_interrupt(self, *_: object) -> None:
        if self._interrupting and not self._idle.is_set():
            self._interrupting = False
            raise Interrupted

    def close(self) -> None:
        self._socket.close()
        self._process.wait()
        self._reader.join()

    def check_end(self) -> None:
        """Call this after `close`. Raises WorkerFailed unless the daemon ended as it was meant
        to."""
        code = self._process.returncode
        if self._stuck:
            raise WorkerFailed(_STUCK)
        # A signal that comes in its first moments ends it at once.
        if code not in (0, -signal.SIGTERM, -signal.SIGINT):
            raise WorkerFailed(self._error or f"its `worker` process ended with code {code}.")

    def _read_log(self) -> None:
        with self._process.stderr or open(os.devnull, "rb") as lines:
            for line in lines:
                try:
                    record = json.loads(line)
                    level, text = _LEVELS[record["level"]], record["message"]
                except (ValueError, KeyError, TypeError):
                    level, text = logging.ERROR, line.decode(errors="replace").strip()
                if level == logging.ERROR:
                    self._error = text.removeprefix("error: ")
                log.log(level, "%s", text)
        self._interrupt(self._idle)

    def _heed(self, alarm: socket.socket, idle: threading.Event) -> None:
        with alarm, suppress(OSError):
            if not alarm.recv(1):
                return
            frame = sys._current_frames().get(self._thread)
            calls = reversed(traceback.extract_stack(frame))
            stack = [f'  File "{c.filename}", line {c.lineno} in {c.name}\n' for c in calls]
            alarm.sendall("".join(stack).encode(errors="replace"))
        self._interrupt(idle)

    def _interrupt(self, idle: threading.Event) -> None:
        """Ends the job where it stands. This works only if the job runs on the main thread, and is
        in Python code or a system call."""
        if idle.wait(0.2):
            return
        if self.on_main_thread:
            self._interrupting = True
            signal.pthread_kill(self._thread, INTERRUPT)
        if idle.wait(_UNWIND):
            return
        self._stuck = self._process.poll() is None
        self._process.kill()
        if self.on_main_thread:
            # A process whose main thread never comes back could neither work nor be restarted.
            log.error("ending the process: %s", _STUCK)
            flush_log()
            os._exit(1)
