"""The client commands, against one long-running cluster."""

import json
import subprocess

import pytest

from tests.cluster.jobs import SAMPLES, endless_job, long_round_job, make_images, phases, small_job
from tools.cluster import Results
from tools.processes import BIN, until


def test_submit_prints_only_the_id_and_the_other_commands_take_it(shared):
    name = "<b>'; DROP TABLE jobs; -- ../é"
    done = shared.cli("submit", shared.write(small_job(name=name)), "--wait")
    [job_id] = done.stdout.splitlines()
    assert job_id.startswith("b-drop-table-jobs-")
    assert "round 3 of 3" in done.stderr

    status = json.loads(shared.cli("wait", job_id, "--json").stdout)
    assert (status["name"], status["state"], status["samples"]) == (name, "succeeded", 3 * SAMPLES)
    assert shared.download(job_id).summary == status == shared.status(job_id)
    assert json.loads(shared.cli("watch", job_id, "--json").stdout.splitlines()[-1]) == status
    for command in ("status", "watch", "wait", "events", "logs"):
        assert "succeeded" in shared.cli(command, job_id).stdout
    assert job_id in shared.cli("list").stdout
    assert job_id in [job["id"] for job in json.loads(shared.cli("list", "--json").stdout)["jobs"]]
    about_w1 = shared.cli("logs", job_id, "--worker=w1", "--follow", "--json").stdout.splitlines()
    assert {json.loads(line)["worker"] for line in about_w1} == {"w1"}
    assert "its state is succeeded" in shared.cli("cancel", job_id, code=1).stderr

    shared.cli("delete", job_id)
    assert not (shared.state / "jobs" / job_id).exists()
    assert "there is no job" in shared.cli("status", job_id, code=1).stderr


def test_workers_report_their_device_and_end_their_trainer_with_the_job(shared):
    shared.train(small_job(count=3))
    workers = shared.workers()
    assert list(workers) == ["w0", "w1", "w2"]
    assert workers["w0"]["device"]["kind"] == "cpu"
    assert workers["w0"]["device"]["memory_bytes"] > 2**28
    assert workers["w0"]["device"]["name"] in shared.cli("workers").stdout
    until(lambda: not any(shared.processes[name].trainer() for name in workers), "trainers to end")


def test_pause_cancel_and_resume_change_no_byte(shared):
    job = small_job(rounds=150, checkpoint={"every_rounds": 7})
    job_id = shared.submit(job)
    for command, state in (("pause", "paused"), ("cancel", "cancelled")):
        shared.reach(job_id, shared.status(job_id)["round"] + 2)
        assert "Cancel it first" in shared.cli("delete", job_id, code=1).stderr
        shared.cli(command, job_id)
        status = shared.status(job_id)
        assert (status["state"], status["reason"]) == (state, f"a user {state} it")
        assert {worker["state"] for worker in shared.workers().values()} == {"idle"}
        shared.cli("resume", job_id)
    results = shared.finish(job_id)
    results.check_ledger(SAMPLES)
    assert results.model_bytes() == shared.train(job).model_bytes()


def test_cancel_ends_a_long_round_and_wait_then_fails(shared):
    job_id = shared.submit(long_round_job())
    shared.until(job_id, lambda status: phases(status) == ["training"] * 2)
    shared.cli("cancel", job_id)
    assert "a user cancelled it" in shared.cli("wait", job_id, code=1).stderr
    assert shared.train(small_job(count=3)).summary["round"] == 3


def test_the_last_checkpoints_and_the_best_are_kept_and_can_be_downloaded(shared):
    # It overfits 30 samples, so an early round is the best.
    job = small_job(rounds=40, optimizer={"adam": {"lr": 0.03}}, checkpoint={"keep": 2})
    job["data"]["limit"] = 30
    job_id = shared.submit(job)
    last = shared.finish(job_id)
    best = min(last.rounds, key=lambda line: line["eval"]["loss"])
    assert best["round"] < 39
    kept = [f"round-{n:06}.safetensors" for n in (best["round"], 39, 40)]
    assert sorted(path.name for path in (shared.state / "jobs" / job_id).iterdir()) == kept

    chosen = shared.download(job_id, "--best")
    assert chosen.summary["eval"] == best["eval"]
    assert chosen.rounds == last.rounds[: best["round"]]
    job["strategy"]["fedavg"]["rounds"] = 39
    assert shared.download(job_id, "--round=39").model_bytes() == shared.train(job).model_bytes()
    refused = shared.cli("download", job_id, "--round=0", "--out", last.folder, code=1)
    assert f"These are: 40, 39, {best['round']}." in refused.stderr
    assert len(list(last.folder.iterdir())) == 8
    assert Results(last.folder / "best").model_bytes() == chosen.model_bytes()


def test_schedules_of_checkpoints_and_evaluations(shared):
    job = endless_job(
        checkpoint={"interval": "1h"}, evaluation={"every_rounds": 4, "max_batches": 3}
    )
    job_id = shared.submit(job)
    status = shared.reach(job_id, 10)
    shared.cli("cancel", job_id)
    assert status["checkpoint_round"] == 0
    assert status["eval"]["round"] % 4 == 0
    assert status["eval"]["samples"] == 60


def test_a_daemon_refuses_paths_outside_its_data_folder(shared, tmp_path):
    outside = make_images(tmp_path / "outside", 20)
    (shared.folder / "link").symlink_to(outside)
    for path in (str(outside), "../outside", "link"):
        job_id = shared.submit(small_job(data={"idx": {"path": path}}))
        assert "outside the data folder" in shared.cli("wait", job_id, code=1).stderr


def test_grpcurl_submits_the_job_file_as_it_is_and_a_repeat_gets_the_same_job(shared):
    def submit(job):
        request = json.dumps({"job": job, "request_id": "once"})
        method = "regatta.v1.CoordinatorService/SubmitJob"
        command = ["grpcurl", "-plaintext", "-d", request, shared.address, method]
        return subprocess.run(command, capture_output=True, text=True, timeout=30, check=False)

    assert "batch_size: must be at least 1" in submit(small_job(batch_size=0)).stderr
    first, second = (json.loads(submit(small_job()).stdout)["job_id"] for _ in range(2))
    assert first == second
    assert shared.finish(first).summary["round"] == 3


@pytest.mark.parametrize("name", ["coordinator", "lighthouse", "worker"])
def test_no_library_is_torn_down_under_grpcs_threads(name):
    done = subprocess.run(
        [BIN / name, "--version"],
        env={"LD_DEBUG": "files"},
        capture_output=True,
        text=True,
        check=True,
    )
    assert done.stdout.startswith(name)
    assert "calling init:" in done.stderr
    assert "calling fini:" not in done.stderr
