"""What is inferred of tables and folders, and that each reading which a refusal offers works."""

import json

import numpy as np
import pytest
from PIL import Image

from tests.data.probe import NO_HOLDOUT, names_of, notes_of, read, readings_in, refusal, sites


def table(folder, name="t.csv", /, **columns):
    """Short columns are repeated, to 24 rows or the longest."""
    rows = max(24, *map(len, columns.values()))
    cells = [[str(values[i % len(values)]) for values in columns.values()] for i in range(rows)]
    header = [key.strip("_") for key in columns]
    (folder / name).write_text("".join(",".join(row) + "\n" for row in [header, *cells]))
    return {"path": name, "label": "y"}


def columns_of(found):
    return {
        c["name"]: c.get("categories", "numbers") for c in found.description["table"]["columns"]
    }


X = [0.5, 1.5, 4.5]
AB = ["a", "b"]


@pytest.mark.parametrize(
    ("column", "wanted"),
    [
        (["01", "1", "1.0", "x", "y", "z"], ["01", "1", "1.0", "x", "y", "z"]),
        (["None", "Mild", "NA", "-"], ["-", "Mild", "None"]),
        (["None", "None", "-", 2.5], "numbers"),
        (["12%", "7.5%"], "numbers"),
        (["$5", "-$2", "7"], "numbers"),
        ([f"t{i % 300:03}" for i in range(900)], [f"t{i:03}" for i in range(300)]),
    ],
)
def test_a_column_with_one_sensible_reading_gets_it(tmp_path, column, wanted):
    assert columns_of(read(tmp_path, csv=table(tmp_path, c=column, y=AB))) == {"c": wanted}


@pytest.mark.parametrize(
    ("name", "values", "fields", "used"),
    [
        ("PassengerId", range(5, 29), {}, False),
        ("_", range(24), {}, False),
        ("PassengerId", range(5, 29), {"features": ["passengerid", "x"]}, True),
        ("id", range(0, 240, 10), {}, True),
        ("year", range(1990, 2014), {}, True),
        ("name", [f"n{i}" for i in range(24)], {}, False),
        ("name", [f"n{i}" for i in range(24)], {"features": [1, 2]}, True),
        ("empty", [""], {}, False),
    ],
)
def test_a_column_is_left_out_only_for_a_reason_that_is_given(tmp_path, name, values, fields, used):
    found = read(tmp_path, csv=table(tmp_path, **{name: values}, x=X, y=AB) | fields)
    assert len(columns_of(found)) == 1 + used
    assert len(found.description["table"].get("left_out", [])) == 1 - used
    assert ("left out" in notes_of(found)) != used


@pytest.mark.parametrize(
    ("columns", "wanted"),
    [
        ({"c": ["Male", "male", "f"]}, [{"c": ["Male", "f"]}, {"c": ["Male", "f", "male"]}]),
        ({"c": [1, 2, "3+"]}, [{"c": "numbers"}, {"c": ["1", "2", "3+"]}, {}]),
        ({"Id": [*range(9), *range(10, 25)]}, [{}, {"id": "numbers"}]),
        ({"c": ["A", "a", "B", "b"]}, [{"c": ["A", "B"]}, {"c": ["A", "B", "a", "b"]}]),
        ({"paid": range(24)}, [{}, {"paid": "numbers"}]),
        ({"_": [7, 3, 9]}, [{}, {"unnamed: 0": "numbers"}]),
        ({"c": [f"{i} kg" for i in range(12)]}, [{"c": sorted(f"{i} kg" for i in range(12))}, {}]),
    ],
)
def test_each_reading_of_a_doubtful_column_works(tmp_path, columns, wanted):
    source = table(tmp_path, **columns, x=X, y=AB)
    found = [
        columns_of(read(tmp_path, csv=source | one))
        for one in readings_in(refusal(tmp_path, csv=source))
    ]
    assert [{name: kind for name, kind in one.items() if name != "x"} for one in found] == wanted


