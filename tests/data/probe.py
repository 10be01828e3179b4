"""Reads a job's data as its model would get it, without training."""

import json
import subprocess
from types import SimpleNamespace

import numpy as np

from tools.cluster import check_for_crash
from tools.processes import BUILD

MLP = {"mlp": {}}


class Refused(Exception):
    """Its text is the error."""


def read(folder, model=MLP, data=None, job=None, **source):
    """`source` is such as `csv={...}`. The result has `description`, `train` and `test`."""
    whole = {"model": model, "data": source | (data or {}), "strategy": {"fedavg": {}}}
    return read_job(folder, json.dumps(whole | (job or {})).encode())


def read_job(folder, contents):
    (folder / "job.json").write_bytes(contents)
    command = [BUILD / "tests/data_probe", folder / "job.json"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=300, check=False)
    check_for_crash(done.stderr)
    assert done.returncode in (0, 1, 2), done.stderr
    if done.returncode:
        raise Refused(done.stderr)
    shown = json.loads(done.stdout)
    parts = {
        name: SimpleNamespace(**{key: np.array(values) for key, values in shown[name].items()})
        for name in ("train", "test")
    }
    return SimpleNamespace(description=shown["description"], **parts)


def refusal(folder, *arguments, **fields):
    try:
        found = read(folder, *arguments, **fields)
    except Refused as error:
        return str(error)
    raise AssertionError(f"it was read as {found.description}")


def readings_in(message):
    """The fields that a refusal offers, each as a dict for the job's source."""
    text = message.split(", write ", 1)[1]
    readings = []
    while text:
        name, rest = text.split(": ", 1)
        value, end = json.JSONDecoder().raw_decode(rest)
        readings.append({json.loads(name): value})
        text = '"' + rest[end:].split(', or "', 1)[1] if ', or "' in rest[end:] else ""
    return readings


def names_of(found, part="train"):
    return [found.description["class_names"][i] for i in getattr(found, part).labels]


def notes_of(found):
    return "\n".join(found.description["notes"])


NO_HOLDOUT = {"evaluation": {"holdout": 0}}


def sites(count):
    """The arguments of `read` for that many sites."""
    job = NO_HOLDOUT | {"workers": {"count": count}}
    return {"data": {"partition": {"local": {}}}, "job": job}
