"""Scripts under secure aggregation, differential privacy and a site's policy."""

import subprocess

import pytest
from safetensors.torch import load_file

from tests.cluster.test_policy import policy_flag, rule_against
from tests.scripts.test_sites import COUNTING, job_for
from tools.processes import BIN

NORMALISED = """
import torch, regatta
from torch import nn
from torch.utils.data import TensorDataset

run = regatta.init()
model = nn.Sequential(nn.Linear(3, 64), nn.BatchNorm1d(64), nn.Linear(64, 1))
model.register_buffer("constant", torch.tensor([0.1, -float(2**100)]))
optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)
rows = torch.randn(24, 3, generator=torch.Generator().manual_seed(run.shard))

def evaluate(model, batches):
    values = torch.cat([x for (x,) in batches])
    own = {"only_here": 1} if run.shard == 0 else {}
    root = regatta.Pooled(values.square().sum(), torch.sqrt)
    return {"loss": model(values).square().mean(), "root": root} | own

run.attach(model, optimizer, test=TensorDataset(rows[: 12 + 4 * run.shard]), evaluate=evaluate)
for (x,) in run.batches(TensorDataset(rows)):
    optimizer.zero_grad()
    loss = (model(x) - 1).square().mean()
    loss.backward()
    optimizer.step()
    run.weight(1 + run.shard)
    run.log(loss=loss)
"""


def test_a_script_has_the_plain_model_under_masks_and_sound_buffers_under_noise(scripts):
    scripts.script(NORMALISED)
    scripts.start_coordinator()
    scripts.start_workers(3, "--allow-scripts")
    job = job_for({"fedavg": {"rounds": 3}}, "local", count=3)
    noise = {"differential": {"clip_norm": 1, "noise_multiplier": 3}}
    plain, masked, noisy = (
        scripts.train(job | privacy)
        for privacy in ({}, {"privacy": {"secure_aggregation": {}}}, {"privacy": noise})
    )
    theirs, ours, last = (load_file(r.folder / "model.safetensors") for r in (plain, masked, noisy))
    assert max((ours[name] - theirs[name]).abs().max() for name in theirs) < 1e-5
    figures = plain.summary["eval"]["metrics"]
    del figures["only_here"]
    assert masked.summary["eval"]["metrics"] == pytest.approx(figures, rel=1e-4)
    assert "only_here" in scripts.events(masked.summary["id"], "withheld")[0]["text"]
    assert masked.summary["train_loss"] == pytest.approx(plain.summary["train_loss"], rel=1e-4)
    assert last["constant"].equal(theirs["constant"]) and last["1.num_batches_tracked"] == 0
    assert last["1.running_var"].min() > 0 and last["1.running_var"].std() > 0.3
    assert noisy.summary["eval"] is None and noisy.summary["train_loss"] is None


def test_under_a_policy_only_listed_code_runs(scripts):
    scripts.script(COUNTING)
    job = job_for({"fedavg": {}}, "local", count=1, pause=0)
    command = [BIN / "worker", "digest", scripts.write(job)]
    digest = subprocess.run(command, capture_output=True, text=True, check=True).stdout.strip()
    scripts.start_coordinator()
    own = [f"--script={name}={scripts.folder / 'train.py'}" for name in ("listed", "other")]
    policy = policy_flag(scripts, {"scripts": [digest, "listed"]})
    scripts.start_workers(1, "--allow-scripts", *own, policy)
    scripts.train(job)
    named = {
        name: {"script": {"name": name, "config": {"pause": 0}}} for name in ("listed", "other")
    }
    scripts.train(job | {"model": named["listed"]})
    assert 'scripts: "other"' in rule_against(scripts, job | {"model": named["other"]})
    scripts.script(f"open({str(scripts.folder / 'ran')!r}, 'w')\n{COUNTING}")
    reason = rule_against(scripts, job)
    assert "digest sha256:" in reason and digest not in reason
    assert not (scripts.folder / "ran").exists()
