"""`resume --set`, and starting from another job's model."""

import json
import math

import pytest

import regatta
from tests.cluster.adapters import save_base, save_clients
from tests.cluster.jobs import endless_job, personalized_job, small_job
from tests.cluster.keys import Keys
from tests.cluster.tables import as_csv, boats, save, table_job
from tests.cluster.text import client_tensors
from tools.cluster import Results
from tools.processes import until

STILL = {"sgd": {"lr": 0}}


@pytest.mark.parametrize(
    ("kind", "unit", "count", "settings"),
    [
        ("fedavg", "rounds", 2, {"outer_optimizer": {"adam": {}}}),
        ("single", "epochs", 1, {}),
        ("ddp", "steps", 2, {}),
        ("fsdp", "epochs", 2, {}),
    ],
)
def test_four_rounds_and_four_more_give_the_bytes_of_eight(shared, kind, unit, count, settings):
    short, long = (small_job(count=count, strategy={kind: {unit: n} | settings}) for n in (4, 8))
    job_id = shared.train(short).summary["id"]
    assert f"--set strategy.{kind}.{unit}=N" in shared.cli("resume", job_id, code=1).stderr
    shared.cli("resume", job_id, "--set", f"strategy.{kind}.{unit}=8")
    extended, whole = shared.finish(job_id), shared.train(long)
    assert extended.model_bytes() == whole.model_bytes()
    assert extended.summary["samples"] == whole.summary["samples"]
    assert json.loads((extended.folder / "job.json").read_text())["strategy"][kind][unit] == 8
    [event] = shared.events(job_id, "changed")
    assert event["text"] == f"strategy.{kind}.{unit} from 4 to 8"


@pytest.mark.trainer_only
@pytest.mark.parametrize("pruned", [True, False])
def test_clients_keep_what_an_extension_needs_and_report_their_experts_or_ranks(shared, pruned):
    _, model = save_base(shared, "gpt2")
    data, _ = save_clients(shared, "gpt2", [6, 3, 5])
    lora, settings = {"ranks": [3], "experts": [2]}, {"export_private": True}
    if pruned:
        lora = {"ranks": [5, 2, 3], "pruning": {"weight": 2, "keep": 0.6}}
        settings["aggregation"] = "hetlora"
    jobs = [personalized_job(model, data, lora, rounds=n, **settings) for n in (2, 4)]
    for job in jobs:
        del job["optimizer"]["schedule"]
    job_id = shared.train(jobs[0]).summary["id"]
    folders = list(shared.folder.glob(f"xdg/regatta/worker/*.private/{job_id}"))
    until(lambda: [len(list(f.iterdir())) for f in folders] == [1, 1, 1], "the workers to tidy up")
    shared.cli("resume", job_id, "--set", "strategy.personalized.rounds=4")
    extended, whole = shared.finish(job_id), shared.train(jobs[1])
    for result, ours, theirs in zip(
        extended.summary["eval"]["clients"],
        client_tensors(extended.folder),
        client_tensors(whole.folder),
        strict=True,
    ):
        assert all(ours[name].equal(theirs[name]) for name in theirs)
        figures = result["metrics"]
        if pruned:
            ranks = [float(value) for name, value in ours.items() if name.endswith("active_rank")]
            assert figures["lora_rank"] == pytest.approx(sum(ranks) / len(ranks))
        else:
            assert figures["expert_0_use"] + figures["expert_1_use"] == pytest.approx(1)
            assert 0 < figures["expert_0_use"] < 1


def test_a_retuned_rate_holds_from_the_next_round_and_outlives_the_coordinator(cluster):
    coordinator = cluster.start_coordinator()
    workers = cluster.start_workers(2)
    before = cluster.train(small_job(2))
    job_id = before.summary["id"]
    for worker in workers:
        worker.kill()
    until(lambda: not cluster.workers(), "the workers to go")
    cluster.cli(
        "resume",
        job_id,
        "--set=strategy.fedavg.rounds=4",
        "--set=optimizer.adam.lr=0",
        "--set=batch_size=10",
    )
    coordinator.kill()
    for process in (coordinator, *workers):
        process.start()
    coordinator.addresses()
    after = cluster.finish(job_id)
    assert [line["train_metrics"]["lr"] for line in after.rounds] == pytest.approx(
        [0.003, 0.003, 0, 0]
    )
    assert after.model_bytes() == before.model_bytes()


def test_a_job_that_stopped_early_goes_on_only_with_more_patience(shared):
    job_id = shared.train(small_job(6, optimizer=STILL, evaluation={"patience": 2})).summary["id"]
    assert shared.status(job_id)["round"] == 3
    refusal = shared.cli("resume", job_id, "--set=strategy.fedavg.rounds=9", code=2).stderr
    assert "evaluation.patience" in refusal and shared.status(job_id)["state"] == "succeeded"
    shared.cli("resume", job_id, "--set=evaluation.patience=4")
    assert shared.finish(job_id).summary["round"] == 5
    with regatta.Client(shared.address) as client:
        client.resume(job_id, {"evaluation.patience": None})
    summary = shared.finish(job_id).summary
    assert summary["round"] == 6 and not summary["stopped_early"]


