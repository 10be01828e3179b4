"""What release 77ece5b stored of jobs on files goes on by the rules that it began with. The
fixture's `-finished` models are what that release gave for the whole jobs."""

import csv
import json
import shutil
import subprocess

import pytest
import torch
from safetensors.torch import load_file

from tests.cluster.tables import predict
from tools.processes import BIN, ROOT

pytestmark = pytest.mark.trainer_only


@pytest.fixture
def stored(tmp_path):
    return shutil.copytree(ROOT / "tests/fixtures/data-v1", tmp_path / "stored")


def launch(cluster, stored, name, *flags):
    command = [BIN / "worker", "launch", stored / f"{name}.json", "--threads=1", *flags]
    return subprocess.run(
        [*command, "--out", stored / f"{name}-stopped"],
        capture_output=True, text=True, env=cluster.env, timeout=120, check=False,
    )  # fmt: skip


@pytest.mark.parametrize("name", ["table", "arrays", "images"])
def test_a_launch_keeps_its_split_and_its_encoding(cluster, stored, name):
    done = launch(cluster, stored, name)
    assert "Going on from round 1." in done.stderr, done.stderr
    models = [
        load_file(stored / f"{name}-{end}/model.safetensors") for end in ("stopped", "finished")
    ]
    torch.testing.assert_close(*models)


def test_a_launch_still_notices_that_its_data_has_changed(cluster, stored):
    table = stored / "table.csv"
    table.write_text(table.read_text().replace("Steel", "Wood", 1))
    assert "its data differs" in launch(cluster, stored, "table").stderr


def test_results_predict_as_they_did_and_can_be_trained_further(cluster, stored):
    with (stored / "predictions.csv").open() as file:
        wanted = list(csv.DictReader(file))
    found = predict(cluster, stored / "table-finished", stored / "table.csv")
    assert [float(row["probability_Yawl"]) for row in found] == pytest.approx(
        [float(row["probability_Yawl"]) for row in wanted], abs=1e-6
    )
    job = json.loads((stored / "images.json").read_text())
    job["model"]["init_from"] = "images-finished/model.safetensors"
    (stored / "more.json").write_text(json.dumps(job))
    assert "it held out other samples" in launch(cluster, stored, "more").stderr
    assert launch(cluster, stored, "more", "--set=evaluation.holdout=0").returncode == 0
