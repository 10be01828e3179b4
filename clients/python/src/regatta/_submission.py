"""A job, with the files that are uploaded with it."""

import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from regatta._errors import InvalidJob
from regatta._given_adapter import check_given_adapter
from regatta._given_weights import find_given_weights
from regatta._job_file import decode_json, parse_job, read_job
from regatta._module_file import open_module
from regatta._safetensors import TensorFile, open_file
from regatta._script_files import is_script, open_flower_app, open_script
from regatta.v1.job_pb2 import JobSpec

Job = Mapping[str, Any] | JobSpec | str | os.PathLike[str]


class Submission(NamedTuple):
    spec: JobSpec
    # The file of `init_from`, and then the job's files: a TorchScript module, or a script's.
    uploads: list[TensorFile]
    # How the job that made `init_from` read its data.
    init_preprocess: str = ""


def load_job(job: Job) -> Submission:
    """Files to upload are looked for beside the job file, or without one in the current folder."""
    folder = Path()
    if isinstance(job, JobSpec):
        spec = job
    elif isinstance(job, Mapping):
        spec = parse_job(job)
    else:
        folder, spec = Path(job).parent, read_job(Path(job))
    script = spec.model.script
    files = open_script(script, folder) if script.HasField("path") else []
    if spec.model.HasField("flower"):
        files = open_flower_app(spec.model.flower, folder)
    if spec.model.torchscript.path:
        field, kind, read = "torchscript.path", "TorchScript", open_module
        path = folder / spec.model.torchscript.path
    elif spec.model.init_from and not spec.model.init_from.startswith("job:"):
        field, kind, read = "init_from", "a valid safetensors file", open_file
        path = find_given_weights(folder / spec.model.init_from)
        check_given_adapter(spec.model, path)
    else:
        return Submission(spec, files)
    inherits = field == "init_from" and not is_script(spec.model)
    try:
        return Submission(spec, [read(path), *files], _preprocess_of(path) if inherits else "")
    except OSError as error:
        raise InvalidJob(f"model.{field}: {error}") from None
    except ValueError as error:
        raise InvalidJob(f"model.{field}: {path} is not {kind}: {error}") from None


def _preprocess_of(weights: Path) -> str:
    """A personalized job's results have one preprocess.json, above the clients' folders."""
    if weights.name != "model.safetensors":
        return ""
    folders = [weights.absolute().parent]
    if re.fullmatch(r"client_[0-9]+", folders[0].name):
        folders.append(folders[0].parent)
    for folder in folders:
        if (path := folder / "preprocess.json").exists():
            try:
                return decode_json(path.read_bytes())
            except ValueError as error:
                raise InvalidJob(f"model.init_from: {path}: {error}") from None
    return ""
