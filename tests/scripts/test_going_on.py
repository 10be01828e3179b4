"""A script's job that stops early or is extended, and the figures that it need not log."""

import pytest
import torch

from tests.scripts.loops import ROWS, parts, step
from tests.scripts.test_sites import COUNTING, job_for, weight_of
from tools.processes import until


@pytest.mark.parametrize(
    ("kind", "unit", "partition"),
    [
        ("fedavg", "rounds", "local"),
        ("local_sgd", "rounds", "strided"),
        ("ddp", "steps", "strided"),
    ],
)
def test_an_extended_script_goes_on_with_its_state(scripts, kind, unit, partition):
    scripts.script(
        COUNTING.replace('time.sleep(run.config["pause"])', "pass")
        + "(run.out_dir / 'end').write_text(str(seen.steps))"
    )
    scripts.start_coordinator()
    scripts.start_workers(2, "--allow-scripts")
    more = {"sync_every": 3} if kind == "local_sgd" else {}
    short, long = (
        job_for({kind: {unit: n} | more}, partition, local=partition == "local") for n in (4, 8)
    )
    job_id = scripts.train(short).summary["id"]
    until(
        lambda: not list(scripts.folder.glob(f"xdg/regatta/worker/*/{job_id}/files")),
        "the workers to tidy up",
    )
    refusal = scripts.cli("resume", job_id, "--set=model.script.config.slope=1", code=2).stderr
    assert "model.script.config.slope: cannot change" in refusal
    scripts.cli("resume", job_id, f"--set=strategy.{kind}.{unit}=8")
    extended, whole = scripts.finish(job_id), scripts.train(long)
    assert weight_of(extended) == weight_of(whole)
    ends = [[path.read_text() for path in r.folder.glob("out/end")] for r in (extended, whole)]
    assert ends[0] == ends[1] and bool(ends[0]) == (partition != "local")


@pytest.mark.parametrize("strategy", [{"fedavg": {"rounds": 50}}, {"ddp": {"epochs": 50}}])
def test_a_script_stops_early_by_its_own_figure_and_still_runs_to_its_end(scripts, strategy):
    scripts.script(COUNTING + "(run.out_dir / 'end').write_text('done')")
    job = job_for(strategy, "strided", pause=0)
    results = scripts.run(
        job | {"evaluation": {"best": {"metric": "root", "mode": "max"}, "patience": 2}}
    )
    assert sum(line["eval"] is not None for line in results.rounds) == 3
    assert results.summary["stopped_early"] and (results.folder / "out/end").read_text() == "done"
    assert results.summary["train_metrics"]["lr"] == 1
    failure = scripts.run(job | {"evaluation": {"patience": 2}}, code=1)
    assert 'no figure "loss". Submit it again' in failure and "of mean, root" in failure


@pytest.mark.parametrize("own", [{}, {"grad_norm": 7.0}])
def test_the_rate_and_the_norm_are_logged_unless_the_script_has_its_own(alone, own):
    run = alone.init({"single": {"steps": 1}})
    model, optimizer = parts(lr=0.25)
    run.attach(model, optimizer)
    for batch in run.batches(ROWS):
        step(model, optimizer, batch)
        norm = torch.cat([p.grad.flatten() for p in model.parameters()]).norm().item()
        run.log(**own)
    assert alone.results().summary["train_metrics"] == pytest.approx(
        {"lr": 0.25, "grad_norm": norm} | own
    )
