"""What a Python worker gives away and keeps: its floor, its messages, its files and its id."""

import errno
import json
import logging
import os
import socket
import stat
import threading
import time
from contextlib import ExitStack

import pytest
import torch

import regatta
from regatta._worker.identity import claim_default_id
from tests.clients.test_crashes import snapshot_of
from tests.clients.workload import focal_loss, job_for, make_data
from tools.processes import BIN, until

LOCAL = {"partition": {"local": {}}}
ENDLESS = {"fedavg": {"rounds": 10**6}}


def steps(count, rounds):
    return {"fedavg": {"rounds": rounds, "local_steps": count}}


def test_the_floor_counts_the_rows_that_the_whole_job_draws_on(hub):
    hub.start_thread()
    for job in [
        job_for(count=1, data=LOCAL | {"limit": 9}),
        job_for(steps(1, 9), 1, data=LOCAL, batch_size=1),
        job_for({"local_sgd": {"rounds": 1, "sync_every": 3}}, 1, data=LOCAL, batch_size=3),
        job_for(steps(50, 2), 1, data=LOCAL | {"limit": 2}),
    ]:
        assert "would train on fewer than 10 of this site's rows" in hub.failure(job)
    assert hub.train(job_for(count=1, data=LOCAL | {"limit": 10})).summary["samples"] == 20
    assert hub.train(job_for(steps(1, 5), 1, data=LOCAL, batch_size=2)).summary["samples"] == 10


def test_a_toy_dataset_trains_only_whole_and_pooled(hub):
    hub.start_thread(dataset=make_data(4), test_dataset=make_data(4))
    assert hub.train(job_for(count=1)).summary["samples"] == 8
    for data in (LOCAL, {"limit": 3}):
        assert "fewer than 10 of this site's rows" in hub.failure(job_for(count=1, data=data))


def test_only_the_site_lowers_its_floor(hub, monkeypatch):
    monkeypatch.setenv("REGATTA_MIN_ROWS", "3")
    hub.start_thread()
    assert hub.train(job_for(count=1, data=LOCAL | {"limit": 3})).summary["samples"] == 6
    assert "fewer than 3" in hub.failure(job_for(count=1, data=LOCAL | {"limit": 2}))


def test_a_small_evaluation_is_withheld_and_the_job_goes_on(hub):
    hub.start_thread(dataset=make_data(45), id="small")
    hub.start_thread(dataset=make_data(50), id="large")
    summary = hub.train(job_for(data=LOCAL)).summary
    assert (summary["evaluation_withheld"], summary["eval"]["samples"]) == (["small"], 10)
    printed = hub.cli("status", summary["id"], "--json").stdout
    assert hub.status(summary["id"]) == json.loads(printed)

    summary = hub.train(job_for(data=LOCAL, batch_size=9, evaluation={"max_batches": 1})).summary
    assert (sorted(summary["evaluation_withheld"]), summary["eval"]) == (["large", "small"], None)
    assert summary["samples"] == 2 * (36 + 40)


class Notes:
    """A table with a stray note among its numbers."""

    def __init__(self):
        self.cell = "Ada is ill"

    def __len__(self):
        return 50

    def __getitem__(self, index):
        return torch.full([6], float(self.cell)), 0


@pytest.mark.parametrize("version", [None, "read while training"])
@pytest.mark.parametrize("data", [LOCAL, {}])
def test_no_message_quotes_a_sample(hub, caplog, version, data):
    caplog.set_level(logging.INFO)
    hub.start_thread(dataset=Notes(), data_version=version)
    job_id = hub.submit(job_for(count=1, data=data))
    with pytest.raises(regatta.JobFailed, match=r"ValueError: \[withheld by the site\]"):
        hub.client.wait(job_id, timeout=60)
    told = hub.output(job_id) + str(hub.status(job_id)) + str(hub.workers())
    assert "float(self.cell)" in told and "Ada" not in told
    until(lambda: "Ada is ill" in caplog.text, "the worker's own log")


def test_local_data_that_has_changed_is_refused(hub):
    hub.start_thread(id="a")
    job_id = hub.submit(job_for(ENDLESS, 1, data=LOCAL))
    hub.reach(job_id, 1)
    hub.stop_threads()
    hub.start_thread(id="a")
    hub.reach(job_id, hub.status(job_id)["round"] + 2)
    hub.stop_threads()
    hub.start_thread(id="a", dataset=make_data(seed=1))
    with pytest.raises(regatta.JobFailed, match="its local data has changed"):
        hub.client.wait(job_id, timeout=60)


