"""`worker launch` under real launchers, and its checkpoints."""

import json
import os
import re
import shutil
import signal
import subprocess
import sys

import pytest

from tests.cluster.jobs import SAMPLES, small_job
from tests.cluster.oracle import ADAM
from tests.cluster.text import assert_same_model
from tools.cluster import Cluster, Results
from tools.launch import Launch
from tools.processes import BIN, ROOT, children_of, free_port, until

pytestmark = pytest.mark.trainer_only

SLOW = "--duty-cycle=0.02"
FIXTURES = ROOT / "tests/fixtures"


def job_of(kind, **settings):
    return small_job(strategy={kind: settings})


def launcher(name):
    if name == "torchrun":
        ports = ["--master-addr=127.0.0.1", f"--master-port={free_port()}"]
        return [
            sys.executable,
            "-m",
            "torch.distributed.run",
            *ports,
            "--nproc-per-node=3",
            "--no-python",
        ]
    leave = ["--allow-run-as-root", "--oversubscribe"] if name == "openmpi" else []
    return [ROOT / f".env-{name}/bin/mpirun", *leave, "-n", "3"]


@pytest.mark.parametrize("name", ["torchrun", "openmpi", "mpich"])
def test_a_real_launcher_gives_the_model_of_a_cluster(shared, name):
    job, out = small_job(count=3, strategy={"fsdp": {"epochs": 2}}), shared.fresh_path("out")
    command = [*launcher(name), BIN / "worker", "launch", shared.write(job), "--out", out]
    done = subprocess.run(
        command, capture_output=True, text=True, env=shared.env, timeout=120, check=False
    )
    assert done.returncode == 0, done.stderr
    assert f"3 ranks under {name}" in done.stderr
    assert done.stdout.count("Accuracy: ") == 1
    assert Results(out).check_stream() == 2 * SAMPLES
    assert Results(out).model_bytes() == shared.train(job).model_bytes()


def test_torchrun_restarts_the_ranks_after_a_kill_and_they_go_on(cluster):
    job, out = (
        job_of("fsdp", steps=200) | {"checkpoint": {"every_rounds": 10}},
        cluster.folder / "out",
    )
    command = [BIN / "worker", "launch", cluster.write(job), "--out", out, SLOW]
    agent = cluster.start("torchrun", *launcher("torchrun"), "--max-restarts=1", *command)
    # A round's files come just before its row in the catalog, so this waits for a second round's.
    until(lambda: len(list(out.glob("checkpoints/*.record"))) > 1, "a checkpoint")
    os.kill(children_of(agent.pid)[-1], signal.SIGKILL)
    assert agent.wait(120) == 0, agent.output()
    assert "Going on from round" in agent.output()
    assert Results(out).model_bytes() == Launch(cluster, job, 3).finish().model_bytes()


def test_it_runs_alone_and_single_is_the_single_of_a_cluster(shared):
    job = small_job(count=1, strategy={"single": {"epochs": 4}}, evaluation={"every_rounds": 2})
    alone = shared.start(
        "alone", "env", "-C", shared.folder, BIN / "worker", "launch", shared.write(job)
    )
    assert alone.wait() == 0
    results = Results(shared.folder / "runs/small")
    assert_same_model(results, shared.train(job))
    assert [line["round"] for line in results.rounds if line["eval"]] == [160, 320]
    assert json.loads((results.folder / "job.json").read_text())["strategy"] == job["strategy"]


def test_single_reports_the_losses_that_it_does_not_wait_for_and_fails_on_nan(shared):
    lone, voting = (
        Launch(shared, small_job(count=1, strategy={kind: {"steps": 230}}), 1).finish()
        for kind in ("single", "ddp")
    )
    assert len(lone.rounds) > 3
    for ours, theirs in zip(lone.rounds, voting.rounds, strict=True):
        assert ours["train_loss"] == pytest.approx(theirs["train_loss"], rel=1e-4)
        assert ours["updates"][0]["train_loss"] == ours["train_loss"]
    assert lone.summary["train_loss"] == lone.rounds[-1]["train_loss"]

    job = small_job(count=1, strategy={"single": {"steps": 50}}, optimizer={"sgd": {"lr": 1e30}})
    diverging = Launch(shared, job, 1)
    assert "NaN or infinity" in diverging.end(1)
    assert not list(diverging.out.rglob("*.safetensors"))


