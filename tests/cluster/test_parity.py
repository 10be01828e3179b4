"""Jobs on real processes against the same calculation in PyTorch."""

import copy

import pytest
import torch
from safetensors.torch import load_file
from torch.nn.functional import cross_entropy

from tests.cluster.jobs import CLASSES, SIDE, small_job
from tests.cluster.oracle import (
    ADAM,
    SGD,
    assert_matches,
    flat,
    job_for,
    load,
    make_optimizer,
    make_sites,
    start,
    step_on,
)
from tools.reference import Cnn, Mlp

pytestmark = pytest.mark.trainer_only

ROUNDS, EPOCHS = 3, 2


@pytest.fixture(scope="module", autouse=True)
def sites(shared):
    make_sites(shared)


def train_locally(module, shard, settings, steps, mu=0.0):
    local = copy.deepcopy(module)
    optimizer = make_optimizer(settings, local)
    for _ in range(steps):
        optimizer.zero_grad()
        drift = torch.nn.utils.parameters_to_vector(local.parameters()) - flat(module)
        (cross_entropy(local(shard[0]), shard[1]) + mu / 2 * drift.square().sum()).backward()
        optimizer.step()
    return local


def aggregate(fedavg, base, updates, sizes):
    [(kind, settings)] = fedavg.get("aggregator", {"mean": {}}).items()
    if kind == "median":
        return updates.quantile(0.5, dim=0)
    if kind == "trimmed_mean":
        cut = int(settings["trim"] * len(updates))
        return updates.sort(dim=0).values[cut : len(updates) - cut].mean(0)
    changes = updates - base
    if kind == "norm_clip":
        scales = (settings["max_norm"] / changes.norm(dim=1, keepdim=True)).clamp(max=1)
        assert scales.min() < 1
        changes *= scales
        sizes = [min(size, sorted(sizes)[-2]) for size in sizes]
    weights = torch.tensor([1.0 if fedavg.get("weighting") == "uniform" else n for n in sizes])
    return base + (weights / weights.sum()) @ changes


def federate(module, rounds_of_shards, optimizer, fedavg):
    outer = make_optimizer(fedavg.get("outer_optimizer", {"sgd": {"lr": 1}}), module)
    mu = fedavg.get("proximal_mu", 0)
    for shards in rounds_of_shards:
        updates = [flat(train_locally(module, shard, optimizer, EPOCHS, mu)) for shard in shards]
        merged = aggregate(fedavg, flat(module), torch.stack(updates), [len(y) for _, y in shards])
        step_on(outer, module, flat(module) - merged)


@pytest.mark.parametrize(
    ("kind", "optimizer", "fedavg", "fields"),
    [
        ("cnn", SGD, {}, {}),
        ("cnn", {"adamw": ADAM}, {}, {}),
        ("cnn", SGD, {}, {"micro_batch_size": 13}),
        (
            "mlp",
            {"adam": ADAM | {"amsgrad": True, "betas": [0.8, 0.5]}},
            {"weighting": "uniform"},
            {},
        ),
        (
            "mlp",
            {"sgd": {"lr": 0.05, "momentum": 0.9, "nesterov": True, "weight_decay": 0.1}},
            {},
            {},
        ),
        ("mlp", {"sgd": {"lr": 0.05, "momentum": 0.9, "dampening": 0.5}}, {"proximal_mu": 3}, {}),
        ("mlp", SGD, {"aggregator": {"median": {}}}, {}),
        ("mlp", SGD, {"aggregator": {"trimmed_mean": {"trim": 0.34}}}, {}),
        ("mlp", SGD, {"aggregator": {"norm_clip": {"max_norm": 0.05}}}, {}),
        (
            "cnn",
            SGD,
            {"outer_optimizer": {"sgd": {"lr": 0.7, "momentum": 0.9, "nesterov": True}}},
            {},
        ),
        (
            "mlp",
            SGD,
            {"outer_optimizer": {"sgd": {"lr": 1, "momentum": 0.9, "dampening": 0.3}}},
            {},
        ),
        (
            "mlp",
            SGD,
            {"outer_optimizer": {"adam": ADAM | {"betas": [0.9, 0.5], "amsgrad": True}}},
            {},
        ),
        ("mlp", SGD, {"outer_optimizer": {"adamw": ADAM | {"betas": [0.9, 0.99]}}}, {}),
        ("mlp", SGD, {"fraction": 0.5}, {}),
    ],
)
def test_full_batch_rounds_on_unequal_shards(shared, kind, optimizer, fedavg, fields):
    module, model = start(shared, kind)
    strategy = {"fedavg": {"rounds": ROUNDS, "local_epochs": EPOCHS} | fedavg}
    job = job_for(model, "site{shard}", "local", strategy, 3, optimizer=optimizer, **fields)
    results = shared.train(job)

    chosen = [[update["shard"] for update in line["updates"]] for line in results.rounds]
    assert [len(shards) for shards in chosen] == [2 if "fraction" in fedavg else 3] * ROUNDS
    before = flat(module)
    federate(module, [[load(shared, f"site{i}") for i in row] for row in chosen], optimizer, fedavg)
    assert_matches(results, module, before)

    tests = [load(shared, f"site{i}", "t10k") for i in range(3)]
    inputs, labels = (torch.cat(part) for part in zip(*tests, strict=True))
    loss = cross_entropy(module(inputs), labels).item()
    assert results.summary["eval"]["loss"] == pytest.approx(loss, abs=1e-4)
    assert results.summary["eval"]["samples"] == len(labels)


