"""Seeded tables and job files, as pandas, Excel, Windows and hands write them. Each gives pandas's
values, or is refused."""

import csv
import io
import json
import random
from collections import Counter

import numpy as np
import pandas as pd
import pytest

from tests.data.probe import NO_HOLDOUT, Refused, names_of, read, read_job

WORDS = ["oak", "Elm", "red pine", "é", "a,b", 'say "x"', "7b", "two\nlines", "a;b", "#3", "木"]
CLASSES = [["no", "yes"], ["-1", "1"], ["<=50K", ">50K"], ["+", "0", "-"], ["2", "10", "33"]]


def column_of(chance, rows):
    kind = chance.choice(["real", "whole", "large", "tiny", "words", "flags", "constant"])
    words = chance.sample(WORDS, chance.randint(2, 4))
    make = {
        "real": lambda: round(chance.gauss(0, 50), chance.randint(1, 2)),
        "whole": lambda: chance.randint(-5, 900),
        "large": lambda: chance.randint(10**3, 10**8),
        "tiny": lambda: chance.random() * 1e-9,
        "words": lambda: chance.choice(words),
        "flags": lambda: chance.choice(["on", "off"]),
        "constant": lambda: 2.5,
    }[kind]
    gaps = chance.choice([0, 0, 0.2])
    return [None if chance.random() < gaps else make() for _ in range(rows)]


def frame_of(chance):
    rows = chance.randint(30, 60)
    names = chance.sample(["a", "b c", "größe", "d (m)", "e", "2019", "f,g"], chance.randint(1, 5))
    classes = chance.choice(CLASSES)
    columns = {name: column_of(chance, rows) for name in names}
    columns["kind"] = [classes[i % len(classes)] for i in range(rows)]
    order = chance.sample(list(columns), len(columns))
    return pd.DataFrame(columns)[order]


def as_pandas(frame, chance):
    options = {
        "index": chance.random() < 0.5,
        "sep": chance.choice(",;\t|"),
        "na_rep": chance.choice(["", "NA", "NaN", "null"]),
        "quoting": chance.choice([csv.QUOTE_MINIMAL, csv.QUOTE_ALL, csv.QUOTE_NONNUMERIC]),
    }
    return frame.to_csv(**options).encode()


def written(frame, cell_of, header=str, **dialect):
    text = io.StringIO()
    rows = [[cell_of(cell) for cell in row] for row in frame.itertuples(index=False)]
    csv.writer(text, **dialect).writerows([[header(name) for name in frame], *rows])
    return text.getvalue()


def as_excel(frame, chance):
    german = chance.random() < 0.5
    number = chance.choice(["{:.15G}", "{:,.15G}"])

    def cell_of(cell):
        if isinstance(cell, str) or pd.isna(cell):
            return cell if isinstance(cell, str) else chance.choice(["", "#N/A"])
        text = number.format(cell)
        return text.translate(str.maketrans(",.", ".,")) if german else text

    encoding = chance.choice(["utf-8-sig", "utf-8-sig", "utf-16", "cp1252"])
    mark = "\t" if encoding == "utf-16" else ";" if german else ","
    text = written(frame, cell_of, delimiter=mark, lineterminator="\r\n")
    top = chance.choice(["", "", f"sep={mark}\r\n", f"Survey{mark * (frame.shape[1] - 1)}\r\n"])
    text = top + text + f"{mark * (frame.shape[1] - 1)}\r\n" * chance.randint(0, 3)
    try:
        return text.encode(encoding)
    except UnicodeEncodeError:
        return text.encode("utf-8-sig")


def by_hand(frame, chance):
    def cell_of(cell):
        text = chance.choice(["", "?", "n/a"]) if pd.isna(cell) else str(cell)
        return chance.choice(["", " "]) + text + chance.choice(["", " ", "\u00a0"])

    ending = chance.choice(["\n", "\n\n", "\r\n", ",\n"])
    text = written(frame, cell_of, lambda name: f" {name.title()}", lineterminator=ending)
    return text.rstrip("\r\n").encode(chance.choice(["utf-8", "utf-8", "utf-8", "utf-16-le"]))


