"""A small table of boats, its ways of being saved, and `worker predict`."""

import csv
import io
import random
import subprocess

from tools.cluster import check_for_crash
from tools.processes import BIN

HEADER = ["name", "length", "weight", "hull", "kind"]
KINDS = {"Dinghy": (4, "wood"), "Sloop": (9, "fibre, glass"), "Schöner": (20, "steel")}


def boats(count=90, seed=0, kinds=tuple(KINDS)):
    """Rows of text. Some cells are missing, and the names identify the rows."""
    chance = random.Random(seed)
    rows = []
    for i in range(count):
        kind = kinds[i % len(kinds)]
        length = KINDS[kind][0] * chance.uniform(0.85, 1.15)
        row = [f"Boat {seed}-{i}", f"{length:.2f}", str(round(200 * length)), KINDS[kind][1], kind]
        if i % 7 == 3:
            row[1 + i % 3] = ""
        rows.append(row)
    return rows


def as_csv(rows, header=HEADER, **dialect):
    text = io.StringIO()
    csv.writer(text, **{"lineterminator": "\n"} | dialect).writerows([header, *rows])
    return text.getvalue()


def table_job(path, rounds=2, count=1, **settings):
    return {
        "seed": 1,
        "model": {"mlp": {"hidden": [16], "dropout": 0}},
        "data": {"csv": {"path": path, "label": "kind"} | settings},
        "optimizer": {"adam": {"lr": 0.01}},
        "batch_size": 16,
        "strategy": {"fedavg": {"rounds": rounds}},
        "workers": {"count": count},
    }


def save(cluster, contents, name="table.csv"):
    path = cluster.fresh_path(name)
    path.write_bytes(contents if isinstance(contents, bytes) else contents.encode())
    return path


def failure_of(cluster, job):
    return cluster.until(cluster.submit(job), lambda status: status["state"] == "failed")["reason"]


def predict(cluster, folder, given, code=0, flags=()):
    """The rows that it writes, or if it is to fail its error."""
    out = cluster.fresh_path("predictions.csv")
    command = [BIN / "worker", "predict", folder, "--input", given, "--out", out, "--threads=1"]
    done = subprocess.run(
        [*command, *flags],
        capture_output=True,
        text=True,
        env=cluster.env,
        timeout=120,
        check=False,
    )
    check_for_crash(done.stderr)
    assert done.returncode == code, done.stderr
    if code:
        assert not out.exists()
        return done.stderr
    with out.open(newline="", encoding="utf-8-sig") as file:
        return list(csv.DictReader(file))