def test_strided_shards_of_the_first_samples(shared):
    module, model = start(shared, "cnn")
    job = job_for(
        model, "site2", "strided", {"fedavg": {"rounds": ROUNDS, "local_steps": EPOCHS}}, 3
    )
    job["data"]["limit"] = 8
    results = shared.train(job)
    inputs, labels = load(shared, "site2")
    before = flat(module)
    federate(module, [[(inputs[i:8:3], labels[i:8:3]) for i in range(3)]] * ROUNDS, SGD, {})
    assert_matches(results, module, before)


def test_balanced_shares_of_one_batch_make_the_mean_gradient(shared):
    module, model = start(shared, "mlp")
    job = job_for(model, "site2", "balanced", {"fedavg": {"rounds": 1}}, 3, batch_size=40)
    results = shared.train(job)
    assert sorted(update["samples"] for update in results.rounds[0]["updates"]) == [17, 40, 40]
    assert_matches(results, train_locally(module, load(shared, "site2"), SGD, 1), flat(module))


@pytest.mark.parametrize("length", ["epochs", "steps"])
def test_single_keeps_its_optimiser_between_rounds(shared, length):
    module, model = start(shared, "cnn")
    optimizer = {"adamw": ADAM}
    results = shared.train(
        job_for(model, "site2", "strided", {"single": {length: 5}}, 1, optimizer=optimizer)
    )
    assert results.summary["round"] == 5
    assert_matches(
        results, train_locally(module, load(shared, "site2"), optimizer, 5), flat(module)
    )


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_half_precision_follows_autocast(shared, precision):
    module, model = start(shared, "mlp")
    job = job_for(model, "site2", "strided", {"single": {"epochs": 1}}, 1, precision=precision)
    results = shared.train(job)
    assert results.summary["workers"][0]["precision"] == precision

    inputs, labels = load(shared, "site2")
    full = flat(train_locally(module, (inputs, labels), SGD, 1))
    with torch.autocast("cpu", {"bf16": torch.bfloat16, "fp16": torch.float16}[precision]):
        loss = cross_entropy(module(inputs), labels)
    (loss * 65536).backward()
    expected = flat(module) - 0.05 / 65536 * torch.cat(
        [p.grad.flatten() for p in module.parameters()]
    )
    module.load_state_dict(load_file(results.folder / "model.safetensors"))
    assert (flat(module) - expected).norm() < (flat(module) - full).norm() / 2


@pytest.mark.parametrize("kind", ["cnn", "mlp"])
def test_starting_weights_are_pytorchs_for_the_seed(shared, kind):
    job = job_for({kind: {}}, "site2", "strided", {"single": {}}, 1, seed=11)
    job_id = shared.submit(job)
    shared.finish(job_id)
    torch.manual_seed(11)
    module = (Cnn if kind == "cnn" else Mlp)(SIDE, CLASSES)
    ours = torch.load(shared.download(job_id, "--round=0").folder / "model.pt", weights_only=True)
    assert list(ours) == list(module.state_dict())
    torch.testing.assert_close(ours, module.state_dict(), atol=1e-7, rtol=0)


def test_dropout_and_seed_change_the_model_and_nothing_else_does(shared):
    job = small_job(partition="dirichlet", count=3)
    first = shared.train(job)
    assert len({update["samples"] for update in first.rounds[0]["updates"]}) == 3
    again = shared.train(job | {"name": "other", "evaluation": {"every_rounds": 0}})
    assert again.model_bytes() == first.model_bytes()
    assert again.summary["eval"] == first.summary["eval"]
    assert [line["eval"] is not None for line in again.rounds] == [False, False, True]
    for change in ({"seed": 8}, {"model": {"mlp": {"hidden": [32], "dropout": 0}}}):
        assert shared.train(job | change).model_bytes() != first.model_bytes()