@pytest.mark.parametrize(
    ("labels", "wanted"),
    [
        (["Yes", "yes", "no"], [["Yes", "no"], ["Yes", "no", "yes"]]),
        (["<=50K", "<=50K.", ">50K"], [["<=50K", ">50K"], ["<=50K", "<=50K.", ">50K"]]),
        (["EU", "AS", "NA"], [["AS", "EU"], ["AS", "EU", "NA"]]),
        (["01", "1", "2"], [["01", "2"], ["01", "1", "2"]]),
        (AB * 12 + ["Total"], [AB, ["Total", *AB]]),
    ],
)
def test_each_reading_of_doubtful_labels_works(tmp_path, labels, wanted):
    source = table(tmp_path, x=X, y=labels)
    readings = readings_in(refusal(tmp_path, csv=source))
    assert [
        read(tmp_path, csv=source | one).description["class_names"] for one in readings
    ] == wanted


@pytest.mark.parametrize("choice", [0, 1])
def test_answers_keep_the_earlier_ones_however_many_classes_there_are(tmp_path, choice):
    source = table(tmp_path, x=X, y=[f"c{i}" for i in range(60)] * 2 + ["NA", "?"] * 2 + ["z"])
    for _ in range(3):
        source |= readings_in(refusal(tmp_path, csv=source))[choice]
    assert read(tmp_path, csv=source).description["classes"] == 60 + 3 * choice


def test_a_replacement_must_match_and_is_part_of_the_description(tmp_path):
    source = table(tmp_path, x=[1, 3, -999], y=AB)
    wrong = source | {"replace": {"x": {"-9999": ""}}}
    assert '"-9999" of "x" matches nothing' in refusal(tmp_path, csv=wrong)
    first = read(tmp_path, csv=source | {"replace": {"1": {"-999": ""}}}, job=NO_HOLDOUT)
    assert first.train.inputs[:3].tolist() == [[-1], [1], [0]]
    (tmp_path / "preprocess.json").write_text(json.dumps(first.description))
    later = {"model": {"mlp": {}, "init_from": "model.safetensors"}, "job": NO_HOLDOUT}
    [reading] = readings_in(refusal(tmp_path, csv=source, **later))
    assert (read(tmp_path, csv=source | reading, **later).train.inputs == first.train.inputs).all()


def test_a_total_and_accountants_numbers_stop_the_job(tmp_path):
    source = table(tmp_path, x=X, y=[*range(30), sum(range(30))])
    assert "is the sum of the others" in refusal(tmp_path, csv=source, job={"loss": "mse"})
    source = table(tmp_path, x=[f"({i}.5)" if i % 2 else i for i in range(40)], y=AB)
    assert "The column has 20 such cells" in refusal(tmp_path, csv=source)


def test_a_later_job_may_not_move_the_held_out_rows(tmp_path):
    columns = {"x": range(0, 400, 10), "name": [f"n{i}" for i in range(40)], "y": AB}
    first = read(tmp_path, csv=table(tmp_path, **columns))
    (tmp_path / "preprocess.json").write_text(json.dumps(first.description))
    model = {"mlp": {}, "init_from": "model.safetensors"}
    source = table(tmp_path, **columns, exported=["today"])
    later = read(tmp_path, model, csv=source | {"ignore": ["exported"]})
    assert later.test.inputs.tolist() == first.test.inputs.tolist()
    message = refusal(tmp_path, model, csv=source | {"ignore": ["exported", "name"]})
    assert "would hold out other rows" in message


def test_points_are_not_taken_for_decimals_beside_a_file_with_commas(tmp_path):
    (tmp_path / "0.csv").write_text("x\ty\n" + "1.100,5\ta\n900,5\tb\n" * 3)
    (tmp_path / "1.csv").write_text("x\ty\n" + "1.250\ta\n1.500\tb\n" * 3)
    pooled = {"path": "0.csv", "test_path": "1.csv", "label": "y"}
    assert "may have thousands or decimals" in refusal(tmp_path, csv=pooled)
    local = {"path": "{shard}.csv", "label": "y"}
    assert readings_in(refusal(tmp_path, csv=local, **sites(2))) == [{"decimal": "comma"}]


