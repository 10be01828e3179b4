"""gpt2 and resnet50, tokens, schedules and clipping, against transformers and torchvision."""

import copy
import json
import math
import subprocess

import pytest
import torch
from safetensors.torch import load_file, load_model, save_file
from torch.nn.functional import cross_entropy
from torchvision.models import resnet50
from transformers import GPT2LMHeadModel, get_scheduler

from tests.cluster.gpus import DEVICE, REAL
from tests.cluster.oracle import first_epoch, flat, make_optimizer, step_on
from tests.cluster.text import (
    LENGTH,
    NO_DROPOUT,
    TINY,
    loss_on,
    make_tokens,
    start_gpt2,
    tensors_of,
    windows,
)
from tools.launch import Launch
from tools.processes import BUILD
from tools.reference import MNIST

pytestmark = pytest.mark.trainer_only

SHAKESPEARE = MNIST.parent / "tinyshakespeare/input.txt"
IMAGES = {"synthetic": {"samples": 12, "shape": [3, 64, 64], "classes": 7}}


def assert_probe_matches(cluster, module, model, data, batch):
    """`module` gives logits, and its gradients are those of the mean cross-entropy."""
    job = cluster.write({"model": model, "data": data, "strategy": {"single": {}}})
    given, found = cluster.fresh_path("batch"), cluster.fresh_path("found")
    save_file({name: value.contiguous() for name, value in batch.items()}, given)
    weights = cluster.folder / model["init_from"]
    subprocess.run(
        [BUILD / "tests/model_probe", job, weights, given, found], check=True, timeout=120
    )

    # Another device's rounding would put a few ReLUs on the other side of zero.
    torch.backends.cudnn.allow_tf32 = False
    module.to(DEVICE)
    batch = {name: value.to(DEVICE) for name, value in batch.items()}

    def logits():
        output = module(batch["inputs"])
        return getattr(output, "logits", output)

    module.eval()
    expected = {"logits": logits().detach()}
    module.train()
    loss = cross_entropy(logits().flatten(0, -2), batch["labels"].flatten())
    loss.backward()
    expected |= {"loss": loss.detach()} | dict(module.named_buffers())
    expected |= {name: parameter.grad for name, parameter in module.named_parameters()}
    assert min(p.grad.abs().max() for p in module.parameters()) > 2e-4
    torch.testing.assert_close(load_file(found, DEVICE), expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("recompute", [False, True])
def test_gpt2_has_the_logits_and_gradients_of_transformers(cluster, recompute):
    # The head takes these 3 x 125 tokens in two unequal chunks.
    config = TINY | {"vocab_size": 50257, "n_positions": 130, "n_inner": 50}
    module, model = start_gpt2(cluster, config, noise=0.2)
    ids = torch.randint(0, 50257, (3, 126))
    model |= {"activation_checkpointing": recompute}
    batch = {"inputs": ids[:, :-1], "labels": ids[:, 1:]}
    assert_probe_matches(cluster, module, model, {"synthetic": {}}, batch)


@pytest.mark.parametrize("recompute", [False, True])
def test_resnet50_has_the_logits_gradients_and_statistics_of_torchvision(cluster, recompute):
    torch.manual_seed(1)
    module = resnet50(num_classes=7)
    for name, value in module.state_dict().items():
        if value.dim() == 1:
            value.add_(0.1 * torch.rand_like(value))
        # At full strength, sixteen fresh residual branches blow up any rounding error.
        if name.endswith("bn3.weight"):
            value.mul_(0.1)
    save_file(module.state_dict(), cluster.folder / "init.safetensors")
    model = {"resnet50": {}, "init_from": "init.safetensors", "activation_checkpointing": recompute}
    batch = {"inputs": torch.randn(4, 3, 64, 64), "labels": torch.tensor([0, 3, 6, 3])}
    assert_probe_matches(
        cluster, module.to(memory_format=torch.channels_last), model, IMAGES, batch
    )


def assert_starts_like(results, module):
    for name, value in tensors_of(results).items():
        like = module.state_dict()[name]
        if name in dict(module.named_parameters()):
            spread = 6 * like.std().item() / math.sqrt(like.numel())
            assert value.mean().item() == pytest.approx(like.mean().item(), abs=2 * spread), name
            assert value.std().item() == pytest.approx(like.std().item(), abs=2 * spread), name


def test_resnet50_starts_as_torchvisions_does_and_its_exports_load_there(shared):
    # The last of the 10 training samples is a batch by itself, and ends as one value per channel.
    data = {"synthetic": IMAGES["synthetic"] | {"shape": [3, 32, 32]}}
    job = {
        "model": {"resnet50": {}},
        "data": data,
        "batch_size": 3,
        "optimizer": {"sgd": {"lr": 0}},
    }
    results = shared.train(job | {"strategy": {"single": {}}})
    module = resnet50(num_classes=7)
    assert_starts_like(results, module)
    module.load_state_dict(torch.load(results.folder / "model.pt", weights_only=True), strict=True)
    module.load_state_dict(tensors_of(results), strict=True)
    assert module.bn1.num_batches_tracked == 4


@pytest.mark.parametrize("dtype", ["uint8", "uint16", "uint32"])
def test_gpt2_starts_as_transformers_does_and_its_exports_give_the_same_perplexity_there(
    shared, dtype
):
    ids, data = make_tokens(shared, 150, dtype)
    job = {"model": {"gpt2": TINY}, "data": data, "optimizer": {"sgd": {"lr": 0}}}
    results = shared.train(job | {"strategy": {"fedavg": {}}, "workers": {"count": 2}})
    module, facts = GPT2LMHeadModel.from_pretrained(results.folder, output_loading_info=True)
    assert not any(facts.values())
    assert_starts_like(results, GPT2LMHeadModel(module.config))
    module.load_state_dict(torch.load(results.folder / "model.pt", weights_only=True), strict=True)
    load_model(module, results.folder / "model.safetensors", strict=True)
    score = results.summary["eval"]
    assert score["perplexity"] == pytest.approx(
        loss_on(module, windows(ids)).exp().item(), rel=1e-5
    )
    right = module(windows(ids)[:, :-1]).logits.argmax(-1) == windows(ids)[:, 1:]
    assert score["accuracy"] == pytest.approx(right.float().mean().item())
    assert score["samples"] == 150


@pytest.mark.parametrize(
    ("strategy", "count"),
    [
        ({"single": {"epochs": 8}}, 1),
        ({"fedavg": {"rounds": 4, "local_epochs": 2}}, 1),
        ({"local_sgd": {"rounds": 2, "sync_every": 4}}, 1),
        ({"ddp": {"epochs": 8}}, 3),
        ({"fsdp": {"steps": 8}}, 3),
    ],
)
@pytest.mark.parametrize("shape", ["constant", "cosine"])
def test_the_schedule_and_clipping_are_those_of_transformers(shared, strategy, count, shape):
    module, model = start_gpt2(shared)
    ids, data = make_tokens(shared, 10)
    least = {"min_lr": 0.1} if shape == "cosine" else {}
    optimizer = {"sgd": {"lr": 0.5}, "clip_grad_norm": 0.7}
    optimizer["schedule"] = {shape: {"warmup_steps": 3} | least}
    job = {"model": model, "data": data, "optimizer": optimizer, "micro_batch_size": 3}
    results = shared.train(job | {"strategy": strategy, "workers": {"count": count}})

    stepper = torch.optim.SGD(module.parameters(), lr=0.5)
    name = "cosine_with_min_lr" if least else "constant_with_warmup"
    schedule = get_scheduler(name, stepper, 3, 8, scheduler_specific_kwargs=least)
    norms = []
    for _ in range(8):
        stepper.zero_grad()
        loss_on(module, windows(ids)).backward()
        norms.append(torch.nn.utils.clip_grad_norm_(module.parameters(), 0.7))
        stepper.step()
        schedule.step()
    assert min(norms) < 0.7 < max(norms)
    expected = {name: value.detach() for name, value in module.named_parameters()}
    torch.testing.assert_close(tensors_of(results), expected, atol=1e-5, rtol=0)


def test_activation_checkpointing_saves_memory_and_changes_no_byte_even_with_dropout(cluster):
    def run(recompute):
        config = {"vocab_size": 64, "n_positions": 128, "n_embd": 64, "n_head": 4}
        # On a GPU, the layers must outweigh the room that cuBLAS keeps for itself.
        config["n_layer"] = 24 if REAL else 12
        model = {"gpt2": config, "activation_checkpointing": recompute}
        job = {"model": model, "data": {"synthetic": {"samples": 40}}, "batch_size": 32}
        launch = Launch(
            cluster, job | {"micro_batch_size": 16, "strategy": {"single": {"steps": 2}}}, 1
        )
        return launch.finish().model_bytes(), launch.memory()[0]

    (plain, plain_peak), (recomputed, peak) = run(False), run(True)
    assert recomputed == plain
    assert peak < plain_peak / 2


def test_the_logits_of_a_batch_are_never_held_at_once(cluster):
    model = {"gpt2": {"n_positions": 128, "n_embd": 8, "n_layer": 1, "n_head": 1}}
    # A GPU takes four times as many logits at a time.
    size = 160 if REAL else 40
    job = {"model": model, "data": {"synthetic": {"samples": size * 5 // 4}}, "batch_size": size}
    launch = Launch(cluster, job | {"strategy": {"single": {"steps": 1}}}, 1)
    launch.finish()
    assert launch.memory()[0] < size * 128 * 50257 * 4 / 3


@pytest.mark.parametrize(
    ("contents", "error"),
    [
        (b"\1\0" * 50 + b"\1", "not whole uint16 ids"),
        (b"\1\0" * 50 + b"\x65\0", "holds the token 101, but the model's vocab_size is 101"),
        (b"\1\0" * LENGTH, "Change data.sequence_length"),
        (b"", "its 0 tokens"),
        (b"\x93NUMPY" + b"\0" * 100, "its header is damaged"),
        (None, "No such file"),
    ],
)
def test_a_bad_token_file_fails_the_job_by_name(shared, contents, error):
    path = shared.fresh_path("bad.bin")
    if contents is not None:
        path.write_bytes(contents)
    data = {"tokens": {"path": path.name}, "sequence_length": LENGTH}
    job_id = shared.submit({"model": {"gpt2": TINY}, "data": data, "strategy": {"single": {}}})
    reason = shared.until(job_id, lambda status: status["state"] == "failed")["reason"]
    assert error in reason
    assert path.name in reason


def test_starting_weights_whose_head_is_not_tied_are_refused(cluster):
    module, model = start_gpt2(cluster)
    weights = {name: value.clone() for name, value in module.state_dict().items()}
    job = {"model": model, "data": {"synthetic": {}}, "strategy": {"single": {"steps": 1}}}
    save_file(weights, cluster.folder / model["init_from"])
    Launch(cluster, job, 1).finish()
    weights["lm_head.weight"] += 1
    save_file(weights, cluster.folder / model["init_from"])
    assert "differ, but the model ties them" in Launch(cluster, job, 1).end(1)


def test_a_users_own_config_json_is_never_replaced_or_removed(cluster):
    job = {"model": {"mlp": {}}, "data": {"synthetic": {}}, "strategy": {"single": {"steps": 1}}}
    out = Launch(cluster, job, 1).finish().folder
    (out / "config.json").write_text('{"mine": 1}')
    Launch(cluster, job, 1, out=out).finish()
    other = Launch(cluster, job | {"model": {"gpt2": TINY}}, 1, "--overwrite", out=out)
    assert "would replace" in other.end(2)
    assert json.loads((out / "config.json").read_text()) == {"mine": 1}


@pytest.mark.skipif(not SHAKESPEARE.exists(), reason="../shared/data/tinyshakespeare is absent")
@pytest.mark.parametrize("kind", ["ddp", "diloco"])
def test_gpt2_learns_shakespeare_as_it_does_in_pytorch(shared, kind):
    text = SHAKESPEARE.read_bytes()
    parts = {"path": text[:-16385], "test_path": text[-16385:]}
    for name, part in parts.items():
        (shared.folder / name).write_bytes(part)
    train, test = (windows(torch.tensor(list(part)), 64) for part in parts.values())
    config = {"vocab_size": 256, "n_positions": 64, "n_embd": 64, "n_layer": 2, "n_head": 4}
    module, model = start_gpt2(shared, config | NO_DROPOUT, noise=0)
    inner, outer = {"adamw": {"lr": 0.003}}, {"sgd": {"lr": 0.7, "momentum": 0.5, "nesterov": True}}
    diloco = {"rounds": 12, "sync_every": 25, "outer_optimizer": outer}
    job = {
        "model": model,
        "data": {"tokens": {name: name for name in parts} | {"dtype": "uint8"}},
        "optimizer": inner | {"clip_grad_norm": 1},
        "batch_size": 8,
        "strategy": {kind: {"steps": 300} if kind == "ddp" else diloco},
        "workers": {"count": 2},
        "evaluation": {"every_rounds": 50 if kind == "ddp" else 2},
    }
    ours = [line["eval"]["loss"] for line in shared.train(job).rounds if line["eval"]]

    replicas = [module] if kind == "ddp" else [copy.deepcopy(module) for _ in range(2)]
    steppers = [make_optimizer(inner, replica) for replica in replicas]
    outer_stepper = make_optimizer(outer, module)
    order = torch.tensor(first_epoch(len(train)))[: 300 * 16]
    if kind == "diloco":
        # Each worker has one half of a round's samples.
        order = order.view(12, 2, 25, 8).transpose(1, 2).flatten()
    batches = iter(order.split(16 // len(replicas)))
    theirs = []
    for step in range(1, 301):
        for replica, stepper in zip(replicas, steppers, strict=True):
            stepper.zero_grad()
            loss_on(replica, train[next(batches)]).backward()
            torch.nn.utils.clip_grad_norm_(replica.parameters(), 1)
            stepper.step()
        if kind == "diloco" and step % 25 == 0:
            step_on(outer_stepper, module, flat(module) - sum(map(flat, replicas)) / 2)
            for replica in replicas:
                replica.load_state_dict(module.state_dict())
        if step % 50 == 0:
            theirs.append(loss_on(module, test).item())
    print(f"{kind}: ours {ours}, PyTorch's {theirs}")
    assert ours == pytest.approx(theirs, rel=0.01)
    # Knowing only how common each byte is gives 3.3.
    assert ours[-1] < 2.5
