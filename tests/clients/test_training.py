"""Two Python workers, which serve one job after another, against PyTorch."""

import pytest
import torch
from safetensors.torch import load_file, save_file, save_model

from tests.clients.conftest import Site
from tests.clients.oracle import Oracle, model_of
from tests.clients.workload import TRAINING_SAMPLES, Net, job_for
from tests.cluster.meshes import see_train
from tests.cluster.oracle import ADAM

COSINE = {"cosine": {"warmup_steps": 4, "min_lr": 0.0005}}
STEPS = {"rounds": 4, "sync_every": 3}


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    with Site(tmp_path_factory.mktemp("pair")) as site:
        site.start_coordinator()
        site.start_pythons(2)
        yield site


JOBS = {
    "fedavg": job_for(
        {"fedavg": {"rounds": 3, "local_epochs": 2, "proximal_mu": 0.5}},
        optimizer={"adamw": ADAM | {"lr": 0.01}, "schedule": COSINE, "clip_grad_norm": 0.3},
        micro_batch_size=6,
        evaluation={"holdout": 0.6},
    ),
    # One shard's epochs end with a batch of one sample, which BatchNorm alone would refuse.
    "steps_through_a_limit": job_for(
        {"fedavg": {"rounds": 3, "local_steps": 5}}, data={"limit": 65}
    ),
    "local_sgd": job_for({"local_sgd": STEPS}),
    "diloco": job_for(
        {"diloco": STEPS},
        optimizer={"adam": ADAM | {"amsgrad": True}, "schedule": {"constant": {"warmup_steps": 5}}},
        data={"limit": 192},
    ),
    "mesh_diloco": job_for(
        {"diloco": STEPS | {"transport": "mesh"}}, optimizer={"adam": ADAM, "schedule": COSINE}
    ),
    "balanced_fedavg": job_for({"fedavg": {"rounds": 3}}, data={"partition": {"balanced": {}}}),
    "balanced_diloco": job_for({"diloco": STEPS}, data={"partition": {"balanced": {}}}),
}


@pytest.mark.parametrize("name", JOBS)
def test_a_job_matches_pytorch(pair, name):
    results = pair.train(JOBS[name])
    Oracle(JOBS[name]).check(results)
    if results.rounds[0]["updates"][0]["ranges"]:
        results.check_stream()


def test_ddp_matches_pytorch(pair):
    settings = {"adamw": ADAM | {"lr": 0.01}, "schedule": COSINE, "clip_grad_norm": 0.3}
    job = job_for({"ddp": {"steps": 9}}, optimizer=settings, data={"limit": 192})
    results = pair.train(job | {"micro_batch_size": 6})
    expected = Oracle(job | {"micro_batch_size": 6}).take_joint_steps()
    torch.testing.assert_close(model_of(results), dict(expected), atol=2e-5, rtol=0)
    assert results.check_stream() == 9 * 2 * job["batch_size"]
    assert results.summary["eval"]["accuracy"] > 0 and results.summary["train_loss"] > 0


def test_ddp_goes_on_when_a_worker_is_killed_and_heals_it_when_it_is_back(site):
    site.start_coordinator()
    workers = site.start_pythons(2)
    job = job_for({"ddp": {"steps": 10**6}}, data={"partition": {"balanced": {}}})
    job_id = site.submit(job | {"workers": {"count": 2, "min": 1}})
    see_train(site, job_id, "w0", "w1")
    workers[1].kill()
    see_train(site, job_id, "w0")
    back = site.start_python("w1")
    see_train(site, job_id, "w0", "w1")
    assert "healed at round" in back.output()
    assert not site.events(job_id, "rolled_back")


def test_a_slow_worker_gets_less_of_a_balanced_round(pair):
    job = job_for({"fedavg": {"rounds": 2, "local_epochs": 4}}, batch_size=8)
    job["data"] = {"partition": {"balanced": {}}}
    (pair.switches / "w1-slow").touch()
    results = pair.train(job)
    (pair.switches / "w1-slow").unlink()
    results.check_ledger(4 * TRAINING_SAMPLES)
    shares = {worker["id"]: worker["samples"] for worker in results.summary["workers"]}
    assert shares["w0"] > 1.5 * shares["w1"] > 0


def test_bf16_is_used(pair):
    job = job_for({"fedavg": {"rounds": 1}}, precision="bf16")
    results = pair.train(job)
    assert {worker["precision"] for worker in results.summary["workers"]} == {"bf16"}
    Oracle(job).check(results, tolerance=1e-4)
    exact = Oracle(job | {"precision": "fp32"}).replay(results)
    assert (model_of(results)["head.weight"] - exact["head.weight"]).abs().max() > 1e-4


@pytest.mark.parametrize(
    ("strategy", "code", "share"),
    [
        ({"fedavg": {"rounds": 3}}, "int8", 0.35),
        ({"local_sgd": STEPS}, "int8", 0.35),
        ({"diloco": STEPS}, "bf16", 0.56),
    ],
)
def test_compression_matches_pytorch(pair, strategy, code, share):
    job = job_for(strategy, compression=code)
    results = pair.train(job)
    expected = Oracle(job).replay(results)
    errors = (model_of(results)["first.weight"] - expected["first.weight"]).abs()
    # A value that is halfway between two codes may go either way.
    assert errors.median() < 1e-6
    assert errors.max() < 2e-3
    whole = sum(
        t.nbytes for name, t in expected.items() if not name.startswith(("second", "frozen"))
    )
    assert results.rounds[0]["updates"][0]["bytes_sent"] < share * whole


def test_frozen_weights_are_exported_and_tied_ones_stay_tied(pair):
    results = pair.train(job_for())
    state, start = model_of(results), Net()
    assert state["frozen.weight"].equal(start.frozen.weight)
    assert state["first.weight"].data_ptr() == state["second.weight"].data_ptr()
    start.load_state_dict(state, strict=True)
    stored = load_file(results.folder / "model.safetensors")
    assert stored.keys() == state.keys() - {"second.weight"}
    travelling = sum(tensor.nbytes for name, tensor in stored.items() if "frozen" not in name)
    assert results.rounds[0]["updates"][0]["bytes_sent"] == travelling


def test_a_job_without_test_data_has_no_evaluation(pair):
    summary = pair.train(job_for(evaluation={"holdout": 0})).summary
    assert (summary["eval"], summary["samples"]) == (None, 500)


def starting_from(path):
    return job_for(model={"external": {"name": "net"}, "init_from": path.name})


def test_a_job_starts_from_init_from(pair):
    module = Net(seed=2)
    module.frozen = Net().frozen
    module.norm.running_mean += 1
    path = pair.fresh_path("init.safetensors")
    save_model(module, path)
    job = starting_from(path)
    Oracle(job, module).check(pair.train(job))


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"head.bias": None}, "it lacks the model's tensor 'head.bias'"),
        ({"head.bias": torch.ones(4)}, "'head.bias' has shape [4], but the model's has [3]"),
        ({"extra": torch.ones(1)}, "'extra' is not part of the model"),
        ({"second.weight": torch.ones(20, 20)}, "ties 'first.weight' to ['second.weight']"),
        (
            {"frozen.bias": torch.ones(20)},
            "'frozen.bias' differs from the model's, which is frozen",
        ),
    ],
)
def test_init_from_must_fit(pair, changes, reason):
    state = Net().state_dict() | {"frozen.weight": None} | changes
    path = pair.fresh_path("init.safetensors")
    save_file({name: value.clone() for name, value in state.items() if value is not None}, path)
    assert reason in pair.failure(starting_from(path))
