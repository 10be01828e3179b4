"""No trained model is lost or replaced, and exit code 0 means that it is the one asked for."""

import json
import os
import random
import signal
import sqlite3
from contextlib import closing

import h5py
import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from tests.cluster.adapters import save_base, save_clients
from tests.cluster.jobs import endless_job, mesh_job, personalized_job, small_job
from tests.cluster.tables import as_csv, boats, failure_of, predict, save, table_job
from tests.cluster.text import assert_same_model, make_tokens, start_gpt2
from tools.cluster import Results
from tools.launch import Launch
from tools.processes import BIN, children_of, until

WAYS = ["run", "launch", "download"]


def short_job(seed=1, **fields):
    return small_job(count=1, seed=seed, strategy={"single": {"steps": 2}}) | fields


def write_results(cluster, way, job, out, *flags, code=0):
    """Gives what the command wrote. A download needs a running cluster."""
    if way == "launch":
        return Launch(cluster, job, 1, *flags, out=out).end(code)
    if way == "run":
        subject = cluster.write(job)
    else:
        subject = cluster.submit(job)
        cluster.cli("wait", subject)
    done = cluster.cli(way, subject, "--out", out, *flags, code=code)
    return done.stdout + done.stderr


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize("way", WAYS)
def test_only_overwrite_replaces_another_jobs_results_and_none_of_them_stays(shared, way):
    out = shared.fresh_path("out")
    model = {"gpt2": {"vocab_size": 8, "n_positions": 4, "n_embd": 4, "n_layer": 1, "n_head": 1}}
    text = {"model": model, "data": {"synthetic": {"samples": 10}}, "strategy": {"single": {}}}
    write_results(shared, "run", text, out)
    (out / "notes.txt").write_text("mine")
    before = contents(out)
    assert "--overwrite" in write_results(shared, way, short_job(), out, code=2)
    assert contents(out) == before
    write_results(shared, way, short_job(), out, "--overwrite")
    assert out / "config.json" in before and not (out / "config.json").exists()
    assert Results(out).model_bytes() != before[out / "model.safetensors"]
    assert (out / "notes.txt").read_text() == "mine"


@pytest.mark.parametrize("way", WAYS)
def test_nothing_replaces_a_file_that_regatta_did_not_write(shared, way):
    out = shared.fresh_path("mine")
    out.mkdir()
    for name in ("summary.json", "model.pt", "adapter_model.safetensors"):
        (out / name).write_text('{"written_by": "my own script"}')
    before = contents(out)
    refusal = write_results(shared, way, short_job(), out, "--overwrite", code=2)
    assert "Regatta did not write" in refusal
    assert contents(out) == before


def test_nothing_replaces_a_jobs_own_input(shared):
    out = shared.fresh_path("out")
    write_results(shared, "run", short_job(), out)
    before = contents(out)
    job = short_job(model={"mlp": {"hidden": [32]}, "init_from": f"{out.name}/model.safetensors"})
    for way in ("run", "launch"):
        assert "which the job reads" in write_results(shared, way, job, out, "--overwrite", code=2)
    assert contents(out) == before


def test_predict_replaces_only_earlier_predictions(shared):
    table = save(shared, as_csv(boats()))
    results = shared.train(table_job(table.name, ignore=["name"]))
    given, out = save(shared, as_csv(boats(3))), shared.fresh_path("predictions.csv")
    for target, code in ((out, 0), (out, 0), (table, 2), (given, 2)):
        command = [BIN / "worker", "predict", results.folder, "--input", given, "--out", target]
        assert shared.start("predict", *command).wait() == code
    assert table.read_text() == as_csv(boats())
    assert "NaN" in predict(
        shared, results.folder, save(shared, as_csv([["x", "1e60"] + [""] * 3])), 1
    )


