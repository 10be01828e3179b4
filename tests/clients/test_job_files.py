"""What the Python client makes of a job file, and of the files beside it."""

import json
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import save_file

import regatta
from regatta._submission import load_job
from tools.processes import free_port


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"])
def test_a_byte_order_mark_says_the_encoding(tmp_path, encoding):
    path = tmp_path / "job.json"
    path.write_text('\ufeff{"name": "é🙂"}', encoding)
    assert load_job(path).spec.name == "é🙂"


@pytest.mark.parametrize(
    ("encoding", "cause"),
    [
        ("utf-16-le", "UTF-16 without a byte order mark"),
        ("utf-16-be", "UTF-16 without a byte order mark"),
        ("cp1252", "byte 10 is not valid UTF-8"),
    ],
)
def test_no_encoding_is_guessed(tmp_path, encoding, cause):
    path = tmp_path / "job.json"
    path.write_text('{"name": "é"}', encoding)
    with pytest.raises(regatta.InvalidJob, match=f"{cause}.*Save it as UTF-8"):
        load_job(path)


def test_columns_and_classes_may_be_numbers():
    def data(source, **fields):
        return getattr(load_job({"data": {source: fields}}).spec.data, source)

    csv = data("csv", label=5, features=[1, "age"], ignore=[3])
    assert (csv.label, csv.features, csv.ignore) == ("5", ["1", "age"], ["3"])
    assert data("text", columns=[2, 3]).columns == ["2", "3"]
    for source in ("csv", "hdf5", "idx", "image_folder", "sample_folder"):
        found = data(source, classes=[-1, 0.5], labelMap={"a": -1, 7: 0.5})
        assert (found.classes, found.label_map) == (["-1", "0.5"], {"a": "-1", "7": "0.5"})
    assert data("synthetic", classes=4).classes == 4
    for wrong in ({"label": True}, {"path": 5}):
        with pytest.raises(regatta.InvalidJob):
            data("csv", **wrong)


@pytest.mark.parametrize(
    ("weights", "sent"),
    [
        ("model.safetensors", True),
        ("client_12/model.safetensors", True),
        ("other/model.safetensors", False),
        ("other.safetensors", False),
    ],
)
def test_init_from_brings_its_preprocess_json(tmp_path, weights, sent):
    text = '{"classes": ["café"]}\n'
    (tmp_path / "preprocess.json").write_text(text, "utf-8")
    (tmp_path / weights).parent.mkdir(exist_ok=True)
    save_file({"weight": torch.ones(1)}, tmp_path / weights)
    (tmp_path / "job.json").write_text(json.dumps({"model": {"init_from": weights}}))
    requests = []

    def submit(stream, _):
        requests.extend(stream)
        return SimpleNamespace(job_id="job")

    with regatta.Client(f"127.0.0.1:{free_port()}") as client:
        client._tensor_stub = SimpleNamespace(SubmitJob=submit)
        client.submit(tmp_path / "job.json")
    assert requests[0].init_preprocess == (text if sent else "")