def interrupt(cluster, job, ranks, number=signal.SIGTERM, out=None):
    """Signals the last rank alone, soon after the first step."""
    launch = Launch(cluster, job, ranks, SLOW, out=out)
    launch.ranks[0].expect("training loss")
    launch.ranks[-1].signal(number)
    assert "Stopped at round" in launch.end(75)
    summary = json.loads((launch.out / "summary.json").read_text())
    assert summary["state"] == "paused"
    assert 0 < summary["round"] < summary["total_rounds"]
    return launch.out


@pytest.mark.parametrize(
    ("job", "number"),
    [
        (job_of("fsdp", epochs=8), signal.SIGTERM),
        (job_of("ddp", epochs=8), signal.SIGUSR1),
        # Every rank goes on with the first one's inner optimiser, so this one has no state.
        (job_of("diloco", rounds=20, sync_every=20) | {"optimizer": {"sgd": {}}}, signal.SIGTERM),
    ],
    ids=["fsdp", "ddp", "diloco"],
)
def test_a_signal_checkpoints_and_the_same_command_ends_as_an_undisturbed_run(cluster, job, number):
    out = interrupt(cluster, job, 2, number)
    resumed = Launch(cluster, job, 2, out=out)
    assert "Going on from round" in resumed.end(0)
    results, undisturbed = Results(out), Launch(cluster, job, 2).finish()
    assert results.model_bytes() == undisturbed.model_bytes()
    assert results.check_stream() == undisturbed.check_stream()
    # A stop may cut a line of metrics in two, as a cluster's pause does.
    assert [line["eval"] for line in results.rounds if line["eval"]] == [
        line["eval"] for line in undisturbed.rounds if line["eval"]
    ]
    assert Launch(cluster, job, 2, out=out).finish().summary == results.summary
    assert results.summary["run_seconds"] is None and results.summary["failures"] is None


def test_a_checkpoint_loads_at_any_world_size_and_level(cluster):
    # Every step is on all the samples, however many ranks share them.
    fields = {"model": {"mlp": {"hidden": [33, 17], "dropout": 0}}, "optimizer": {"adam": ADAM}}
    jobs = [
        job_of("fsdp", steps=60, shard=level) | fields | {"batch_size": SAMPLES}
        for level in ("full", "optimizer", "gradients")
    ]
    out = interrupt(cluster, jobs[0], 3)
    interrupt(cluster, jobs[1], 1, out=out)
    assert_same_model(
        Launch(cluster, jobs[2], 4, out=out).finish(), Launch(cluster, jobs[0], 2).finish()
    )


def test_a_batch_script_can_tell_that_a_job_that_was_made_longer_has_paused(cluster):
    first = Launch(cluster, job_of("ddp", steps=2), 1)
    model, marker = first.finish().model_bytes(), first.out / "checkpoints/paused"
    assert not marker.exists()
    longer = job_of("ddp", steps=400)
    Launch(cluster, longer, 1, "--max-time=1ms", "--duty-cycle=0.01", out=first.out).end(75)
    assert marker.exists() and (first.out / "model.safetensors").read_bytes() == model
    assert Launch(cluster, longer, 1, out=first.out).finish().summary["round"] == 400
    assert not marker.exists()


def test_max_time_makes_progress_even_if_it_is_shorter_than_a_round(cluster):
    job = job_of("local_sgd", rounds=3, sync_every=5) | {"checkpoint": {"every_rounds": 1}}
    out = cluster.folder / "out"
    for reached in (1, 2):
        assert f"Stopped at round {reached}" in Launch(
            cluster, job, 2, "--max-time=1ms", out=out
        ).end(75)
    assert Launch(cluster, job, 2, out=out).finish().check_stream() == 3 * 5 * 2 * 20