def inputs_of(frame):
    """Standardised numbers and one-hot words, in the order of the columns' names."""
    parts = []
    for name in sorted(frame.columns.drop("kind"), key=str.casefold):
        column = frame[name]
        if pd.api.types.is_numeric_dtype(column):
            parts.append(((column - column.mean()) / (column.std(ddof=0) or 1)).fillna(0))
        else:
            parts.append(pd.get_dummies(column))
    return pd.concat(parts, axis=1).to_numpy(dtype=float)


@pytest.mark.parametrize("save", [as_pandas, as_excel, by_hand])
def test_a_table_gives_the_values_of_pandas_or_is_refused(tmp_path, save):
    outcomes = Counter()
    for seed in range(120):
        chance = random.Random(seed)
        frame = frame_of(chance)
        oracle = pd.read_csv(io.StringIO(frame.to_csv(index=False)), dtype={"kind": str})
        (tmp_path / "t.csv").write_bytes(save(frame, chance))
        try:
            found = read(tmp_path, csv={"path": "t.csv", "label": "kind"}, job=NO_HOLDOUT)
        except Refused as error:
            causes = [
                cause for cause in ("neither UTF-8", "data.csv.decimal") if cause in str(error)
            ]
            assert causes, f"seed {seed}: {error}"
            outcomes[causes[0]] += 1
            continue
        np.testing.assert_allclose(
            found.train.inputs, inputs_of(oracle), atol=1e-5, err_msg=str(seed)
        )
        assert names_of(found) == list(oracle["kind"]), seed
        outcomes["equal"] += 1
    assert outcomes["equal"] >= (120 if save is as_pandas else 80), outcomes


@pytest.mark.parametrize("save", [as_pandas, as_excel, by_hand])
def test_the_same_rows_are_held_out_however_a_table_was_saved(tmp_path, save):
    compared = 0
    for seed in range(30):
        chance = random.Random(seed)
        frame = frame_of(chance).map(
            lambda cell: round(cell, 12) if isinstance(cell, float) else cell
        )
        (tmp_path / "clean.csv").write_text(frame.to_csv(index=False))
        (tmp_path / "t.csv").write_bytes(save(frame, chance))
        clean = read(tmp_path, csv={"path": "clean.csv", "label": "kind"})
        try:
            found = read(tmp_path, csv={"path": "t.csv", "label": "kind"})
        except Refused:
            continue
        np.testing.assert_array_equal(found.test.inputs, clean.test.inputs, str(seed))
        compared += 1
    assert compared >= 18


def test_a_job_file_gives_the_same_data_or_is_refused(tmp_path):
    (tmp_path / "größe.csv").write_text("a,b,c\n" + "1,2,p\n2,5,q\n" * 4)
    outcomes = Counter()
    for seed in range(80):
        chance = random.Random(seed)
        source = {"path": "größe.csv", "label": chance.choice([3, "3", "C"]), "features": [2]}
        job = {"model": {"mlp": {}}, "data": {"csv": source}, "strategy": {"single": {}}}
        text = json.dumps(
            job | NO_HOLDOUT,
            indent=chance.choice([None, 2, "\t"]),
            ensure_ascii=chance.random() < 0.3,
        )
        text = (
            chance.choice(["", "// mine\n", "\n"]) + text + chance.choice(["", "\n", " /* end */"])
        )
        text = text.replace("\n", chance.choice(["\n", "\r\n", "\r"]))
        encoding = chance.choice(
            ["utf-8", "utf-8-sig", "utf-16", "utf-32", "utf-16-le", "utf-16-be", "cp1252"]
        )
        readable = encoding[-3:] not in ("-le", "-be") and (encoding != "cp1252" or text.isascii())
        outcomes[readable] += 1
        if readable:
            found = read_job(tmp_path, text.encode(encoding))
            assert found.train.inputs.tolist() == [[-1], [1]] * 4, seed
        else:
            with pytest.raises(Refused, match="Save the file as UTF-8"):
                read_job(tmp_path, text.encode(encoding))
    assert min(outcomes[True], outcomes[False]) > 20
