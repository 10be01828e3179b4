"""The forms in which tokenised text comes."""

import json

import numpy as np
import pytest

from tests.data.probe import NO_HOLDOUT, notes_of, read, refusal

IDS = np.random.default_rng(0).integers(0, 50257, 201)
MODEL = {"gpt2": {}}
LENGTH = {"sequence_length": 4}


def windows(ids):
    return [ids[i : i + 5].tolist() for i in range(0, len(ids) - 4, 4)]


def llmc(magic, dtype, count=IDS.size):
    return np.array([magic, 1, count] + [0] * 253, "<i4").tobytes() + IDS.astype(dtype).tobytes()


def npy(folder, array, version=None):
    with (folder / "ids").open("wb") as file:
        np.lib.format.write_array(file, array, version)
    return (folder / "ids").read_bytes()


def test_a_file_gives_its_ids_whatever_its_form(tmp_path):
    forms = [
        (IDS.astype(t).tobytes(), {"dtype": t}) for t in ("uint16", "uint32", "int32", "int64")
    ]
    forms += [(llmc(20240520, "u2"), {}), (llmc(20240801, "u4"), {})]
    forms += [(npy(tmp_path, IDS.astype(t)), {}) for t in ("u2", "i4", "u4", "i8", "u8")]
    forms += [(npy(tmp_path, IDS.reshape(3, -1), (2, 0)), {})]
    for i, (contents, fields) in enumerate(forms):
        (tmp_path / "ids").write_bytes(contents)
        found = read(tmp_path, MODEL, LENGTH, NO_HOLDOUT, tokens={"path": "ids"} | fields)
        assert found.train.inputs.tolist() == windows(IDS), i


def test_a_file_that_would_be_misread_is_refused(tmp_path):
    for contents, message in [
        (IDS.tobytes(), '"dtype": "int64"'),
        (IDS.astype("u4").tobytes(), '"dtype": "uint32"'),
        (llmc(20240520, "u2", 300), "its header promises 300 ids"),
        (npy(tmp_path, IDS)[:-8], "its header promises 201 ids"),
        (npy(tmp_path, IDS.astype(">u4")), "not little-endian integers"),
        (npy(tmp_path, IDS.astype("f4")), "not little-endian integers"),
        (npy(tmp_path, IDS - 50257), "a negative id"),
        (npy(tmp_path, IDS.reshape(3, -1).T), "column by column"),
    ]:
        (tmp_path / "ids").write_bytes(contents)
        assert message in refusal(tmp_path, MODEL, LENGTH, tokens={"path": "ids"})


def test_shards_are_read_as_one_file_in_the_order_of_their_numbers(tmp_path):
    (tmp_path / "set").mkdir()
    for i, part in enumerate(np.array_split(IDS, 12)):
        np.save(tmp_path / f"set/web_train_{i}.npy", part.astype("u2" if i % 2 else "i8"))
    IDS[:9].astype("u2").tofile(tmp_path / "set/val.bin")
    found = read(tmp_path, MODEL, LENGTH, tokens={"path": "set"})
    assert (found.train.inputs.tolist(), found.test.inputs.tolist()) == (
        windows(IDS),
        windows(IDS[:9]),
    )
    IDS[9:18].astype("u2").tofile(tmp_path / "set/test.bin")
    found = read(tmp_path, MODEL, LENGTH, tokens={"path": "set"})
    assert found.test.inputs.tolist() == windows(IDS[9:18])
    assert "validation tokens are not read" in notes_of(found)
    (tmp_path / "set/web_train_12.bin.gz").write_bytes(b"")
    assert "bin.gz would be left out" in refusal(tmp_path, MODEL, LENGTH, tokens={"path": "set"})
    (tmp_path / "set/web_train_12.bin.gz").unlink()
    (tmp_path / "set/more.bin").write_bytes(b"")
    assert "more.bin is not named like" in refusal(tmp_path, MODEL, LENGTH, tokens={"path": "set"})


@pytest.mark.parametrize("path", ["set", "set/train_0.bin"])
def test_the_files_of_tokenize_have_the_type_that_it_noted(tmp_path, path):
    (tmp_path / "set").mkdir()
    (tmp_path / "set/clients.json").write_text(json.dumps({"dtype": "uint32"}))
    IDS.astype("u4").tofile(tmp_path / "set/train_0.bin")
    found = read(tmp_path, MODEL, LENGTH, NO_HOLDOUT, tokens={"path": path})
    assert found.train.inputs.tolist() == windows(IDS)