def test_a_killed_rank_ends_the_others_and_costs_the_steps_since_the_checkpoint(cluster):
    job = job_of("fsdp", steps=300) | {"checkpoint": {"every_rounds": 10, "keep": 2}}
    launch = Launch(cluster, job, 2, SLOW)
    stored = (launch.out / "checkpoints").glob
    until(lambda: any(f.stem >= "round-000020" for f in stored("round-*.safetensors")), "round 20")
    launch.ranks[1].kill()
    assert launch.ranks[0].wait() == 1
    latest = max((launch.out / "checkpoints").glob("*.safetensors"))
    latest.write_bytes(latest.read_bytes()[:-1] + b"?")

    assert "warning: passing over round" in Launch(cluster, job, 2, out=launch.out).end(0)
    assert Results(launch.out).model_bytes() == Launch(cluster, job, 2).finish().model_bytes()
    assert Results(launch.out).check_stream() == 300 * 40
    assert len(list((launch.out / "checkpoints").glob("*.safetensors"))) <= 3


def test_a_different_jobs_checkpoint_is_refused_and_kept(cluster):
    job = job_of("ddp", steps=3)
    results = Launch(cluster, job, 2).finish()
    before = results.model_bytes()
    refusal = Launch(cluster, job, 2, "--set=optimizer.adam.lr=0.1", out=results.folder).end(2)
    assert len(re.findall(r"a different job's checkpoint \(.*optimizer.adam.lr", refusal)) == 2
    assert Launch(cluster, job, 2, out=results.folder).finish().model_bytes() == before


@pytest.mark.parametrize("fixture", ["launch-v1", "launch-v2"])
def test_a_checkpoint_folder_of_each_format_is_resumed(cluster, fixture):
    job = FIXTURES / "launch-v1/job.json"
    out = shutil.copytree(FIXTURES / fixture / "out", cluster.folder / "out")
    resumed = Launch(cluster, job, 2, out=out)
    assert "Going on from round 2." in resumed.end(0)
    assert_same_model(Results(out), Launch(cluster, job, 2).finish())
    assert Results(out).check_stream() == 4 * 8


def test_two_launches_cannot_share_a_folder(cluster):
    first = Launch(cluster, job_of("ddp", steps=10**8), 1, SLOW)
    first.ranks[0].expect("training loss")
    assert "or download is using" in Launch(cluster, job_of("ddp"), 1, out=first.out).end(1)


@pytest.mark.parametrize(
    ("job", "flags", "error"),
    [
        (small_job(), [], "use `coordinator run`"),
        (
            job_of("single") | {"workers": {}},
            [],
            "with 2 ranks: workers.count: the single strategy",
        ),
        (job_of("ddp"), ["--backend=slrum"], 'Did you mean "slurm"'),
        (job_of("ddp"), ["--backend=none"], "each would train alone"),
        (job_of("ddp"), ["--backend=nccl", "--device=cpu"], "nccl needs a GPU"),
    ],
)
def test_bad_usage_stops_every_rank(cluster, job, flags, error):
    assert Launch(cluster, job, 2, *flags).end(2).count(error) == 2


@pytest.mark.parametrize("kind", ["slurm", "mpi"])
def test_ranks_on_two_machines_meet_at_rank_0(tmp_path, network, kind):
    with Cluster(tmp_path, network) as cluster:
        job, out = cluster.write(job_of("fsdp", steps=5)), tmp_path / "out"
        subnet, _, last = cluster.host("a").rpartition(".")
        nodes = f"{subnet}.[{last},{cluster.host('b').rpartition('.')[2]}]"

        def start(rank, *flags):
            variables = {
                "slurm": f"SLURM_PROCID={rank} SLURM_NODEID={rank} SLURM_TASKS_PER_NODE=1(x2) "
                f"SLURM_STEP_ID=0 SLURM_STEP_NODELIST={nodes}",
                "mpi": f"PMI_RANK={rank} PMI_SIZE=2 MPI_LOCALRANKID=0 MPI_LOCALNRANKS=1",
            }[kind]
            command = [BIN / "worker", "launch", job, "--out", out, *flags]
            return cluster.start("ab"[rank], "env", *variables.split(), *command)

        refused = start(1)
        assert refused.wait() == 2
        assert "Add --open-mesh" in refused.output()
        ranks = [start(rank, "--open-mesh") for rank in (1, 0)]
        assert [rank.wait() for rank in ranks] == [0, 0], ranks[0].output()
        assert Results(out).check_stream() == 5 * 40
