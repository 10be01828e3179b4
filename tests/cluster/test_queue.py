"""Finding jobs, telling them apart, and their progress."""

import json
import re

import pytest

import regatta
from tests.cluster.jobs import endless_job, mesh_job, small_job
from tests.cluster.keys import Keys
from tests.cluster.meshes import SLOW, see_train
from tools.launch import Launch


def listed(cluster, *flags):
    return json.loads(cluster.cli("list", "--json", *flags).stdout)["jobs"]


def test_a_list_filters_and_shows_what_differs_and_who_is_ahead(cluster):
    keys = Keys(cluster, "--user=bob")
    cluster.start_coordinator(keys.server)
    ids = [
        cluster.submit(small_job(name=f"lr-{lr}", optimizer={"adam": {"lr": lr}}))
        for lr in (0.1, 0.2)
    ]
    other = small_job(name="steps", strategy={"ddp": {"epochs": 2}})
    bobs = cluster.cli("submit", cluster.write(other), keys.flag("users/bob")).stdout.strip()

    assert [job["differing_settings"] for job in listed(cluster, "--owner=ada")] == [
        {"optimizer.adam.lr": "0.1"},
        {"optimizer.adam.lr": "0.2"},
    ]
    assert [job["id"] for job in listed(cluster, "--name=st")] == [bobs]
    table = cluster.cli("list").stdout
    assert re.search(rf"{bobs} +bob +queued #3 +0/2 epochs .* lr=0.003 .*ddp", table)
    assert f"position 3, behind {ids[0]}, {ids[1]}" in cluster.cli("status", bobs).stdout

    cluster.cli("priority", "lr-0.2", "5")
    assert cluster.status("lr-0.1")["jobs_ahead"] == [ids[1]]
    assert [event["actor"] for event in cluster.events(ids[1], "changed")] == ["ada"]
    cluster.cli("pause", ids[0][:-4])
    assert [job["id"] for job in listed(cluster, "--state=paused,failed")] == [ids[0]]
    assert [job["queue_position"] for job in listed(cluster)] == [0, 1, 2]
    assert 'Did you mean "queued"' in cluster.cli("list", "--state=qeued", code=2).stderr

    ambiguous = cluster.cli("cancel", "lr", code=2).stderr
    assert all(job_id in ambiguous for job_id in ids)
    cluster.start_workers(2, keys.pool)
    ended = [cluster.until(job, lambda s: s["state"] == "succeeded") for job in (ids[1], bobs)]
    assert (
        ended[0]["submit_time"]
        < ended[0]["start_time"]
        < ended[0]["end_time"]
        <= ended[1]["start_time"]
    )


def test_a_job_that_asks_only_for_ids_is_told_nothing_of_devices(cluster):
    cluster.start_coordinator()
    cluster.start_workers(1)
    reason = cluster.status(cluster.submit(small_job(workers={"ids": ["w9"]})))["waiting_for"]
    assert "w9" in reason and "w0 has another id" in reason and "device" not in reason


def test_the_time_left_follows_the_pace_and_the_end_says_what_a_fault_cost(cluster):
    coordinator = cluster.start_coordinator()
    workers = cluster.start_workers(2, SLOW)
    job_id = cluster.submit(endless_job(minimum=2))
    status = cluster.reach(job_id, 10)
    per_round = 1600 / status["samples_per_second"]
    assert status["seconds_left"] == pytest.approx(10**8 * per_round, rel=1e-3)
    assert status["failures"] == 0 and status["lost_seconds"] is None
    assert re.search(r"pace +[\d.]+ h left, \d+ samples/s", cluster.cli("status", job_id).stdout)

    workers[0].kill()
    waited = cluster.until(job_id, lambda s: "more worker" in s["waiting_for"])
    cluster.until(job_id, lambda s: s["run_seconds"] > waited["run_seconds"] + 2)
    workers[0].start()
    cluster.reach(job_id, waited["round"] + 5)
    cluster.cli("cancel", job_id)
    coordinator.kill()
    coordinator.start()
    coordinator.addresses()
    status = cluster.status(job_id)
    assert status["failures"] == 1 and 1.5 < status["lost_seconds"] < status["run_seconds"]
    assert re.search(
        r"It survived 1 failure, and lost [\d.]+ s", cluster.cli("status", job_id).stdout
    )


def test_a_heal_is_an_event(cluster):
    cluster.start_coordinator()
    workers = cluster.start_workers(3, SLOW)
    job_id = cluster.submit(mesh_job("ddp"))
    see_train(cluster, job_id, "w0", "w1", "w2")
    before = len(cluster.events(job_id, "healed"))
    workers[2].kill()
    cluster.until(job_id, lambda status: status["failures"] > 0)
    cluster.reach(job_id, cluster.status(job_id)["round"] + 50)
    workers[2].start()
    see_train(cluster, job_id, "w2")
    cluster.cli("pause", job_id)
    [event] = cluster.events(job_id, "healed")[before:]
    assert event["worker"] == "w2" and re.fullmatch("it took the state of w[01]", event["text"])


def test_a_launch_pays_no_heed_to_the_workers_that_it_replaces(cluster):
    job = small_job(strategy={"ddp": {"steps": 2}}, workers={"count": 600, "min": 700})
    assert Launch(cluster, job, 1).finish().summary["round"] == 2


def test_a_name_that_is_gone_does_not_stand_for_a_longer_one(cluster):
    cluster.start_coordinator()
    cluster.start_workers(2)
    kept = cluster.train(small_job(name="run-10")).summary["id"]
    assert kept in cluster.cli("delete", "run-1", code=2).stderr
    assert cluster.status("run-1")["id"] == kept
    cluster.cli("resume", "run-10", "--set", "name=keeper")
    assert cluster.status("keeper")["state"] == "succeeded"
    cluster.cli("delete", kept[:-4])


def test_a_waiting_scripts_config_changes_as_it_is_written(cluster):
    cluster.start_coordinator()
    script = {"name": "own", "config": {"a": 1.0, "b": 2.0, "c": 3.0}}
    job_id = cluster.submit({"model": {"script": script}, "strategy": {"fedavg": {}}})
    changes = ["--set=model.script.config.a=null", "--set=model.script.config.b=4"]
    cluster.cli("resume", job_id, *changes)
    with regatta.Client(cluster.address) as client:
        assert client.settings(job_id)["model"]["script"]["floats"] == ["/c"]


def test_jobs_that_no_free_worker_suits_start_once_one_comes_and_hold_up_no_other(cluster):
    cluster.start_coordinator()
    cluster.start_workers(1)
    choosy = small_job(1) | {"workers": {"count": 1, "labels": {"rack": "b"}}}
    waiting = [cluster.submit(choosy) for _ in range(2)]
    cluster.train(small_job(1, count=1))
    assert [cluster.status(job)["queue_position"] for job in waiting] == [1, 2]
    cluster.start_worker("other", "--label=rack=b")
    for job in waiting:
        cluster.finish(job)
