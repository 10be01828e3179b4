"""`coordinator run`."""

import json
import os
import re
import signal

import pytest
from safetensors.torch import save_file

from tests.cluster.jobs import CLASSES, SAMPLES, SIDE, endless_job, make_images, small_job
from tools.cluster import Results
from tools.processes import BIN, ROOT, children_of, is_running, until
from tools.reference import Mlp


def idx_job(**fields):
    return small_job(data={"idx": {"path": "images"}}, **fields)


def test_it_trains_and_writes_every_result(cluster):
    out = cluster.folder / "out"
    job = cluster.write(small_job())
    done = cluster.cli("run", job, "--out", out, "--workers=3", "--set=strategy.fedavg.rounds=4")
    results = Results(out)
    assert f"Accuracy: {100 * results.summary['eval']['accuracy']:.2f}%" in done.stdout
    assert str(out / "model.pt") in done.stdout
    assert "round 4 of 4" in done.stderr
    assert sorted(path.name for path in out.iterdir()) == [
        "job.json", "metrics.jsonl", "model.pt", "model.safetensors", "preprocess.json",
        "regatta.json", "summary.json",
    ]  # fmt: skip
    results.check_ledger(SAMPLES)
    assert results.summary["eval"]["accuracy"] > 0.8
    assert results.summary.keys() >= {
        "id", "state", "reason", "waiting_for", "round", "checkpoint_round", "last_commit_time",
        "samples", "train_seconds", "eval", "workers",
    }  # fmt: skip
    assert sorted(worker["samples"] for worker in results.summary["workers"]) == [2132, 2132, 2136]
    assert results.summary["workers"][0].keys() >= {
        "id", "device", "phase", "samples", "samples_per_second", "idle_seconds", "last_error",
    }  # fmt: skip

    # The resolved job is a job file for the same model.
    cluster.cli("run", out / "job.json", "--out", cluster.folder / "again")
    assert Results(cluster.folder / "again").model_bytes() == results.model_bytes()


def test_without_out_it_never_overwrites_a_model(cluster, monkeypatch):
    monkeypatch.chdir(cluster.folder)
    job = cluster.write(small_job(rounds=1, count=1, name="../My Job"))
    for folder in ("runs/my-job", "runs/my-job-2"):
        assert f"{folder}/model.pt" in cluster.cli("run", job).stdout


def test_it_does_not_write_over_the_users_own_files(cluster):
    job = cluster.write(small_job()).rename(cluster.folder / "job.json")
    assert "would replace" in cluster.cli("run", job, "--out", cluster.folder, code=2).stderr
    assert json.loads(job.read_text()) == small_job()


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_it_leaves_no_process_behind(cluster, number):
    job = cluster.write(endless_job())
    run = cluster.start("run", BIN / "coordinator", "run", job, "--out", cluster.folder / "out")
    run.expect("round 2 of")
    workers = children_of(run.pid)
    family = workers + [trainer for worker in workers for trainer in children_of(worker)]
    assert len(family) == 4
    run.signal(number)
    assert run.wait() == (-number if number == signal.SIGKILL else 128 + number)
    until(lambda: not any(map(is_running, family)), "the workers to end", 5)


def test_it_survives_a_killed_worker_and_goes_on_after_its_own_death(cluster):
    job = cluster.write(small_job(rounds=60, minimum=2))
    cluster.cli("run", job, "--out", cluster.folder / "calm")
    out = cluster.folder / "out"
    cluster.env["REGATTA_DUTY_CYCLE"] = "0.2"
    run = cluster.start("run", BIN / "coordinator", "run", job, "--out", out)
    run.expect("round 3 of")
    os.kill(children_of(run.pid)[0], signal.SIGKILL)
    run.expect(r"(?s)left.*joined.*committed")
    run.kill()
    assert "Going on from round" in cluster.cli("run", job, "--out", out).stderr
    assert Results(out).model_bytes() == Results(cluster.folder / "calm").model_bytes()


@pytest.mark.parametrize("harm", ["missing", "truncated"])
def test_bad_data_fails_the_job_naming_the_file_and_the_worker(cluster, harm):
    victim = make_images(cluster.folder / "images", 50) / "train-images-idx3-ubyte"
    if harm == "missing":
        victim.unlink()
    else:
        os.truncate(victim, 1000)
    out = cluster.folder / "out"
    last_line = cluster.cli(
        "run", cluster.write(idx_job()), "--out", out, code=1
    ).stderr.splitlines()[-1]
    assert str(victim) in last_line
    assert "worker worker-" in last_line
    assert json.loads((out / "summary.json").read_text())["state"] == "failed"


@pytest.mark.parametrize(
    ("change", "code", "message"),
    [
        (lambda state: state.pop("3.bias"), 1, 'lacks the tensor "3.bias"'),
        (lambda state: state.update(extra=state["0.bias"] + 1), 1, '"extra" is not part'),
        (
            lambda state: state.update({"0.bias": state["0.bias"][:5]}),
            1,
            "[5], but the model's has [128]",
        ),
        (lambda state: state["0.bias"].fill_(float("nan")), 2, '"0.bias" holds NaN'),
    ],
)
def test_init_from_is_strict(cluster, change, code, message):
    make_images(cluster.folder / "images", 50)
    state = Mlp(SIDE, CLASSES).state_dict()
    change(state)
    save_file(state, cluster.folder / "init.safetensors")
    job = cluster.write(idx_job(count=1, model={"mlp": {}, "init_from": "init.safetensors"}))
    assert message in cluster.cli("run", job, "--out", cluster.folder / "out", code=code).stderr


@pytest.mark.parametrize("command", ["run", "submit", "validate"])
def test_a_bad_job_file_exits_2_before_anything_starts(cluster, command, monkeypatch):
    monkeypatch.chdir(cluster.folder)
    job = cluster.write(small_job(optimizer={"adam": {"learning_rate": 1}}))
    done = cluster.cli(command, job, code=2)
    assert 'optimizer.adam.learning_rate: unknown key. Did you mean "lr"?' in done.stderr
    assert done.stdout == ""
    assert list(cluster.folder.iterdir()) == [job]


@pytest.mark.parametrize("path", sorted((ROOT / "examples").glob("*.json")), ids=lambda p: p.name)
def test_the_examples_are_valid(cluster, path):
    assert json.loads(cluster.cli("validate", path).stdout)["name"]


def test_the_jobs_in_the_guide_to_moving_are_valid(cluster):
    jobs = re.findall(r"```json\n(.*?)```", (ROOT / "docs/moving.md").read_text(), re.S)
    assert jobs
    (cluster.folder / "pyproject.toml").write_bytes(
        (ROOT / "examples/flower/pyproject.toml").read_bytes()
    )
    for job in jobs:
        cluster.cli("validate", cluster.write(json.loads(job)))
