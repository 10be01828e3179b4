"""No crash loses a client's private state, or lets it fall out of step with the rounds."""

import fcntl
import shutil
import signal
from contextlib import contextmanager

import pytest
import torch
from safetensors.torch import load_file

from tests.cluster.adapters import save_base, save_clients
from tests.cluster.jobs import personalized_job, present
from tests.cluster.text import client_tensors
from tools.processes import until

SLOW = "--duty-cycle=0.03"
IDS = ["w0", "w1", "w2"]


def make_job(cluster, **settings):
    """It has private experts and routers, two optimisers and dropout."""
    _, model = save_base(cluster, "gpt2")
    data, _ = save_clients(cluster, "gpt2", [20, 15, 17], validation=300)
    lora = {"experts": [2], "dropout": 0.1, "router": {"alternating": {"every": 4}}}
    defaults = {"share": "expert_0", "local_steps": 6, "trust": {"validation": {"batches": 50}}}
    job = personalized_job(model, data, lora, **defaults | settings)
    return job | {"workers": {"ids": IDS}, "micro_batch_size": 6, "evaluation": {"every_rounds": 0}}


def private_folder(cluster, worker, job_id):
    return cluster.folder / f"xdg/regatta/worker/{worker}.private" / job_id


def whole_models(cluster, job_id):
    cluster.finish(job_id)
    return [load_file(private_folder(cluster, w, job_id) / "model.safetensors") for w in IDS]


def round_file(cluster, job_id, number):
    return cluster.state / f"jobs/{job_id}/round-{number:06}.safetensors"


def run_at(workers, *flags):
    for worker in workers:
        worker.command = [*(word for word in worker.command if word != SLOW), *flags]
        worker.restart()


def amid(cluster, job_id, phase, after):
    def holds(status):
        busy = [w for w in status["workers"] if w["phase"] == phase and 0 < w["progress"] < 0.7]
        return status["round"] >= after and any(worker["id"] == "w0" for worker in busy)

    return cluster.until(job_id, holds)["round"]


@contextmanager
def held_in_mixing(cluster, job_id, after):
    """Once clients score, only mixing opens the last round's file. A lease makes that wait."""
    while True:
        with round_file(cluster, job_id, amid(cluster, job_id, "scoring", after)).open() as file:
            fcntl.fcntl(file, fcntl.F_SETSIG, signal.SIGURG)
            try:
                fcntl.fcntl(file, fcntl.F_SETLEASE, fcntl.F_WRLCK)
            except BlockingIOError:
                # A client that is late is still fetching that round.
                continue
            until(lambda: fcntl.fcntl(file, fcntl.F_GETLEASE) != fcntl.F_WRLCK, "the mixing")
            yield
            return


@pytest.mark.parametrize("victim", ["w0", "coordinator"])
def test_a_kill_in_each_phase_changes_no_byte(cluster, victim):
    cluster.start_coordinator()
    workers = cluster.start_workers(3)
    job = make_job(cluster, rounds=12)
    expected = whole_models(cluster, cluster.submit(job))

    run_at(workers[:1], SLOW)
    job_id = cluster.submit(job)
    last = 0
    for phase in ("training", "scoring"):
        last = amid(cluster, job_id, phase, last + 1)
        cluster.processes[victim].restart()
    with held_in_mixing(cluster, job_id, last + 1):
        cluster.processes[victim].kill()
    cluster.processes[victim].start()
    run_at(workers[:1])
    torch.testing.assert_close(whole_models(cluster, job_id), expected, atol=0, rtol=0)


def test_a_rollback_takes_private_state_back_and_old_states_go(cluster):
    cluster.start_coordinator()
    workers = cluster.start_workers(3)
    job = make_job(cluster, rounds=11, trust={"uniform": {}})
    job |= {"checkpoint": {"every_rounds": 2, "keep": 2}}
    expected = whole_models(cluster, cluster.submit(job))

    run_at(workers[:1], SLOW)
    job_id = cluster.submit(job)
    cluster.reach(job_id, 5)
    cluster.cli("pause", job_id)
    status = cluster.status(job_id)
    for number in {status["round"], status["checkpoint_round"]}:
        round_file(cluster, job_id, number).write_bytes(b"damaged")
    run_at(workers[:1])
    cluster.cli("resume", job_id)
    torch.testing.assert_close(whole_models(cluster, job_id), expected, atol=0, rtol=0)
    assert cluster.events(job_id, "rolled_back")
    assert len(list(private_folder(cluster, "w1", job_id).glob("state-*"))) <= 4


def test_an_absent_client_keeps_its_state_and_its_slot(cluster):
    cluster.start_coordinator()
    workers = cluster.start_workers(3, "--duty-cycle=0.2", "--min-rows=1")
    job = make_job(cluster, rounds=10**6, export_private=True, trust={"validation": {"batches": 1}})
    job_id = cluster.submit(job | {"workers": {"count": 3, "min": 2}, "checkpoint": {"keep": 999}})
    cluster.reach(job_id, 2)
    workers[0].kill()
    cluster.start_worker("stranger")
    gone = cluster.until(job_id, lambda status: "w0" not in present(status))["round"] + 1
    away = cluster.reach(job_id, gone + 2)
    assert present(away) == {"w1", "w2"}
    assert away["trust"][0] == [row[0] for row in away["trust"]] == [1, 0, 0]
    workers[0].start()
    cluster.until(job_id, lambda status: status["trust"][1][0] > 0)
    cluster.cli("cancel", job_id)
    first, later = (
        client_tensors(cluster.download(job_id, f"--round={n}").folder) for n in (gone, gone + 2)
    )
    torch.testing.assert_close(first[0], later[0], atol=0, rtol=0)
    assert not any(tensor.equal(later[1][name]) for name, tensor in first[1].items())
    assert "afresh" not in workers[0].output()


def test_lost_private_tensors_fail_the_job_until_they_are_back(cluster):
    cluster.start_coordinator()
    workers = cluster.start_workers(3, "--duty-cycle=0.2")
    job_id = cluster.submit(make_job(cluster, rounds=10**6, trust={"uniform": {}}))
    cluster.reach(job_id, 2)
    workers[0].kill()
    folder = private_folder(cluster, "w0", job_id)
    shutil.move(folder, cluster.folder / "elsewhere")
    workers[0].start()
    failed = cluster.until(job_id, lambda status: status["state"] == "failed")
    assert "w0: its private tensors are lost" in failed["reason"]
    assert "--state-dir" in failed["reason"]
    shutil.rmtree(folder, ignore_errors=True)
    shutil.move(cluster.folder / "elsewhere", folder)
    cluster.cli("resume", job_id)
    cluster.reach(job_id, failed["round"] + 2)
