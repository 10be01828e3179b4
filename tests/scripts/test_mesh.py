"""Scripts in the mesh of a cluster, whose workers are killed, frozen and added."""

import os
import shutil
import signal

import pytest
import torch

from tests.cluster.meshes import see_train
from tests.scripts import joint
from tests.scripts.ranks import check_joint
from tests.scripts.test_example import script_of

pytestmark = pytest.mark.filterwarnings("ignore:.*lr_scheduler.step")

# A worker does to itself what a file of its name says, in the middle of its next step. The job
# crawls until there is a file `hurry`.
DRIVEN = """
import os, signal, time, torch, joint, regatta
run = regatta.init()
worker = run.out_dir.parent.stem

def on_step(run):
    for name in ("SIGKILL", "SIGSTOP"):
        if (order := run.data_dir / f"{worker}-{name}").exists():
            order.unlink()
            os.kill(os.getpid(), getattr(signal, name))
    if not (run.data_dir / "hurry").exists():
        time.sleep(0.25)

tensors = joint.train(run, on_step=on_step, **run.config)
if run.is_main:
    torch.save(tensors, run.out_dir / "final.pt")
"""
COUNT, EPOCHS = 480, 12


@pytest.fixture(autouse=True)
def over_each_library(scripts, collectives):
    scripts.collectives = collectives


def submit(scripts, kind, workers, least, config=None, **fields):
    shutil.copy(joint.__file__, scripts.folder)
    scripts.script(DRIVEN)
    scripts.start_coordinator("--heartbeat-timeout=2s")
    started = scripts.start_workers(workers, "--allow-scripts")
    script = {
        "path": "train.py",
        "files": ["joint.py"],
        "config": {"count": COUNT} | (config or {}),
    }
    job = {"seed": joint.SEED, "model": {"script": script}, "batch_size": 8}
    job |= {"strategy": {kind: {"epochs": EPOCHS}}, "workers": {"count": 3, "min": least}}
    return scripts.submit(job | fields), started


def finish(scripts, job_id):
    (scripts.folder / "hurry").touch()
    results = scripts.finish(job_id)
    expected = check_joint(results, EPOCHS, 3, count=COUNT, calm=False)
    final = torch.load(results.folder / "out/final.pt")
    torch.testing.assert_close(final, expected, rtol=0, atol=1e-6)
    return results


def test_ddp_matches_plain_pytorch_when_workers_join_are_killed_and_freeze(scripts):
    balanced = {"partition": {"balanced": {}}}
    job_id, workers = submit(scripts, "ddp", 2, 1, {"loaders": 1}, data=balanced)
    see_train(scripts, job_id, "w0", "w1")
    survivor = script_of(workers[0])

    joiner = scripts.start_worker("w2", "--allow-scripts")
    see_train(scripts, job_id, "w2")
    assert "healed at round" in joiner.output()

    (scripts.folder / "w1-SIGKILL").touch()
    scripts.until(job_id, lambda _: scripts.events(job_id, "task_failed"))
    see_train(scripts, job_id, "w0", "w2")

    # Only its script is frozen, and then the whole of it.
    (scripts.folder / "w2-SIGSTOP").touch()
    scripts.until(job_id, lambda _: len(scripts.events(job_id, "task_failed")) == 2)
    see_train(scripts, job_id, "w0", "w1")
    frozen = [workers[1].pid, workers[1].trainer(), script_of(workers[1])]
    try:
        for pid in frozen:
            os.kill(pid, signal.SIGSTOP)
        scripts.until(job_id, lambda _: scripts.events(job_id, "left"))
        see_train(scripts, job_id, "w0")
    finally:
        for pid in frozen:
            os.kill(pid, signal.SIGCONT)
    assert script_of(workers[0]) == survivor
    assert ("NCCL version" in workers[0].output()) == (scripts.collectives == "nccl")
    finish(scripts, job_id)


def test_fsdp_goes_back_to_a_checkpoint_on_the_workers_that_are_left(scripts):
    fields = {"micro_batch_size": 8, "checkpoint": {"every_rounds": 5}}
    job_id, workers = submit(scripts, "fsdp", 3, 2, {"micro": True}, **fields)
    see_train(scripts, job_id, "w0", "w1", "w2")
    stored = scripts.until(job_id, lambda s: s["checkpoint_round"] >= 5)["checkpoint_round"]
    workers[1].kill()
    results = finish(scripts, job_id)
    assert {update["worker"] for update in results.rounds[-1]["updates"]} == {"w0", "w2"}
    # The rounds up to the checkpoint were not trained again.
    kept = [line for line in results.rounds if line["round"] <= stored]
    assert {update["worker"] for update in kept[-1]["updates"]} == {"w0", "w1", "w2"}
    assert not scripts.events(job_id, "task_failed")


def test_without_micro_batches_the_joined_batch_shrinks_and_the_status_counts_it(scripts):
    job_id, _ = submit(scripts, "ddp", 2, 2, strategy={"ddp": {"steps": 30}})
    (scripts.folder / "hurry").touch()
    results = scripts.finish(job_id)
    assert results.summary["short_steps"] == 30
    check_joint(results, 1, 2, count=COUNT)


def test_a_pause_and_a_restart_of_the_coordinator_change_nothing(scripts):
    job_id, _ = submit(scripts, "ddp", 2, 2, {"micro": True}, micro_batch_size=8)
    see_train(scripts, job_id, "w0", "w1")
    scripts.cli("pause", job_id)
    scripts.until(job_id, lambda status: status["state"] == "paused")
    scripts.cli("resume", job_id)
    see_train(scripts, job_id, "w0", "w1")
    scripts.processes["coordinator"].restart()
    finish(scripts, job_id)


def test_a_guarded_site_shares_no_attached_object_that_may_hold_its_data(scripts):
    shutil.copy(joint.__file__.replace("joint", "loops"), scripts.folder)
    scripts.script("""
        import regatta, loops
        model, optimizer = loops.parts()
        loops.loop(regatta.init(), model, optimizer, optimizer, loops.Keeps("a row"))
    """)
    scripts.start_coordinator()
    scripts.start_workers(1, "--allow-scripts")
    job = {"model": {"script": {"path": "train.py", "files": ["loops.py"]}}}
    job |= {"strategy": {"ddp": {}}, "data": {"partition": {"local": {}}}, "workers": {"count": 1}}
    assert "a Keeps may hold this site's data" in scripts.failure(job)[1]
