"""Lightning and transformers' Trainer on `run.rounds`."""

import copy
import json
import runpy

import pytest
import torch
from transformers import Trainer

from tools.processes import ROOT


def run_example(scripts, name):
    scripts.copy_examples()
    return scripts.run(json.loads((scripts.folder / f"{name}.json").read_text()))


def test_lightning_learns(scripts):
    results = run_example(scripts, "with_lightning")
    example = runpy.run_path(str(ROOT / "examples/script/with_lightning.py"))
    model = example["Regression"]()
    model.load_state_dict(torch.load(results.folder / "model.pt"))
    x, y = example["data_of"](7)[:]
    assert (model.net(x) - y).square().mean() < 0.1 * y.var()
    assert results.summary["samples"] == 4 * 500
    assert results.summary["train_loss"] < 0.5 * results.rounds[0]["train_loss"]


def test_trainer_gives_the_mean_of_its_own_runs(scripts):
    results = run_example(scripts, "with_trainer")
    example = runpy.run_path(str(ROOT / "examples/script/with_trainer.py"))
    torch.manual_seed(0)
    model = example["make_model"]()
    for number in range(1, 5):
        own = [copy.deepcopy(model) for _ in range(2)]
        for shard, one in enumerate(own):
            settings = example["arguments"](scripts.folder / "oracle", 2, 16, seed=number)
            output = Trainer(one, settings, train_dataset=example["data_of"](shard)).train()
        for mean, first, second in zip(*(one.parameters() for one in (model, *own)), strict=True):
            mean.data = 0.4 * first.detach() + 0.6 * second.detach()
    assert results.summary["train_loss"] == pytest.approx(output.training_loss, abs=0.1)
    model.cpu().eval()
    ours = copy.deepcopy(model)
    ours.load_state_dict(torch.load(results.folder / "model.pt"))
    ids = torch.stack([sample["input_ids"] for sample in example["data_of"](7)])
    torch.testing.assert_close(ours(ids).logits, model(ids).logits, rtol=0, atol=0.01)
