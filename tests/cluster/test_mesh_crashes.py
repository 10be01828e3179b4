"""Killed, frozen and drained processes under mesh jobs."""

import os
import re
import signal
import time

import pytest

from tests.cluster.jobs import SAMPLES, mesh_job, phases, present, small_job
from tests.cluster.meshes import OFTEN, SLOW, see_train, stop, trained_by
from tests.cluster.oracle import (
    ADAM,
    LocalSteps,
    assert_matches,
    flat,
    job_for,
    load,
    make_sites,
    start,
)
from tools.processes import status_field, until

TIMEOUT = "--heartbeat-timeout=2s"
KINDS = pytest.mark.parametrize("kind", ["ddp", "diloco"])


def commits(cluster, server="lighthouse"):
    found = re.search(r"^regatta_mesh_commits_total\S* (\d+)", cluster.scrape(server), re.M)
    return int(found[1]) if found else 0


@pytest.mark.parametrize("crash", [False, True])
@pytest.mark.parametrize("kind", ["local_sgd", "diloco"])
def test_two_replicas_hold_the_same_state_at_every_round(cluster, kind, crash):
    make_sites(cluster)
    cluster.start_coordinator()
    # The survivor is slow enough for the crash to fall within the round.
    survivor = cluster.start_worker("w0", "--duty-cycle=0.002" if crash else SLOW)
    victim = cluster.start_worker("w1")
    module, model = start(cluster, "mlp")
    optimizer = {"adam": ADAM}
    job = job_for(model, "site{shard}", "local", {kind: {"rounds": 4, "sync_every": 2}}, 2)
    job |= {"optimizer": optimizer, "checkpoint": {"every_rounds": 1}}
    job |= {"micro_batch_size": 1, "evaluation": {"every_rounds": 0}}
    job_id = cluster.submit(job | {"workers": {"ids": ["w0", "w1"], "min": 2}})
    if crash:
        # Two rounds, each with its review. The lighthouse knows of them before `status` does.
        until(lambda: commits(cluster, "coordinator") >= 4, "round 2")
        trainer = survivor.trainer()
        victim.kill()
        assert victim.wait() == -signal.SIGKILL
        cluster.until(job_id, lambda s: "1 more worker" in s["waiting_for"] and s["round"] == 2)
        victim.start()
        victim.expect("healed at round 2")
        assert survivor.trainer() == trainer
    results = cluster.finish(job_id)

    assert [event["worker"] for event in cluster.events(job_id, "left")] == ["w1"] * crash
    digests = [line["digests"] for line in results.rounds]
    assert all(digest["w0"] == digest["w1"] for digest in digests)
    assert len({digest["w0"] for digest in digests}) == 4
    before = flat(module)
    outer = {"sgd": {"lr": 0.7, "momentum": 0.9, "nesterov": True}} if kind == "diloco" else None
    oracle = LocalSteps(module, [load(cluster, f"site{i}") for i in range(2)], optimizer, outer)
    for done in range(4):
        if crash and done == 2:
            oracle.heal(joiner=1, source=0)
        oracle.round(2)
    assert_matches(results, module, before)


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_ddp_ends_with_the_same_bytes_after_a_crash(cluster, precision):
    cluster.start_coordinator()
    _, victim = cluster.start_workers(2, SLOW)
    job = mesh_job("ddp", 800, count=2, precision=precision)
    calm = cluster.train(job)
    job_id = cluster.submit(job)
    cluster.reach(job_id, 1)
    victim.restart()
    victim.expect("healed at round")
    results = cluster.finish(job_id)
    assert results.model_bytes() == calm.model_bytes()
    assert results.check_stream() == 20 * SAMPLES


