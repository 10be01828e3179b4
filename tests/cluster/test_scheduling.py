"""The queue, placement, and workers that join, leave and differ in speed."""

import signal

import pytest

from tests.cluster.jobs import (
    LONG_ROUND_PACE,
    SAMPLES,
    endless_job,
    long_round_job,
    make_images,
    phases,
    present,
    small_job,
)
from tools.processes import until


def test_jobs_run_side_by_side_and_a_large_one_is_not_starved(cluster):
    cluster.start_coordinator()
    cluster.start_workers(2, "--duty-cycle=0.2")
    first, second = (cluster.submit(endless_job(count=1)) for _ in range(2))
    assert present(cluster.reach(first, 1)) | present(cluster.reach(second, 1)) == {"w0", "w1"}
    large = cluster.submit(small_job(minimum=2))
    later = cluster.submit(small_job(count=1))
    urgent = cluster.submit(small_job(count=1, priority=5))

    cluster.cli("cancel", first)
    cluster.finish(urgent)
    assert "other jobs" in cluster.status(large)["waiting_for"]
    assert cluster.status(later)["state"] == "queued"
    cluster.cli("cancel", second)
    cluster.finish(later)
    assert cluster.status(large)["state"] == "succeeded"


def test_a_job_that_fits_nowhere_says_what_lacks_and_blocks_nobody(cluster):
    cluster.start_coordinator()
    cluster.start_workers(2, "--label=site=a")
    needs_gpu = cluster.submit(small_job(workers={"min": 2, "devices": ["cpu", "H100"]}))
    needs_label = cluster.submit(small_job(workers={"labels": {"site": "b"}}))
    assert 'slot 1 needs a worker with device "H100"' in cluster.status(needs_gpu)["waiting_for"]
    assert "w0 lacks the label site=b" in cluster.status(needs_label)["waiting_for"]
    pinned = cluster.train(small_job(workers={"ids": ["w1", "w0"]}))
    assert [update["worker"] for update in pinned.rounds[0]["updates"]] == ["w1", "w0"]
    cluster.start_worker("b", "--label=site=b")
    assert [worker["id"] for worker in cluster.finish(needs_label).summary["workers"]] == ["b"]


def test_a_job_starts_at_min_and_later_arrivals_fill_it_unless_their_data_differs(cluster):
    cluster.start_coordinator()
    make_images(cluster.folder / "images", 400)
    make_images(cluster.folder / "other/images", 400, seed=1)
    cluster.start_workers(1, "--duty-cycle=0.2")
    job_id = cluster.submit(endless_job(data={"idx": {"path": "images"}}, timeouts={"join": "2s"}))
    assert "all 2 workers, or else" in cluster.status(job_id)["waiting_for"]
    cluster.reach(job_id, 1)

    cluster.start_worker("stranger", data=cluster.folder / "other")
    status = cluster.until(job_id, lambda status: status["workers"][0]["last_error"])
    assert "differs from the job's" in status["workers"][0]["last_error"]
    cluster.start_worker("x")
    status = cluster.until(
        job_id,
        lambda status: status["workers"][-1]["id"] == "x" and status["workers"][-1]["samples"],
    )
    assert status["workers"][0]["samples"] == 0


def test_first_workers_with_different_pooled_data_fail_the_job(cluster):
    cluster.start_coordinator()
    for seed, name in enumerate("ab"):
        make_images(cluster.folder / name / "images", 40, seed=seed)
        cluster.start_worker(name, data=cluster.folder / name)
    job_id = cluster.submit(small_job(data={"idx": {"path": "images"}}))
    assert "use the local partition" in cluster.cli("wait", job_id, code=1).stderr


def test_a_local_shard_is_omitted_while_its_worker_is_away_and_never_moves(cluster):
    cluster.start_coordinator()
    for name, size, classes in (("a", 100, 2), ("b", 300, 4)):
        make_images(cluster.folder / name / "images", size, classes=classes)
        cluster.start_worker(name, "--duty-cycle=0.2", data=cluster.folder / name).expect("alive")
    job_id = cluster.submit(
        endless_job(minimum=1, data={"idx": {"path": "images"}, "partition": {"local": {}}})
    )
    cluster.reach(job_id, 2)
    cluster.processes["b"].kill()
    cluster.start_worker("c", data=cluster.folder / "b").expect("alive")
    cluster.processes["coordinator"].restart()
    away = cluster.reach(job_id, cluster.status(job_id)["round"] + 10)
    assert present(away) == {"a"}
    cluster.processes["b"].start()
    cluster.until(
        job_id, lambda status: status["workers"][1]["samples"] > away["workers"][1]["samples"]
    )
    cluster.cli("cancel", job_id)
    rounds = cluster.download(job_id).rounds
    assert {
        (u["shard"], u["worker"], u["samples"]) for line in rounds for u in line["updates"]
    } == {
        (0, "a", 100),
        (1, "b", 300),
    }
    assert rounds[away["round"] - 1]["omitted_shards"] == [1]


