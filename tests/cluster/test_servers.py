"""Ports, probes and the state folder."""

import shutil
import socket
import sqlite3
import subprocess
import urllib.error
from contextlib import closing

import pytest

from tests.cluster.jobs import SAMPLES, endless_job, small_job
from tools.processes import BIN, ROOT, free_port, until

FIXTURE = ROOT / "tests/fixtures/state-v1"


def grpcurl(*arguments):
    return subprocess.check_output(["grpcurl", "-plaintext", *arguments], text=True, timeout=30)


def readiness(cluster, name):
    try:
        return cluster.scrape(name, "/readyz")
    except urllib.error.HTTPError as error:
        return f"{error.code} {error.read().decode()}"


def test_each_program_serves_probes_metrics_health_and_reflection_on_loopback(cluster):
    lighthouse = cluster.start_lighthouse()
    cluster.start_coordinator()
    cluster.start_workers(1)
    job_id = cluster.submit(endless_job(count=1))
    cluster.reach(job_id, 2)
    for name, series, service in (
        (
            "lighthouse",
            f'regatta_quorum_size{{job_id="{job_id}"}} 1',
            "regatta.v1.LighthouseService",
        ),
        ("coordinator", f'regatta_job_round{{job_id="{job_id}"}}', "regatta.v1.CoordinatorService"),
        ("w0", 'regatta_worker_trainer_starts_total{worker="w0"} 1', "grpc.health.v1.Health"),
    ):
        rpc, http = cluster.processes[name].addresses()
        assert rpc.startswith("127.0.0.1:")
        assert http.startswith("127.0.0.1:")
        assert cluster.scrape(name, "/healthz") == readiness(cluster, name) == "ok\n"
        assert series in cluster.scrape(name)
        assert service in grpcurl(rpc, "list")
        assert '"SERVING"' in grpcurl(rpc, "grpc.health.v1.Health/Check")
    lighthouse.kill()
    for name in ("coordinator", "w0"):
        until(lambda name=name: readiness(cluster, name).startswith("503"), f"{name} to be unready")


@pytest.mark.parametrize("program", [["coordinator", "serve"], ["lighthouse"], ["worker"]], ids=str)
@pytest.mark.parametrize("flag", ["--listen", "--http"])
def test_a_taken_port_is_named_and_an_open_one_needs_insecure(cluster, program, flag):
    def attempt(address):
        other = "--http" if flag == "--listen" else "--listen"
        command = [BIN / program[0], *program[1:], f"{flag}={address}", f"{other}=127.0.0.1:0"]
        process = cluster.start("attempt", *command)
        return process.wait(), process.output()

    with socket.create_server(("127.0.0.1", 0), reuse_port=True) as taken:
        address = f"127.0.0.1:{taken.getsockname()[1]}"
        code, output = attempt(address)
    assert code == 1
    assert f"cannot listen on {address}" in output
    code, output = attempt("0.0.0.0:0")
    assert code == 2
    assert "--insecure" in output


@pytest.mark.parametrize("host", ["localhost", "[::1]"])
def test_it_works_at(cluster, host):
    if host == "[::1]":
        try:
            socket.create_server(("::1", 0), family=socket.AF_INET6).close()
        except OSError:
            pytest.skip("this machine has no IPv6 loopback")
    cluster.env["REGATTA_COORDINATOR"] = cluster.address = f"{host}:{free_port()}"
    cluster.start_coordinator(f"--http={host}:0")
    cluster.start_workers(1)
    assert cluster.train(small_job(count=1)).summary["round"] == 3
    assert cluster.scrape("coordinator", "/readyz") == "ok\n"


def test_workers_without_an_id_get_their_own_and_may_start_before_the_coordinator(cluster):
    for name in ("a", "b"):
        cluster.start(name, BIN / "worker", "--threads=1").expect("no coordinator")
    assert "no coordinator answers" in cluster.cli("list", code=1).stderr
    cluster.start_coordinator()
    assert len(cluster.train(small_job(minimum=2)).summary["workers"]) == 2


def test_a_state_folder_serves_one_coordinator(cluster):
    cluster.start_coordinator()
    second = cluster.cli("serve", "--listen=127.0.0.1:0", f"--state-dir={cluster.state}", code=1)
    assert "another coordinator is using" in second.stderr


@pytest.mark.parametrize("version", [1, 2, 3])
def test_a_state_folder_of_each_format_opens_whole_and_its_job_goes_on(cluster, version):
    shutil.copytree(FIXTURE.with_name(f"state-v{version}"), cluster.state)
    [job_id] = [path.name for path in (cluster.state / "jobs").iterdir()]
    cluster.start_coordinator()
    stored = cluster.download(job_id)
    assert stored.summary["state"] == "paused"
    assert stored.summary["round"] >= 2
    assert len(cluster.events(job_id, "committed")) == stored.summary["round"]
    cluster.start_workers(2)
    cluster.cli("resume", job_id)
    results = cluster.finish(job_id)
    results.check_ledger(SAMPLES)
    assert results.rounds[:1] == stored.rounds[:1]
    assert not cluster.events(job_id, "rolled_back")


def test_a_state_folder_of_a_later_format_is_refused_and_left_alone(cluster):
    shutil.copytree(FIXTURE, cluster.state)
    with closing(sqlite3.connect(cluster.state / "regatta.db")) as database:
        database.execute("PRAGMA user_version = 99")
    refused = cluster.cli("serve", "--listen=127.0.0.1:0", f"--state-dir={cluster.state}", code=1)
    assert "has format 99" in refused.stderr
    assert len(list(cluster.state.rglob("*.safetensors"))) == len(
        list(FIXTURE.rglob("*.safetensors"))
    )