def test_a_class_that_only_the_test_data_has_is_asked_about(tmp_path):
    table(tmp_path, "test.csv", x=X, y=["0.0", "1.0", "2.0"])
    source = table(tmp_path, x=X, y=[0, 1]) | {"test_path": "test.csv"}
    found = [read(tmp_path, csv=source | one) for one in readings_in(refusal(tmp_path, csv=source))]
    assert [names_of(one, "test") for one in found] == [["0", "1"] * 8, ["0", "1", "2"] * 8]


def test_sites_may_lack_classes_but_must_share_one(tmp_path):
    source = {"path": "{shard}.csv", "label": "y"}
    for shard, labels in enumerate([[0, 1], [1, 2], [5]]):
        table(tmp_path, f"{shard}.csv", x=X, y=labels)
    assert read(tmp_path, csv=source, **sites(3)).description["classes"] == 4
    table(tmp_path, "1.csv", x=X, y=["False", "True"])
    readings = readings_in(refusal(tmp_path, csv=source, **sites(2)))
    found = [
        read(tmp_path, csv=source | one, **sites(2)).description["class_names"] for one in readings
    ]
    assert found == [["0", "1"], ["0", "1", "False", "True"]]


def test_a_small_site_follows_the_large_ones(tmp_path):
    wards = [f"ward {letter}" for letter in "ABCDEFGH"]
    (tmp_path / "0.csv").write_text("ward,y\n" + "".join(f"{w},a\n" for w in wards[2:]))
    table(tmp_path, "1.csv", ward=wards * 9, y=AB)
    found = read(tmp_path, csv={"path": "{shard}.csv", "label": "y"}, **sites(2))
    assert found.train.inputs.tolist() == np.eye(8)[2:].tolist()


def test_a_name_must_match_at_some_site(tmp_path):
    table(tmp_path, "0.csv", x=X, y=AB)
    table(tmp_path, "1.csv", x=X, notes=X, y=AB)
    source = {"path": "{shard}.csv", "label": "y"}
    assert 'w0 disagrees with w1: it has no column "notes"' in refusal(
        tmp_path, csv=source, **sites(2)
    )
    assert columns_of(read(tmp_path, csv=source | {"ignore": ["Notes"]}, **sites(2))) == {
        "x": "numbers"
    }
    for wrong in ({"ignore": ["notes", "note"]}, {"ignore": ["notes"], "replace": {"note": {}}}):
        assert '"note" matches nothing' in refusal(tmp_path, csv=source | wrong, **sites(2))


def test_columns_that_differ_in_case_stay_apart(tmp_path):
    assert list(columns_of(read(tmp_path, csv=table(tmp_path, t=X, T=AB, y=AB)))) == ["T", "t"]


def test_the_test_data_must_write_its_values_as_the_training_data_does(tmp_path):
    source = table(tmp_path, share=["5%", "9%"], c=AB, y=AB) | {"test_path": "test.csv"}
    table(tmp_path, "test.csv", share=[0.05], c=AB, y=AB)
    assert 'the column\'s numbers, which have "%"' in refusal(tmp_path, csv=source)
    table(tmp_path, "test.csv", share=["5%"], c=["A"], y=AB)
    assert "differ only in letter case" in refusal(tmp_path, csv=source)
    table(tmp_path, "test.csv", share=["5%"], c=["z"], y=AB)
    assert "only the test data has count as missing" in notes_of(read(tmp_path, csv=source))


def test_a_first_line_of_numbers_is_not_taken_for_a_header(tmp_path):
    (tmp_path / "t.data").write_text("5.1,3.5,a\n4.9,3.0,b\n" * 4)
    source = {"path": "t.data", "label": 3}
    readings = readings_in(refusal(tmp_path, csv=source))
    found = read(tmp_path, csv=source | readings[0], job=NO_HOLDOUT)
    assert (readings[0], names_of(found), list(columns_of(found))) == (
        {"header": False},
        AB * 4,
        ["1", "2"],
    )