def test_a_folder_is_claimed_from_the_start_and_a_launch_picks_a_free_one(cluster, monkeypatch):
    monkeypatch.chdir(cluster.folder)
    run = cluster.start("run", BIN / "coordinator", "run", cluster.write(endless_job(count=1)))
    run.expect("round 2 of")
    assert "is using" in write_results(
        cluster, "launch", short_job(), "runs/small", "--overwrite", code=1
    )
    run.signal(signal.SIGINT)
    assert run.wait() == 130
    assert "--overwrite" in write_results(cluster, "run", short_job(), "runs/small", code=2)
    assert cluster.start("launch", BIN / "worker", "launch", cluster.write(short_job())).wait() == 0
    assert Results(cluster.folder / "runs/small-2").summary["state"] == "succeeded"


def test_overwrite_without_out_takes_the_jobs_own_folder(cluster, monkeypatch):
    monkeypatch.chdir(cluster.folder)
    for seed, flags in ((1, []), (2, []), (2, ["--overwrite"]), (3, ["--overwrite"])):
        cluster.cli("run", cluster.write(short_job(seed)), *flags)
    jobs = sorted(cluster.folder.glob("runs/*/job.json"), key=lambda path: path.parent.name)
    assert [json.loads(path.read_text())["seed"] for path in jobs] == [1, 2, 3]


@pytest.mark.parametrize("way", ["run", "launch"])
@pytest.mark.parametrize("partition", ["strided", "local"])
def test_the_same_settings_on_other_data_are_another_job(cluster, way, partition):
    def write_data(value):
        with h5py.File(cluster.folder / "a.h5", "w") as file:
            file["x"], file["y"] = np.ones((200, 2), "f4"), np.arange(200) % 2
            file["x"][1::4] = value

    job = short_job(data={"hdf5": {"path": "a.h5"}, "partition": {partition: {}}})
    out, fresh = cluster.folder / "out", cluster.folder / "fresh"
    write_data(1)
    for _ in range(2):
        write_results(cluster, way, job, out)
    first = Results(out).model_bytes()
    write_data(2)
    assert "--overwrite" in write_results(cluster, way, job, out, code=2)
    assert Results(out).model_bytes() == first
    write_data(3)
    write_results(cluster, way, job, out, "--overwrite")
    write_results(cluster, way, job, fresh)
    assert Results(out).model_bytes() == Results(fresh).model_bytes() != first


def test_run_leaves_checkpoints_alone_whose_record_is_damaged(cluster):
    job, out = cluster.write(endless_job(count=1)), cluster.folder / "out"
    run = cluster.start("run", BIN / "coordinator", "run", job, "--out", out)
    run.expect("round 2 of")
    run.signal(signal.SIGINT)
    run.wait()
    [state] = out.glob(".state-*")
    with closing(sqlite3.connect(state / "regatta.db")) as database, database:
        database.execute("UPDATE jobs SET record = x'ff', spare = x'ff'")
    before = contents(state / "jobs")
    assert "They are left alone" in cluster.cli("run", job, "--out", out, code=1).stderr
    assert contents(state / "jobs") == before != {}


def test_run_goes_on_after_its_folder_was_renamed(cluster):
    project = cluster.folder / "project"
    project.mkdir()
    (project / "t.csv").write_text(as_csv(boats()))
    (project / "job.json").write_text(json.dumps(table_job("t.csv", 10**6, ignore=["name"])))
    for folder, spelling in ((project, "job.json"), (cluster.folder / "renamed", "./job.json")):
        project = project.rename(folder)
        command = [BIN / "coordinator", "run", spelling, "--out=out"]
        run = cluster.start("run", "env", f"--chdir={folder}", *command)
        run.expect("committed")
        run.signal(signal.SIGINT)
        assert run.wait() == 130
    assert "Going on from round" in run.output()


