"""A job that is advancing outlives bad sites, shortages, damaged records and old backups."""

import fcntl
import os
import shutil
import signal
import socket
import sqlite3
import struct
import subprocess
import urllib.request
from contextlib import ExitStack, closing

import grpc
import h5py
import numpy as np
import pytest

from tests.cluster.jobs import SAMPLES, endless_job, long_round_job, mesh_job, phases, small_job
from tests.cluster.meshes import see_train
from tools.processes import BIN, status_field, until


def stop(process):
    process.signal(signal.SIGTERM)
    process.wait()


def limit_coordinator(cluster, limit):
    command = [BIN / "coordinator", "serve", f"--listen={cluster.address}"]
    process = cluster.start(
        "coordinator", "prlimit", limit, *command, f"--state-dir={cluster.state}"
    )
    process.addresses()
    return process


def connections(address, count):
    host, port = address.split(":")
    stack = ExitStack()
    for _ in range(count):
        stack.enter_context(socket.create_connection((host, int(port))))
    return stack


@pytest.mark.parametrize("strategy", [{"fedavg": {"rounds": 5}}, {"ddp": {"steps": 60}}], ids=str)
def test_one_bad_site_is_dropped_and_named(shared, strategy):
    folder = shared.fresh_path("sites")
    folder.mkdir()
    for site in range(3):
        x = np.random.default_rng(site).normal(size=(300, 8)).astype("f4")
        x[::3] = 3e38 if site == 1 else x[::3]
        with h5py.File(folder / f"{site}.h5", "w") as file:
            file["x"], file["y"] = x, (x[:, 0] > 0).astype("i8")
    data = {"hdf5": {"path": f"{folder.name}/{{shard}}.h5"}, "partition": {"local": {}}}
    workers = {"count": 3, "min": 2, "ids": ["w0", "w1", "w2"]}
    job_id = shared.submit(small_job(data=data, strategy=strategy, workers=workers))
    assert [site["worker"] for site in shared.finish(job_id).summary["left_out"]] == ["w1"]
    assert {event["worker"] for event in shared.events(job_id, "task_failed")} == {"w1"}


@pytest.mark.long
def test_a_worker_that_flaps_within_one_round_does_not_fail_the_job(cluster):
    cluster.start_coordinator()
    workers = cluster.start_workers(2, "--duty-cycle=0.05")
    # A shard of pooled data would go to the other worker after three losses.
    job_id = cluster.submit(long_round_job(minimum=1, partition="local"))
    for _ in range(12):
        cluster.until(job_id, lambda status: phases(status) == ["training"] * 2)
        workers[0].kill()
        cluster.until(job_id, lambda status: "left" in phases(status))
        workers[0].start()
    assert cluster.status(job_id)["state"] == "running"


def test_a_trainer_that_freezes_as_it_starts_holds_nobody_up(cluster):
    cluster.start_coordinator("--heartbeat-timeout=2s")
    workers = cluster.start_workers(2)
    job_id = cluster.submit(small_job(minimum=1))
    os.kill(until(workers[0].trainer, "its trainer"), signal.SIGSTOP)
    cluster.finish(job_id, 60).check_ledger(SAMPLES)


def test_a_log_that_nobody_reads_stops_nothing(cluster):
    reader, writer = os.pipe()
    size = fcntl.fcntl(writer, fcntl.F_SETPIPE_SZ, 4096)
    os.write(writer, bytes(size))
    serve = ["serve", f"--listen={cluster.address}", f"--state-dir={cluster.state}"]
    commands = [[BIN / "coordinator", *serve], [BIN / "worker", "--threads=1"]]
    processes = [subprocess.Popen(command, stderr=writer, env=cluster.env) for command in commands]
    try:
        until(lambda: cluster.cli("list", code=None).returncode == 0, "the coordinator")
        cluster.train(small_job(50, 1), 60).check_ledger(SAMPLES)
        for process in reversed(processes):
            process.terminate()
            assert process.wait(30) == 0
    finally:
        for process in processes:
            process.kill()
        os.close(reader)
        os.close(writer)


