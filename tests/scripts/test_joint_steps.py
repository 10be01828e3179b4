"""A script's steps under `ddp` and `fsdp`, on the ranks of a launch, against plain PyTorch."""

import json
import os
import re
import subprocess

import pytest
import torch
from safetensors.torch import save_file
from torch import nn

from tests.scripts import joint
from tests.scripts.loops import ROWS, parts, step
from tests.scripts.ranks import check_joint

pytestmark = pytest.mark.filterwarnings("ignore:.*lr_scheduler.step")
KINDS = pytest.mark.parametrize("kind", ["ddp", "fsdp"])

# The ranks, the options of the loop, and the job's fields.
LOOPS = {
    "ranks without samples": (3, {"count": 49, "loaders": 1}, {}),
    "weights": (2, {"tokens": True}, {}),
    "micro-batches": (2, {"count": 39, "tokens": True, "micro": True}, {"micro_batch_size": 3}),
    "one rank skips": (2, {"skips": True}, {}),
    "all ranks skip": (1, {"skips": True}, {}),
    "a scaler's overflow on one rank": (2, {"scaled": True}, {}),
    "compiled": (2, {"compiled": True}, {}),
    "reentrant checkpointing": (2, {"reentrant": True}, {}),
    "one rank stops": (2, {"stop_at": 4}, {}),
}  # fmt: skip


@KINDS
@pytest.mark.parametrize("name", LOOPS)
def test_a_loop_matches_plain_pytorch_on_the_joined_batches(ranks, kind, name):
    count, options, fields = LOOPS[name]
    results = ranks.train(count, {kind: {"epochs": 3}}, options=options, **fields)
    expected = check_joint(results, 3, count, **options)
    for rank, tensors in enumerate(ranks.given):
        whole = expected if kind == "ddp" or rank == 0 else {}
        torch.testing.assert_close(tensors, whole, rtol=0, atol=1e-6)


def interrupt(run):
    if run.step % 4 == 3 and run.is_main:
        subprocess.run(["kill", "--", f"-{os.getpid()}"], start_new_session=True, check=True)


def interrupted(run, **options):
    # As a launcher does, it signals the loader's processes too.
    os.setpgid(0, 0)
    return joint.train(run, on_step=interrupt, loaders=1, **options)


@pytest.mark.parametrize("strategy", [{"ddp": {}}, {"fsdp": {}}, {"fsdp": {"shard": "gradients"}}])
def test_a_launch_goes_on_with_other_ranks_and_the_same_joined_batch(ranks, strategy):
    strategy = {kind: settings | {"epochs": 4} for kind, settings in strategy.items()}
    for count in (2, 3):
        ends = ranks.launch(count, strategy, interrupted, {"count": 96}, batch_size=24 // count)
        assert [getattr(end, "code", end) for end in ends] == [75] * count, ranks.logs
        assert json.loads((ranks.out / "summary.json").read_text())["state"] == "paused"
    results = ranks.train(1, strategy, options={"count": 96}, batch_size=24)
    assert "Going on from round" in ranks.logs
    check_joint(results, 4, 1, size=24, count=96, calm=False)


def rates_of(run):
    model, optimizer = parts()
    scheduler = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0.1, run.total_steps(ROWS))
    run.attach(model, optimizer, scheduler)
    rates = []
    for batch in run.batches(ROWS):
        rates.append(optimizer.param_groups[0]["lr"])
        step(model, optimizer, batch)
        scheduler.step()
    return rates


def test_a_schedule_never_goes_back_when_a_launch_gets_more_steps(ranks):
    ranks.train(2, {"ddp": {"steps": 6}}, rates_of)
    first = ranks.given[0]
    assert first == pytest.approx([0.1 - 0.015 * done for done in range(6)])
    assert ranks.train(2, {"ddp": {"steps": 10}}, rates_of).summary["round"] == 10
    assert ranks.given == [pytest.approx([first[-1]] * 4)] * 2


@KINDS
def test_a_launch_starts_from_given_weights(ranks, kind):
    torch.manual_seed(joint.SEED)
    given = dict(joint.Net().state_dict()) | {"attached.1.0": torch.tensor(1.0).double()}
    given["unused"] = torch.tensor([3.0, 4.0]).double()
    del given["layers.2.bias"]
    save_file(given, ranks.folder / "start.safetensors")
    model = {"script": {"path": "train.py"}, "init_from": "start.safetensors"}
    results = ranks.train(2, {kind: {"steps": 2}}, model=model)
    assert torch.load(results.folder / "model.pt")["unused"].tolist() == [3, 4]


def body(lines, shards=True):
    """A loop with that body."""
    return {"lines": lines, "shards": shards}


def run_body(run, lines, shards):
    model = nn.Embedding(2, 1, sparse=True) if "sparse" in lines else nn.Linear(1, 1)
    model.to(run.device)
    if shards is True:
        run.fully_shard(model)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    if shards == "late":
        run.fully_shard(model)
    run.attach(model, optimizer)
    for batch in run.batches(ROWS):
        x = batch[0].to(run.device)
        names = {"run": run, "optimizer": optimizer, "model": model, "x": x, "sparse": x.long()}
        exec(lines, names | {"back": lambda x=x: model(x).sum().backward()})


MISTAKES = {
    "twice": ("ddp", body("back(); back(); optimizer.step()"), "second backward.*micro_batches"),
    "no step": ("ddp", body("back()"), r"without optimizer.step\(\)"),
    "no pass": ("ddp", body("optimizer.step()"), r"no backward pass.*run.skip\(\)"),
    "late weight": ("ddp", body("back(); run.weight(2)"), "run.weight has come after backward"),
    "late skip": ("ddp", body("back(); run.skip()"), "run.skip has come after backward"),
    "sparse": ("ddp", body("model(sparse).sum().backward()"), "sparse=True"),
    "not sharded": ("fsdp", body("back()", shards=False), r"run.fully_shard\(model\)"),
    "sharded late": ("fsdp", body("back()", shards="late"), "from before it was sharded"),
    "half a pass": ("fsdp", body("model(x); run.skip()"), "before the forward pass"),
}  # fmt: skip


@pytest.mark.parametrize("mistake", MISTAKES)
def test_a_loop_that_would_be_wrong_raises_and_says_what_to_write(ranks, mistake):
    kind, options, message = MISTAKES[mistake]
    [error] = ranks.launch(1, {kind: {"steps": 3}}, run_body, options)
    assert isinstance(error, ValueError) and re.search(message, str(error)), error


def test_a_micro_batch_size_obliges_the_script_even_while_its_batches_fit(ranks):
    options = body("back(); optimizer.step()")
    [error] = ranks.launch(1, {"ddp": {"steps": 3}}, run_body, options, micro_batch_size=8)
    assert "run.micro_batches" in str(error)


@KINDS
def test_gradients_that_are_not_finite_are_never_applied(ranks, kind):
    lines = "(model(x).sum() / (1 - run.is_main)).backward(); optimizer.step()"
    ends = ranks.launch(2, {kind: {"steps": 3}}, run_body, body(lines))
    assert all(isinstance(end, BaseException) for end in ends)
    assert "NaN or infinity" in ranks.logs and not list(ranks.out.rglob("*.safetensors"))


def test_a_schedule_that_was_sized_by_a_damaged_checkpoint_is_not_used(ranks):
    ranks.train(1, {"ddp": {"steps": 6}}, rates_of)
    for path in ranks.out.glob("checkpoints/*.safetensors"):
        path.write_bytes(path.read_bytes()[:-1])
    ranks.launch(1, {"ddp": {"steps": 10}}, rates_of)
    assert "Start the same command again" in ranks.logs
