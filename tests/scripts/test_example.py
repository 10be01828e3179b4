"""The examples, unchanged, in every way that a script starts."""

import json
import os
import signal
import sys

import pytest
import torch

from tests.scripts import oracle
from tools.cluster import Results
from tools.processes import ROOT, children_of, free_port, is_running, until


def script_of(worker):
    host = worker.trainer()
    return host and next((pid for pid in children_of(host) if is_running(pid)), None)


@pytest.mark.filterwarnings("ignore:This process.*multi-threaded")
@pytest.mark.parametrize("kind", oracle.STRATEGIES)
def test_one_process_plays_every_shard_and_matches_plain_pytorch(alone, kind):
    job = oracle.job_for(kind)
    job["workers"].pop("min")
    (alone.folder / "job.json").write_text(json.dumps(job))
    alone.monkeypatch.setenv("REGATTA_JOB", "job.json")
    init = oracle.EXAMPLE["regatta"].init
    alone.monkeypatch.setattr(
        "regatta.init", lambda **_: alone.runs.append(init()) or alone.runs[0]
    )
    try:
        oracle.EXAMPLE["main"]()
    finally:
        torch.set_default_dtype(torch.float32)
    alone.runs[0].close()
    oracle.check(job, Results(alone.folder / "runs/job"))


def test_it_runs_under_python(scripts):
    scripts.copy_examples()
    done = scripts.python("train.py")
    assert done.returncode == 0, done.stderr
    folder = scripts.folder / "runs/train"
    results = Results(folder)
    assert (results.summary["round"], results.summary["samples"]) == (3, 6000)
    f1 = results.summary["eval"]["metrics"]["f1"]
    assert f1 > 0.9 and folder.name in done.stdout
    assert (folder / "out/report.txt").read_text() == f"F1 after {3 * 63} steps: {f1}\n"
    oracle.EXAMPLE["make_model"](16).load_state_dict(torch.load(folder / "model.pt"))


def test_it_runs_on_a_cluster_on_this_machine(scripts):
    scripts.copy_examples()
    job = oracle.job_for("fedavg")
    results = scripts.run(job)
    oracle.check(job, results)
    assert {update["worker"] for line in results.rounds for update in line["updates"]} == {
        "worker-0",
        "worker-1",
    }
    assert (results.folder / "out/report.txt").read_text().startswith("F1 after 36 steps")


def test_it_runs_in_the_mesh_of_a_cluster(scripts):
    scripts.copy_examples()
    scripts.start_coordinator()
    scripts.start_workers(2, "--allow-scripts")
    for kind in oracle.MESHES:
        results = scripts.train(job := oracle.job_for(kind))
        oracle.check(job, results)
        steps = 24 if "mesh" in kind else 36
        f1 = results.summary["eval"]["metrics"]["f1"]
        assert (results.folder / "out/report.txt").read_text() == f"F1 after {steps} steps: {f1}\n"


def launchers(name):
    """The commands that start two ranks of a Python script."""
    if name == "torchrun":
        ports = ["--master-addr=127.0.0.1", f"--master-port={free_port()}"]
        return [[sys.executable, "-m", "torch.distributed.run", *ports, "--nproc-per-node=2"]]
    if name == "srun":
        # As job scripts do, it exports some of torchrun's variables too.
        shared = f"WORLD_SIZE=2 MASTER_ADDR=127.0.0.1 MASTER_PORT={free_port()} SLURM_STEP_ID=0"
        shared += " SLURM_NODEID=0 SLURM_TASKS_PER_NODE=2 SLURM_STEP_NODELIST=localhost"
        return [
            [*shared.split(), f"SLURM_PROCID={rank}", f"SLURM_LOCALID={rank}", sys.executable]
            for rank in range(2)
        ]
    leave = ["--allow-run-as-root", "--oversubscribe"] if name == "openmpi" else []
    return [[ROOT / f".env-{name}/bin/mpirun", *leave, "-n", "2", sys.executable]]


def launch(scripts, name, *variables):
    start = ["env", "-C", scripts.folder, *variables]
    for process in [
        scripts.start(f"{name}{at}", *start, *command, "train.py")
        for at, command in enumerate(launchers(name))
    ]:
        assert process.wait(120) == 0, process.output()


@pytest.mark.parametrize(
    ("name", "kind"),
    [("torchrun", "fsdp"), ("srun", "ddp"), ("openmpi", "diloco"), ("mpich", "local_sgd")],
)
def test_it_runs_under_a_launcher(scripts, name, kind):
    scripts.copy_examples()
    job = oracle.job_for(kind, name="job")
    launch(scripts, name, f"REGATTA_JOB={scripts.write(job)}")
    results = Results(scripts.folder / "runs/job")
    oracle.check(job, results)
    assert (results.folder / "out/report.txt").exists()