def test_silent_connections_do_not_hold_up_a_probe(cluster):
    http = cluster.start_coordinator().addresses()[1]
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    # Behind them it would wait for 5 s.
    with connections(http, 64), direct.open(f"http://{http}/healthz", timeout=4) as page:
        assert page.read() == b"ok\n"


# UBSan opens a pipe for some of its checks, and reports a fault if it cannot.
@pytest.mark.trainer_only
def test_a_job_waits_out_a_shortage_of_open_files_and_one_that_never_fits_is_refused(cluster):
    limit_coordinator(cluster, "--nofile=128:128")
    cluster.start_workers(1)
    many = cluster.write(small_job(count=150, minimum=1))
    assert "open files" in cluster.cli("submit", many, code=None).stderr
    job_id = cluster.submit(endless_job(count=1))
    cluster.reach(job_id, 2)
    with connections(cluster.address, 130):
        cluster.processes["coordinator"].expect("short of open files|Too many open files")
    cluster.reach(job_id, cluster.status(job_id)["round"] + 5)


def test_a_limit_on_file_size_ends_no_process(cluster):
    coordinator = limit_coordinator(cluster, "--fsize=5000000")
    command = [BIN / "worker", "--threads=1", "--duty-cycle=0.2"]
    cluster.start("w0", "prlimit", "--fsize=200000", *command)
    data = {"synthetic": {"samples": 100}}
    cluster.train(long_round_job(steps=600, count=1, model={"mlp": {"hidden": [128]}}, data=data))
    job_id = cluster.submit(small_job(count=1, model={"mlp": {"hidden": [2000]}}, data=data))
    status = cluster.until(job_id, lambda status: status["state"] in ("paused", "failed"))
    assert "too large" in status["reason"]
    assert coordinator.running


def test_an_old_database_costs_no_checkpoint(cluster):
    coordinator = cluster.start_coordinator()
    cluster.start_workers(1, "--duty-cycle=0.2")
    job_id = cluster.submit(endless_job(count=1))
    cluster.reach(job_id, 2)
    cluster.cli("pause", job_id)
    stop(coordinator)
    old = (cluster.state / "regatta.db").read_bytes()
    coordinator.start()
    coordinator.addresses()
    cluster.cli("resume", job_id)
    cluster.reach(job_id, cluster.status(job_id)["round"] + 8)
    cluster.cli("pause", job_id)
    cluster.train(small_job(count=1))
    stop(coordinator)
    files = {path: path.read_bytes() for path in cluster.state.glob("jobs/*/*")}
    (cluster.state / "regatta.db").write_bytes(old)
    coordinator.start()
    coordinator.addresses()
    assert "left alone" in coordinator.output()
    assert {path: path.read_bytes() for path in cluster.state.glob("jobs/*/*")} == files


def test_a_volume_that_is_not_mounted_costs_no_checkpoint(cluster):
    coordinator = cluster.start_coordinator()
    cluster.start_workers(1, "--duty-cycle=0.2")
    job_id = cluster.submit(endless_job(count=1))
    reached = cluster.reach(job_id, 3)["round"]
    coordinator.kill()
    (cluster.state / "jobs").rename(cluster.folder / "volume")
    coordinator.start()
    assert "Nothing has been removed" in cluster.cli("wait", job_id, code=1).stderr
    stop(coordinator)
    shutil.rmtree(cluster.state / "jobs")
    (cluster.folder / "volume").rename(cluster.state / "jobs")
    coordinator.start()
    coordinator.addresses()
    cluster.cli("resume", job_id)
    cluster.reach(job_id, reached + 3)
    assert not cluster.events(job_id, "rolled_back")


