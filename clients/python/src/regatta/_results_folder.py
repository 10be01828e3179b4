"""The one way in which results reach the disk. The command line keeps to the same rules."""

import os
import signal
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from regatta._disk import discard, sync, try_lock
from regatta._manifest import Manifest, read_manifest
from regatta._results import BEST, METRICS, SUMMARY, result_names
from regatta.v1.job_pb2 import JobSpec

_LOCK = ".regatta-lock"
_STAGING = ".regatta-staging"
# `coordinator tensorboard` adds these later, so no manifest has them.
_EVENTS = "events.out.tfevents.*.regatta"
# Where `run` and `launch` keep the state from which they resume.
_RUN_STATES = ".state-*"
_CHECKPOINTS = "checkpoints"


@contextmanager
def replacing_results(folder: Path, job_id: str, job: JobSpec, overwrite: bool) -> Iterator[Path]:
    """Gives an empty folder in which to put the job's results together. If the block ends well,
    they take the place of all that an earlier job left. No other process can use `folder`
    meanwhile.

    It replaces or removes only files that Regatta wrote, as they were written, and none of the
    job's inputs. summary.json is there only beside all the files that it describes. A refusal is
    FileExistsError, and changes nothing.
    """
    key, staging = f"job:{job_id}", folder / _STAGING
    with _locked(folder):
        manifest = read_manifest(folder)
        if not overwrite:
            _check_owner(folder, manifest, key)
        names = result_names(job)
        _check_files(folder, manifest, job, [*names, *(f"{BEST}/{name}" for name in names)])
        try:
            discard(staging)
            staging.mkdir()
            yield staging
            _swap(folder, manifest, job, key)
        finally:
            discard(staging)
        if overwrite:
            _remove_checkpoints(folder)


@contextmanager
def _locked(folder: Path) -> Iterator[None]:
    """Makes the folder if need be, and then removes it again if it stays empty."""
    made, lock = not folder.exists(), folder / _LOCK
    if not made and not folder.is_dir():
        raise NotADirectoryError(f"{folder} is not a folder.")
    folder.mkdir(parents=True, exist_ok=True)
    while True:
        file = lock.open("a+b")
        with ExitStack() as unless_held:
            unless_held.enter_context(file)
            if not try_lock(file.fileno()):
                raise FileExistsError(
                    f"another launch, run or download is using {folder}. Choose another folder."
                )
            # The lock's last holder removes the file, so check that the opened file is still there.
            with suppress(FileNotFoundError):
                if os.path.samestat(os.fstat(file.fileno()), lock.stat()):
                    unless_held.pop_all()
                    break
    try:
        yield
    finally:
        discard(lock)
        file.close()
        if made:
            with suppress(OSError):
                folder.rmdir()


def _check_owner(folder: Path, manifest: Manifest, key: str) -> None:
    if manifest.claimed_by in ("", key):
        return
    results = manifest.results_of and any((folder / name).exists() for name in manifest.files)
    # A job that has left nothing, and does not hold the lock, has nothing to lose.
    if results or any(folder.glob(_RUN_STATES)) or any(folder.glob(f"{_CHECKPOINTS}/round-*")):
        held = "another job's results" if manifest.results_of else "another job's checkpoints"
        raise FileExistsError(
            f"{folder} holds {held}. Choose another folder, or pass overwrite=True to replace "
            "what is there."
        )


def _inputs_of(job: JobSpec) -> list[str]:
    """Where the job's file was is not known here, so its paths are tried from this folder."""
    model, kind = job.model, job.data.WhichOneof("kind")
    source = kind and getattr(job.data, kind)
    paths = [
        model.torchscript.path or model.init_from,
        model.init_from and os.path.join(model.init_from, "model.safetensors"),
        model.pretrained.path,
        model.script.path,
        *model.script.files,
        job.strategy.personalized.trust.predictions.path,
        *(getattr(source, name, "") for name in ("path", "test_path")),
    ]
    return [path for path in paths if path]


