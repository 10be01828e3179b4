"""`worker check`, and the proof that a GPU needs before it takes the tuned path."""

import re
import shutil
import signal
import subprocess

import pytest

from tests.cluster.gpus import REAL, faulty, stand_in
from tests.cluster.jobs import mesh_job, small_job
from tools.cluster import Results
from tools.processes import BIN, children_of, is_running, until

MODELS = ["mlp", "cnn", "resnet50", "gpt2", "llama"]

pytestmark = pytest.mark.trainer_only
with_stand_in = pytest.mark.skipif(REAL, reason="it needs the stand-in for a GPU")


def run(cluster, *command, code):
    done = subprocess.run(
        command, capture_output=True, text=True, env=cluster.env, timeout=300, check=False
    )
    assert done.returncode == code, done.stdout + done.stderr
    return done.stdout + done.stderr


def join(cluster, command, *flags, name="gpu"):
    """Starts a worker, and gives it with what the coordinator knows of its device."""
    worker = cluster.start(name, *command, f"--id={name}", "--threads=1", *flags)
    until(lambda: "alive" in worker.output() or not worker.running, "the check", 300)
    assert worker.running, worker.output()
    return worker, until(lambda: cluster.workers().get(name), "the worker")["device"]


def test_this_machine_passes_and_gives_each_models_speed(cluster):
    report = run(cluster, BIN / "worker", "check", "--threads=1", code=0)
    assert re.search(r"^Device +\S.*\nDriver +\S.*\nPrecision +(fp32|bf16)", report)
    for model in MODELS:
        assert re.search(rf"^{model} in fp32 +tuned +\d.*% +ok$", report, re.M)
        assert re.search(rf"^{model}\b.* [1-9][\d.]+ +[1-9][\d.]+$", report, re.M)
    assert ("NCCL group was started" in report) == REAL
    assert report.endswith("This machine can train.\n")


@pytest.mark.parametrize(
    ("fault", "reason"),
    [
        ("wrong", r"is wrong for mlp in fp32: .* away from"),
        ("crash", r"failed for mlp.* signal 11"),
    ],
)
def test_a_faulty_tuned_path_is_not_used_and_the_coordinator_says_why(cluster, fault, reason):
    cluster.start_coordinator()
    worker, device = join(cluster, faulty(cluster, fault))
    assert (device["kind"], device["tuned_models"]) == ("cuda", [])
    assert re.search(
        f"plain GPU path on gpu: the tuned path {reason}", cluster.cli("workers").stdout
    )
    job = small_job(count=1, strategy={"fedavg": {"rounds": 2, "local_steps": 8}})
    trained = cluster.train(job).model_bytes()

    # The verdict is kept.
    worker.kill()
    until(lambda: not cluster.workers(), "the worker to go")
    worker, again = join(cluster, faulty(cluster, fault))
    assert again == device
    assert "checking" not in worker.output()

    worker.kill()
    until(lambda: not cluster.workers(), "the worker to go")
    _, device = join(cluster, faulty(cluster, fault), "--plain")
    assert "--plain" in device["plain_reason"]
    assert cluster.train(job).model_bytes() == trained


def test_the_command_fails_on_a_crash_and_gives_the_cause_and_the_remedy(cluster):
    report = run(cluster, *faulty(cluster, "crash"), "check", "--threads=1", code=1)
    assert re.search("tuned path failed for mlp in fp32: .*signal 11.* take the plain path", report)
    assert "can train" not in report


@with_stand_in
def test_workers_share_one_check_and_a_proven_path_gives_the_plain_ones_model(cluster):
    cluster.start_coordinator()
    other = cluster.start("other", *stand_in(cluster), "--id=other", "--threads=1")
    worker, device = join(cluster, stand_in(cluster))
    other.expect("alive")
    assert "mlp" in device["tuned_models"]
    assert (worker.output() + other.output()).count("checking Tesla T4") == 1

    # The second layer's gradient is handed over in an interlude, and each epoch ends with a short
    # batch, which is not replayed.
    model = {"mlp": {"hidden": [1100, 1100, 8]}}
    jobs = [
        small_job(1, count=2, model=model, micro_batch_size=7),
        mesh_job("ddp", 12, count=2, model=model),
    ]
    tuned = [cluster.train(job).model_bytes() for job in jobs]
    for name in ("gpu", "other"):
        cluster.processes[name].kill()
    until(lambda: not cluster.workers(), "the workers to go")
    for name in ("gpu", "other"):
        join(cluster, stand_in(cluster), "--plain", name=name)
    assert [cluster.train(job).model_bytes() for job in jobs] == tuned

    lone = cluster.write(small_job(count=1, strategy={"single": {"steps": 12}}))
    outs = [cluster.fresh_path("out") for _ in range(2)]
    for out, flags in zip(outs, ([], ["--plain"]), strict=True):
        run(cluster, *stand_in(cluster), "launch", lone, f"--out={out}", *flags, code=0)
    assert Results(outs[0]).model_bytes() == Results(outs[1]).model_bytes()

    # Another driver has no verdict yet, and a damaged one does not count. A signal ends the check.
    verdicts = set((cluster.folder / "cache/gpus").iterdir())
    for settings in ({"FAKE_CUDA_VERSION": 13010}, {}):
        fresh = cluster.start("fresh", *stand_in(cluster, **settings))
        fresh.expect("checking")
        [checker] = until(lambda f=fresh: children_of(f.pid), "the checker")
        fresh.signal(signal.SIGTERM)
        assert fresh.wait() == 0
        assert not is_running(checker)
        assert set((cluster.folder / "cache/gpus").iterdir()) == verdicts
        for path in verdicts:
            path.write_bytes(path.read_bytes().replace(b"mlp", b"mXp"))


