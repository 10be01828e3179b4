"""A shard's inner state, when the processes that hold it come and go."""

import json

from tools.processes import until

SCRIPT = """
import json, os, pathlib, signal, time, torch, regatta
run = regatta.init()
folder = pathlib.Path(run.config["folder"])
rows = torch.utils.data.TensorDataset(torch.randn(32, 2))
model = torch.nn.Linear(2, 1)
optimizer = torch.optim.AdamW(model.parameters(), 0.1)
halving = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
average = torch.optim.swa_utils.AveragedModel(model)
run.attach(model, optimizer, halving, average)

def first_time(what):
    return run.config.get(what) and not (folder / what).exists() and not (folder / what).touch()

for batches in run.epochs(rows):
    for (x,) in batches:
        assert optimizer.param_groups[0]["lr"] == 0.1 / 2**run.epoch
        if run.step == 9 and not run.is_main and first_time("kill"):
            stat = pathlib.Path(f"/proc/{os.getppid()}/stat").read_text()
            os.kill(int(stat.rsplit(")", 1)[1].split()[1]), signal.SIGKILL)
            time.sleep(1)
        optimizer.zero_grad()
        model(x).square().mean().backward()
        optimizer.step()
        average.update_parameters(model)
    halving.step()
if run.is_main and first_time("crash"):
    os._exit(9)
if run.is_main:
    figures = [int(average.n_averaged), average.module.bias.item()]
    (run.out_dir / "average.json").write_text(json.dumps(figures))
"""


def job_for(scripts, **config):
    scripts.script(SCRIPT)
    return {
        "model": {
            "script": {"path": "train.py", "config": config | {"folder": str(scripts.folder)}}
        },
        "batch_size": 4,
        "strategy": {"diloco": {"rounds": 4, "sync_every": 4}},
        "workers": {"count": 2, "min": 2},
    }


def average_of(results):
    return json.loads((results.folder / "out/average.json").read_text())


def test_a_shard_waits_for_its_worker_and_the_end_has_the_lowest_shards_state(scripts):
    calm = scripts.run(job_for(scripts))
    shaken = scripts.run(job_for(scripts, kill=True, crash=True))
    assert (scripts.folder / "kill").exists() and (scripts.folder / "crash").exists()
    assert shaken.model_bytes() == calm.model_bytes()
    assert average_of(shaken) == average_of(calm) and average_of(calm)[0] == 16


def test_a_worker_that_replaces_another_has_all_its_state_but_the_optimisers(scripts):
    scripts.start_coordinator()
    workers = scripts.start_workers(2, "--allow-scripts")
    job = job_for(scripts, kill=True)
    job["compression"] = "int8"
    job_id = scripts.submit(job)
    until(lambda: not all(worker.running for worker in workers), "the kill", 60)
    scripts.start_worker("new", "--allow-scripts")
    assert average_of(scripts.finish(job_id))[0] == 16
    assert "start afresh" in scripts.cli("logs", job_id).stdout
    assert not scripts.events(job_id, "task_failed")
