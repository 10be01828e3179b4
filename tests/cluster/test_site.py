"""What a daemon's site gives away to whoever submits a job."""

import json

import h5py
import numpy as np
import pytest

from tests.cluster.adapters import save_base
from tests.cluster.jobs import small_job
from tests.cluster.keys import Keys
from tests.cluster.tables import HEADER, as_csv, boats, failure_of, save, table_job
from tests.cluster.test_huggingface import LocalHub
from tests.cluster.text import TINY
from tools.cluster import Cluster, Results
from tools.processes import BIN, until

PRIVATE = "Mrs Gray's ward"


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    """A coordinator, and a worker with the default floor."""
    with Cluster(tmp_path_factory.mktemp("site")) as running:
        running.start_coordinator()
        running.start_workers(1)
        yield running


def local_job(path, **settings):
    job = table_job(path.name, **{"ignore": ["name"]} | settings)
    job["data"]["partition"] = {"local": {}}
    return job


def all_that_left(cluster, job_id):
    """Everything that the job's submitter can read."""
    texts = [cluster.cli(*words, job_id, "--json").stdout for words in (["logs"], ["status"])]
    out = cluster.fresh_path("out")
    cluster.cli("download", job_id, "--out", out, code=None)
    texts += [path.read_bytes().decode(errors="replace") for path in out.glob("*.*")]
    return "".join(texts) + cluster.processes["coordinator"].output()


def tokens_job(path):
    model = {"gpt2": TINY | {"vocab_size": 256, "n_positions": 2}}
    return small_job(1, 1, model=model, data={"tokens": {"path": str(path), "dtype": "uint8"}})


def test_without_a_data_folder_it_opens_no_path(cluster, monkeypatch):
    monkeypatch.chdir(cluster.folder)
    table = save(cluster, as_csv(boats()))
    _, model = save_base(cluster, "gpt2")
    cluster.start_coordinator()
    cluster.start("w", BIN / "worker", "--threads=1")
    for job in (local_job(table), small_job(count=1, model=model, data={"synthetic": {}})):
        assert "without --data-dir" in failure_of(cluster, job)
    assert cluster.train(small_job(count=1)).summary["round"] == 3
    cluster.start_worker("z")
    until(lambda: len(cluster.workers()) == 2, "the second worker")
    assert cluster.train(local_job(table)).summary["workers"][0]["id"] == "z"

    # While that worker is busy, such a job waits for it.
    busy = cluster.submit(small_job(10**8) | {"workers": {"count": 1, "ids": ["z"]}})
    cluster.reach(busy, 1)
    waiting = cluster.submit(local_job(table))
    assert "other jobs" in cluster.until(waiting, lambda s: s["waiting_for"])["waiting_for"]
    cluster.cli("cancel", busy)
    assert cluster.finish(waiting).summary["workers"][0]["id"] == "z"

    # Nor does the other worker get a slot that is still open once the job runs.
    elastic = local_job(table) | {"workers": {"count": 2, "min": 1}, "timeouts": {"join": "0.1s"}}
    assert [worker["id"] for worker in cluster.train(elastic).summary["workers"]] == ["z"]


def test_a_job_that_has_begun_waits_for_its_worker_with_a_data_folder(cluster):
    # The data is pooled, so the job's one slot belongs to no worker in particular.
    job = table_job(save(cluster, as_csv(boats())).name, ignore=["name"])
    job |= {"strategy": {"fedavg": {"rounds": 10**6}}}
    cluster.start_coordinator()
    cluster.start_worker("z")
    job_id = cluster.submit(job)
    cluster.reach(job_id, 1)
    cluster.start("w", BIN / "worker", "--threads=1")
    until(lambda: len(cluster.workers()) == 2, "the second worker")
    cluster.processes["z"].kill()
    waiting = cluster.until(job_id, lambda status: "with --data-dir" in status["waiting_for"])
    cluster.start_worker("z")
    cluster.reach(job_id, waiting["round"] + 2)


def test_it_never_reads_its_own_credentials_or_state(cluster):
    keys = Keys(cluster)
    state = cluster.folder / "site-state"
    state.mkdir()
    (state / "notes").write_bytes(bytes(range(200)))
    (cluster.folder / "link").symlink_to(keys.folder / "workers/solo/token")
    (cluster.folder / "fine").write_bytes(bytes(range(200)))
    cluster.start_coordinator(keys.server)
    cluster.start_worker(
        "solo", keys.flag("workers/solo"), f"--state-dir={state}", "--allow-any-path"
    )
    for path in ("keys/workers/solo/token", "keys/workers/solo/tls.key", "link", state / "notes"):
        assert "credentials or state" in failure_of(cluster, tokens_job(path))
    assert "credentials or state" in failure_of(cluster, tokens_job("/proc/self/environ"))
    assert cluster.train(tokens_job("fine")).summary["round"] == 1


