"""The three levels of sharding: what they compute, what they hold, and what they survive."""

import os
import signal

import pytest
import torch
from safetensors.torch import load_file

from tests.cluster.gpus import REAL
from tests.cluster.jobs import present, small_job
from tests.cluster.meshes import OFTEN, SLOW, see_train, stop
from tests.cluster.oracle import ADAM
from tests.cluster.text import TINY, assert_same_model, make_tokens, start_gpt2, tensors_of
from tools.cluster import Results
from tools.launch import Launch
from tools.reference import MNIST, write_idx

LEVELS = ["optimizer", "gradients", "full"]
SHARED_JOB = MNIST.parent.parent / "jobs/gpt2_fsdp.json"
trainer_only = pytest.mark.trainer_only


def each_strategy(cluster, job, ranks, steps):
    """Under `ddp` first, and then each level."""
    for level in [None, *LEVELS]:
        strategy = (
            {"fsdp": {"steps": steps, "shard": level}} if level else {"ddp": {"steps": steps}}
        )
        launch = Launch(cluster, job | {"strategy": strategy}, ranks)
        yield launch, launch.finish()


def text_job(cluster, **fields):
    # An epoch's last step has one sample, so two of three ranks are empty.
    _, data = make_tokens(cluster, 31)
    model = start_gpt2(cluster, TINY | {"resid_pdrop": 0.1})[1]
    optimizer = {"adamw": ADAM | {"amsgrad": True}, "clip_grad_norm": 0.3}
    job = {"model": model, "data": data, "optimizer": optimizer}
    return job | {"batch_size": 5, "micro_batch_size": 2} | fields


def image_job(model, **fields):
    data = {"synthetic": {"samples": 30, "shape": [3, 33, 33], "classes": 5}}
    optimizer = {"sgd": {"lr": 0.01, "momentum": 0.9}, "clip_grad_norm": 1}
    return {"model": model, "data": data, "optimizer": optimizer, "batch_size": 4} | fields


@trainer_only
@pytest.mark.parametrize(
    ("make_job", "steps", "tolerance"),
    [
        (text_job, 7, 1e-5),
        (lambda _: image_job({"cnn": {}, "activation_checkpointing": True}), 5, 1e-5),
        # A second step would blow the first one's rounding errors up.
        (lambda _: image_job({"resnet50": {}}), 1, 1e-5),
        (
            lambda cluster: text_job(cluster, precision="bf16", optimizer={"sgd": {"lr": 0.1}}),
            4,
            2e-3,
        ),
        (
            lambda cluster: text_job(cluster, precision="fp16", optimizer={"sgd": {"lr": 0.1}}),
            4,
            2e-4,
        ),
    ],
    ids=["gpt2", "cnn", "resnet50", "bf16", "fp16"],
)
def test_every_level_matches_ddp(cluster, make_job, steps, tolerance):
    (_, ddp), *sharded = each_strategy(cluster, make_job(cluster), 3, steps)
    for _, results in sharded:
        assert_same_model(results, ddp, tolerance)
        own, wanted = (r.summary["eval"] | r.summary["eval"]["metrics"] for r in (results, ddp))
        assert own | {"metrics": 0} == pytest.approx(wanted | {"metrics": 0}, rel=100 * tolerance)
        assert results.check_stream() == ddp.check_stream()


@trainer_only
@pytest.mark.parametrize("kind", ["ddp", "fsdp"])
def test_ranks_agree_on_a_loss_scale_that_only_one_of_them_needs(cluster, kind):
    for site, brightness in enumerate([0, 255]):
        for split in ("train", "t10k"):
            images = torch.full((4, 4, 4), brightness)
            write_idx(cluster.folder / f"site{site}", split, images, torch.arange(4))
    data = {
        "idx": {"path": "site{shard}"},
        "normalize": {"std": [0.01]},
        "partition": {"local": {}},
    }
    job = {"model": {"mlp": {"dropout": 0}}, "data": data, "batch_size": 4}
    job |= {"optimizer": {"sgd": {"lr": 1e-4}}, "strategy": {kind: {"steps": 3}}}
    exact, half = (Launch(cluster, job | {"precision": p}, 2).finish() for p in ("fp32", "fp16"))
    assert_same_model(half, exact, 1e-4)
    # The first rank, which writes the checkpoint, has the dark images.
    scale, _ = load_file(half.folder / "checkpoints/round-000003.safetensors")["inner/loss_scale"]
    assert 1 < scale < 65536 / 4


