"""Logs and TensorBoard files."""

import json
import os
import re

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from tests.cluster.jobs import endless_job, small_job
from tools.processes import BIN, until


def test_logs_name_the_job_worker_and_round_and_can_be_followed_for_one_worker(cluster):
    json_logs = "--log-format=json"
    serve = ["serve", f"--listen={cluster.address}", f"--state-dir={cluster.state}", json_logs]
    coordinator = cluster.start("coordinator", BIN / "coordinator", *serve)
    workers = cluster.start_workers(2, json_logs)
    job_id = cluster.submit(endless_job())
    follow = ["logs", job_id, "--worker=w1", "--follow", "--json"]
    follower = cluster.start("follower", BIN / "coordinator", *follow)
    follower.expect("joined")
    cluster.reach(job_id, 2)

    def fail_a_task():
        # A trainer that dies between two tasks fails neither.
        os.kill(until(workers[1].trainer, "a trainer"), 9)
        cluster.reach(job_id, cluster.status(job_id)["round"] + 2)
        return cluster.events(job_id, "task_failed")

    until(fail_a_task, "a failure")
    follower.expect("task_failed")
    cluster.cli("cancel", job_id)
    assert follower.wait() == 0
    followed = [json.loads(line) for line in follower.output().splitlines()]
    assert {entry["worker"] for entry in followed} == {"w1"}
    assert next(e for e in followed if e["kind"] == "task_failed")["round"] >= 2
    for process in (coordinator, workers[1]):
        lines = [json.loads(line) for line in process.output().splitlines()]
        failure = next(line for line in lines if "signal 9" in line["message"])
        assert (failure["level"], failure["job"], failure["worker"]) == ("warning", job_id, "w1")
        assert failure["round"] >= 2 and re.fullmatch(r"[\d-]+T[\d:.]+Z", failure["time"])
    assert "nothing of a worker" in cluster.cli("logs", job_id, "--worker=w9").stderr


def test_tensorboard_reads_the_results(cluster):
    out = cluster.folder / "out"
    job = small_job(strategy={"personalized": {"rounds": 3, "trust": {"uniform": {}}}})
    cluster.cli("run", cluster.write(job), "--out", out)
    for _ in range(2):
        cluster.cli("tensorboard", out)
    rounds = [json.loads(line) for line in (out / "metrics.jsonl").read_text().splitlines()]
    board = EventAccumulator(str(out)).Reload()
    for tag, value_of in {
        "train/loss": lambda line: line["train_loss"],
        "eval/accuracy": lambda line: line["eval"]["accuracy"],
        "client_1/loss": lambda line: line["eval"]["clients"][1]["loss"],
    }.items():
        assert [event.step for event in board.Scalars(tag)] == [1, 2, 3]
        assert [e.value for e in board.Scalars(tag)] == pytest.approx(list(map(value_of, rounds)))
    (out / "metrics.jsonl").write_text('{"round": 1')
    assert "line 1 is not" in cluster.cli("tensorboard", out, code=2).stderr