def test_empty_shards_count_for_nothing_and_only_empty_ones_fail_the_job(cluster):
    cluster.start_coordinator()
    cluster.start_workers(2)
    for shard, size in enumerate([0, 30]):
        make_images(cluster.folder / f"site{shard}", size)
    job = small_job(data={"idx": {"path": "site{shard}"}, "partition": {"local": {}}})
    assert [update["samples"] for update in cluster.train(job).rounds[0]["updates"]] == [0, 30]
    job["data"]["idx"]["path"] = "site0"
    assert "every shard is empty" in cluster.cli("wait", cluster.submit(job), code=1).stderr


def test_a_straggler_is_omitted_after_the_deadline_and_reported(cluster):
    cluster.start_coordinator()
    cluster.start_worker("fast").expect("alive")
    cluster.start_worker("slow", "--duty-cycle=0.001").expect("alive")
    job_id = cluster.submit(long_round_job(rounds=2, steps=500, timeouts={"round": "1s"}))
    results = cluster.finish(job_id)
    assert [line["omitted_shards"] for line in results.rounds] == [[1], [1]]
    assert results.summary["omitted_shards"] == 2
    assert results.summary["eval"]["samples"] == 400


def test_a_fixed_split_on_unequal_workers_suggests_balanced_which_follows_their_speed(cluster):
    cluster.start_coordinator()
    # Even a busy machine has this much to spare.
    cluster.start_worker("fast", "--duty-cycle=0.15")
    cluster.start_worker("slow", "--duty-cycle=0.01")
    fixed = cluster.submit(long_round_job(steps=300))
    summary = cluster.finish(fixed).summary
    assert '"balanced"' in cluster.cli("status", fixed).stdout
    assert summary["workers"][0]["idle_seconds"] > summary["workers"][1]["idle_seconds"]

    results = cluster.train(long_round_job(rounds=2, steps=1500, partition="balanced"))
    results.check_ledger(2 * 1500 * 20)
    fast, slow = (worker["samples"] for worker in results.summary["workers"])
    assert fast > 3 * slow > 0
    assert results.summary["advice"] == ""


@pytest.mark.parametrize("how", ["drain", "sigterm", "evict"])
def test_a_leaving_worker_finishes_its_task_unless_it_is_evicted(cluster, how):
    cluster.start_coordinator()
    leaver, _ = cluster.start_workers(2, LONG_ROUND_PACE, "--grace=2m")
    job_id = cluster.submit(long_round_job(rounds=2, steps=6000))
    until((cluster.folder / "xdg/regatta/worker/w0.snapshot").exists, "training to begin")
    if how == "sigterm":
        leaver.signal(signal.SIGTERM)
    else:
        cluster.cli(how, "w0")
    assert leaver.wait() == 0
    trainers = [line["updates"][0]["worker"] for line in cluster.finish(job_id).rounds]
    assert trainers == ["w1" if how == "evict" else "w0", "w1"]
    assert "there is no worker" in cluster.cli("drain", "w0", code=1).stderr


def test_a_draining_worker_hands_in_its_part_of_a_balanced_round(cluster):
    cluster.start_coordinator()
    leaver, _ = cluster.start_workers(2, LONG_ROUND_PACE)
    job_id = cluster.submit(long_round_job(steps=6000, partition="balanced"))
    until((cluster.folder / "xdg/regatta/worker/w0.snapshot").exists, "training to begin")
    leaver.signal(signal.SIGTERM)
    assert leaver.wait() == 0
    results = cluster.finish(job_id)
    results.check_ledger(2 * 6000 * 20)
    assert 0 < results.summary["workers"][0]["samples"] < results.summary["workers"][1]["samples"]


def test_sigterm_waits_no_longer_than_the_grace_period(cluster):
    coordinator = cluster.start_coordinator("--grace=1s")
    workers = cluster.start_workers(2, "--grace=1s")
    job_id = cluster.submit(long_round_job())
    cluster.until(job_id, lambda status: phases(status) == ["training"] * 2)
    for process in (workers[0], coordinator):
        process.signal(signal.SIGTERM)
        assert process.wait(20) == 0
    assert "the grace period is over" in workers[0].output()


def test_the_coordinator_stores_the_round_in_flight_before_it_stops(cluster):
    coordinator = cluster.start_coordinator("--grace=2m")
    cluster.start_workers(2, LONG_ROUND_PACE)
    cluster.submit(long_round_job(rounds=2, steps=4000))
    until((cluster.folder / "xdg/regatta/worker/w0.snapshot").exists, "training to begin")
    coordinator.signal(signal.SIGTERM)
    assert coordinator.wait() == 0
    assert "committed: round 1 of 2" in coordinator.output()
    assert "round 2 of 2" not in coordinator.output()


def test_a_worker_whose_coordinator_is_gone_counts_as_idle(cluster):
    coordinator = cluster.start_coordinator()
    job_id = cluster.submit(endless_job(count=1))
    worker = cluster.start_worker("w", "--exit-when-idle=2s")
    cluster.reach(job_id, 1)
    coordinator.kill()
    assert worker.wait() == 0


def test_a_worker_exits_when_idle_and_not_before(cluster):
    cluster.start_coordinator()
    job_id = cluster.submit(small_job(rounds=20, count=1))
    worker = cluster.start_worker("w", "--exit-when-idle=2s", "--duty-cycle=0.1")
    assert worker.wait() == 0
    cluster.download(job_id).check_ledger(SAMPLES)
    assert cluster.status(job_id)["state"] == "succeeded"
