"""Meshes whose workers are each on a host of their own."""

import re

import pytest

from tests.cluster.jobs import mesh_job, present
from tests.cluster.meshes import OFTEN, SLOW, see_train, stop
from tools.cluster import Cluster
from tools.processes import BIN, until


@pytest.fixture
def hosts(tmp_path, network):
    with Cluster(tmp_path, network) as cluster:
        cluster.start_lighthouse("--heartbeat-timeout=2s")
        cluster.start_coordinator()
        yield cluster


def test_workers_that_cannot_reach_one_another_are_named_with_the_remedies(hosts):
    hosts.start_workers(2, "--advertise=127.0.0.1")
    job = mesh_job("diloco", 3, count=2)
    error = hosts.cli("wait", hosts.submit(job), code=1).stderr
    assert re.search(r'worker w\d: its peer w\d cannot reach it at 127.*--advertise.*"hub"', error)
    job["strategy"]["diloco"]["transport"] = "hub"
    assert len(hosts.train(job).rounds[-1]["updates"]) == 2


def test_a_joiner_that_is_cut_off_from_a_peer_is_dropped_and_the_others_go_on(hosts, network):
    workers = hosts.start_workers(2, SLOW)
    job_id = hosts.submit(mesh_job("diloco", checkpoint=OFTEN, timeouts={"join": "0s"}))
    see_train(hosts, job_id, "w0", "w1")
    network.cut("w2", "w0")
    hosts.start_worker("w2", SLOW)
    [dropped] = until(lambda: hosts.events(job_id, "left"), "a worker to be dropped", 120)
    assert dropped["worker"] == "w2"
    assert "--advertise" in hosts.status(job_id)["workers"][2]["last_error"]
    see_train(hosts, job_id, "w0", "w1")
    assert all("going on from the checkpoint" not in worker.output() for worker in workers)
    stop(hosts, job_id)


def test_a_coordinator_that_was_cut_off_rolls_nothing_back(hosts, network):
    workers = hosts.start_workers(2, SLOW)
    job_id = hosts.submit(mesh_job("ddp", count=2, checkpoint=OFTEN))
    hosts.until(job_id, lambda status: status["checkpoint_round"] > 0)
    for name in ("w0", "w1"):
        network.cut(name, "coordinator")
    before = hosts.until(job_id, lambda status: not present(status))
    for name in ("w0", "w1"):
        network.mend(name, "coordinator")
    hosts.reach(job_id, before["round"] + 1)
    assert stop(hosts, job_id).summary["generation"] == 1
    assert all("going on from the checkpoint" not in worker.output() for worker in workers)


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


def test_another_replica_checkpoints_while_the_first_is_cut_off_within_an_upload(hosts, network):
    hosts.start_workers(3, SLOW)
    job_id = hosts.submit(mesh_job("ddp", checkpoint={"every_rounds": 1}))
    see_train(hosts, job_id, "w0")
    network.cut("w0", "coordinator")
    cut_at = hosts.status(job_id)["round"]
    # The limit is below the time after which the upload's connection is given up.
    hosts.until(job_id, lambda status: status["checkpoint_round"] > cut_at + 10, seconds=50)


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
        (["--advertise=10.77.0.9"], "Add --open-mesh"),
        (["--advertise=10.77.0.9", "--open-mesh"], "not an address of this machine"),
        (["--advertise=localhost:1"], "without a port"),
    ],
)
def test_a_bad_advertised_address_stops_the_worker(tmp_path, network, flags, error):
    with Cluster(tmp_path, network) as cluster:
        worker = cluster.start("w0", BIN / "worker", *flags)
        assert worker.wait() == 2
        assert error in worker.output()