@with_stand_in
@pytest.mark.parametrize(
    ("settings", "flags", "message"),
    [
        ({"FAKE_CUDA_VERSION": 12040}, [], "550.54 (CUDA 12.4) is too old"),
        ({"FAKE_CUDA_ERROR": 803}, [], "CUDA_ERROR_SYSTEM_DRIVER_MISMATCH"),
        ({}, ["--device=cuda:3"], "V100-SXM2-16GB, has compute capability 7.0"),
        ({"FAKE_GPU_FAULT": "unusable"}, [], "Tesla T4 failed for mlp in fp32: no kernel image"),
    ],
)
def test_a_gpu_that_cannot_train_is_named_and_never_joins(cluster, settings, flags, message):
    coordinator = cluster.start_coordinator()
    job = cluster.write(mesh_job("ddp", 2, count=1, minimum=1))
    for command in ([], ["check"], ["launch", job, f"--out={cluster.folder}/out"]):
        report = run(cluster, *stand_in(cluster, **settings), *command, *flags, code=1)
        assert message in report and "--device cpu" in report
    assert "connected" not in coordinator.output()
    _, device = join(cluster, stand_in(cluster, **settings), "--device=cpu")
    assert device["kind"] == "cpu"


@with_stand_in
def test_run_gives_up_at_once_on_a_broken_driver_and_takes_the_remedy_that_it_names(cluster):
    *environment, worker = stand_in(cluster, FAKE_CUDA_ERROR=803)
    build = shutil.copytree(worker.parent.parent, cluster.folder / "build")
    coordinator = shutil.copy(BIN / "coordinator", build / "bin")
    job, out = cluster.write(small_job(count=1)), f"--out={cluster.folder}/out"
    assert (
        run(cluster, *environment, coordinator, "run", job, out, code=1).count("--device cpu") == 1
    )
    run(cluster, *environment, coordinator, "run", job, out, "--device", "cpu", code=0)


@with_stand_in
def test_a_check_that_finds_no_free_memory_is_repeated_at_the_next_start(cluster):
    cluster.start_coordinator()
    _, device = join(cluster, stand_in(cluster, FAKE_GPU_FAULT="full"))
    assert "too little free memory" in device["plain_reason"]
    assert [path.suffix for path in (cluster.folder / "cache/gpus").iterdir()] == [".lock"]


@with_stand_in
def test_a_gpus_use_reaches_the_coordinator_with_the_heartbeats(cluster):
    cluster.start_coordinator()
    join(cluster, stand_in(cluster), "--plain")
    join(cluster, stand_in(cluster), "--plain", "--device=cuda:2", name="slice")

    def usage(name):
        return cluster.workers()[name]["gpu_usage"]

    until(lambda: usage("gpu") == {"memory_used_bytes": 4 << 30, "utilization": 0.75}, "its use")
    until(lambda: usage("slice") == {"memory_used_bytes": 4 << 30, "utilization": None}, "its use")
    assert re.search(r"Tesla T4 +16.0 GiB +75%, 4.0 GiB", cluster.cli("workers").stdout)
    page = cluster.scrape("coordinator")
    assert 'regatta_gpu_utilization_ratio{worker="gpu"} 0.75' in page
    assert 'regatta_gpu_utilization_ratio{worker="slice"}' not in page
    assert f'regatta_gpu_memory_used_bytes{{worker="slice"}} {4 << 30}' in page
    assert 'regatta_worker_gpu_utilization_ratio{worker="gpu"} 0.75' in cluster.scrape("gpu")
