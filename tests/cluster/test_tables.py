"""`csv` data: its encoding, the forms that people save it in, several sites, and predictions."""

import csv
import json
import statistics

import pytest
import torch
from safetensors.torch import load_file

from tests.cluster.tables import HEADER, as_csv, boats, failure_of, predict, save, table_job
from tools.cluster import Results
from tools.launch import Launch
from tools.reference import MNIST

pytestmark = pytest.mark.trainer_only

PENGUINS = MNIST.parent / "tabular/penguins.csv"
ROWS = boats()


def preprocessing(results):
    return json.loads((results.folder / "preprocess.json").read_text())


def encode(rows, train):
    """Columns in the order of their names: hull, length, weight."""
    hulls = sorted({row[3] for row in train} - {""})
    columns = [[float(row[3] == hull) for row in rows] for hull in hulls]
    for i in (1, 2):
        known = [float(row[i]) for row in train if row[i]]
        mean, deviation = statistics.fmean(known), statistics.pstdev(known)
        columns.append([(float(row[i]) - mean) / deviation if row[i] else 0 for row in rows])
    return torch.tensor(columns).T


def outputs_of(results, inputs):
    weights = load_file(results.folder / "model.safetensors")
    return (inputs @ weights["0.weight"].T + weights["0.bias"]).relu() @ weights["3.weight"].T


def test_the_encoding_and_the_predictions_match_an_independent_calculation(shared):
    test = boats(20, seed=1)
    job = table_job(save(shared, as_csv(ROWS)).name, 8, test_path=save(shared, as_csv(test)).name)
    results = shared.train(job)
    names = ["Dinghy", "Schöner", "Sloop"]
    assert preprocessing(results)["class_names"] == names
    assert (
        'from row to row: the column "name"' in shared.cli("events", results.summary["id"]).stdout
    )
    logits = outputs_of(results, encode(test, ROWS))
    labels = torch.tensor([names.index(row[4]) for row in test])
    loss = torch.nn.functional.cross_entropy(logits, labels).item()
    assert results.summary["eval"]["loss"] == pytest.approx(loss, abs=1e-5)
    assert results.summary["eval"]["accuracy"] == 1

    # Without the label, in another order and dialect, and with a category that it has not seen.
    test[0][3] = "concrete"
    moved = [[row[3], row[2], row[1].replace(".", ",")] for row in test]
    new = save(shared, as_csv(moved, ["Hull", "weight", "length"], delimiter=";"))
    rows = predict(shared, results.folder, new)
    found = torch.tensor([[float(row[f"probability_{name}"]) for name in names] for row in rows])
    torch.testing.assert_close(found, outputs_of(results, encode(test, ROWS)).softmax(1))
    assert [row["prediction"] for row in rows] == [names[i] for i in found.argmax(1)]
    assert [row["row"] for row in rows] == [str(i + 1) for i in range(20)]
    lacking = save(shared, as_csv([row[:2] for row in moved], ["hull", "weight"]))
    assert 'no column "length"' in predict(shared, results.folder, lacking, code=2)


@pytest.mark.parametrize("settings", [{}, {"categories": {"hull": []}}], ids=["found", "declared"])
def test_a_category_in_other_letter_case_gets_no_prediction(shared, settings):
    results = shared.train(table_job(save(shared, as_csv(ROWS)).name, **settings))
    new = save(shared, as_csv([["WOOD", 1, 1]], ["hull", "weight", "length"]))
    refusal = predict(shared, results.folder, new, code=2)
    assert 'differs from the model\'s category "wood" only in letter case' in refusal


def changed(change):
    return [[change(i, j, cell) for j, cell in enumerate(row)] for i, row in enumerate(ROWS)]


def german(_, column, cell):
    return f"{int(cell):,}".replace(",", ".") if column == 2 and cell else cell.replace(".", ",")


SAVED = {
    "german": as_csv(changed(german), delimiter=";"),
    "thousands": as_csv(changed(lambda _, j, c: f"{int(c):,}" if j == 2 and c else c)),
    "tabs": as_csv(ROWS, delimiter="\t"),
    "excel": as_csv(ROWS, lineterminator="\r\n", quoting=csv.QUOTE_ALL).encode("utf-8-sig"),
    "utf16": as_csv(ROWS, delimiter="\t").encode("utf-16"),
    "title": "Boats of the club\n\n" + as_csv(ROWS).replace("\n", "\n,,,,\n\n"),
    "missing": as_csv(changed(lambda i, _, cell: cell or ["NA", "?", "n/a", " NaN"][i % 4])),
    "sloppy": as_csv(
        changed(lambda i, _, cell: f" {cell}\u00a0" if i % 2 else cell),
        [f"{name.title()} " for name in HEADER],
    ),
    "reordered": as_csv([[i, *row[::-1]] for i, row in enumerate(ROWS)], ["", *HEADER[::-1]]),
    "unlabelled": as_csv([*ROWS[:5], ["Wreck", "3.0", "1", "wood", " "], *ROWS[5:]]),
}


