"""local_sgd, diloco, ddp and compression on real processes, against PyTorch."""

import pytest
import torch
from safetensors.torch import load_file
from torch.nn.functional import cross_entropy

from tests.cluster.jobs import SAMPLES, small_job
from tests.cluster.oracle import (
    ADAM,
    SITES,
    LocalSteps,
    assert_matches,
    flat,
    job_for,
    load,
    make_optimizer,
    make_sites,
    start,
)

pytestmark = pytest.mark.trainer_only

ROUNDS, STEPS = 4, 2
NESTEROV = {"sgd": {"lr": 0.7, "momentum": 0.9, "nesterov": True}}
MOMENTUM = {"sgd": {"lr": 0.05, "momentum": 0.9}}


@pytest.fixture(scope="module", autouse=True)
def sites(shared):
    make_sites(shared)


def all_sites(cluster, split="train"):
    return [load(cluster, f"site{i}", split) for i in range(len(SITES))]


def joined(shards):
    return [torch.cat(part) for part in zip(*shards, strict=True)]


def weights_of(results):
    tensors = load_file(results.folder / "model.safetensors")
    return torch.cat([tensors[name].flatten() for name in sorted(tensors)])


@pytest.mark.parametrize("transport", ["mesh", "hub"])
@pytest.mark.parametrize(
    ("kind", "optimizer", "strategy", "settings"),
    [
        ("cnn", {"adamw": ADAM}, "local_sgd", {}),
        ("cnn", {"adamw": ADAM}, "diloco", {}),
        ("mlp", MOMENTUM, "diloco", {"outer_optimizer": {"adam": ADAM | {"betas": [0.9, 0.5]}}}),
    ],
)
def test_local_steps_on_unequal_sites(shared, transport, kind, optimizer, strategy, settings):
    module, model = start(shared, kind)
    lengths = {"rounds": ROUNDS, "sync_every": STEPS, "transport": transport}
    chosen = {strategy: lengths | settings}
    results = shared.train(job_for(model, "site{shard}", "local", chosen, 3, optimizer=optimizer))

    before = flat(module)
    outer = settings.get("outer_optimizer", NESTEROV if strategy == "diloco" else None)
    oracle = LocalSteps(module, all_sites(shared), optimizer, outer)
    for _ in range(ROUNDS):
        oracle.round(STEPS)
    assert_matches(results, module, before)
    inputs, labels = joined(all_sites(shared, "t10k"))
    loss = cross_entropy(module(inputs), labels).item()
    assert results.summary["eval"]["loss"] == pytest.approx(loss, abs=1e-4)
    assert [line["eval"]["samples"] for line in results.rounds] == [len(labels)] * ROUNDS


@pytest.mark.parametrize(
    ("kind", "path", "partition", "fields"),
    [
        ("cnn", "site{shard}", "local", {}),
        ("cnn", "site2", "strided", {"micro_batch_size": 13}),
        ("mlp", "site2", "balanced", {}),
    ],
)
def test_ddp_steps_on_the_mean_gradient_of_all_samples(shared, kind, path, partition, fields):
    module, model = start(shared, kind)
    optimizer = {"adamw": ADAM}
    job = job_for(model, path, partition, {"ddp": {"steps": 6}}, 3, optimizer=optimizer, **fields)
    results = shared.train(job)

    inputs, labels = joined(all_sites(shared)) if partition == "local" else load(shared, path)
    before = flat(module)
    stepper = make_optimizer(optimizer, module)
    for _ in range(6):
        stepper.zero_grad()
        cross_entropy(module(inputs), labels).backward()
        stepper.step()
    assert_matches(results, module, before)


