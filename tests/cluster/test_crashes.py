"""Killed and frozen processes."""

import contextlib
import fcntl
import os
import re
import signal
import time

import pytest

from tests.cluster.jobs import (
    LONG_ROUND_PACE,
    SAMPLES,
    endless_job,
    long_round_job,
    phases,
    present,
    small_job,
)
from tools.cluster import Cluster
from tools.processes import BIN, is_running, until

TIMEOUT = "--heartbeat-timeout=2s"
SLOW = "--duty-cycle=0.1"
# It has dropout, an inner optimiser and an outer one: all that a fault could disturb.
JOB = small_job(rounds=25, minimum=2, fedavg={"outer_optimizer": {"sgd": {"momentum": 0.5}}})
LONG_ROUND = long_round_job(steps=8000, minimum=2)
SINGLE = small_job(count=1, strategy={"single": {"steps": 1500}})


@pytest.fixture(scope="module")
def undisturbed(tmp_path_factory):
    with Cluster(tmp_path_factory.mktemp("calm")) as calm:
        calm.start_coordinator()
        calm.start_workers(2)
        results = [calm.train(job) for job in (JOB, LONG_ROUND, SINGLE)]
    return lambda job: results[[JOB, LONG_ROUND, SINGLE].index(job)]


def assert_same(results, expected):
    assert results.model_bytes() == expected.model_bytes()
    for field in ("round", "samples", "train_loss", "eval"):
        assert [line[field] for line in results.rounds] == [line[field] for line in expected.rounds]


@pytest.mark.parametrize("standalone", [False, True])
def test_a_killed_coordinator_goes_on_with_the_same_trainers(cluster, undisturbed, standalone):
    if standalone:
        cluster.start_lighthouse()
    coordinator = cluster.start_coordinator()
    workers = cluster.start_workers(2, SLOW)
    job_id = cluster.submit(JOB)
    waiter = cluster.start("wait", BIN / "coordinator", "wait", job_id)
    before = cluster.reach(job_id, 3)
    trainers = [worker.trainer() for worker in workers]
    coordinator.restart()
    after = cluster.status(job_id)
    assert after["round"] >= before["round"]
    assert after["generation"] > before["generation"]
    cluster.reach(job_id, after["round"] + 1)
    assert [worker.trainer() for worker in workers] == trainers
    assert waiter.wait() == 0
    assert_same(cluster.download(job_id), undisturbed(JOB))


def test_an_acknowledged_job_and_its_optimiser_survive(cluster, undisturbed):
    coordinator = cluster.start_coordinator()
    job_id = cluster.submit(SINGLE)
    coordinator.restart()
    [worker] = cluster.start_workers(1, SLOW)
    assert cluster.reach(job_id, 1)["round"] % 80 == 0
    coordinator.restart()
    worker.restart()
    assert_same(cluster.finish(job_id), undisturbed(SINGLE))


def test_training_goes_on_without_the_lighthouse_and_a_new_one_raises_the_generation(
    cluster, undisturbed
):
    lighthouse = cluster.start_lighthouse(TIMEOUT)
    cluster.start_coordinator()
    cluster.start_workers(2, "--duty-cycle=0.05")
    job_id = cluster.submit(JOB)
    before = cluster.reach(job_id, 1)
    lighthouse.kill()
    cluster.reach(job_id, before["round"] + 2)
    lighthouse.start()
    cluster.until(job_id, lambda status: status["generation"] > before["generation"])
    assert_same(cluster.finish(job_id), undisturbed(JOB))


@pytest.mark.parametrize("server", ["coordinator", "lighthouse"])
def test_a_server_that_was_frozen_blames_nobody(cluster, server):
    if server == "lighthouse":
        cluster.start_lighthouse(TIMEOUT)
    cluster.start_coordinator(*([TIMEOUT] if server == "coordinator" else []))
    cluster.start_workers(2, SLOW)
    job_id = cluster.submit(endless_job())
    cluster.reach(job_id, 1)
    cluster.processes[server].freeze()
    time.sleep(3)
    cluster.processes[server].thaw()
    cluster.reach(job_id, cluster.status(job_id)["round"] + 5)
    assert not cluster.events(job_id, "left")


def test_a_killed_worker_is_noticed_from_its_connection_and_its_shard_is_trained_by_the_last_one(
    cluster,
):
    cluster.start_coordinator("--heartbeat-timeout=1h")
    victim, _ = cluster.start_workers(2, SLOW)
    job = small_job(rounds=20)
    job_id = cluster.submit(job)
    cluster.reach(job_id, 1)
    trainer = victim.trainer()
    victim.kill()
    until(lambda: not is_running(trainer), "the trainer to die with its daemon")
    results = cluster.finish(job_id)
    results.check_ledger(SAMPLES)
    assert [update["worker"] for update in results.rounds[-1]["updates"]] == ["w1", "w1"]
    assert results.rounds[-1]["train_loss"] < results.rounds[2]["train_loss"]


@pytest.mark.parametrize("partition", ["strided", "balanced"])
def test_below_min_the_job_waits_and_says_so_and_a_restarted_worker_gets_work(cluster, partition):
    cluster.start_coordinator()
    victim, _ = cluster.start_workers(2, SLOW)
    job_id = cluster.submit(small_job(rounds=15, minimum=2, partition=partition))
    cluster.reach(job_id, 1)
    victim.kill()
    status = cluster.until(job_id, lambda status: "1 more worker" in status["waiting_for"])
    assert status["state"] == "running"
    victim.start()
    results = cluster.finish(job_id)
    results.check_ledger(SAMPLES)
    assert {update["worker"] for update in results.rounds[status["round"] + 1]["updates"]} == {
        "w0",
        "w1",
    }