def test_it_lends_its_hub_login_and_cached_private_models_only_by_a_flag(cluster):
    _, model = save_base(cluster, "gpt2")
    home = cluster.folder / "hf"
    home.mkdir()
    (home / "token").write_text("hf_own")
    job = small_job(1, 1, data={"synthetic": {"samples": 40}, "sequence_length": 8})
    job["model"] = {"gpt2": {}, "pretrained": {"hub": "clinic/private"}}
    with LocalHub() as hub:
        hub.publish("clinic/private", cluster.folder / model["pretrained"]["path"])
        hub.token = "hf_own"
        cluster.env = {k: v for k, v in cluster.env.items() if not k.startswith(("HF_", "HUGG"))}
        cluster.env |= hub.variables(home)
        cluster.start_coordinator()
        for lent in (False, True, False):
            worker = cluster.start_worker("w0", *["--lend-hub-login"] * lent)
            hub.requests.clear()
            if lent:
                cluster.train(job)
            else:
                assert "--lend-hub-login" in failure_of(cluster, job)
                assert not any(headers["Authorization"] for _, _, headers, _ in hub.requests)
            worker.kill()
        hub.token = None
        cluster.start_worker("w0")
        cluster.train(job)


@pytest.mark.parametrize(
    "change",
    [
        lambda job: job["data"].update(limit=9),
        lambda job: job.update(evaluation={"holdout": 0.95}),
        lambda job: job.update(batch_size=3, strategy={"fedavg": {"rounds": 3, "local_steps": 1}}),
    ],
    ids=["limit", "holdout", "steps"],
)
@pytest.mark.parametrize("partition", ["local", "strided"])
def test_a_job_on_fewer_rows_than_the_floor_is_refused(site, change, partition):
    job = local_job(save(site, as_csv(boats())), classes=["Dinghy", "Sloop", "Schöner"])
    change(job)
    job["data"]["partition"] = {partition: {}}
    assert "fewer than 10 of this site's rows" in failure_of(site, job)


def test_the_floor_counts_the_jobs_rows_and_not_a_batch(site):
    job = local_job(save(site, as_csv(boats())))
    job.update(batch_size=1, strategy={"fedavg": {"rounds": 2, "local_steps": 5}})
    assert site.train(job).summary["samples"] == 10


def test_the_owner_may_lower_the_floor_and_run_and_launch_have_none(cluster):
    job = local_job(save(cluster, as_csv(boats(6))))
    cluster.start_coordinator()
    cluster.start_workers(1, "--min-rows=1")
    assert cluster.train(job).summary["eval"]["samples"] < 6
    for command in (["coordinator", "run"], ["worker", "launch"]):
        out, own = cluster.fresh_path("out"), cluster.write(job | {"strategy": {"single": {}}})
        assert cluster.start("own", BIN / command[0], command[1], own, "--out", out).wait() == 0
        assert Results(out).summary["eval"]["samples"] == 1


@pytest.mark.parametrize("strategy", [{"fedavg": {"rounds": 2}}, {"ddp": {"steps": 4}}], ids=str)
@pytest.mark.parametrize("partition", ["local", "strided"])
def test_an_evaluation_of_too_few_rows_is_withheld_and_the_job_goes_on(site, strategy, partition):
    job = local_job(save(site, as_csv(boats())))
    job["data"]["partition"] = {partition: {}}
    job_id = site.submit(job | {"evaluation": {"holdout": 0.05}, "strategy": strategy})
    results = site.finish(job_id)
    assert len(results.summary["evaluation_withheld"]) == 1
    assert not results.summary["eval"]
    assert not any(line["eval"] for line in results.rounds)
    assert "withheld" in site.cli("status", job_id).stdout


@pytest.mark.parametrize("strategy", [{"fedavg": {"rounds": 2}}, {"ddp": {"steps": 4}}], ids=str)
def test_workers_with_the_same_data_and_different_floors_share_a_job(cluster, strategy):
    cluster.start_coordinator()
    cluster.start_worker("w0", "--min-rows=0")
    cluster.start_worker("w1")
    classes = ["Dinghy", "Sloop", "Schöner"]
    job = table_job(save(cluster, as_csv(boats(25))).name, ignore=["name"], classes=classes)
    results = cluster.train(job | {"strategy": strategy, "workers": {"count": 2, "min": 2}})
    assert results.summary["evaluation_withheld"] == ["w1"]
    assert not results.summary["eval"]


def with_cell(column, text, rows=1):
    table = boats()
    for row in table[40 : 40 + rows]:
        row[HEADER.index(column)] = text
    return as_csv(table)


