"""Meshes whose workers are each on a host of their own."""

import pytest

from tests.cluster.jobs import mesh_job, present
from tests.cluster.meshes import OFTEN, SLOW, see_train, stop
from tools.cluster import Cluster
from tools.processes import BIN


@pytest.fixture
def hosts(tmp_path, network):
    with Cluster(tmp_path, network) as cluster:
        cluster.start_lighthouse("--heartbeat-timeout=2s")
        cluster.start_coordinator()
        yield cluster


def test_a_worker_that_its_peers_cannot_reach_is_named_with_the_remedies(hosts):
    hosts.start_workers(2, SLOW)
    hosts.start_worker("w2", SLOW, "--advertise=127.0.0.1")
    job_id = hosts.submit(mesh_job("diloco", minimum=3))
    error = hosts.cli("wait", job_id, code=1).stderr
    for part in ("worker w2: its peer", "cannot reach it at 127.0.0.1:", "--advertise", '"hub"'):
        assert part in error
    job = mesh_job("diloco", 3, minimum=3)
    job["strategy"]["diloco"]["transport"] = "hub"
    assert len(hosts.train(job).rounds[-1]["updates"]) == 3

    job_id = hosts.submit(mesh_job("ddp", minimum=2, checkpoint=OFTEN))
    hosts.until(job_id, lambda status: present(status) == {"w0", "w1"})
    see_train(hosts, job_id, "w0", "w1")
    stop(hosts, job_id)


@pytest.mark.parametrize("other", [None, "w1", "lighthouse", "coordinator"])
def test_the_others_go_on_through_a_partition_and_checkpoint(hosts, network, other):
    hosts.start_workers(3, SLOW)
    job_id = hosts.submit(mesh_job("ddp", checkpoint=OFTEN))
    see_train(hosts, job_id, "w0")
    network.cut("w0", other)
    cut_at = hosts.status(job_id)["round"]
    hosts.until(job_id, lambda status: status["checkpoint_round"] > cut_at + 100)
    network.mend("w0", other)
    see_train(hosts, job_id, "w0", "w1", "w2")
    stop(hosts, job_id)


@pytest.mark.parametrize("codec", ["none", "int8"])
def test_the_bytes_reported_are_the_bytes_on_the_wire(hosts, network, codec):
    hosts.start_workers(3)
    job = mesh_job("diloco", 30, model={"mlp": {"hidden": [500, 500]}}, compression=codec)
    results = hosts.train(job | {"evaluation": {"every_rounds": 0}})
    # The first worker also sends the starting weights and the checkpoint.
    reported = sum(line["updates"][2]["bytes_sent"] for line in results.rounds)
    assert 1 < network.bytes_sent("w2") / reported < 1.1
    assert 3 * reported == results.summary["bytes_sent"]


@pytest.mark.parametrize(
    ("flags", "error"),
    [
        (["--advertise=10.77.0.9"], "Add --insecure"),
        (["--advertise=10.77.0.9", "--insecure"], "not an address of this machine"),
        (["--advertise=localhost:1"], "without a port"),
    ],
)
def test_a_bad_advertised_address_stops_the_worker(tmp_path, network, flags, error):
    with Cluster(tmp_path, network) as cluster:
        worker = cluster.start("w0", BIN / "worker", *flags)
        assert worker.wait() == 2
        assert error in worker.output()