def test_a_frozen_worker_is_dropped_and_rejoins(cluster, undisturbed):
    cluster.start_coordinator(TIMEOUT)
    victim, _ = cluster.start_workers(2, SLOW)
    job_id = cluster.submit(JOB)
    cluster.reach(job_id, 2)
    victim.freeze()
    cluster.until(job_id, lambda status: present(status) == {"w1"})
    victim.thaw()
    assert_same(cluster.finish(job_id), undisturbed(JOB))


@pytest.mark.parametrize(
    ("number", "error"), [(signal.SIGKILL, "killed by signal 9"), (signal.SIGSTOP, "frozen for 2s")]
)
def test_a_dead_or_frozen_trainer_is_replaced(cluster, undisturbed, number, error):
    cluster.start_coordinator(TIMEOUT)
    worker, _ = cluster.start_workers(2, LONG_ROUND_PACE)
    job_id = cluster.submit(LONG_ROUND)
    until((cluster.folder / "xdg/regatta/worker/w0.snapshot").exists, "a snapshot")
    os.kill(worker.trainer(), number)
    results = cluster.finish(job_id)
    assert error in results.summary["workers"][0]["last_error"]
    assert_same(results, undisturbed(LONG_ROUND))


@pytest.mark.parametrize("victim", ["w0", "coordinator"])
def test_a_long_round_goes_on_from_the_workers_snapshots(cluster, undisturbed, victim):
    cluster.start_coordinator()
    worker, other = cluster.start_workers(2, LONG_ROUND_PACE)
    job_id = cluster.submit(LONG_ROUND)
    snapshot = cluster.folder / "xdg/regatta/worker/w0.snapshot"
    until(snapshot.exists, "a snapshot")
    # Otherwise the other worker may finish its own shard during the restart, and take this one.
    held = other.trainer()
    os.kill(held, signal.SIGSTOP)
    cluster.processes[victim].restart()
    worker.expect("going on from this worker's snapshot")
    with contextlib.suppress(ProcessLookupError):
        os.kill(held, signal.SIGCONT)
    assert_same(cluster.finish(job_id), undisturbed(LONG_ROUND))
    assert "w0 | going on from this worker's snapshot" in cluster.cli("logs", job_id).stdout
    assert "snapshot" not in cluster.cli("events", job_id).stdout
    until(lambda: not snapshot.exists(), "the snapshot to go with the job")


def test_a_second_worker_with_a_live_id_is_refused_and_a_superseded_one_changes_nothing(
    cluster, undisturbed
):
    cluster.start_coordinator(TIMEOUT)
    original, _ = cluster.start_workers(2, "--duty-cycle=0.05")
    twin = cluster.start("twin", *original.command, "--state-dir", cluster.folder / "twin")
    assert twin.wait() == 1
    assert "another worker is alive under the id w0" in twin.output()

    job_id = cluster.submit(JOB)
    cluster.reach(job_id, 1)
    original.freeze()
    twin.start()
    twin.expect("working on job")
    original.thaw()
    assert original.wait() == 1
    assert_same(cluster.finish(job_id), undisturbed(JOB))


def test_a_job_is_cancelled_while_a_worker_is_unreachable(cluster):
    cluster.start_coordinator("--heartbeat-timeout=1h")
    frozen, _ = cluster.start_workers(2)
    job_id = cluster.submit(long_round_job())
    cluster.until(job_id, lambda status: phases(status) == ["training"] * 2)
    frozen.freeze()
    cluster.cli("cancel", job_id)
    assert cluster.status(job_id)["state"] == "cancelled"
    frozen.thaw()
    until(lambda: frozen.trainer() is None, "the trainer to be stopped")


@pytest.mark.parametrize(
    ("poison", "error"),
    [
        ({"optimizer": {"sgd": {"lr": 1e30}}}, "NaN or infinity"),
        (
            {"model": {"mlp": {"hidden": [1, 2**20, 50_000]}}},
            "out of memory.*micro_batch_size.*fsdp",
        ),
    ],
)
def test_a_poisonous_job_fails_after_three_tries_and_the_worker_serves_the_next(
    cluster, poison, error
):
    cluster.start_coordinator()
    cluster.start_workers(1)
    job_id = cluster.submit(small_job(count=1, **poison))
    assert re.search(f"three tries failed.*w0.*{error}", cluster.cli("wait", job_id, code=1).stderr)
    assert len(cluster.events(job_id, "task_failed")) == 3
    assert cluster.status(job_id)["round"] == 0
    assert cluster.train(small_job(count=1)).summary["round"] == 3


def test_only_a_stall_ends_a_long_task(cluster):
    cluster.start_coordinator("--heartbeat-timeout=1s")
    cluster.start_workers(1, "--duty-cycle=0.2")
    timeouts = {"stall": "6s"}
    results = cluster.train(long_round_job(steps=15000, count=1, timeouts=timeouts))
    assert results.summary["workers"][0]["last_error"] == ""

    # Taking the cache's lock stalls the trainer's main thread, while its pulses go on.
    (cluster.folder / "cache/mnist").mkdir(parents=True)
    with (cluster.folder / "cache/mnist/lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        job_id = cluster.submit(small_job(count=1, data={"builtin": "mnist"}, timeouts=timeouts))
        assert "no progress for 6s" in cluster.cli("wait", job_id, code=1).stderr