def test_wide_tables_are_read_or_refused_with_the_limit(tmp_path):
    genes = {f"ENSG{i:011}.15": [i, 1] for i in range(60660)}
    assert read(tmp_path, csv=table(tmp_path, **genes, y=AB)).description["input_shape"] == [60660]
    words = [f"{'a long name ' * 19}{i % 100}" for i in range(201)]
    source = table(tmp_path, **{f"c{i}": words for i in range(400)}, y=AB)
    assert "and the limit is 8.0 MiB" in refusal(tmp_path, csv=source)


def pictures(folder, *names):
    for i, name in enumerate(names):
        (folder / "set" / name).parent.mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (2, 2), (i, 0, 0)).save(folder / "set" / name, "PNG")
    return {"path": "set"}


def test_splits_are_found_and_what_is_left_out_is_named(tmp_path):
    splits = [f"{split}/{name}/0.png" for split in ("Train", "Testing", "val") for name in AB]
    found = read(
        tmp_path,
        image_folder=pictures(tmp_path, *splits, "Train/a/boxes.xml", "Train/@eaDir/0.png"),
    )
    assert (names_of(found), names_of(found, "test")) == (AB, AB)
    assert (found.test.inputs[:, 0] * 255).round().tolist() == [2, 3]
    assert '"boxes.xml"' in notes_of(found)
    assert '"val"' in notes_of(found)


def test_test_images_within_the_training_folder_are_no_class(tmp_path):
    source = pictures(tmp_path, "a/0.png", "train/0.png", "held/a/0.png") | {
        "test_path": "set/held"
    }
    assert names_of(read(tmp_path, image_folder=source)) == ["a", "train"]


@pytest.mark.parametrize(
    ("names", "message"),
    [
        (["a/0.png", "b/0.png", "b/1.webp"], "1.webp is not of a kind that is read"),
        (["a/0.png", "b/0.png", "0.png"], "0.png is in no class's folder"),
        (["a/0.png", "b/0.png", "test/0.png"], '"test" is named like a split'),
        (
            [f"seg_{s}/{name}/0.png" for s in ("train", "test") for name in AB],
            "may be splits or sites",
        ),
        (["seg_train/in/a/0.png", "seg_test/in/a/0.png"], '"path": "set/seg_train"'),
        (["labelled/a/0.png", "labelled/b/0.png", "others/0.png"], '"path": "set/labelled"'),
        (["images/a/0.png", "images/b/0.png"], "may be splits or sites"),
        (["Cat/0.png", "cat/0.png"], "differ only in how they are written"),
    ],
)
def test_a_doubtful_folder_is_refused(tmp_path, names, message):
    assert message in refusal(tmp_path, image_folder=pictures(tmp_path, *names))


def test_declared_classes_are_taken_literally(tmp_path):
    source = pictures(tmp_path, "test/0.png", "Test/0.png") | {"classes": ["test", "spare", "Test"]}
    assert read(tmp_path, image_folder=source, job=NO_HOLDOUT).train.labels.tolist() == [2, 0]


def test_starting_weights_bring_their_description(tmp_path):
    first = read(
        tmp_path, csv=table(tmp_path, x=X, c=["p", "q", "r"], y=["a", "b", "c"]), job=NO_HOLDOUT
    )
    (tmp_path / "first").mkdir()
    (tmp_path / "first/preprocess.json").write_text(json.dumps(first.description))
    model = {"mlp": {}, "init_from": "first/model.safetensors"}
    source = table(tmp_path, "later.csv", c=["q", "r"], x=X[1:], y=["b", "c"])
    later = read(tmp_path, model, csv=source, job=NO_HOLDOUT)
    assert later.train.inputs[:2].tolist() == first.train.inputs[1:3].tolist()
    assert later.train.labels[:2].tolist() == [1, 2]
    for columns, message in [
        ({"x": X, "c": ["p"], "y": ["a", "d"]}, 'it has the class "d"'),
        ({"x": X, "y": AB}, 'it has no column "c"'),
        ({"x": X, "c": ["p"], "more": X, "y": AB}, 'no input for its column "more"'),
    ]:
        assert message in refusal(tmp_path, model, csv=table(tmp_path, "later.csv", **columns))
    assert "it held out fewer samples" in refusal(
        tmp_path, model, csv={"path": "t.csv", "label": "y"}
    )
