"""The console scripts. Each replaces itself with the native program that does the work, except for
`regatta track`, which is written in Python."""

import os
import signal
import sys
from pathlib import Path
from typing import NoReturn

from regatta import _programs

_OTHER_PROGRAMS = {
    "worker": "Join a coordinator, and train its jobs on this machine",
    "lighthouse": "Run a lighthouse apart from the coordinator",
}
_TRACK = "Send a job's figures to TensorBoard, MLflow or Weights & Biases"


def _find(name: str) -> Path:
    try:
        return _programs.find(name)
    except Exception as error:
        # Importing this beforehand would load Protobuf at each start.
        from regatta._errors import RegattaError

        if not isinstance(error, RegattaError):
            raise
        sys.exit(f"regatta: {error}")


def _become(name: str, arguments: list[str]) -> NoReturn:
    program = _find(name)
    environment = dict(os.environ)
    if not environment.get("REGATTA_PYTHON"):
        environment["REGATTA_PYTHON"] = sys.executable
    if name != "lighthouse" and program.is_relative_to(_programs.BUNDLE):
        from regatta._builtin import trainer_variables

        environment |= trainer_variables(_programs.BUNDLE)
    # Python ignores these two signals, and the program would inherit that.
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)
    try:
        os.execve(program, [str(program), *arguments], environment)
    except OSError as error:
        sys.exit(f"regatta: could not start {program}: {error.strerror}")


def _help() -> str:
    """The coordinator's help text, with `track` and the other two programs among its
    subcommands."""
    import subprocess

    command = [str(_find("coordinator")), "--help"]
    text = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout
    commands, _, examples = text.partition("\n\nExamples:")
    others = {"track": _TRACK} | _OTHER_PROGRAMS
    added = "".join(f"\n  {name:<28}{purpose}" for name, purpose in others.items())
    usage = commands.replace("coordinator [OPTIONS]", "regatta [OPTIONS]").rstrip()
    return f"{usage}{added}\n\nExamples:" + examples.replace("  coordinator ", "  regatta ")


def main() -> None:
    arguments = sys.argv[1:]
    if not arguments:
        print(_help(), end="", file=sys.stderr)
        sys.exit(2)
    elif arguments[0] in ("-h", "--help"):
        print(_help(), end="")
    elif arguments[0] == "track":
        from regatta._track.command import track

        sys.exit(track(arguments[1:]))
    elif arguments[0] in _OTHER_PROGRAMS:
        _become(arguments[0], arguments[1:])
    else:
        _become("coordinator", arguments)


def coordinator() -> None:
    _become("coordinator", sys.argv[1:])


def worker() -> None:
    _become("worker", sys.argv[1:])


def lighthouse() -> None:
    _become("lighthouse", sys.argv[1:])


if __name__ == "__main__":
    main()