def test_a_download_that_is_killed_never_leaves_a_summary_beside_another_model(shared):
    big = {"model": {"mlp": {"hidden": [1024, 2048]}}, "evaluation": {"max_batches": 1}}
    jobs = [shared.submit(short_job(seed) | big) for seed in (1, 2)]
    models = {job_id: shared.finish(job_id).model_bytes() for job_id in jobs}
    out = shared.fresh_path("out")
    for name in ("summary.json", "metrics.jsonl", "model.safetensors"):
        shared.cli("download", jobs[0], "--out", out, "--overwrite")
        written = (out / name).stat().st_ino
        command = [BIN / "coordinator", "download", jobs[1], "--out", out, "--overwrite"]
        download = shared.start("download", *command)
        while download.running and any(e.inode() == written for e in os.scandir(out)):
            pass
        download.kill()
        if (out / "summary.json").exists():
            assert Results(out).model_bytes() == models[Results(out).summary["id"]]
    shared.cli("download", jobs[1], "--out", out, "--overwrite")
    assert Results(out).model_bytes() == models[jobs[1]]
    assert not list(out.glob(".*"))


@pytest.mark.parametrize(
    ("way", "kind"), [("run", "single"), ("launch", "ddp"), ("download", "ddp"), ("run", "fsdp")]
)
def test_the_best_model_is_exported_beside_the_last(shared, way, kind):
    chance = random.Random(0)
    rows = [[round(chance.gauss(0, 1), 3) for _ in range(6)] for _ in range(150)]
    rows = [[*row, int(row[0] + chance.gauss(0, 1) > 0)] for row in rows]
    job = table_job(save(shared, as_csv(rows, [*"abcdef", "kind"])).name)
    job["model"]["mlp"]["hidden"] = [128]
    out, short = shared.fresh_path("out"), shared.fresh_path("short")
    write_results(shared, way, job | {"strategy": {kind: {"epochs": 40}}}, out)
    last, best = Results(out), Results(out / "best")
    losses = {line["round"]: line["eval"]["loss"] for line in last.rounds if line["eval"]}
    assert best.summary["eval"]["round"] == min(losses, key=losses.get) < max(losses)
    epochs = list(losses).index(best.summary["eval"]["round"]) + 1
    write_results(shared, way, job | {"strategy": {kind: {"epochs": epochs}}}, short)
    assert best.model_bytes() == Results(short).model_bytes()


@pytest.mark.parametrize("kind", ["ddp", "fsdp", "diloco"])
def test_a_pause_stores_what_a_mesh_has_trained(shared, kind):
    strategy = {kind: {"rounds": 10**8, "sync_every": 10} if kind == "diloco" else {"steps": 10**8}}
    job_id = shared.submit(small_job(strategy=strategy, checkpoint={"interval": "1h"}))
    reached = shared.reach(job_id, 20)["round"]
    shared.cli("pause", job_id)
    status = shared.status(job_id)
    assert status["state"] == "paused"
    assert status["checkpoint_round"] == status["round"] >= reached
    shared.download(job_id).check_stream()


def test_ctrl_c_stores_what_a_mesh_has_trained(cluster):
    job = cluster.write(mesh_job("ddp", count=1, minimum=1, evaluation={"every_rounds": 0}))
    run = cluster.start("run", BIN / "coordinator", "run", job, "--out", cluster.folder / "out")
    reached = int(run.expect(r"step (\d\d+) of")[1])
    run.signal(signal.SIGINT)
    assert run.wait() == 130
    run.start()
    assert int(run.expect(r"Going on from round (\d+)")[1]) >= reached


def test_a_requeue_signal_does_not_wait_for_an_evaluation(cluster):
    job = mesh_job("ddp", count=1, minimum=1, batch_size=1)
    job["data"]["synthetic"]["samples"] = 400_000
    job["evaluation"] = {"every_rounds": 3, "holdout": 0.99}
    launch = Launch(cluster, job, 1, "--duty-cycle=0.01")
    launch.ranks[0].expect("training loss")
    launch.ranks[0].signal(signal.SIGUSR1)
    assert "evaluated" not in launch.end(75)
    assert list(launch.out.glob("checkpoints/round-*.record"))


