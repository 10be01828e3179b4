"""A full disk, damaged checkpoints, and what stays bounded."""

import os
import subprocess
from contextlib import ExitStack
from pathlib import Path

import pytest

from tests.cluster.jobs import SAMPLES, endless_job, present, small_job
from tools.disk import SmallDisk
from tools.processes import status_field, until

JOB = small_job(rounds=30, fedavg={"outer_optimizer": {"adam": {}}})


@pytest.fixture
def small_disk(cluster):
    """Puts the state folder on a file system of 16 MiB, and gives a function that fills it."""
    with ExitStack() as stack:
        try:
            disk = stack.enter_context(SmallDisk(cluster.state, 16 << 20))
        except subprocess.CalledProcessError:
            pytest.skip("mounting a small file system needs root")
        yield disk.fill


def fill_until_paused(cluster, job_id, fill):
    return cluster.until(job_id, lambda status: fill() or status["state"] == "paused")


def damage(path):
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)


def checkpoints(cluster, job_id):
    return sorted((cluster.state / "jobs" / job_id).iterdir())


def test_a_full_disk_pauses_the_job_until_there_is_room(cluster, small_disk):
    cluster.start_coordinator()
    cluster.start_workers(2, "--duty-cycle=0.2")
    job_id = cluster.submit(JOB)
    cluster.reach(job_id, 2)
    status = fill_until_paused(cluster, job_id, small_disk)
    assert "disk is full" in status["reason"]
    assert "free space" in status["waiting_for"]
    (cluster.state / "filler").unlink()
    results = cluster.finish(job_id)
    results.check_ledger(SAMPLES)
    assert results.model_bytes() == cluster.train(JOB).model_bytes()


def test_on_a_full_disk_the_coordinator_restarts_and_a_job_can_be_removed(cluster, small_disk):
    coordinator = cluster.start_coordinator()
    cluster.start_workers(2, "--duty-cycle=0.2")
    job_id = cluster.submit(endless_job())
    cluster.reach(job_id, 2)
    paused = fill_until_paused(cluster, job_id, small_disk)
    coordinator.kill()
    small_disk()
    coordinator.start()
    assert fill_until_paused(cluster, job_id, small_disk)["round"] >= paused["round"]
    cluster.cli("cancel", job_id)
    cluster.cli("delete", job_id)
    assert list((cluster.state / "jobs").iterdir()) == []


@pytest.mark.parametrize("harm", ["bit", "truncated", "removed", "all"])
def test_a_damaged_checkpoint_falls_back_loudly(cluster, harm):
    coordinator = cluster.start_coordinator()
    cluster.start_workers(2, "--duty-cycle=0.2")
    job_id = cluster.submit(JOB)
    cluster.reach(job_id, 5)
    cluster.cli("pause", job_id)
    coordinator.restart()
    lost = cluster.status(job_id)["round"]
    latest = checkpoints(cluster, job_id)[-1]
    if harm == "truncated":
        os.truncate(latest, 100)
    elif harm == "removed":
        latest.unlink()
    else:
        for path in checkpoints(cluster, job_id) if harm == "all" else [latest]:
            damage(path)
    cluster.cli("resume", job_id)
    results = cluster.finish(job_id)
    texts = [event["text"] for event in cluster.events(job_id, "rolled_back")]
    assert texts[0].startswith(f"round {lost} is lost")
    assert texts[-1].endswith("the start." if harm == "all" else f"round {lost - 1}.")
    assert f"WARNING job {job_id}: round {lost} is lost" in coordinator.output()
    results.check_ledger(SAMPLES)
    assert results.model_bytes() == cluster.train(JOB).model_bytes()


def test_damage_is_found_while_the_job_runs_and_when_it_is_downloaded(cluster):
    cluster.start_coordinator()
    workers = cluster.start_workers(2, "--duty-cycle=0.2")
    job_id = cluster.submit(JOB | {"workers": {"count": 2, "min": 2}})
    cluster.reach(job_id, 3)
    for worker in workers:
        worker.kill()
    cluster.until(job_id, lambda status: not present(status))
    damage(checkpoints(cluster, job_id)[-1])
    for worker in workers:
        worker.start()
    assert cluster.finish(job_id).model_bytes() == cluster.train(JOB).model_bytes()
    assert len(cluster.events(job_id, "rolled_back")) == 1

    damage(checkpoints(cluster, job_id)[-1])
    out = cluster.folder / "fallback"
    assert "round 30 is lost" in cluster.cli("download", job_id, "--out", out, code=1).stderr
    assert not out.exists()
    assert cluster.download(job_id, "--round=29").summary["round"] == 29


@pytest.mark.trainer_only
def test_a_thousand_rounds_with_workers_coming_and_going_stay_flat(cluster):
    coordinator = cluster.start_coordinator()
    [steady] = cluster.start_workers(1)
    job = endless_job(timeouts={"join": "0s"})
    job["data"]["limit"] = 40
    job_id = cluster.submit(job)

    def footprint(visitors):
        for number in visitors:
            visitor = cluster.start_worker(f"visitor{number}")
            status = cluster.until(job_id, lambda status: len(present(status)) == 2)
            cluster.reach(job_id, status["round"] + 50)
            visitor.kill()
            cluster.until(job_id, lambda status: len(present(status)) == 1)
        # Timelines are sampled, and so lag the status.
        until(lambda: "visitor" not in cluster.scrape("coordinator"), "the visitors' series to go")
        pids = [coordinator.pid, steady.pid, steady.trainer()]
        return {
            "memory": [status_field(pid, "VmRSS") // 1024 for pid in pids],
            "threads": [status_field(pid, "Threads") for pid in pids],
            "descriptors": [len(list(Path(f"/proc/{pid}/fd").iterdir())) for pid in pids],
            "files": [len(list(cluster.state.glob("*/**/*")))],
            "series": [len(cluster.scrape("coordinator").splitlines())],
        }

    early = footprint(range(4))
    late = footprint(range(4, 24))
    status = cluster.status(job_id)
    assert status["round"] > 1000
    assert len(status["workers"]) < 24
    for name in early:
        for before, after in zip(early[name], late[name], strict=True):
            assert after <= before + 8, (name, early, late)
