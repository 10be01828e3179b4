"""The coordinator's side of a script's job, with workers that the tests drive by hand."""

import json
import struct
import zlib

import pytest
import torch
from safetensors.torch import load_file, save_file

from regatta import Client, InvalidJob
from tests.cluster.puppet import CHUNK, Puppet
from tools.processes import until

CAPABILITIES = [
    "model:script",
    *(f"partition:{kind}" for kind in ("strided", "local", "balanced")),
    *(f"strategy:{kind}" for kind in ("single", "fedavg", "local_sgd", "diloco")),
]


class ScriptPuppet(Puppet):
    """Its model is the one number `w`."""

    def answer(self, task, tensors=(), **result):
        """Each tensor is a name, a role and its bytes."""
        layout, chunks = [], []
        for index, (name, role, whole) in enumerate(tensors):
            dtype, size = ("F64", 1) if role == "PARAMETER" else ("U8", len(whole))
            layout.append(
                {"name": name, "dtype": dtype, "shape": [size], "role": f"TENSOR_ROLE_{role}"}
            )
            for offset in range(0, len(whole), CHUNK):
                data = whole[offset : offset + CHUNK]
                chunks.append(
                    {"tensor": index, "offset": offset, "data": data, "crc32": zlib.crc32(data)}
                )
        first = {
            "result": {"ref": task.ref, **result},
            "layout": {"tensors": layout} if layout else None,
        }
        return self.send(
            [self.api.SubmitRequest(**first), *(self.api.SubmitRequest(chunk=c) for c in chunks)]
        )

    def do(self, task, tensors=(), **result):
        assert self.answer(task, tensors, **result) == ("OK", "")

    def update(self, task, value, state=b"", **result):
        tail = [("shard/state", "SHARD_STATE", state)] if state else []
        result = {"samples": 10, "private_state": zlib.crc32(state), **result}
        self.do(task, [weight(value), *tail], **result)

    def fail(self, task, **failure):
        failure = {"ref": task.ref, "error": "it raised", **failure}
        self.hub.Report(
            self.api.ReportRequest(incarnation=self.info.incarnation, failure=failure), timeout=60
        )

    def get(self, task, **what):
        first, *rest = self.hub.Fetch(self.api.FetchRequest(ref=task.ref, **what), timeout=60)
        return {
            info.name: b"".join(part.chunk.data for part in rest if part.chunk.tensor == index)
            for index, info in enumerate(first.layout.tensors)
        }


def weight(value):
    return "w", "PARAMETER", struct.pack("d", value)


def mean(total, count=10):
    return {"sum": total, "weight": count}


@pytest.fixture
def join(api, cluster):
    cluster.start_coordinator()
    (cluster.folder / "train.py").write_text("import regatta")
    puppets = []

    def add(name, **info):
        info.setdefault("capabilities", CAPABILITIES)
        puppets.append(ScriptPuppet(api, cluster.address, name, **info))
        until(lambda: cluster.workers().get(name, {}).get("state") in ("idle", "busy"), name)
        return puppets[-1]

    yield add
    for puppet in puppets:
        puppet.close()


def script_job(strategy, script=(), **fields):
    return {
        "model": {"script": {"path": "train.py", **dict(script)}},
        "strategy": strategy,
        **fields,
    }


def begin(cluster, puppets, strategy, tests=0, frozen=(), **fields):
    fields.setdefault("workers", {"count": len(puppets), "min": len(puppets)})
    job_id = cluster.submit(script_job(strategy, **fields))
    for puppet in puppets:
        puppet.do(puppet.task("describe"), data={"train_samples": 100, "test_samples": tests})
    puppets[0].do(puppets[0].task("initialize"), [weight(0), *frozen])
    return job_id


def finish(cluster, job_id, puppets):
    for puppet in puppets:
        puppet.do(puppet.task("finish"))
    return cluster.finish(job_id)


def trained(results):
    return load_file(results.folder / "model.safetensors")["w"].item()


def await_failure(cluster, job_id):
    return cluster.until(job_id, lambda status: status["state"] == "failed")["reason"]


