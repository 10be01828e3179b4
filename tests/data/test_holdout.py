"""Which samples are tested on."""

import random

import h5py
import numpy as np
import pytest
from PIL import Image

from tests.data.probe import read

ROWS = [(i, "abc"[i % 3]) for i in range(250)]


def as_table(folder, rows):
    lines = [f"{number},{value},{name}\n" for number, (value, name) in enumerate(rows)]
    (folder / "t.csv").write_text(",x,y\n" + "".join(lines))
    return {"csv": {"path": "t.csv", "label": "y"}}


def as_arrays(folder, rows):
    with h5py.File(folder / "d.h5", "w") as file:
        file["x"], file["y"] = [value for value, _ in rows], [ord(name) % 3 for _, name in rows]
    return {"hdf5": {"path": "d.h5"}}


def as_images(folder, rows):
    for number, (value, name) in enumerate(rows):
        (folder / str(len(rows)) / name).mkdir(parents=True, exist_ok=True)
        Image.new("L", (1, 1), value).save(folder / str(len(rows)) / name / f"{number}.png")
    return {"image_folder": {"path": str(len(rows)), "grayscale": True}}


def values_tested(found):
    """The stored values of the test samples."""
    [column] = found.description.get("table", {"columns": [{"mean": 0, "variance": 1}]})["columns"]
    scale = column["variance"] ** 0.5 * found.description["divide_by"]
    return [round(value * scale + column["mean"]) for value in found.test.inputs.ravel()]


@pytest.mark.parametrize("save", [as_table, as_arrays, as_images])
def test_a_sample_keeps_its_side_when_the_data_grows_or_the_seed_changes(tmp_path, save):
    before = set(values_tested(read(tmp_path, **save(tmp_path, ROWS[:150]))))
    grown = random.Random(0).sample(ROWS, len(ROWS))
    after = set(values_tested(read(tmp_path, **save(tmp_path, grown), job={"seed": 5})))
    assert {value for value in after if value < 150} == before
    assert 30 < len(after) < 70


def test_a_row_keeps_its_side_whatever_is_made_of_its_other_columns(tmp_path):
    def held(count):
        lines = [f"town {value * 7 % 40},{value},{name}\n" for value, name in ROWS[:count]]
        (tmp_path / "t.csv").write_text("town,x,y\n" + "".join(lines))
        found = read(tmp_path, csv={"path": "t.csv", "label": "y"})
        x = found.description["table"]["columns"][-1]
        values = (found.test.inputs[:, -1] * x["variance"] ** 0.5 + x["mean"]).round()
        return values[values < 40].tolist()

    assert held(40) == held(250) != []


def test_equal_rows_are_split_in_the_same_share(tmp_path):
    found = read(tmp_path, **as_table(tmp_path, ROWS[:2] * 500))
    assert all(95 < values_tested(found).count(value) < 105 for value in (0, 1))


@pytest.mark.parametrize("holdout", [0.2, 0.99])
def test_a_handful_of_rows_gives_some_of_each_kind(tmp_path, holdout):
    for first in range(20):
        source = as_arrays(tmp_path, ROWS[first : first + 4])
        found = read(tmp_path, **source, job={"evaluation": {"holdout": holdout}})
        assert 0 < len(found.test.labels) < 4


def test_text_keeps_its_side_when_more_is_appended(tmp_path):
    def held(count):
        np.arange(1, count, dtype="u2").tofile(tmp_path / "ids.bin")
        found = read(tmp_path, {"gpt2": {}}, {"sequence_length": 4}, tokens={"path": "ids.bin"})
        return found.test.inputs[:, 0].tolist()

    before = held(402)
    assert 17 < len(before) < 23
    assert [first for first in held(900) if first < 400] == before


def test_max_batches_takes_a_seeded_sample_and_limit_the_first_rows(tmp_path):
    source = as_arrays(tmp_path, ROWS)
    source["hdf5"]["test_path"] = "d.h5"

    def sample(seed):
        job = {"seed": seed, "batch_size": 10, "evaluation": {"max_batches": 4}}
        return read(tmp_path, data={"limit": 7}, job=job, **source)

    first = values_tested(sample(0))
    assert len(set(first)) == 40
    assert 90 < np.mean(first) < 160
    assert values_tested(sample(0)) == first != values_tested(sample(1))
    assert sample(0).train.inputs.ravel().tolist() == list(range(7))