def test_a_damaged_record_changes_no_setting_and_stops_no_other_job(cluster):
    coordinator = cluster.start_coordinator()
    job = small_job(count=1, optimizer={"sgd": {"lr": 0.0123}})
    flipped, lost = cluster.submit(job), cluster.submit(small_job(count=1))
    stop(coordinator)
    with closing(sqlite3.connect(cluster.state / "regatta.db")) as database, database:
        [record] = database.execute("SELECT record FROM jobs WHERE id = ?", [flipped]).fetchone()
        other_rate = record.replace(struct.pack("d", 0.0123), struct.pack("d", 3.1488))
        assert other_rate != record
        database.execute("UPDATE jobs SET record = ? WHERE id = ?", [other_rate, flipped])
        database.execute("UPDATE jobs SET record = x'ff', spare = x'ff' WHERE id = ?", [lost])
    coordinator.start()
    coordinator.addresses()
    cluster.start_workers(1)
    assert cluster.finish(flipped).model_bytes() == cluster.train(job).model_bytes()
    assert f"the record of job {lost} is damaged" in coordinator.output()
    assert "is damaged" in cluster.cli("status", lost, code=1).stderr


def test_a_coordinator_whose_state_folder_is_gone_takes_no_job(cluster):
    cluster.start_coordinator()
    shutil.rmtree(cluster.state)
    assert "state folder" in cluster.cli("submit", cluster.write(small_job()), code=1).stderr


def test_a_mesh_goes_on_from_a_restored_backup(cluster):
    cluster.start_lighthouse()
    coordinator = cluster.start_coordinator()
    cluster.start_workers(2, "--duty-cycle=0.2")
    job_id = cluster.submit(mesh_job("ddp", count=2, checkpoint={"every_rounds": 20}))
    cluster.until(job_id, lambda status: status["checkpoint_round"] >= 20)
    stop(coordinator)
    shutil.copytree(cluster.state, cluster.folder / "backup")
    coordinator.start()
    coordinator.addresses()
    later = cluster.reach(job_id, cluster.status(job_id)["round"] + 200)["round"]
    coordinator.kill()
    shutil.rmtree(cluster.state)
    (cluster.folder / "backup").rename(cluster.state)
    coordinator.start()
    coordinator.addresses()
    see_train(cluster, job_id, "w0", "w1")
    cluster.until(job_id, lambda status: status["checkpoint_round"] > later)
    cluster.cli("pause", job_id)
    cluster.download(job_id).check_stream()


@pytest.mark.trainer_only
def test_a_job_past_the_limit_is_refused_over_grpc_in_little_memory(cluster, api):
    coordinator = cluster.start_coordinator()
    csv = {"path": "a.csv", "label": "y", "ignore": [""] * (2 << 20)}
    job = {"model": {"mlp": {}}, "data": {"csv": csv}, "strategy": {"fedavg": {}}}
    with grpc.insecure_channel(cluster.address) as channel, pytest.raises(grpc.RpcError) as refusal:
        api.CoordinatorServiceStub(channel).SubmitJob(iter([api.SubmitJobRequest(job=job)]))
    assert "1 MiB" in refusal.value.details()
    assert refusal.value.code() == grpc.StatusCode.INVALID_ARGUMENT
    assert status_field(coordinator.pid, "VmHWM") < 100 << 10


@pytest.mark.parametrize(
    ("job", "field"),
    [
        (small_job(model={"mlp": {"hidden": [65536] * 256}}), "model.mlp"),
        (
            small_job(
                count=128,
                model={"gpt2": {"n_embd": 2, "n_layer": 70, "n_head": 1}},
                data={"synthetic": {}},
                strategy={"personalized": {}},
            ),
            "workers.count",
        ),
    ],
    ids=["parameters", "tensors"],
)
def test_validate_refuses_what_could_never_run(cluster, job, field):
    assert field in cluster.cli("validate", cluster.write(job), code=2).stderr