@pytest.mark.parametrize("through", ["command", "client"])
def test_files_travel_beside_the_starting_weights(cluster, join, through):
    wanted = {
        "train.py": b"import regatta",
        "nets/__init__.py": b"",
        "nets/a/b.py": b"b",
        ".env": b"e",
    }
    for name in (*wanted, "nets/.git/x", "nets/__pycache__/x", "nets/x.pyc"):
        (cluster.folder / name).parent.mkdir(parents=True, exist_ok=True)
        (cluster.folder / name).write_bytes(wanted.get(name, b"left out"))
    save_file({"w": torch.ones(1, dtype=torch.float64)}, cluster.folder / "start.safetensors")
    config = {"net": {"width": 128, "drop": 0.5}, "tags": ["a", None, True]}
    job = script_job({"single": {}}, {"files": ["./nets/", ".env", "train.py"], "config": config})
    job["model"]["init_from"] = "start.safetensors"
    worker = join("a")
    with Client(cluster.address) as client:
        job_id = cluster.submit(job) if through == "command" else client.submit(cluster.write(job))
        task = worker.task("describe")
        assert worker.get(task, module=True) == {f"files/{k}": v for k, v in wanted.items()}
        worker.do(task, data={"train_samples": 10})
        task = worker.task("initialize")
        assert worker.get(task) == {"w": weight(1)[2]}
        worker.do(task, [weight(1)])
        worker.update(worker.task("train"), 2)
        folder = finish(cluster, job_id, [worker]).folder
        client.download(job_id, cluster.folder / "own")
    written = (folder / "job.json").read_text()
    assert written == (cluster.folder / "own/job.json").read_text()
    assert json.loads(written)["model"]["script"]["config"] == config
    assert not (folder / "preprocess.json").exists()


def test_a_missing_file_is_named(api, cluster, join):
    path = cluster.write(script_job({"single": {}}, {"files": ["absent"]}))
    assert "model.script.files" in cluster.cli("validate", path, code=2).stderr
    with Client(cluster.address) as client, pytest.raises(InvalidJob, match="absent"):
        client.submit(path)
    path = cluster.write(script_job({"single": {}}))
    assert "reads its own data" in cluster.cli("validate", path, "--data-dir=.", code=2).stderr
    assert '"path" instead' in cluster.cli("run", path, "--set=model.script.name=a", code=2).stderr
    stub = api.CoordinatorServiceStub(join("a").channel)
    with pytest.raises(Exception, match="lacks the script"):
        stub.SubmitJob(iter([api.SubmitJobRequest(job=script_job({"single": {}}))]), timeout=60)


def test_a_waiting_job_names_the_flag_that_a_worker_lacks(cluster, join):
    plain = [*CAPABILITIES[1:], "script:own"]
    join(
        "a",
        capabilities=plain,
        builtin_refusal="install the extra",
        script_device={"kind": "cuda", "name": "T4"},
    )
    named = {"model": {"script": {"name": "other"}}, "strategy": {"single": {}}}
    builtin = {"model": {"mlp": {}}, "data": {"synthetic": {}}, "strategy": {"single": {}}}
    for job, lack in [
        (script_job({"single": {}}), "--allow-scripts"),
        (named, "--script other=FILE"),
        (builtin, "install the extra"),
    ]:
        assert lack in cluster.status(cluster.submit(job))["waiting_for"]
    assert "install the extra" in cluster.cli("workers").stdout
    own = named | {"model": {"script": {"name": "own"}}, "workers": {"devices": ["T4"]}}
    status = cluster.until(cluster.submit(own), lambda status: status["workers"])
    assert status["workers"][0]["device"] == "T4"


def test_one_process_trains_every_shard_with_its_own_state(cluster, join):
    worker = join("a")
    fedavg = {"rounds": 3, "outer_optimizer": {"sgd": {"momentum": 0.5}}}
    job_id = begin(
        cluster,
        [worker],
        {"fedavg": fedavg},
        frozen=[("mask", "FROZEN", b"m")],
        workers={"count": 3, "processes": 1},
    )
    for state in (b"zero", b"one", b""):
        worker.update(worker.task("train"), 1, state, batch_schedulers=[len(state)])
    assert worker.assignment.main

    task = worker.task("train")
    assert (task.train.shard, task.train.batch_schedulers) == (0, [0, 3, 4])
    assert task.private_states == [zlib.crc32(b"zero")]
    assert worker.get(task) == {"w": weight(1)[2]}
    assert worker.get(task, shard_state=True) == {"shard/state": b"zero"}
    assert "must end with" in worker.answer(task, [weight(1)], samples=1, private_state=7)[1]
    worker.update(worker.task("train"), 1)
    worker.do(worker.task("train"), samples=0)
    task = worker.task("train")
    assert not task.private_states
    worker.update(task, 1, b"two")

    task = worker.task("train")
    assert (task.private_states[-1], worker.get(task)) == (0, {"w": weight(1.5)[2]})
    worker.update(task, 1.5)
    for state in (b"one", b"two"):
        task = worker.task("train")
        assert worker.get(task, shard_state=True) == {"shard/state": state}
        worker.update(task, 1.5, state)
    results = finish(cluster, job_id, [worker])
    assert set(load_file(results.folder / "model.safetensors")) == {"w", "mask"}
    assert trained(results) == 1.75