def test_a_download_refuses_a_damaged_last_round_and_a_failed_job(shared):
    out = shared.fresh_path("out")
    job_id = shared.submit(small_job(count=1))
    shared.cli("wait", job_id)
    os.truncate(shared.state / f"jobs/{job_id}/round-000003.safetensors", 100)
    assert "--round" in shared.cli("download", job_id, "--out", out, code=1).stderr
    assert shared.download(job_id, "--round=2").summary["round"] == 2
    job_id = shared.submit(small_job(count=1, optimizer={"sgd": {"lr": 1e30}}))
    shared.cli("wait", job_id, code=1)
    assert "untrained" in shared.cli("download", job_id, "--out", out, code=1).stderr
    assert not out.exists()


def test_an_evaluation_that_is_nan_is_no_success(shared):
    job = short_job(optimizer={"sgd": {"lr": 1e30}}, strategy={"ddp": {"steps": 1}})
    for way in ("run", "launch"):
        assert "NaN" in write_results(shared, way, job, shared.fresh_path("out"), code=1)
    rows = boats()
    rows[0][1] = "1e60"
    paths = [save(shared, as_csv(table)).name for table in (boats(), rows)]
    assert "NaN" in failure_of(shared, table_job(paths[0], test_path=paths[1], ignore=["name"]))


@pytest.mark.parametrize("kind", ["ddp", "fsdp"])
def test_the_joined_batch_is_the_jobs_whoever_is_present(shared, kind):
    job = small_job(count=4, minimum=1, strategy={kind: {"steps": 12}}, timeouts={"join": "0s"})
    job |= {"model": {"mlp": {"hidden": [32], "dropout": 0}}, "optimizer": {"sgd": {"lr": 0.1}}}
    results = shared.train(job)
    assert results.check_stream() == 12 * 4 * 20
    alone = job | {"batch_size": 80, "workers": {"count": 1}, "strategy": {"ddp": {"steps": 12}}}
    assert_same_model(results, shared.train(alone))


def test_the_survivor_trains_what_was_owed_in_the_last_round(cluster):
    cluster.start_coordinator()
    workers = cluster.start_workers(2, "--duty-cycle=0.03")
    job = small_job(minimum=1, batch_size=1, strategy={"diloco": {"sync_every": 800}})
    job_id = cluster.submit(job)
    cluster.until(job_id, lambda s: sum(w["progress"] > 0 for w in s["workers"]) == 2)
    workers[1].kill()
    assert cluster.finish(job_id).check_stream() == 1600


def site_job(cluster, strategy, minimum):
    for shard in range(2):
        (cluster.folder / f"s{shard}.csv").write_text(as_csv(boats(150, shard)))
    job = table_job("s{shard}.csv", ignore=["name"]) | {"strategy": strategy}
    job["data"]["partition"] = {"local": {}}
    return job | {"workers": {"count": 2, "min": minimum, "ids": ["w0", "w1"]}}


@pytest.mark.parametrize("strategy", [{"fedavg": {"rounds": 60}}, {"ddp": {"steps": 400}}], ids=str)
def test_a_site_that_is_left_out_is_named(cluster, strategy):
    cluster.start_coordinator()
    workers = cluster.start_workers(2, "--duty-cycle=0.1")
    job_id = cluster.submit(site_job(cluster, strategy, 1))
    cluster.reach(job_id, 2)
    workers[1].kill()
    done = cluster.cli("wait", job_id)
    assert "(w1) had no part" in (done.stdout + done.stderr).splitlines()[-1]
    [site] = cluster.download(job_id).summary["left_out"]
    assert site["worker"] == "w1" and site["rounds"] > 0


def test_a_launch_leaves_no_site_out_without_leave(cluster):
    job = site_job(cluster, {"ddp": {}}, 2) | {"workers": {"count": 2, "min": 2}}
    assert "workers.count" in Launch(cluster, job, 1).end(2)


def test_a_site_that_comes_back_with_other_data_fails_the_job(cluster):
    cluster.start_coordinator()
    workers = cluster.start_workers(2, "--duty-cycle=0.1")
    job_id = cluster.submit(site_job(cluster, {"fedavg": {"rounds": 10**6}}, 2))
    cluster.reach(job_id, 2)
    workers[1].kill()
    (cluster.folder / "s1.csv").write_text(as_csv(boats(150, 9)))
    workers[1].start()
    assert "w1: its local data has changed" in cluster.cli("wait", job_id, code=1).stderr