@pytest.mark.parametrize(
    ("model", "precision", "tolerance"),
    [
        ({"cnn": {}}, "fp32", 1e-5),
        # It fills several buckets.
        ({"mlp": {"hidden": [600, 600, 600], "dropout": 0}}, "fp32", 1e-5),
        ({"mlp": {"dropout": 0}}, "fp16", 2e-3),
    ],
)
def test_ddp_equals_one_worker_with_the_joined_batch(shared, model, precision, tolerance):
    # The 97 samples leave one for each epoch's last step, so two ranks are empty.
    fields = {"optimizer": MOMENTUM, "precision": precision}
    three = shared.train(
        job_for(model, "site2", "strided", {"ddp": {"epochs": 2}}, 3, batch_size=16, **fields)
    )
    one = shared.train(
        job_for(model, "site2", "strided", {"single": {"epochs": 2}}, 1, batch_size=48, **fields)
    )
    torch.testing.assert_close(weights_of(three), weights_of(one), atol=tolerance, rtol=0)
    assert three.summary["round"] == three.summary["total_rounds"] == 6
    assert [line["round"] for line in three.rounds] == [3, 6]
    assert three.summary["eval"]["loss"] == pytest.approx(one.summary["eval"]["loss"], abs=0.01)
    assert three.check_stream() == 2 * 97


def test_both_transports_deal_the_same_samples_and_a_second_run_gives_the_same_bytes(shared):
    def run(transport):
        diloco = {"rounds": 9, "sync_every": 7, "transport": transport}
        return shared.train(small_job(count=3, optimizer=MOMENTUM, strategy={"diloco": diloco}))

    mesh, hub = run("mesh"), run("hub")
    assert mesh.check_stream() == hub.check_stream() > 2 * SAMPLES
    assert [[u["ranges"] for u in line["updates"]] for line in mesh.rounds] == [
        [u["ranges"] for u in line["updates"]] for line in hub.rounds
    ]
    torch.testing.assert_close(weights_of(mesh), weights_of(hub), atol=1e-5, rtol=0)
    assert run("mesh").model_bytes() == mesh.model_bytes()
    assert run("hub").model_bytes() == hub.model_bytes()


def quantised(values, codec):
    if codec == "bf16":
        return values.bfloat16().float()
    blocks = values.flatten().split(256)
    scales = [(block.abs().max() / 127).clamp(min=1e-30) for block in blocks]
    parts = [(block / scale).round() * scale for block, scale in zip(blocks, scales, strict=True)]
    return torch.cat(parts).view_as(values)


@pytest.mark.parametrize("codec", ["bf16", "int8"])
def test_a_compressed_hub_update_is_the_quantised_change(shared, codec):
    module, model = start(shared, "cnn")
    strategy = {"fedavg": {"local_steps": STEPS}}
    exact, coded = (
        shared.train(job_for(model, "site2", "strided", strategy, 1, compression=compression))
        for compression in ("none", codec)
    )
    trained = load_file(exact.folder / "model.safetensors")
    expected = {k: v - quantised(v - trained[k], codec) for k, v in module.state_dict().items()}
    ours = load_file(coded.folder / "model.safetensors")
    torch.testing.assert_close(ours, expected, atol=2e-8, rtol=0)
    assert coded.model_bytes() != exact.model_bytes()
    sizes = [value.numel() for value in trained.values()]
    assert exact.summary["bytes_sent"] == 4 * sum(sizes)
    assert coded.summary["bytes_sent"] == sum(
        2 * size if codec == "bf16" else size + 4 * -(-size // 256) for size in sizes
    )


@pytest.mark.parametrize("transport", ["mesh", "hub"])
@pytest.mark.parametrize(("codec", "ratio"), [("bf16", 2), ("int8", 3.9)])
def test_error_feedback_keeps_the_error_of_many_rounds_to_that_of_one(
    shared, transport, codec, ratio
):
    _, model = start(shared, "mlp")

    def error_after(rounds):
        strategy = {"local_sgd": {"rounds": rounds, "sync_every": 1, "transport": transport}}
        job = job_for(model, "site{shard}", "local", strategy, 3, optimizer={"sgd": {"lr": 0.01}})
        exact, coded = (shared.train(job | {"compression": name}) for name in ("none", codec))
        saved = exact.summary["bytes_sent"] / coded.summary["bytes_sent"]
        assert saved == pytest.approx(ratio, rel=0.02)
        return (weights_of(coded) - weights_of(exact)).norm()

    # Without feedback, 64 independent errors would add up to eight times one.
    assert 0 < error_after(64) < 3 * error_after(1)