@trainer_only
@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_each_level_holds_less_and_full_at_most_two_fifths_of_ddp(cluster, precision):
    # From the starting weights to the export, with 288 MiB of parameters.
    config = {"vocab_size": 64, "n_positions": 2, "n_embd": 512, "n_layer": 24, "n_head": 8}
    job = {"model": {"gpt2": config}, "data": {"synthetic": {"samples": 10}}, "batch_size": 1}
    runs = each_strategy(cluster, job | {"precision": precision}, 4, steps=2)
    ddp, optimizer, gradients, full = (max(launch.memory()) >> 20 for launch, _ in runs)
    assert ddp > optimizer > gradients > full
    assert full <= 0.4 * ddp
    assert gradients - full > 288 / 2


@trainer_only
@pytest.mark.skipif(not SHARED_JOB.exists(), reason="../shared/jobs is absent")
def test_the_reference_job_runs(cluster):
    out = cluster.folder / "out"
    done = cluster.cli("run", SHARED_JOB, "--out", out, "--set=evaluation.max_batches=2")
    assert "Perplexity: " in done.stdout
    assert Results(out).check_stream() == 10 * 2 * 4
    assert tensors_of(Results(out))["transformer.wte.weight"].shape == (50257, 256)


def sharded_job(steps=10**8, **fields):
    return small_job(count=3, minimum=2, strategy={"fsdp": {"steps": steps}}, **fields)


@pytest.mark.parametrize("blow", [signal.SIGKILL, signal.SIGSTOP])
@pytest.mark.parametrize("victim", [0, 2])
def test_the_survivors_reshard_from_the_last_checkpoint_and_end_the_same(cluster, blow, victim):
    cluster.start_coordinator("--heartbeat-timeout=2s")
    # A GPU's first step takes over a second, and the pause after it is in proportion.
    workers = cluster.start_workers(3, f"--duty-cycle={0.1 if REAL else 0.02}")
    # Every step is on all the samples, however many workers share them.
    job = sharded_job(60, batch_size=800, checkpoint={"every_rounds": 5})
    job |= {"model": {"mlp": {"hidden": [33, 17], "dropout": 0}}, "optimizer": {"adam": ADAM}}
    job_id = cluster.submit(job)
    cluster.until(job_id, lambda status: status["checkpoint_round"] >= 5)
    workers[victim].signal(blow)
    if blow == signal.SIGSTOP:
        os.kill(workers[victim].trainer(), blow)
    results = cluster.finish(job_id)
    workers[victim].kill()
    assert len(results.rounds[0]["updates"]) == 3
    assert len(results.rounds[-1]["updates"]) == 2
    assert results.check_stream() == 60 * 1600
    job |= {"strategy": {"single": {"steps": 60}}, "batch_size": 1600, "workers": {}}
    assert_same_model(results, Launch(cluster, job, 1).finish())


def test_joining_and_draining_lose_no_step(cluster):
    cluster.start_coordinator()
    workers = cluster.start_workers(2, SLOW)
    job_id = cluster.submit(sharded_job(timeouts={"join": "0s"}, checkpoint={"interval": "3600s"}))
    before = see_train(cluster, job_id, "w0", "w1")["round"]
    cluster.start_worker("w2", SLOW)
    joined = see_train(cluster, job_id, "w0", "w1", "w2")
    assert joined["checkpoint_round"] >= before
    workers[0].signal(signal.SIGTERM)
    assert workers[0].wait() == 0
    cluster.until(job_id, lambda status: present(status) == {"w1", "w2"})
    assert see_train(cluster, job_id, "w1", "w2")["checkpoint_round"] >= joined["round"]
    assert cluster.events(job_id, "task_failed") == []


def test_a_restart_of_the_coordinator_or_a_trainer_is_survived(cluster):
    coordinator = cluster.start_coordinator()
    workers = cluster.start_workers(3, SLOW)
    job_id = cluster.submit(sharded_job(checkpoint=OFTEN))
    for strike in (coordinator.restart, lambda: os.kill(workers[1].trainer(), signal.SIGKILL)):
        before = cluster.until(job_id, lambda status: status["checkpoint_round"] > 0)
        strike()
        cluster.until(job_id, lambda status, old=before: status["generation"] > old["generation"])
        see_train(cluster, job_id, "w0", "w1", "w2")
    stop(cluster, job_id)


def test_a_job_that_diverges_fails_though_each_failure_ends_the_mesh(cluster):
    cluster.start_coordinator()
    cluster.start_workers(3)
    job_id = cluster.submit(sharded_job(optimizer={"sgd": {"lr": 1e30}}))
    reason = cluster.until(job_id, lambda status: status["state"] == "failed")["reason"]
    assert "NaN or infinity" in reason
