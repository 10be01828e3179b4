"""Scripts with state of their own, on several real workers."""

import os
import shutil
import signal

from safetensors.torch import load_file

from tests.scripts.test_example import script_of
from tools.processes import until

# Each step adds to the model the number of steps that its shard's state has seen.
COUNTING = """
import time, torch, regatta
from torch.utils.data import TensorDataset

class Seen:
    steps = 0
    def state_dict(self):
        return {"steps": self.steps, "rows": "kept at the site"}
    def load_state_dict(self, state):
        self.steps = state["steps"]

run = regatta.init()
model, seen = torch.nn.Linear(1, 1, bias=False).double(), Seen()
torch.nn.init.zeros_(model.weight)
optimizer = torch.optim.SGD(model.parameters(), lr=1)
slope = run.config.get("slope", 0)
scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1 + step * slope)

def evaluate(model, batches):
    values = torch.cat([x for (x,) in batches])
    return {"mean": values.mean(), "root": regatta.Pooled(values.sum(), torch.sqrt)}

site = run.shard if run.config.get("local") else 0
test = TensorDataset(torch.full((10 + 20 * site,), 1.0 + site))
run.attach(model, optimizer, seen, scheduler, test=test, evaluate=evaluate)
for _ in run.batches(TensorDataset(torch.zeros(40))):
    assert optimizer.param_groups[0]["lr"] == 1 + run.step * slope or run.step < 5
    seen.steps += 1
    optimizer.zero_grad()
    (-model.weight * seen.steps).sum().backward()
    optimizer.step()
    scheduler.step()
    time.sleep(run.config["pause"])
"""


def job_for(strategy, partition, count=2, **config):
    return {
        "model": {"script": {"path": "train.py", "config": {"pause": 0.03} | config}},
        "data": {"partition": {partition: {}}},
        "batch_size": 4,
        "strategy": strategy,
        "workers": {"count": count, "min": count},
    }


def weight_of(results):
    return load_file(results.folder / "model.safetensors")["weight"].item()


def test_a_sites_state_stays_on_its_disk_and_the_job_goes_back_when_that_is_an_old_one(scripts):
    scripts.script(COUNTING)
    scripts.start_coordinator()
    workers = scripts.start_workers(2, "--allow-scripts")
    job = job_for({"fedavg": {"rounds": 8}}, "local", local=True) | {"checkpoint": {"keep": 8}}
    job_id = scripts.submit(job)
    scripts.reach(job_id, 2)
    own = scripts.folder / "xdg/regatta/worker/w1.private" / job_id
    backup = shutil.copytree(
        own, scripts.folder / "backup", ignore=shutil.ignore_patterns("state-new*")
    )
    scripts.reach(job_id, 5)
    workers[1].kill()
    shutil.rmtree(own)
    backup.rename(own)
    workers[1].start()
    results = scripts.finish(job_id)
    assert scripts.events(job_id, "rolled_back")
    assert weight_of(results) == sum(range(81))
    figures = results.summary["eval"]
    assert abs(figures["metrics"]["root"] - 70**0.5) < 1e-6 and figures["metrics"]["mean"] == 1.75
    roots = sorted(client["metrics"]["root"] ** 2 for client in figures["clients"])
    assert [round(root) for root in roots] == [10, 60]
    assert not any(
        b"kept at the site" in f.read_bytes() for f in scripts.state.glob("jobs/*/round-*")
    )


def test_under_balanced_every_sample_is_trained_once_at_the_schedules_rate(scripts):
    scripts.script(COUNTING)
    results = scripts.run(
        job_for({"fedavg": {"rounds": 4}}, "balanced", slope=0.01) | {"compression": "bf16"}
    )
    results.check_ledger(per_round=40)
    assert {update["shard"] for line in results.rounds for update in line["updates"]} == {0, 1}


def test_a_killed_script_goes_on_from_its_snapshot_within_a_round(scripts):
    scripts.script(COUNTING)
    scripts.start_coordinator()
    [worker] = scripts.start_workers(1, "--allow-scripts")
    job_id = scripts.submit(job_for({"fedavg": {"local_epochs": 10}}, "strided", count=1))
    until((scripts.folder / "xdg/regatta/worker/w0.snapshot").exists, "a snapshot")
    os.kill(script_of(worker), signal.SIGKILL)
    assert weight_of(scripts.finish(job_id)) == sum(range(101))
    assert "going on from this worker's snapshot" in scripts.cli("logs", job_id).stdout
