"""Python workers through kills, freezes, stalls and signals."""

import signal

from tests.clients.oracle import Oracle
from tests.clients.workload import TRAINING_SAMPLES, job_for
from tests.cluster.jobs import phases
from tests.cluster.oracle import ADAM
from tools.processes import until

# With the switch "slow", a round takes about a second.
LONG_ROUNDS = {"rounds": 3, "sync_every": 30}


def training_after(site, job_id, rounds):
    return site.until(job_id, lambda s: s["round"] >= rounds and "training" in phases(s))


def snapshot_of(site, name):
    return site.folder / f"xdg/regatta/worker/{name}.snapshot"


def test_fedavg_keeps_its_bytes_through_kills_and_a_freeze(site):
    coordinator = site.start_coordinator("--heartbeat-timeout=2s")
    first, second = site.start_pythons(2)
    job = job_for({"fedavg": {"rounds": 12, "local_epochs": 2}}, workers={"count": 2, "min": 1})
    calm = site.train(job)

    (site.switches / "slow").touch()
    job_id = site.submit(job)
    training_after(site, job_id, 1)
    first.freeze()
    site.until(job_id, lambda status: "left" in phases(status))
    first.thaw()
    now = site.until(job_id, lambda status: "left" not in phases(status))
    training_after(site, job_id, now["round"])
    second.kill()
    now = training_after(site, job_id, site.status(job_id)["round"] + 1)
    coordinator.restart()
    assert now["round"] < 11
    (site.switches / "slow").unlink()
    results = site.finish(job_id)

    assert results.summary["generation"] > 1
    assert first.running
    results.check_ledger(2 * TRAINING_SAMPLES)
    assert results.model_bytes() == calm.model_bytes()
    Oracle(job).check(results, tolerance=2e-4)


def test_aborted_attempts_leave_no_trace_in_a_workers_optimizer(site):
    site.start_lighthouse()
    coordinator = site.start_coordinator()
    site.start_pythons(2)
    job = job_for(
        {"diloco": LONG_ROUNDS | {"rounds": 5}}, optimizer={"adam": ADAM}, compression="int8"
    )
    job["workers"]["ids"] = ["w0", "w1"]
    calm = site.train(job)

    (site.switches / "slow").touch()
    job_id = site.submit(job)
    training_after(site, job_id, 1)
    coordinator.restart()
    training_after(site, job_id, 2)
    (site.switches / "w1-throw").touch()
    until(lambda: "OSError: [withheld by the site]" in site.output(job_id), "the failure")
    site.processes["w1"].expect("OSError: the disk hiccupped")
    (site.switches / "slow").unlink()
    assert site.finish(job_id).model_bytes() == calm.model_bytes()


def test_a_restarted_worker_goes_on_from_its_snapshot_and_drains(hub):
    [worker] = hub.start_pythons(1)
    job = job_for({"fedavg": {"rounds": 2, "local_steps": 70, "proximal_mu": 0.1}}, count=1)
    calm = hub.train(job)

    (hub.switches / "slow").touch()
    job_id = hub.submit(job)
    for _ in range(20):
        # Between two snapshots there is an instant with none.
        until(snapshot_of(hub, "w0").exists, "a snapshot")
        worker.freeze()
        if snapshot_of(hub, "w0").exists():
            break
        worker.thaw()
    worker.restart()
    worker.expect("going on from this worker's snapshot")
    worker.signal(signal.SIGTERM)
    assert worker.wait() == 0
    assert hub.reach(job_id, 1)["samples"] == calm.rounds[0]["samples"]

    (hub.switches / "slow").unlink()
    worker.start()
    results = hub.finish(job_id)
    assert results.model_bytes() == calm.model_bytes()
    assert results.rounds[0]["train_loss"] == calm.rounds[0]["train_loss"]
    until(lambda: not snapshot_of(hub, "w0").exists(), "the snapshot to go")

    (hub.switches / "w0-hang").touch()
    hub.submit(job)
    until(lambda: not (hub.switches / "w0-hang").exists(), "the step to hang")
    worker.signal(signal.SIGINT)
    worker.expect("signal again")
    worker.signal(signal.SIGINT)
    assert worker.wait(15) == 0


def test_a_stalled_task_is_interrupted_or_ends_the_process(hub):
    [worker] = hub.start_pythons(1)
    calm = hub.train(job_for(count=1))
    job = job_for(count=1, timeouts={"stall": "2s"})

    (hub.switches / "w0-hang").touch()
    results = hub.train(job)
    assert results.model_bytes() == calm.model_bytes()
    error = results.summary["workers"][0]["last_error"]
    assert "no progress for 2s (timeouts.stall), in fumble at" in error

    (hub.switches / "w0-wedge").touch()
    job_id = hub.submit(job)
    assert worker.wait() == 1
    assert "cannot be interrupted. Start the worker again." in worker.output()
    assert "timeouts.stall" in hub.output(job_id)