def test_under_a_launcher_it_needs_no_job_file(scripts):
    scripts.copy_examples()
    launch(scripts, "torchrun")
    summary = Results(scripts.folder / "runs/train").summary
    assert (summary["round"], summary["samples"]) == (3 * 32, 6000)
    assert summary["eval"]["metrics"]["f1"] > 0.85


def test_one_rank_under_mpirun_is_a_launch_too(scripts):
    scripts.copy_examples()
    variables = {"OMPI_COMM_WORLD_RANK": "0", "OMPI_COMM_WORLD_SIZE": "1"}
    assert "1 rank under openmpi" in scripts.python("train.py", **variables).stderr


def test_a_script_that_a_launch_stops_exits_with_the_code_for_requeuing(scripts):
    scripts.copy_examples()
    job = oracle.job_for("ddp", strategy={"ddp": {"epochs": 10**6}})
    done = scripts.python("train.py", REGATTA_JOB=str(scripts.write(job)), REGATTA_MAX_TIME="1s")
    assert done.returncode == 75, done.stderr
    assert (scripts.folder / "runs/job/checkpoints/paused").exists()


def test_a_launch_does_not_take_an_edited_script_for_the_one_that_it_trained(scripts):
    def run(rate, **variables):
        scripts.script(f"RATE = {rate}", "settings.py")
        done = scripts.python("train.py", REGATTA_JOB="job.json", **variables)
        return done.stdout + done.stderr

    scripts.script("""
        import regatta, settings, torch
        run, model = regatta.init(), torch.nn.Linear(1, 1)
        run.attach(model)
        for batch in run.batches(torch.ones(8, 1)):
            (model(batch).sum() * settings.RATE).backward()
    """)
    job = {"name": "job", "model": {"script": {"path": "train.py"}}, "strategy": {"ddp": {}}}
    (scripts.folder / "job.json").write_text(json.dumps(job))
    assert "Model: runs/job/" in run(1)
    edited = run(20)
    assert "starting afresh in runs/job-2" in edited and "Model: runs/job-2/" in edited
    assert "the script or its arguments have changed" in run(300, REGATTA_OUT="runs/job")
    assert "Name the folder in REGATTA_OUT" in run(300, REGATTA_ACCEPT_EDITS="1")
    accepted = run(300, REGATTA_OUT="runs/job", REGATTA_ACCEPT_EDITS="1")
    assert "Going on from round 1." in accepted and "Model: runs/job/" in accepted


# On a GPU, cuDNN otherwise adds up gradients in no fixed order.
REPEATABLE = """
import runpy, torch
torch.backends.cudnn.deterministic = True
runpy.run_path("train.py", run_name="__main__")
"""
SLOWED = """
import time
from torch.optim.optimizer import register_optimizer_step_post_hook
register_optimizer_step_post_hook(lambda *_: time.sleep(0.08))
"""


@pytest.mark.parametrize(
    "kind",
    [
        "diloco",
        *(pytest.param(k, marks=pytest.mark.long) for k in ("single", "fedavg", "local_sgd")),
    ],
)
def test_a_script_a_worker_and_the_coordinator_are_killed_and_the_bytes_are_the_same(scripts, kind):
    scripts.copy_examples()
    scripts.script(REPEATABLE, "calm.py")
    scripts.script(SLOWED + REPEATABLE, "slowed.py")
    job = oracle.job_for(kind)
    job["model"]["script"] |= {"path": "calm.py", "files": ["train.py"]}
    coordinator = scripts.start_coordinator()
    workers = scripts.start_workers(job["workers"]["count"], "--allow-scripts")
    calm = scripts.train(job)
    job["model"]["script"]["path"] = "slowed.py"
    job_id = scripts.submit(job)
    scripts.reach(job_id, 1)
    os.kill(until(lambda: script_of(workers[0]), "the script"), signal.SIGKILL)
    scripts.reach(job_id, 3)
    workers[-1].restart()
    scripts.reach(job_id, 4)
    coordinator.restart()
    results = scripts.finish(job_id)
    assert "killed by signal 9" in scripts.events(job_id, "task_failed")[0]["text"]
    assert scripts.events(job_id, "left") and scripts.events(job_id, "restarted")
    oracle.check(job, results)
    assert results.model_bytes() == calm.model_bytes()
    assert (results.folder / "out/report.txt").exists()


@pytest.mark.parametrize(
    ("name", "holds"),
    [
        ("gan", lambda summary: summary["eval"]["metrics"]["distance"] < 1),
        ("token_loss", lambda summary: summary["eval"]["metrics"]["perplexity"] < 1.2),
        ("numpy_rounds", lambda summary: summary["train_metrics"]["accuracy"] > 0.95),
    ],
)
def test_the_further_examples_learn(scripts, name, holds):
    scripts.copy_examples()
    results = scripts.run(json.loads((scripts.folder / f"{name}.json").read_text()))
    assert holds(results.summary), results.summary
