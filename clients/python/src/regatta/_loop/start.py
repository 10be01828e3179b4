"""How a host starts a script: descriptor 3 is the socket for calls, and 4 is the alarm socket, to
which the script writes its stack when it gets SIGURG."""

import ctypes
import faulthandler
import importlib
import os
import runpy
import signal
import socket
import sys
import traceback
from contextlib import suppress

from regatta._loop import run
from regatta._loop.errors import Ended, Unfit, describe_failure
from regatta._loop.link import Link
from regatta.internal.host_pb2 import Call

_CALLS, _ALARM = 3, 4
_RECIPE = "recipe:"
# From glibc's malloc.h.
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


def _tune_heap() -> None:
    """As in the built-in trainer, so that each step's tensors are not paged in anew."""
    if not any(name.startswith(("MALLOC_", "GLIBC_TUNABLES")) for name in os.environ):
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_MMAP_THRESHOLD, 32 << 20)
        mallopt(_M_TRIM_THRESHOLD, 1 << 30)


def main() -> None:
    link, own_process = Link(socket.socket(fileno=_CALLS)), os.getpid()
    run.hosted = hosted = run.Hosted(link)
    os.set_inheritable(_ALARM, False)
    faulthandler.enable()
    faulthandler.register(signal.SIGURG, _ALARM, all_threads=False)
    _tune_heap()
    del sys.argv[0]
    is_recipe = sys.argv[0].startswith(_RECIPE)
    try:
        try:
            if is_recipe:
                module = "regatta.recipes." + sys.argv[0].removeprefix(_RECIPE)
                importlib.import_module(module).main()
            else:
                sys.path.insert(0, os.path.dirname(sys.argv[0]))
                runpy.run_path(sys.argv[0], run_name="__main__")
        except SystemExit as end:
            if end.code or isinstance(end, Ended):
                raise
        if hosted.run is not None and os.getpid() == own_process:
            hosted.run.close()
    except (Exception, KeyboardInterrupt) as error:
        if os.getpid() == own_process and hosted.has_shards:
            # FSDP2 raises when a peer is lost, and then the host hangs up.
            link.call(Call(doubt=True))
        calls = error.__traceback__
        while calls and not is_recipe and calls.tb_frame.f_code.co_filename != sys.argv[0]:
            calls = calls.tb_next
        # The job's failure says all there is to say of a recipe's refusal.
        if not (is_recipe and isinstance(error, Unfit)):
            traceback.print_exception(type(error), error, calls)
        if os.getpid() == own_process:
            with suppress(Ended):
                link.call(Call(fail=describe_failure(error)))
        sys.exit(1)
