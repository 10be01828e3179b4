"""Seeded HDF5 files give h5py's values, and the usual forms of labels and splits work."""

import random

import h5py
import numpy as np
import pytest

from tests.data.probe import NO_HOLDOUT, names_of, notes_of, read, readings_in, refusal

TYPES = ["u1", "i1", "<i2", ">i4", "u4", "i8", "f2", "<f4", ">f4", "f8", "?"]
STORAGE = [
    {},
    {"chunks": True},
    {"compression": "gzip", "shuffle": True},
    {"compression": "lzf"},
    {"compression": "lzf", "shuffle": True, "fletcher32": True},
]
Y = np.arange(12) % 3
IMAGES = np.arange(12 * 30).reshape(12, 6, 5).astype("u1")


def save(folder, name="d.h5", **arrays):
    with h5py.File(folder / name, "w") as file:
        for key, values in arrays.items():
            file[key] = values
    return {"path": name}


def test_arrays_give_the_values_of_h5py(tmp_path):
    for seed in range(150):
        chance, generator = random.Random(seed), np.random.default_rng(seed)
        rows, dtype = chance.randint(20, 90), np.dtype(chance.choice(TYPES))
        shape = [chance.randint(1, 6) for _ in range(chance.randint(0, 3))]
        # Few different values, so that they compress.
        x = generator.choice(
            [0, 1, 100, 3.25] if dtype.kind != "i" else [0, -7, 90], (rows, *shape)
        )
        classes = np.arange(rows) % 3
        forms = [
            classes,
            classes[:, None],
            classes.astype("f4"),
            np.eye(3)[classes],
            np.eye(3, dtype="?")[classes],
        ]
        with h5py.File(tmp_path / "d.h5", "w") as file:
            file.create_dataset("x", data=x.astype(dtype), **chance.choice(STORAGE))
            file.create_dataset("y", data=chance.choice(forms), **chance.choice(STORAGE))
        last = len(shape) == 3 and chance.random() < 0.5
        found = read(tmp_path, hdf5={"path": "d.h5", "channels_last": last}, job=NO_HOLDOUT)
        with h5py.File(tmp_path / "d.h5") as file:
            wanted = file["x"][:].astype("f8") / (255 if dtype == "u1" and len(shape) > 1 else 1)
        wanted = wanted.transpose(0, 3, 1, 2) if last else wanted
        np.testing.assert_allclose(
            found.train.inputs, wanted.reshape(rows, -1), 1e-6, err_msg=str(seed)
        )
        assert found.train.labels.tolist() == classes.tolist(), seed


@pytest.mark.parametrize(
    ("names", "fields"),
    [
        (["X_train", "y_train", "X_test", "y_test"], {}),
        (["train/x", "train/y", "val/x", "val/y"], {}),
        (["a_train", "b_train", "a_val", "b_val"], {"inputs": "a_train", "labels": "b_train"}),
        (["x", "y", "x_test", "y_test"], {"test_path": "d.h5"}),
        (["x", "y", "test_x", "test_y"], {}),
        (list("abcd"), {"inputs": "a", "labels": "b", "test_inputs": "c", "test_labels": "d"}),
    ],
)
def test_one_file_may_have_both_splits(tmp_path, names, fields):
    x = np.arange(12.0)
    source = save(tmp_path, **dict(zip(names, [x, Y, -x[:5], Y[:5]], strict=True)), spare=Y)
    found = read(tmp_path, hdf5=source | fields)
    assert (found.train.inputs.ravel() == x).all()
    assert (found.test.inputs.ravel() == -x[:5]).all()
    assert notes_of(found) == 'the HDF5 file also has "spare", which the job does not read'


def test_a_label_map_names_joins_and_leaves_out_classes(tmp_path):
    source = save(tmp_path, x=np.arange(12.0), y=np.arange(12) % 4 - 1)
    mapping = {"-1": "ill", "0": "well", "1": "ill", "2": ""}
    found = read(tmp_path, hdf5=source | {"label_map": mapping}, job=NO_HOLDOUT)
    assert names_of(found) == ["ill", "well", "ill"] * 3
    assert found.train.inputs.ravel().tolist() == [0, 1, 2, 4, 5, 6, 8, 9, 10]
    assert "for having no label: 3 rows" in notes_of(found)
    wrong = source | {"label_map": mapping | {"7": "ill"}}
    assert 'label_map: "7" matches nothing' in refusal(tmp_path, hdf5=wrong)
    as_class, left_out = readings_in(refusal(tmp_path, hdf5=source))
    assert read(tmp_path, hdf5=source | as_class).description["class_names"] == [
        "-1",
        "0",
        "1",
        "2",
    ]
    assert read(tmp_path, hdf5=source | left_out).description["class_names"] == ["0", "1", "2"]


def test_labels_with_gaps_and_ignored_ones_are_reported(tmp_path):
    source = save(tmp_path, x=np.arange(12.0), y=np.where(Y == 0, -100, Y))
    found = read(tmp_path, hdf5=source, job=NO_HOLDOUT)
    assert found.train.labels.tolist() == [1, 2] * 4
    assert 'no sample is known of "0"' in notes_of(found)
    assert "for having no label: 4 rows" in notes_of(found)
    mapped = read(tmp_path, hdf5=source | {"label_map": {"1": "one"}})
    assert mapped.description["class_names"] == ["2", "one"]


def test_bytes_are_scaled_only_where_they_are_images(tmp_path):
    def divisor(x, **fields):
        return read(tmp_path, hdf5=save(tmp_path, x=x, y=Y) | fields).description["divide_by"]

    assert [divisor(IMAGES), divisor(IMAGES % 2), divisor(IMAGES[:, 0])] == [255, 1, 1]
    readings = readings_in(refusal(tmp_path, hdf5=save(tmp_path, x=IMAGES % 5, y=Y)))
    assert [divisor(IMAGES % 5, **reading) for reading in readings] == [255, 1]


def test_test_data_and_sites_on_another_scale_are_refused(tmp_path):
    save(tmp_path, "0.h5", x=IMAGES, y=Y)
    save(tmp_path, "1.h5", x=IMAGES.astype("f4"), y=Y)
    both = {"path": "0.h5", "test_path": "1.h5"}
    assert "the test data: its inputs are reals" in refusal(tmp_path, hdf5=both)
    found = read(tmp_path, hdf5=both | {"divide_by": 255})
    assert (found.test.inputs == found.train.inputs).all()
    local = {"data": {"partition": {"local": {}}}, "job": {"workers": {"count": 2}}}
    message = refusal(tmp_path, hdf5={"path": "{shard}.h5"}, **local)
    assert "w1 disagrees with w0: its inputs are divided by 1, but the job's by 255" in message


def test_a_model_of_images_gets_its_channels_first(tmp_path):
    def shape(source):
        return read(tmp_path, {"cnn": {}}, hdf5=source).description["input_shape"]

    assert shape(save(tmp_path, x=IMAGES.astype("f4"), y=Y)) == [1, 6, 5]
    source = save(tmp_path, x=np.zeros((12, 8, 9, 3)), y=Y)
    readings = readings_in(refusal(tmp_path, {"cnn": {}}, hdf5=source))
    assert [shape(source | reading) for reading in readings] == [[8, 9, 3], [3, 8, 9]]
