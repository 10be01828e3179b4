"""A script that no worker has started, as under `python` or a launcher. It starts its own host."""

import hashlib
import json
import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from regatta import _programs
from regatta._errors import InvalidJob
from regatta._loop.caller import await_host, introduce
from regatta._loop.errors import LIBRARIES, Ended
from regatta._loop.link import Link
from regatta.v1.status_pb2 import Device

# A person who waits at a breakpoint has not stalled.
_A_YEAR = f"{365 * 24 * 3600}s"


def script_name() -> str | None:
    """The name of the script's file. None in a notebook or at a prompt."""
    file = getattr(sys.modules.get("__main__"), "__file__", None)
    return Path(file).name if file else None


def _script_digest() -> str:
    """A digest of what decides a script's training besides its job: its arguments, and the modules
    that it has imported from its own folder. A launch resumes only from a checkpoint with the same
    digest."""
    arguments = [word for word in sys.argv[1:] if not re.match(r"--local[-_]rank=", word)]
    digest = hashlib.sha256(json.dumps(arguments).encode())
    if script := getattr(sys.modules.get("__main__"), "__file__", None):
        folder = os.path.join(os.path.dirname(os.path.abspath(script)), "")
        files = {getattr(m, "__dict__", {}).get("__file__") for m in list(sys.modules.values())}
        for file in sorted(os.path.abspath(file) for file in files if isinstance(file, str)):
            if file.startswith(folder) and not file.startswith(LIBRARIES) and os.path.isfile(file):
                digest.update(hashlib.sha256(Path(file).read_bytes()).digest())
    return digest.hexdigest()


def results_around(out_dir: Path) -> Path:
    """The results folder that contains `out_dir`. While a job runs, its `out_dir` lies in a state
    folder or among a launch's checkpoints."""
    inside = (p for p in out_dir.parents if p.name.startswith(".state-"))
    return next(inside, out_dir.parent).parent


def _job_of(arguments: Mapping[str, Any]) -> dict[str, Any]:
    name = script_name() or "script.py"
    fields = {key: value for key, value in arguments.items() if value is not None}
    return {
        "name": Path(name).stem,
        "model": {"script": {"path": name}},
        "strategy": {"single": {"epochs": fields.pop("epochs", 1)}},
        "timeouts": {"stall": _A_YEAR},
        **fields,
    }


class Alone:
    """The child process that stores this script's job, and prints its progress and its end. It
    starts as `worker launch`, which becomes `coordinator run` for a job on the hub.

    Attributes:
        listener: On rank 0 of a launch, the socket on which to serve the ranks' store.
    """

    def __init__(self, arguments: Mapping[str, Any], device: Device) -> None:
        self._waited = False
        self._socket, theirs = introduce("script:caller", device)
        with theirs, tempfile.NamedTemporaryFile("w", prefix="regatta.init-") as file:
            job = [os.environ.get("REGATTA_JOB", "")]
            if not job[0]:
                json.dump(_job_of(arguments), file, default=int)
                file.flush()
                job = [file.name, "--data-dir=.", "--no-job-file"]
            command = [str(_programs.find("worker")), "launch", f"--caller={theirs.fileno()}"]
            # The child gets its own session, so that Ctrl-C reaches it only through the script.
            self._process = subprocess.Popen(
                [*command, f"--script-digest={_script_digest()}", *job],
                stdin=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                start_new_session=True,
            )
            theirs.close()
            sockets = await_host(self._socket)
        if not sockets:
            self.wait()
            raise InvalidJob("the job did not start, for the reason above.")
        self.link = Link(sockets[0], lambda: Ended(self.abandon() or 1))
        sockets[1].close()
        self.listener = sockets[2].detach() if len(sockets) > 2 else None

    def send_signal(self, number: int) -> None:
        self._process.send_signal(number)

    def wait(self) -> int:
        """Waits until the results of a job that has ended are written. Gives the exit code."""
        if (code := self._process.wait()) < 0 and not self._waited:
            print(f"error: the script's host was killed by signal {-code}.", file=sys.stderr)
        self._waited = True
        self._socket.close()
        return code

    def abandon(self) -> int:
        """Ends the job, with the results of its latest round. Gives the exit code."""
        self._socket.close()
        return self.wait()