def _check_files(folder: Path, manifest: Manifest, job: JobSpec, names: list[str]) -> None:
    def refuse(path: Path, why: str) -> FileExistsError:
        return FileExistsError(f"the results would replace {path}, {why}. Choose another folder.")

    inputs = [path for path in _inputs_of(job) if os.path.exists(path)]
    for path in (folder / name for name in (*names, *manifest.files)):
        # A pretrained model is a folder of such files.
        within = path.suffix == ".safetensors" and job.model.pretrained.HasField("path")
        places = (path, path.parent) if within else (path,)
        if os.path.exists(path) and any(p.samefile(read) for p in places for read in inputs):
            raise refuse(path, "which the job reads")
    for name in names:
        # A link that leads nowhere is somebody's too.
        if os.path.lexists(folder / name) and not _wrote_all(folder, manifest, name):
            raise refuse(folder / name, "which Regatta did not write, or which has changed since")
        for above in Path(name).parents:
            in_the_way = os.path.lexists(folder / above) and not (folder / above).is_dir()
            if in_the_way and not manifest.wrote(folder, above.as_posix()):
                raise refuse(folder / above, "which Regatta did not write")


def _wrote_all(folder: Path, manifest: Manifest, name: str) -> bool:
    """Whether it is a file that Regatta wrote, or a folder of only such files."""
    path = folder / name
    if path.is_symlink() or not path.is_dir():
        return manifest.wrote(folder, name)
    names = [f"{name}/{entry.name}" for entry in path.iterdir()]
    return bool(names) and all(_wrote_all(folder, manifest, inner) for inner in names)


def _swap(folder: Path, manifest: Manifest, job: JobSpec, key: str) -> None:
    staging, fresh = folder / _STAGING, Manifest(key, key)
    names = sorted(p.relative_to(staging).as_posix() for p in staging.rglob("*") if p.is_file())
    _check_files(folder, manifest, job, names)
    for name in names:
        sync(staging / name)
        fresh.add(staging, name)
    old = [name for name in sorted(manifest.files) if manifest.wrote(folder, name)]
    if manifest.results_of != key:
        old += [path.name for path in folder.glob(_EVENTS)]
    # The summary goes first and comes last.
    old.sort(key=lambda name: name != SUMMARY)
    names.sort(key=lambda name: name == SUMMARY)
    with _signals_deferred():
        manifest.claimed_by = key
        for name, signatures in fresh.files.items():
            manifest.files.setdefault(name, []).extend(signatures)
        manifest.write(folder)
        for name in old:
            _remove(folder, name)
        for name in names:
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (staging / name).replace(folder / name)
        for parent in {(folder / name).parent for name in names}:
            sync(parent)
        fresh.write(folder)


@contextmanager
def _signals_deferred() -> Iterator[None]:
    """Holds back Ctrl-C and other signals until the end of a short block. A signal mask would only
    divert them to one of gRPC's threads, so this sets handlers, which only the main thread can
    do."""
    arrived: list[int] = []

    def deliver() -> None:
        for number in arrived:
            signal.raise_signal(number)

    with ExitStack() as stack:
        stack.callback(deliver)
        on_main_thread = threading.current_thread() is threading.main_thread()
        for name in ("SIGINT", "SIGTERM", "SIGHUP") if on_main_thread else ():
            number = getattr(signal, name, None)
            # A handler that is not Python's could not be put back.
            if number is not None and signal.getsignal(number) is not None:
                before = signal.signal(number, lambda given, _: arrived.append(given))
                stack.callback(signal.signal, number, before)
        yield


def _remove(folder: Path, name: str) -> None:
    """Removes the file, and any folders above it that are then empty."""
    with suppress(OSError):
        (folder / name).unlink()
        for above in Path(name).parents[:-1]:
            (folder / above).rmdir()


def _remove_checkpoints(folder: Path) -> None:
    """Removes the checkpoints of the `run` or `launch` that had the folder before."""
    checkpoints = folder / _CHECKPOINTS
    if (checkpoints / "lock").exists():
        rounds = ("round-*.record", "round-*.safetensors", "*.part")
        for pattern in ("out", *rounds, METRICS, "launch.db", "launch.db-wal"):
            for path in list(checkpoints.glob(pattern)):
                discard(path)
        _remove(folder, f"{_CHECKPOINTS}/lock")
    for state in list(folder.glob(_RUN_STATES)):
        if (state / "regatta.db").exists():
            discard(state)