def test_fewer_processes_get_the_deal_of_all_the_shards(cluster, join):
    worker = join("a")
    job_id = begin(
        cluster,
        [worker],
        {"local_sgd": {"sync_every": 2}},
        batch_size=5,
        workers={"count": 3, "processes": 1},
    )
    for shard in range(3):
        task = worker.task("train")
        assert [(r.begin, r.end) for r in task.train.ranges] == [(10 * shard, 10 * shard + 10)]
        assert (task.train.shard, task.train.span.begin, task.train.span.end) == (shard, 0, 30)
        worker.update(task, shard, b"state")
    assert trained(finish(cluster, job_id, [worker])) == pytest.approx(1)


@pytest.mark.parametrize(("weights", "merged"), [((3, 1), 2), ((0, 0), 4), ((0, 1), 8)])
def test_a_script_weighs_its_update_and_may_stop_the_job(cluster, join, weights, merged):
    a, b = join("a"), join("b")
    job_id = begin(cluster, [a, b], {"fedavg": {"rounds": 9}})
    a.update(a.task("train"), 0, weight_per_sample=weights[0], metrics={"loss": mean(10)})
    b.update(
        b.task("train"), 8, weight_per_sample=weights[1], metrics={"loss": mean(30)}, stop=True
    )
    results = finish(cluster, job_id, [a, b])
    assert trained(results) == merged
    assert [results.summary[key] for key in ("round", "total_rounds", "train_loss")] == [1, 1, 2]
    assert [update["train_loss"] for update in results.rounds[0]["updates"]] == [1, 3]


def test_impossible_figures_are_rejected(cluster, join):
    worker = join("a")
    begin(cluster, [worker], {"fedavg": {"rounds": 9}})
    for result, problem in [
        ({"metrics": {"loss": mean(float("nan"))}}, "loss is NaN"),
        ({"metrics": {"a\n": mean(1)}}, "printable name"),
        ({"metrics": {str(i): mean(1) for i in range(257)}}, "limits are 256"),
        ({"metrics": {"f1": {"counts": [1], "figure": 1}}}, "must be a mean"),
        ({"weight_per_sample": -1}, "negative"),
        ({"batch_schedulers": [256]}, "first 256"),
    ]:
        assert problem in worker.answer(worker.task("train"), [weight(1)], samples=1, **result)[1]
        worker.update(worker.task("train"), 1)


def evaluate_at_sites(cluster, sites, counts):
    job_id = begin(
        cluster,
        sites,
        {"fedavg": {}},
        tests=10,
        data={"partition": {"local": {}}},
        workers={"count": len(sites), "min": 1},
        timeouts={"round": "5s"},
    )
    for site in sites:
        site.update(site.task("train"), 1, private_state=5, metrics={"reward": mean(20)})
    for index, site in enumerate(sites):
        task = site.task("evaluate")
        assert task.private_states == [5]
        metrics = {"f1": {"counts": counts[index], "figure": index}, "mae": mean(10 * index)}
        site.do(task, samples=10, metrics=metrics | {f"own{index}": {"counts": [1], "figure": 7}})
    return job_id


def test_counts_are_pooled_by_a_site_and_no_loss_is_made_up(cluster, join):
    a, b = join("a"), join("b")
    job_id = evaluate_at_sites(cluster, [a, b], [[1, 2], [10, 20]])
    a.task("pool")
    a.close()
    task = b.task("pool")
    assert {name: sums.counts for name, sums in task.pool.sums.items()} == {"f1": [11, 22]}
    b.do(task, metrics={"f1": {"figure": 0.25}})
    task = b.task("finish")
    scraped = cluster.scrape("coordinator")
    assert 'figure="f1"} 0.25' in scraped
    assert "_loss" not in scraped
    b.do(task)
    results = cluster.finish(job_id)
    result = results.summary["eval"]
    assert result["metrics"] == {"f1": 0.25, "mae": 0.5, "own0": 7, "own1": 7}
    assert [client["metrics"]["f1"] for client in result["clients"]] == [0, 1]
    assert (result["loss"], results.summary["train_loss"]) == (None, None)
    assert results.rounds[0]["train_metrics"] == {"reward": 2}
    shown = cluster.cli("status", job_id).stdout + cluster.cli("events", job_id).stdout
    assert ("loss" in shown, "reward 2" in shown, "f1 0.25" in shown) == (False, True, True)
    cluster.cli("tensorboard", results.folder)
    events = next(results.folder.glob("events.*")).read_bytes()
    assert (b"loss" in events, b"train/reward" in events, b"eval/f1" in events) == (
        False,
        True,
        True,
    )