@pytest.mark.parametrize(
    ("setting", "named"),
    [
        ("model.mlp.hidden=[8]", "model.mlp.hidden"),
        ("seed=1", "seed"),
        ("workers.count=3", "workers.count"),
        ("optimizer.sgd.lr=0.1", "stored optimiser is of another kind"),
        ("strategy.ddp.epochs=3", "keeps its unit"),
        ("strategy.fedavg.rounds=9", "strategy"),
        ("evaluation.best.metric=f1", "evaluation.best"),
        ('evaluation.metrics=["r2"]', '"r2" is for numbers'),
        ("strategy.ddp.steps=3", "would still end"),
        ("optimiser.adam.lr=1", "unknown key"),
    ],
)
def test_a_change_that_cannot_apply_is_refused_by_name_and_changes_nothing(shared, setting, named):
    job_id = shared.train(small_job(strategy={"ddp": {"steps": 4}})).summary["id"]
    with regatta.Client(shared.address) as client:
        before = client.settings(job_id)
        assert (
            named
            in shared.cli("resume", job_id, "--set=priority=3", "--set", setting, code=2).stderr
        )
        assert client.settings(job_id) == before
    assert shared.status(job_id)["state"] == "succeeded" and not shared.events(job_id, "changed")


def test_a_queued_job_takes_any_change_and_a_running_one_only_the_queues(shared):
    job_id = shared.submit(endless_job(count=9))
    shared.cli("resume", job_id, "--set=workers.count=2", "--set=model.mlp.hidden=[8]")
    shared.reach(job_id, 1)
    assert "Pause it first" in shared.cli("resume", job_id, "--set=seed=1", code=1).stderr
    shared.cli("priority", job_id, "-2")
    assert shared.status(job_id)["priority"] == -2
    shared.cli("resume", job_id, "--set=time_limit=1s")
    status = shared.until(job_id, lambda status: status["state"] == "cancelled")
    assert "time_limit of 1s" in status["reason"] and status["run_seconds"] >= 1


@pytest.mark.parametrize("strategy", [{"fedavg": {"rounds": 10**8}}, {"ddp": {"steps": 10**8}}])
def test_a_job_at_its_time_limit_keeps_its_rounds_and_resumes_for_as_long_again(shared, strategy):
    # The limit includes starting the job, so it is set from how long that takes on this machine.
    job_id = shared.submit(small_job(strategy=strategy))
    limit = 3 + math.ceil(2 * shared.reach(job_id, 1)["run_seconds"])
    shared.cli("resume", job_id, f"--set=time_limit={limit}s")
    first = shared.until(job_id, lambda status: status["state"] == "cancelled")
    assert shared.download(job_id).summary["round"] >= first["round"] > 0
    shared.cli("resume", job_id)
    second = shared.until(job_id, lambda status: status["state"] == "cancelled")
    assert second["round"] > first["round"]
    assert second["run_seconds"] >= first["run_seconds"] + limit


@pytest.mark.trainer_only
def test_init_from_takes_a_folder_its_archive_or_a_job_with_their_preprocessing(shared):
    first = shared.train(table_job(save(shared, as_csv(boats())).name, rounds=3))
    job_id, folder = first.summary["id"], first.folder.name
    # Its own statistics would differ.
    later = table_job(save(shared, as_csv(boats(seed=1)), "later.csv").name, rounds=1) | {
        "optimizer": STILL
    }

    def columns(results):
        return json.loads((results.folder / "preprocess.json").read_text())["table"]

    def starting_from(name):
        return later | {"model": later["model"] | {"init_from": name}}

    with regatta.Client(shared.address) as client:
        for name in (folder, f"{folder}/model.pt", f"job:{job_id[:-3]}"):
            for submit in (shared.submit, lambda job: client.submit(shared.write(job))):
                results = shared.finish(submit(starting_from(name)))
                assert results.model_bytes() == first.model_bytes()
                assert columns(results) == columns(first)
    assert f'"job:{job_id}"' in (results.folder / "job.json").read_text()

    out = shared.fresh_path("out")
    shared.cli("run", shared.write(starting_from(folder)), "--out", out)
    assert Results(out).model_bytes() == first.model_bytes()
    same = shared.cli(
        "run", shared.write(starting_from(folder)), "--out", first.folder, "--overwrite", code=2
    )
    assert "model.safetensors" in same.stderr
    assert (
        "Download that one"
        in shared.cli("run", shared.write(starting_from("job:x")), code=2).stderr
    )
    with (first.folder / "model.pt").open("ab") as file:
        file.write(b"edited")
    shared.cli("submit", shared.write(starting_from(f"{folder}/model.pt")), code=2)


def test_only_a_jobs_owner_changes_it_or_starts_from_it(cluster):
    keys = Keys(cluster, "--user=bob")
    cluster.start_coordinator(keys.server)
    cluster.start_workers(2, keys.pool)
    job_id = cluster.train(small_job()).summary["id"]
    job = small_job(model={"mlp": {"hidden": [32]}, "init_from": f"job:{job_id}/best"})
    for command in (
        ["submit", cluster.write(job)],
        ["priority", job_id, "1"],
        ["resume", job_id, "--set=name=mine"],
    ):
        assert "belongs to ada" in cluster.cli(*command, keys.flag("users/bob"), code=1).stderr
    assert cluster.train(job).summary["round"] == 3