def test_samples_that_change_while_a_job_is_paused_fail_it(cluster):
    with h5py.File(cluster.folder / "a.h5", "w") as file:
        file["x"], file["y"] = np.ones((200, 2), "f4"), np.arange(200) % 2
    cluster.start_coordinator()
    [worker] = cluster.start_workers(1)
    job_id = cluster.submit(endless_job(count=1, data={"hdf5": {"path": "a.h5"}}))
    cluster.reach(job_id, 2)
    cluster.cli("pause", job_id)
    until(lambda: not worker.trainer(), "the trainer to end")
    with h5py.File(cluster.folder / "a.h5", "r+") as file:
        file["x"][1] = 2
    cluster.cli("resume", job_id)
    assert "differs from the job's" in cluster.cli("wait", job_id, code=1).stderr


@pytest.mark.parametrize("cut", [False, True], ids=["rewritten", "cut short"])
def test_a_mapped_file_that_changes_under_a_launch_is_named(cluster, cut):
    _, model = start_gpt2(cluster)
    ids, data = make_tokens(cluster, 2000)
    job = mesh_job("ddp", count=1, minimum=1, model=model, data=data)
    launch = Launch(cluster, job, 1)
    launch.ranks[0].expect("training loss")
    with (cluster.folder / data["tokens"]["path"]).open("r+b") as file:
        file.truncate(0) if cut else file.write(ids.flip(0).numpy().astype("uint16").tobytes())
    assert "tokens.bin changed while the job was reading it" in launch.end(1, 90)


def private_job(cluster, rounds):
    _, model = save_base(cluster, "gpt2")
    data, _ = save_clients(cluster, "gpt2", [20, 15], validation=12)
    settings = {"rounds": rounds, "share": "expert_0", "trust": {"uniform": {}}}
    return personalized_job(model, data, {"experts": [2]}, **settings)


def test_run_keeps_the_private_tensors_of_a_client_that_misses_the_end(cluster):
    job = private_job(cluster, 40)
    job |= {"workers": {"count": 2, "min": 1}, "evaluation": {"every_rounds": 0}}
    cluster.env["REGATTA_DUTY_CYCLE"] = "0.3"
    out = cluster.folder / "out"
    run = cluster.start("run", BIN / "coordinator", "run", cluster.write(job), "--out", out)
    run.expect("round 3 of")
    os.kill(children_of(run.pid)[-1], signal.SIGSTOP)
    assert run.wait(120) == 0
    assert "had no part" in run.output()
    folders = sorted((out / "private").iterdir())
    assert [folder.name for folder in folders] == ["worker-0", "worker-1"]
    for folder in folders:
        [path] = folder.glob("*.safetensors")
        tensors = load_file(path)
        assert any("router" in name for name in tensors)
        assert all(map(torch.all, map(torch.isfinite, tensors.values())))
    assert (out / "private").stat().st_mode & 0o77 == 0


def test_a_damaged_private_state_takes_the_job_back_to_a_round_that_is_whole(cluster):
    cluster.start_coordinator()
    workers = cluster.start_workers(2)
    job_id = cluster.submit(private_job(cluster, 10**6) | {"workers": {"count": 2}})
    cluster.reach(job_id, 4)
    cluster.cli("pause", job_id)
    last = cluster.status(job_id)["round"]
    until(lambda: not any(worker.trainer() for worker in workers), "the trainers to end")
    [path] = cluster.folder.glob(f"xdg/**/w0.private/{job_id}/state-*.round-{last}")
    path.write_bytes(path.read_bytes()[:-1] + b"?")
    cluster.cli("resume", job_id)
    cluster.reach(job_id, last + 2)
    assert cluster.events(job_id, "rolled_back")[0]["text"].endswith(f"round {last - 1}.")
