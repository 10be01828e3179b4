"""`python train.py`: a job that this one process trains, with its results in a folder of runs/."""

import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from regatta import _programs
from regatta._errors import InvalidJob, RegattaError
from regatta._loop.caller import await_host, introduce
from regatta._loop.errors import Ended
from regatta._loop.link import Link
from regatta.v1.status_pb2 import Device

# The variables by which torchrun, srun and mpirun say how many ranks they have started.
_LAUNCHERS = ("WORLD_SIZE", "SLURM_STEP_NUM_TASKS", "OMPI_COMM_WORLD_SIZE", "PMI_SIZE")
# A person who waits at a breakpoint has not stalled.
_A_YEAR = f"{365 * 24 * 3600}s"


def script_name() -> str | None:
    """None in a notebook or at a prompt."""
    file = getattr(sys.modules.get("__main__"), "__file__", None)
    return Path(file).name if file else None


def results_around(out_dir: Path) -> Path:
    """While a job runs, its `out_dir` lies in a state folder within that of its results."""
    return next(p for p in out_dir.parents if p.name.startswith(".state-")).parent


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
    """The `coordinator run` that stores this process's job. It prints the progress and the end."""

    def __init__(self, arguments: Mapping[str, Any], device: Device) -> None:
        for variable in _LAUNCHERS:
            if os.environ.get(variable, "1") not in ("", "1"):
                raise RegattaError(
                    f"{variable} says that a launcher has started several ranks, and each would "
                    "train alone. A script cannot run under one yet: use `regatta run job.json`."
                )
        self._socket, theirs = introduce("script:caller", device)
        with theirs, tempfile.NamedTemporaryFile("w", prefix="regatta.init-") as file:
            job = [os.environ.get("REGATTA_JOB", "")]
            if not job[0]:
                json.dump(_job_of(arguments), file, default=int)
                file.flush()
                job = [file.name, "--data-dir=."]
            command = [str(_programs.find("coordinator")), "run", f"--caller={theirs.fileno()}"]
            # In a session of its own, Ctrl-C reaches it only through the script.
            self._process = subprocess.Popen(
                [*command, *job],
                stdin=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                start_new_session=True,
            )
            theirs.close()
            sockets = await_host(self._socket)
        if sockets is None:
            self.wait()
            raise InvalidJob("the job did not start, for the reason above.")
        self.link = Link(sockets[0], lambda: Ended(self.abandon() or 1))
        sockets[1].close()

    def wait(self) -> int:
        """For the results of a job that has ended. Gives the exit code."""
        code = self._process.wait()
        self._socket.close()
        return code

    def abandon(self) -> int:
        """Ends the job, with the results of its latest round. Gives the exit code."""
        self._socket.close()
        return self.wait()