@pytest.fixture(scope="module")
def clean(shared):
    return shared.train(table_job(save(shared, as_csv(ROWS)).name))


@pytest.mark.parametrize("form", SAVED)
def test_a_table_gives_the_same_model_however_it_was_saved(shared, clean, form):
    assert (
        shared.train(table_job(save(shared, SAVED[form]).name)).model_bytes() == clean.model_bytes()
    )


def with_cell(column, text):
    return as_csv(changed(lambda i, j, cell: text if (i, j) == (4, column) else cell))


@pytest.mark.parametrize(
    ("contents", "settings", "message"),
    [
        (as_csv(ROWS).encode("cp1252"), {}, "line 4: this is neither UTF-8"),
        (with_cell(1, "4.o"), {}, 'line 6: "4.o" in column "length" is not a number'),
        (with_cell(1, "4,25"), {}, 'line 6: "4,25" has a decimal comma, but'),
        (with_cell(2, "1,250"), {"ignore": ["length"]}, 'line 6: "1,250" may have thousands'),
        (with_cell(2, "1e999"), {}, "line 6"),
        (as_csv([*ROWS[:4], ROWS[4][:3], *ROWS]), {}, "line 6: the row has 3 cells"),
        (as_csv(ROWS), {"label": "type"}, 'no column "type". Its header has "name"'),
        (as_csv(ROWS), {"label": "length"}, 'set "loss" to "mse"'),
        (as_csv(ROWS), {"classes": ["Dinghy", "Sloop"]}, 'line 4: the label "Schöner" is not'),
        (as_csv(ROWS), {"categories": {"hull": ["wood"]}}, "line 3"),
        (as_csv(ROWS), {"ignore": [2, 3, 4]}, "make 0 inputs"),
        (as_csv(ROWS, ["a", "a", "b", "c", "kind"]), {}, 'several columns are called "a"'),
        (as_csv(ROWS[::3]), {}, "has 1 classes"),
        (as_csv([]), {}, "no row with a label"),
    ],
    ids=range(14),
)
def test_what_cannot_be_read_safely_is_named(shared, contents, settings, message):
    assert message in failure_of(shared, table_job(save(shared, contents).name, **settings))


def test_declared_classes_and_categories_keep_their_order(shared):
    rows = [[*row[:2], str(2007 + i % 2), *row[3:]] for i, row in enumerate(ROWS)]
    classes = ["Sloop", "Ketch", "Schöner", "Dinghy"]
    declared = {"classes": classes, "categories": {"Weight": [2009, 2008, 2007], "name": []}}
    job = table_job(save(shared, as_csv(rows)).name, features=["weight", "NAME"], **declared)
    saved = preprocessing(shared.train(job))
    assert saved["class_names"] == classes
    assert saved["table"]["columns"][1] == {
        "name": "weight",
        "categories": ["2009", "2008", "2007"],
        "declared": True,
    }
    assert saved["input_shape"] == [93]


def test_a_number_is_predicted_in_its_own_units(shared):
    path = save(shared, as_csv(ROWS))
    results = shared.train(table_job(path.name, 30, label="weight") | {"loss": "mse"})
    assert results.summary["eval"]["accuracy"] is None
    pairs = zip(predict(shared, results.folder, path), ROWS, strict=True)
    errors = [abs(float(found["prediction"]) / float(row[2]) - 1) for found, row in pairs if row[2]]
    assert statistics.median(errors) < 0.05


def test_predictions_hold_no_formula(shared):
    classes = {"Dinghy": '=HYPERLINK("x")', "Sloop": "-1"}
    rows = [[*row[:4], classes[row[4]]] for row in boats(kinds=tuple(classes))]
    path = save(shared, as_csv(rows))
    results = shared.train(table_job(path.name, 10) | {"loss": "bce"})
    assert load_file(results.folder / "model.safetensors")["3.weight"].shape[0] == 1
    found = predict(shared, results.folder, path)
    assert [row["prediction"] for row in found[:2]] == ['\'=HYPERLINK("x")', "-1"]
    assert float(found[1]["probability_-1"]) > 0.9


def sites_job(cluster, tables, **arguments):
    stem = cluster.fresh_path("site").name
    for shard, text in enumerate(tables):
        (cluster.folder / f"{stem}{shard}.csv").write_text(text)
    job = table_job(stem + "{shard}.csv", count=len(tables), **arguments)
    job["data"] |= {"partition": {"local": {}}}
    return job