@pytest.mark.parametrize(
    ("contents", "settings"),
    [
        (with_cell("length", PRIVATE), {}),
        (with_cell("kind", PRIVATE), {}),
        (with_cell("kind", PRIVATE), {"classes": ["Dinghy", "Sloop", "Schöner"]}),
        (with_cell("hull", PRIVATE), {"categories": {"hull": ["wood", "steel", "fibre, glass"]}}),
        (with_cell("name", PRIVATE), {"ignore": [], "categories": {"name": []}}),
        (with_cell("name", PRIVATE), {"ignore": []}),
        (with_cell("hull", PRIVATE, 9), {}),
        (as_csv(boats(), [PRIVATE, "4.5", "900", "wood", "Dinghy"]), {}),
        (as_csv(boats(), [PRIVATE, "4.5", "900", "wood", "Dinghy"]), {"label": "Dinghy"}),
        (as_csv(boats()) + f'"{PRIVATE},1\n', {}),
    ],
    ids=[
        "note", "class", "undeclared class", "undeclared category", "names as categories", "names",
        "nine rows", "no header", "a row as the header", "open quote",
    ],
)  # fmt: skip
def test_no_cell_leaves(site, contents, settings):
    job_id = site.submit(local_job(save(site, contents), **settings))
    site.cli("wait", job_id, code=None)
    assert "gray" not in all_that_left(site, job_id).lower()


@pytest.mark.parametrize(
    ("rows", "settings"),
    [(20, {}), (1, {"categories": {"hull": ["wood", "steel", "fibre, glass", PRIVATE]}})],
    ids=["common", "declared"],
)
def test_a_category_that_is_common_or_declared_is_named(site, rows, settings):
    results = site.train(local_job(save(site, with_cell("hull", PRIVATE, rows)), **settings))
    columns = json.loads((results.folder / "preprocess.json").read_text())["table"]["columns"]
    assert PRIVATE in columns[0]["categories"]


def test_a_rare_class_is_not_named_by_giving_its_file_twice(site):
    table = save(site, with_cell("kind", PRIVATE, 5))
    assert "a class would be named" in failure_of(site, local_job(table, test_path=table.name))


def test_the_largest_value_of_an_array_does_not_leave_as_the_number_of_classes(site):
    path = site.fresh_path("patients.h5")
    with h5py.File(path, "w") as file:
        file["x"], file["age"] = np.ones((60, 2), "f4"), np.arange(60) + 20
    data = {"hdf5": {"path": path.name, "labels": "age"}, "limit": 20}
    assert "the largest label" in failure_of(site, small_job(count=1, data=data))


def test_run_quotes_the_users_own_cell(cluster):
    job = cluster.write(local_job(save(cluster, with_cell("length", PRIVATE))))
    assert PRIVATE in cluster.cli("run", job, "--out", cluster.folder / "out", code=1).stderr


def test_a_jobs_files_leave_the_workers_also_if_they_were_away(cluster):
    def files():
        return [path for path in cluster.folder.glob("xdg/**/*.private/*/*") if path.is_file()]

    cluster.start_coordinator()
    [worker] = cluster.start_workers(1)
    job = small_job(count=1, strategy={"personalized": {"rounds": 10**6, "local_steps": 1}})
    job_id = cluster.submit(job)
    cluster.reach(job_id, 3)
    cluster.cli("pause", job_id)
    worker.kill()
    assert files()
    cluster.cli("delete", job_id)
    worker.start()
    until(lambda: not files(), "the deleted job's files to go")
    # A finished job keeps only the state from which it could be extended.
    job["strategy"]["personalized"]["rounds"] = 4
    job_id = cluster.train(job).summary["id"]
    until(lambda: len(files()) == 1, "the finished job's other files to go")
    cluster.cli("delete", job_id)
    until(lambda: not files(), "the last file to go")


def test_sites_without_an_id_keep_theirs_whichever_starts_first(cluster):
    def start(*sites):
        ids = {}
        for name in sites:
            (cluster.folder / name).mkdir(exist_ok=True)
            cluster.start(name, BIN / "worker", f"--data-dir={cluster.folder / name}")
            [ids[name]] = until(lambda: cluster.workers().keys() - ids.values(), "its id")
        return ids

    cluster.start_coordinator("--heartbeat-timeout=1s")
    before = start("a", "b")
    for name in before:
        cluster.processes[name].kill()
    until(lambda: not cluster.workers(), "both to be gone")
    assert start("b", "a") == before


def test_a_worker_keeps_its_id_when_it_is_given_a_data_folder(cluster):
    names = []
    for flags in ([], [f"--data-dir={cluster.folder}"]):
        worker = cluster.start("w", BIN / "worker", *flags)
        names.append(worker.expect(r"worker=(\S+)\] starting")[1])
        worker.kill()
    assert names[0] == names[1]