@KINDS
@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSTOP])
def test_survivors_go_on_without_waiting_out_the_collective(cluster, kind, number):
    cluster.start_coordinator(TIMEOUT)
    workers = cluster.start_workers(3, SLOW)
    job_id = cluster.submit(mesh_job(kind, timeouts={"stall": "3600s"}, checkpoint=OFTEN))
    cluster.reach(job_id, 3)
    trainers = [worker.trainer() for worker in workers]
    os.kill(trainers[0], number)
    workers[0].signal(number)
    cluster.until(job_id, lambda status: present(status) == {"w1", "w2"})
    see_train(cluster, job_id, "w1", "w2")
    if number == signal.SIGKILL:
        workers[0].restart()
    else:
        os.kill(trainers[0], signal.SIGCONT)
        workers[0].thaw()
    workers[0].expect("healed at round")
    status = see_train(cluster, job_id, "w0")
    assert status["generation"] == 1
    assert [worker.trainer() for worker in workers[1:]] == trainers[1:]
    stop(cluster, job_id)


@KINDS
def test_the_last_worker_trains_the_others_samples_and_the_loss_still_falls(cluster, kind):
    cluster.start_coordinator()
    victim, _ = cluster.start_workers(2, SLOW)
    job = mesh_job(kind, 1200 if kind == "ddp" else 150, count=2, minimum=1)
    job_id = cluster.submit(job | {"optimizer": {"adam": {"lr": 1e-4}}})
    cluster.reach(job_id, 1)
    victim.kill()
    results = cluster.finish(job_id)
    results.check_stream()
    alone = [line for line in results.rounds if [u["worker"] for u in line["updates"]] == ["w1"]]
    assert alone[-1]["train_loss"] < 0.9 * alone[0]["train_loss"]


def test_a_joiner_whose_source_dies_mid_transfer_heals_from_another(cluster):
    cluster.start_coordinator()
    cluster.start_workers(2, SLOW)
    job = mesh_job("ddp", minimum=1, model={"mlp": {"hidden": [4096, 4096]}})
    job_id = cluster.submit(job | {"timeouts": {"join": "0s"}, "checkpoint": {"every_rounds": 2}})
    see_train(cluster, job_id, "w0", "w1")
    joiner = cluster.start_worker("w2", SLOW)
    source = joiner.expect(r"healing from (w\d)")[1]
    cluster.processes[source].kill()
    joiner.expect("healed at round")
    other = {"w0": "w1", "w1": "w0"}[source]
    assert re.findall(r"healing from w\d|healed", joiner.output()) == [
        f"healing from {source}",
        f"healing from {other}",
        "healed",
    ]
    see_train(cluster, job_id, "w2")
    digests = stop(cluster, job_id).rounds[-1]["digests"]
    assert digests["w2"] == digests[other]
    assert joiner.output().count("healed") == 1