def test_sites_agree_on_one_encoding_and_are_reported_apart(shared):
    sites = [boats(30, 1, ["Sloop", "Schöner"]), boats(50, 2), boats(20, 3, ["Dinghy"])]
    tables = [
        as_csv(sites[0]),
        as_csv([r[:0:-1] for r in sites[1]], HEADER[:0:-1]),
        as_csv(sites[2]),
    ]
    test = boats(12, seed=4)
    job = sites_job(shared, tables, rounds=20, test_path=save(shared, as_csv(test)).name)
    results = shared.train(job)
    logits = outputs_of(results, encode(test, [row for site in sites for row in site]))
    labels = torch.tensor([["Dinghy", "Schöner", "Sloop"].index(row[4]) for row in test])
    loss = pytest.approx(torch.nn.functional.cross_entropy(logits, labels).item(), abs=1e-5)
    reported = [(site["shard"], site["loss"]) for site in results.summary["eval"]["clients"]]
    assert reported == [(0, loss), (1, loss), (2, loss)]
    assert b"Boat 1-" not in b"".join(
        path.read_bytes() for path in shared.state.glob("regatta.db*")
    )


@pytest.mark.parametrize(
    ("other", "message"),
    [
        (
            as_csv([[r[0], r[1], r[3], r[4]] for r in ROWS], ["name", "length", "hull", "kind"]),
            'no column "weight"',
        ),
        (
            as_csv([[*r[:2], "heavy", *r[3:]] for r in ROWS]),
            '"weight" has text, but the job\'s has numbers',
        ),
    ],
    ids=["lacking", "text"],
)
def test_sites_that_cannot_agree_are_named(shared, other, message):
    reason = failure_of(shared, sites_job(shared, [as_csv(ROWS), other]))
    assert message in reason
    assert "worker w" in reason


def test_launched_ranks_agree_too(cluster):
    job = sites_job(cluster, [as_csv(boats(kinds=["Sloop", "Dinghy"])), as_csv(ROWS)])
    results = Launch(cluster, job | {"strategy": {"ddp": {"epochs": 4}}}, ranks=2).finish()
    assert len(preprocessing(results)["class_names"]) == 3
    assert results.summary["eval"]["accuracy"] > 0.9


@pytest.mark.skipif(not PENGUINS.exists(), reason="the penguins are not here")
def test_penguins_reach_95_percent_pooled_and_at_three_unlike_sites(shared):
    source, out = MNIST.parent.parent / "jobs/penguins_csv.json", shared.fresh_path("out")
    shared.cli("run", source, "--data-dir", MNIST.parent, "--out", out)
    print("pooled:", Results(out).summary["eval"]["accuracy"])
    assert Results(out).summary["eval"]["accuracy"] >= 0.95

    header, *rows = csv.reader(PENGUINS.read_text().splitlines())
    tables = [
        as_csv(rows[0::3], header),
        as_csv([row[::-1] for row in rows[1::3]], header[::-1]),
        as_csv([row for row in rows[2::3] if row[0] != "Chinstrap"], header),
    ]
    score = shared.train(sites_job(shared, tables, rounds=20, label="species")).summary["eval"]
    print("sites:", [site["accuracy"] for site in score["clients"]])
    assert min(site["accuracy"] for site in score["clients"]) >= 0.95


def test_a_row_of_totals_stops_the_job(shared):
    totals = [("", "99", "99", "", "Total")]
    reason = failure_of(shared, table_job(save(shared, as_csv(ROWS + totals)).name, 1))
    assert '"label_map": {"Total": ""} to leave such rows out' in reason


def test_predictions_keep_their_rows_numbers_and_need_no_header(shared):
    rows = [[row[4], *row[1:4]] for row in ROWS]
    path = save(shared, as_csv(rows[1:], rows[0]))
    folder = shared.train(table_job(path.name, 8, label=1, header=False)).folder
    found = predict(shared, folder, save(shared, "4.0,800,wood\n,,\n\n20,4000,steel\n,,\n"))
    assert [row["row"] for row in found] == ["1", "2", "3"]
    assert [row["prediction"] for row in found[::2]] == ["Dinghy", "Schöner"]


def test_validate_prints_the_description_that_the_results_hold(shared, clean):
    job = shared.write(table_job(preprocessing(clean)["path"]))
    described = shared.cli("validate", job, "--data-dir", shared.folder, "--json").stdout
    assert json.loads(described) == preprocessing(clean)
    text = shared.cli("validate", job, "--data-dir", shared.folder).stdout
    assert '"hull": the categories "fibre, glass", "steel", "wood"' in text
    assert "Note: left out, for holding text that mostly differs" in text
    wrong = ["--data-dir", shared.folder, "--set", 'data.csv.ignore=["mast"]']
    assert '"mast" matches nothing' in shared.cli("validate", job, *wrong, code=2).stderr


def test_a_job_from_earlier_weights_reads_its_table_as_that_job_did(shared, clean):
    job = table_job(save(shared, as_csv(boats(40, 5, ["Sloop", "Schöner"]))).name, 1)
    job["model"]["init_from"] = str(clean.folder / "model.safetensors")
    later = shared.train(job | {"optimizer": {"sgd": {"lr": 0}}})
    new = save(shared, as_csv(ROWS))
    assert predict(shared, later.folder, new) == predict(shared, clean.folder, new)