def test_counts_of_unequal_lengths_fail_the_job(cluster, join):
    job_id = evaluate_at_sites(cluster, [join("a"), join("b")], [[1, 2], [1]])
    assert '"f1" cannot be pooled' in await_failure(cluster, job_id)


def test_a_site_keeps_its_state_and_its_loss_rolls_the_job_back(cluster, join):
    site = join("a")
    begin(cluster, [site], {"fedavg": {"rounds": 9}}, data={"partition": {"local": {}}})
    tensors = [weight(1), ("shard/state", "SHARD_STATE", b"rows")]
    assert "not part of" in site.answer(site.task("train"), tensors, samples=1, private_state=5)[1]
    for name in (5, 6):
        site.update(site.task("train"), name, private_state=name)
    site.fail(site.task("train"), intact_states=[5])
    task = site.task("train")
    assert (task.train.from_round, task.private_states) == (1, [5])


@pytest.mark.parametrize("returns", [True, False])
def test_a_site_that_is_away_at_the_end_is_waited_for(cluster, join, returns):
    a, b = join("a"), join("b")
    limit = {"round": "60s" if returns else "3s"}
    job_id = begin(
        cluster, [a, b], {"fedavg": {}}, data={"partition": {"local": {}}}, timeouts=limit
    )
    for site in (a, b):
        site.update(site.task("train"), 3)
    b.task("finish")
    b.close()
    until(lambda: cluster.events(job_id, "left"), "b to leave")
    a.do(a.task("finish"))
    if returns:
        b = join("b")
        b.do(b.task("describe"), data={"train_samples": 100})
        b.do(b.task("finish"))
    assert trained(cluster.finish(job_id)) == 3
    missed = [e["worker"] for e in cluster.events(job_id, "left") if "to its end" in e["text"]]
    assert missed == ([] if returns else ["b"])


def test_the_main_scripts_files_join_the_results(cluster, join):
    a, b = join("a"), join("b")
    job_id = begin(cluster, [a, b], {"fedavg": {}}, frozen=[("out/empty", "FROZEN", b"model")])
    for worker in (a, b):
        worker.update(worker.task("train"), 3)
    files = {"out/empty": b"", "out/plots/big": bytes(range(256)) * 9000}
    tensors = [(name, "FROZEN", data) for name, data in files.items()]
    assert a.task("finish").finish.main
    assert "only the main" in b.answer(b.task("finish"), tensors)[1]
    b.do(b.task("finish"))
    a.close()
    assert "plain path" in b.answer(b.task("finish"), [("out/../x", "FROZEN", b"x")])[1]
    task = b.task("finish")
    assert (task.finish.main, b.get(task)) == (True, {"w": weight(3)[2]})
    b.do(task, tensors)

    folders = [cluster.finish(job_id).folder, cluster.folder / "own"]
    with Client(cluster.address) as client:
        client.download(job_id, folders[1])
        for folder in folders:
            assert {name: (folder / name).read_bytes() for name in files} == files
            assert bytes(load_file(folder / "model.safetensors")["out/empty"].numpy()) == b"model"
        cluster.cli("download", job_id, "--out", folders[0], "--round=0")
        assert not (folders[0] / "out").exists()
        (folders[1] / "out/empty").write_text("the user's")
        with pytest.raises(FileExistsError):
            client.download(job_id, folders[1])


def test_a_job_that_fails_after_its_last_round_says_where_the_model_is(cluster, join):
    worker = join("a")
    job_id = begin(cluster, [worker], {"single": {}})
    worker.update(worker.task("train"), 3, b"average")
    task = worker.task("finish")
    assert worker.get(task, shard_state=True) == {"shard/state": b"average"}
    worker.fail(task, permanent=True)
    assert f"download {job_id} --round 1" in await_failure(cluster, job_id)
    assert trained(cluster.download(job_id, "--round=1")) == 3
    cluster.cli("resume", job_id)
    worker.do(worker.task("describe"), data={"train_samples": 100})
    assert trained(finish(cluster, job_id, [worker])) == 3
