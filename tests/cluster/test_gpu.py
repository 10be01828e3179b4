"""What only a real GPU can show: NCCL, and when the host waits. `./dev gpu` runs these.

NCCL refuses two ranks on one GPU unless their NCCL_HOSTIDs differ. It then takes them for different
machines, and they meet over sockets.
"""

import os
import signal
import time

import pytest
import torch
from safetensors.torch import load_file

from tests.cluster.gpus import REAL
from tests.cluster.jobs import mesh_job, small_job
from tests.cluster.meshes import OFTEN, see_train, stop
from tools.launch import Launch
from tools.processes import BIN, BUILD

pytestmark = pytest.mark.skipif(not REAL, reason="it needs a GPU")

TEXT = {"synthetic": {"samples": 200}, "sequence_length": 64}
MODELS = {
    "gpt2": {"model": {"gpt2": {"n_layer": 3, "n_head": 6, "n_embd": 384, "vocab_size": 999}}},
    "llama": {
        "model": {
            "llama": {
                "num_hidden_layers": 3,
                "hidden_size": 384,
                "intermediate_size": 512,
                "num_attention_heads": 6,
                "num_key_value_heads": 2,
                "vocab_size": 999,
            }
        }
    },
    "resnet50": {
        "model": {"resnet50": {}},
        "data": {"synthetic": {"samples": 200, "shape": [3, 32, 32]}},
    },
}


def job_of(model, strategy, **fields):
    sgd = {"sgd": {"lr": 0.01, "momentum": 0.9}, "clip_grad_norm": 1}
    usual = {"data": TEXT, "optimizer": sgd, "batch_size": 4, "evaluation": {"every_rounds": 0}}
    usual["precision"] = "auto"
    return small_job(count=1, strategy=strategy, **usual | MODELS[model] | fields)


def over_nccl(cluster, job, ranks=2, variables=lambda rank: []):
    def own_host(rank):
        return [f"NCCL_HOSTID=host-{rank}", *variables(rank)]

    return Launch(cluster, job, ranks, "--threads=1", "--backend=nccl", variables=own_host)


@pytest.mark.parametrize(
    ("model", "strategy"),
    [
        ("resnet50", {"ddp": {"steps": 6}}),
        ("gpt2", {"ddp": {"steps": 6}}),
        ("llama", {"fsdp": {"steps": 6, "shard": "full"}}),
        ("gpt2", {"fsdp": {"steps": 6, "shard": "optimizer"}}),
    ],
)
def test_nccl_gives_the_model_that_gloo_does(cluster, model, strategy):
    job = job_of(model, strategy)
    launches = [over_nccl(cluster, job), Launch(cluster, job, 2, "--threads=1", "--backend=gloo")]
    ours, theirs = (load_file(each.finish().folder / "model.safetensors") for each in launches)
    torch.testing.assert_close(ours, theirs, rtol=1e-3, atol=2e-5)


@pytest.mark.parametrize("kind", ["ddp", "fsdp"])
def test_a_launch_ends_soon_after_a_rank_dies(cluster, kind):
    launch = over_nccl(cluster, job_of("gpt2", {kind: {"steps": 10**8}}))
    launch.ranks[0].expect(r"step \d\d+ of")
    launch.ranks[1].kill()
    killed = time.monotonic()
    assert launch.ranks[0].wait(30) == 1
    print(f"the survivor ended after {time.monotonic() - killed:.1f} s")


@pytest.mark.parametrize("fault", ["kill", "freeze"])
def test_a_mesh_aborts_its_nccl_group_and_goes_on(cluster, fault):
    cluster.start_coordinator()
    workers = {}
    for name in ("w0", "w1", "w2"):
        own = ["env", f"NCCL_HOSTID={name}", "NCCL_DEBUG=VERSION"]
        workers[name] = cluster.start(name, *own, BIN / "worker", f"--id={name}", "--threads=1")
    job_id = cluster.submit(mesh_job("ddp", checkpoint=OFTEN))
    see_train(cluster, job_id, *workers)
    assert any("NCCL version" in worker.output() for worker in workers.values())
    trainers = [workers[name].trainer() for name in ("w0", "w1")]

    victim = workers["w2"]
    if fault == "kill":
        victim.kill()
    else:
        os.kill(victim.trainer(), signal.SIGSTOP)
    reached = cluster.status(job_id)["round"]
    cluster.reach(job_id, reached + 20)
    if fault == "kill":
        victim.start()
    see_train(cluster, job_id, *workers)
    assert [workers[name].trainer() for name in ("w0", "w1")] == trainers
    stop(cluster, job_id)


def waits_in(cluster, model, strategy_of, ranks):
    """How often the host waits in 40 steps: for all that is queued, and for events."""

    def count(steps):
        file = cluster.fresh_path("waits")
        counting = [f"LD_PRELOAD={BUILD}/tests/libwait_counter.so", f"WAITS_FILE={file}"]
        job = job_of(model, strategy_of(steps), checkpoint={"interval": "3600s"})
        return file, over_nccl(cluster, job, ranks, lambda rank: counting * (rank == 0))

    # With a preloaded library the programs count as another build, so they first check the GPU.
    count(1)[1].finish()
    counted = [count(10), count(50)]
    for _, launch in counted:
        launch.finish()
    few, many = (file.read_text() for file, _ in counted)
    return many.count("s") - few.count("s"), many.count("e") - few.count("e")


@pytest.mark.parametrize("model", MODELS)
def test_local_steps_never_wait_for_what_they_queued(cluster, model):
    def one_round(steps):
        return {"local_sgd": {"rounds": 1, "sync_every": steps}}

    assert waits_in(cluster, model, one_round, 1)[0] == 0


def test_a_launch_of_single_waits_only_for_a_line_of_metrics_or_of_progress(cluster):
    assert waits_in(cluster, "resnet50", lambda steps: {"single": {"steps": steps}}, 1)[0] <= 3


@pytest.mark.parametrize(("model", "kind"), [("resnet50", "ddp"), ("llama", "fsdp")])
def test_a_step_that_votes_waits_once(cluster, model, kind):
    queue, events = waits_in(cluster, model, lambda steps: {kind: {"steps": steps}}, 2)
    assert queue == 40
    # Only the launch's clock of its stalls may find an event that has yet to be reached.
    assert events < 40