@KINDS
def test_if_every_replica_dies_the_job_goes_on_from_its_checkpoint(cluster, kind):
    cluster.start_coordinator()
    workers = cluster.start_workers(2, SLOW)
    length = 1000 if kind == "ddp" else 120
    job = mesh_job(kind, length, count=2, checkpoint={"every_rounds": length // 4})
    job["optimizer"] = {"adam": {}} if kind == "ddp" else {"sgd": {"lr": 0.01}}
    calm = cluster.train(job)
    job_id = cluster.submit(job)
    cluster.until(job_id, lambda status: 0 < status["checkpoint_round"] < status["round"])
    for worker in workers:
        worker.kill()
    for worker in workers:
        worker.start()
    results = cluster.finish(job_id)
    assert "going on from the checkpoint of round" in cluster.cli("logs", job_id).stdout
    assert results.summary["generation"] > 1
    assert results.check_stream() == calm.check_stream()
    assert results.model_bytes() == calm.model_bytes()


@KINDS
def test_training_goes_on_while_the_coordinator_is_down(cluster, kind):
    cluster.start_lighthouse()
    coordinator = cluster.start_coordinator()
    workers = cluster.start_workers(3, SLOW)
    job_id = cluster.submit(mesh_job(kind, checkpoint=OFTEN))
    before = cluster.reach(job_id, 3)
    coordinator.kill()
    workers[0].kill()
    first = commits(cluster)
    until(lambda: commits(cluster) > first + 200, "commits without a coordinator")
    coordinator.start()
    cluster.reach(job_id, before["round"] + 50)
    stop(cluster, job_id)
    assert "going on from the checkpoint" not in workers[1].output() + workers[2].output()


@pytest.mark.parametrize("server", ["lighthouse", "coordinator"])
def test_a_new_lighthouse_loses_no_step(cluster, server):
    if server == "lighthouse":
        cluster.start_lighthouse()
    cluster.start_coordinator()
    workers = cluster.start_workers(2, SLOW)
    job = mesh_job("ddp", 2000, count=2)
    job_id = cluster.submit(job)
    for _ in range(2):
        before = see_train(cluster, job_id, "w0", "w1")["generation"]
        cluster.processes[server].restart()
        cluster.processes[server].addresses()
        cluster.until(job_id, lambda status, before=before: status["generation"] > before)
    results = cluster.finish(job_id)
    assert results.summary["generation"] >= 3
    assert all("going on from the checkpoint" not in worker.output() for worker in workers)
    assert results.model_bytes() == cluster.train(job).model_bytes()


@KINDS
def test_draining_workers_leave_a_checkpoint_of_all_that_they_did(cluster, kind):
    cluster.start_coordinator()
    workers = cluster.start_workers(2, SLOW)
    job_id = cluster.submit(mesh_job(kind, count=2, evaluation={"every_rounds": 0}))
    seen = cluster.reach(job_id, 5)
    assert seen["checkpoint_round"] == 0
    for worker in workers:
        worker.signal(signal.SIGTERM)
    assert [worker.wait() for worker in workers] == [0, 0]
    status = cluster.status(job_id)
    assert status["checkpoint_round"] == status["round"] >= seen["round"]
    assert cluster.download(job_id).check_stream() == status["samples"]


@pytest.mark.parametrize(
    ("kind", "length"), [("ddp", "steps"), ("diloco", "rounds"), ("fsdp", "steps")]
)
def test_a_whole_cluster_that_is_stopped_at_once_loses_no_round(cluster, kind, length):
    coordinator = cluster.start_coordinator()
    workers = cluster.start_workers(2, SLOW)
    job = small_job(count=2, strategy={kind: {length: 10**6}}, evaluation={"every_rounds": 0})
    job_id = cluster.submit(job)
    seen = cluster.reach(job_id, 5)
    assert seen["checkpoint_round"] == 0
    coordinator.signal(signal.SIGTERM)
    coordinator.expect("stopping once")
    for worker in workers:
        worker.signal(signal.SIGTERM)
    assert [process.wait() for process in (coordinator, *workers)] == [0, 0, 0]
    assert not any("grace period is over" in worker.output() for worker in workers)
    coordinator.start()
    coordinator.addresses()
    assert cluster.status(job_id)["checkpoint_round"] >= seen["round"]


def test_a_paused_job_goes_on_from_its_checkpoint_and_a_damaged_one_falls_back(cluster):
    cluster.start_coordinator()
    workers = cluster.start_workers(2, SLOW)
    job = mesh_job("ddp", 1500, count=2, checkpoint={"every_rounds": 100})
    job_id = cluster.submit(job)
    cluster.until(job_id, lambda status: status["checkpoint_round"] >= 200)
    cluster.cli("pause", job_id)
    until(lambda: not any(worker.trainer() for worker in workers), "the trainers to end")
    latest = max((cluster.state / "jobs" / job_id).glob("round-*"))
    latest.write_bytes(latest.read_bytes()[:-4] + b"harm")
    cluster.cli("resume", job_id)
    results = cluster.finish(job_id)
    assert cluster.events(job_id, "rolled_back")
    assert results.model_bytes() == cluster.train(job).model_bytes()
    results.check_stream()


@pytest.mark.parametrize(
    ("kind", "poison", "error"),
    [
        ("ddp", {"optimizer": {"sgd": {"lr": 1e30}}}, "NaN or infinity"),
        ("diloco", {"optimizer": {"sgd": {"lr": 1e30}}, "compression": "int8"}, "NaN or infinity"),
        (
            "diloco",
            {"strategy": {"diloco": {"outer_optimizer": {"sgd": {"lr": 1e300}}}}},
            "overflowed in the outer step",
        ),
    ],
)
def test_a_poisonous_job_fails_and_the_workers_serve_the_next(cluster, kind, poison, error):
    cluster.start_coordinator()
    cluster.start_workers(2)
    job_id = cluster.submit(mesh_job(kind, count=2) | poison)
    assert re.search(f"three tries failed.*{error}", cluster.cli("wait", job_id, code=1).stderr)
    assert cluster.status(job_id)["checkpoint_round"] == 0
    assert cluster.train(mesh_job(kind, 3, count=2)).summary["round"] == 3


@pytest.mark.parametrize(
    "strategy",
    [
        {"ddp": {"steps": 200}},
        {"diloco": {"rounds": 20, "sync_every": 30}},
        {"local_sgd": {"rounds": 20, "sync_every": 30, "transport": "hub"}},
    ],
)
def test_under_balanced_the_faster_worker_trains_more(cluster, strategy):
    cluster.start_coordinator()
    cluster.start_worker("w0", "--duty-cycle=0.04")
    cluster.start_worker("w1", "--duty-cycle=0.4")
    results = cluster.train(small_job(partition="balanced", strategy=strategy))
    results.check_stream()
    samples = trained_by(results.summary)
    assert samples["w1"] > 2 * samples["w0"] > 0


def test_unequal_workers_are_advised_to_balance(cluster):
    cluster.start_coordinator()
    cluster.start_worker("w0", "--duty-cycle=0.03")
    cluster.start_worker("w1")
    job_id = cluster.submit(mesh_job("local_sgd", count=2))
    status = cluster.until(job_id, lambda status: "balanced" in status["advice"])
    assert status["workers"][1]["idle_seconds"] > status["workers"][0]["idle_seconds"]
    cluster.until(job_id, lambda status: phases(status)[1] == "syncing")


@pytest.mark.trainer_only
def test_a_survivor_and_the_lighthouse_stay_flat_while_workers_come_and_go(cluster):
    lighthouse = cluster.start_lighthouse()
    cluster.start_coordinator()
    survivor, visitor = cluster.start_workers(2, SLOW)
    job_id = cluster.submit(mesh_job("ddp", count=2, minimum=1, checkpoint=OFTEN))

    def visit(times, until_round):
        for _ in range(times):
            visitor.restart()
            visitor.expect("healed at round")
        cluster.reach(job_id, until_round)
        reached = see_train(cluster, job_id, "w1")["round"]
        time.sleep(0.5)
        pids = (survivor.trainer(), lighthouse.pid)
        return reached, {
            "series": len(cluster.scrape("lighthouse").splitlines()),
            "descriptors": sum(len(os.listdir(f"/proc/{pid}/fd")) for pid in pids),
            "threads": sum(status_field(pid, "Threads") for pid in pids),
            "memory": sum(status_field(pid, "VmRSS") for pid in pids),
        }

    cluster.reach(job_id, 1)
    begun, early = visit(3, until_round=1)
    # A leak in each round needs many rounds to show, however fast the machine is.
    _, late = visit(12, until_round=begun + 1000)
    slack = {"series": 0, "descriptors": 4, "threads": 6, "memory": 12 << 10}
    assert {name for name in slack if late[name] > early[name] + slack[name]} == set(), (
        early,
        late,
    )
    stop(cluster, job_id)
