"""Proxies and partitions."""

import select
import socket
import socketserver
import threading

import pytest

from bench import chaos
from tests.cluster.jobs import SAMPLES, endless_job, long_round_job, present, small_job
from tools.cluster import Cluster
from tools.processes import free_port


@pytest.fixture
def proxy(cluster):
    """The address of a proxy to the coordinator that closes a connection after 2 s of silence."""
    host, port = cluster.address.split(":")
    closed_as_idle = []

    class Relay(socketserver.BaseRequestHandler):
        def handle(self):
            with socket.create_connection((host, int(port))) as upstream:
                other = {self.request: upstream, upstream: self.request}
                while readable := select.select(list(other), [], [], 2)[0]:
                    try:
                        data = readable[0].recv(1 << 16)
                        other[readable[0]].sendall(data)
                    except OSError:
                        return
                    if not data:
                        return
                closed_as_idle.append(self.client_address)

    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Relay) as server:
        server.daemon_threads = True
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"127.0.0.1:{server.server_address[1]}", closed_as_idle
        server.shutdown()


def test_two_workers_behind_one_proxy_commit_a_round_that_outlasts_its_idle_limit(cluster, proxy):
    address, closed_as_idle = proxy
    cluster.start_coordinator()
    cluster.start_workers(2, f"--coordinator={address}", "--duty-cycle=0.02")
    job_id = cluster.submit(long_round_job(steps=1200, minimum=2))
    results = cluster.finish(job_id)
    assert closed_as_idle
    assert [update["worker"] for update in results.rounds[0]["updates"]] == ["w0", "w1"]
    assert not cluster.events(job_id, "left")


def test_it_works_with_ipv6_off(tmp_path, network):
    with Cluster(tmp_path, network) as cluster:
        switch_off = "f=/proc/sys/net/ipv6/conf/all/disable_ipv6; [ ! -e $f ] || echo 1 > $f"
        assert cluster.start("coordinator", "sh", "-c", switch_off).wait() == 0
        cluster.env["REGATTA_COORDINATOR"] = cluster.address = f"localhost:{free_port()}"
        cluster.network = None
        cluster.on_host = lambda _, command: [*network.prefix("coordinator"), *command]
        cluster.start_coordinator()
        cluster.start_workers(1)
        assert cluster.train(small_job(count=1)).summary["round"] == 3


@pytest.mark.parametrize("other", [None, "coordinator", "lighthouse"])
def test_a_worker_that_is_cut_off_loses_its_shard_to_the_other_and_comes_back(
    tmp_path, network, other
):
    with Cluster(tmp_path, network) as cluster:
        cluster.start_lighthouse("--heartbeat-timeout=2s")
        cluster.start_coordinator()
        cluster.start_workers(2, "--duty-cycle=0.1")
        job_id = cluster.submit(endless_job())
        cluster.reach(job_id, 1)
        network.cut("w0", other)
        alone = cluster.until(job_id, lambda status: present(status) == {"w1"})
        cluster.reach(job_id, alone["round"] + 2)
        network.mend("w0", other)
        cluster.until(
            job_id, lambda status: status["workers"][0]["samples"] > alone["workers"][0]["samples"]
        )
        cluster.cli("cancel", job_id)
        cluster.download(job_id).check_ledger(SAMPLES)


@pytest.mark.long
def test_a_short_chaos_run(tmp_path, network):
    report = chaos.run(tmp_path, network, faults=20, seed=1, script_share=0)
    assert report.total == 20
    assert report.same_bytes >= 1
    assert report.jobs >= 3


@pytest.mark.long
@pytest.mark.timeout(1200)
def test_a_short_chaos_run_of_scripts(tmp_path, network):
    report = chaos.run(tmp_path, network, faults=8, seed=1, script_share=1)
    assert report.total == 8
    assert report.same_bytes >= 2
    assert report.jobs >= len(chaos.SCRIPT_JOBS)