def test_a_shortage_is_waited_out(hub):
    troubles, file = [errno.ENOSPC, errno.EMFILE], "ada.png"

    class Scarce(list):
        def __getitem__(self, index):
            if troubles:
                raise OSError(troubles.pop(), "private", file)
            return super().__getitem__(index)

    hub.start_thread(dataset=Scarce(make_data()))
    job_id = hub.train(job_for(count=1)).summary["id"]
    waits = [event["text"] for event in hub.events(job_id, "retrying")]
    assert len(waits) == 2 and os.strerror(errno.EMFILE) in waits[0]
    assert hub.events(job_id, "task_failed") == []
    assert file not in hub.output(job_id)


def test_a_snapshot_is_private_and_goes_with_its_job(hub):
    [worker] = hub.start_pythons(1)
    (hub.switches / "slow").touch()
    job_id = hub.submit(job_for(steps(10**6, 1), 1))
    snapshot = snapshot_of(hub, "w0")

    def frozen_with_one():
        worker.freeze()
        return snapshot.exists() or worker.thaw()

    until(frozen_with_one, "a snapshot")
    worker.kill()
    for path in (snapshot.parent, *snapshot.parent.iterdir()):
        assert stat.S_IMODE(path.stat().st_mode) == (0o700 if path.is_dir() else 0o600)

    hub.client.cancel(job_id)
    worker.start()
    until(lambda: hub.workers().get("w0", {}).get("state") == "idle", "the worker")
    assert snapshot.exists()
    hub.cli("delete", job_id)
    until(
        lambda: not any(path.is_file() for path in snapshot.parent.rglob("*")), "the snapshot to go"
    )


def test_a_paused_job_goes_on_from_its_snapshot(hub):
    [worker] = hub.start_pythons(1)
    (hub.switches / "slow").touch()
    job_id = hub.submit(job_for(steps(10**6, 1), 1))
    until(snapshot_of(hub, "w0").exists, "a snapshot")
    hub.client.pause(job_id)
    worker.expect("idle")
    hub.client.resume(job_id)
    worker.expect("going on from this worker's snapshot")
    hub.client.pause(job_id)
    hub.cli("delete", job_id)
    until(lambda: not snapshot_of(hub, "w0").exists(), "the snapshot to go")


def test_default_ids_stay_with_their_data_in_any_order(tmp_path, monkeypatch):
    monkeypatch.setattr(socket, "gethostname", lambda: f"h{os.getpid()}")

    def claim(*tags, folder=tmp_path):
        with ExitStack() as held:
            ids = [held.enter_context(claim_default_id("m", tag, folder)) for tag in tags]
            return [worker_id.removeprefix(f"h{os.getpid()}-m-") for worker_id in ids]

    assert claim("a", "b", "b") == ["0", "1", "2"]
    assert claim("c", "b", "a") == ["3", "1", "0"]
    with claim_default_id("m", "a", tmp_path):
        assert claim("a", folder=tmp_path / "other") == ["1"]
    monkeypatch.setattr(socket, "gethostname", lambda: "renamed")
    assert claim("b") == ["1"]


def test_a_default_id_is_never_that_of_a_cpp_worker(hub, monkeypatch):
    host, state = f"h{os.getpid()}", hub.folder / "both"
    (state / "default-ids").mkdir(parents=True)
    (state / f"default-ids/{host}-m-0").touch()
    hub.start("cpp", BIN / "worker", "--threads=1", f"--state-dir={state}").expect("alive")
    assert list(hub.workers()) == [f"{host}-m-0"]
    monkeypatch.setattr(socket, "gethostname", lambda: host)
    with claim_default_id("m", "a", state) as worker_id:
        assert worker_id == f"{host}-m-1"
    assert len(list((state / "default-ids").iterdir())) == 1


def test_a_log_that_nobody_reads_stops_nothing(hub):
    read = threading.Event()
    logger, stuck = logging.getLogger("regatta"), logging.Handler()
    stuck.emit = lambda _: read.wait()
    level = logger.level
    logger.setLevel(logging.INFO)
    logger.addHandler(stuck)
    try:
        hub.start_thread()
        assert hub.client.wait(hub.submit(job_for(count=1)), timeout=60).round == 2
    finally:
        read.set()
        logger.removeHandler(stuck)
        logger.setLevel(level)


@pytest.mark.long
def test_a_worker_with_nothing_to_say_stays_in_reach(hub, caplog):
    delays = [20]

    def loss_fn(logits, labels):
        time.sleep(delays.pop() if delays else 0)
        return focal_loss(logits, labels)

    hub.start_thread(loss_fn=loss_fn)
    assert hub.train(job_for(count=1)).summary["generation"] == 1
    assert "no coordinator" not in caplog.text
