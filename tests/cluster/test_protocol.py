"""What the coordinator makes of updates that our own workers would never send."""

import shutil
import zlib

import grpc
import pytest
import torch
from safetensors.torch import load_file

from tests.cluster.jobs import present, small_job
from tests.cluster.puppet import Puppet, raw
from tools.processes import until

NAN = float("nan")


@pytest.fixture
def join(api, cluster):
    """Starts a coordinator, and gives a function that adds a puppet to it."""
    cluster.start_coordinator()
    puppets = []

    def add(name):
        puppets.append(Puppet(api, cluster.address, name))
        until(lambda: cluster.workers().get(name, {}).get("state") in ("idle", "busy"), name)
        return puppets[-1]

    yield add
    for puppet in puppets:
        puppet.close()


def begin(cluster, puppets, state, rounds=1, fedavg=None, **layout):
    job_id = cluster.submit(small_job(rounds, len(puppets), len(puppets), fedavg))
    for puppet in puppets:
        puppet.describe()
    assert puppets[0].submit(puppets[0].task("initialize"), state, **layout) == "OK"
    return job_id


def weights(value, size=4):
    return {"w": torch.full((size,), float(value))}


def model_of(results):
    return load_file(results.folder / "model.safetensors")


def test_bad_updates_are_rejected_and_counted_and_leave_no_trace(cluster, join):
    good, bad = join("a"), join("b")
    job_id = begin(cluster, [good, bad], weights(0), rounds=2)

    first = bad.task("train")
    assert bad.submit(first, weights(NAN)) == "INVALID_ARGUMENT"
    assert bad.submit(first, weights(9)) == "INVALID_ARGUMENT"  # The original answer.
    task = bad.task("train")
    header, chunk = bad.requests(task, weights(9))
    assert bad.send([header]) == ("DATA_LOSS", 'tensor "w" ends after 0 of 16 bytes.')
    chunk.chunk.crc32 ^= 1
    assert bad.send([header, chunk]) == ("DATA_LOSS", 'tensor "w" fails its checksum.')
    assert bad.submit(task, weights(3), samples=30) == "OK"
    assert bad.submit(task, weights(9), samples=30) == "OK"
    assert good.submit(good.task("train"), weights(1), samples=10) == "OK"

    task = bad.task("train")
    assert b"".join(bad.fetch(task)) == raw(weights(2.5)["w"])
    assert bad.send(bad.requests(task, weights(9, size=5))) == (
        "INVALID_ARGUMENT",
        'tensor "w" is F32[5], but must be F32[4].',
    )
    stale = bad.task("train")
    good.task("train")
    cluster.cli("pause", job_id)
    cluster.cli("resume", job_id)
    for puppet in (good, bad):
        puppet.describe()
    assert bad.submit(stale, weights(9)) == "ABORTED"
    with pytest.raises(grpc.RpcError, match="no longer wanted"):
        list(bad.fetch(stale))
    assert (
        f'regatta_rejected_updates_total{{job_id="{job_id}",reason="stale"}} 1'
        in cluster.scrape("coordinator")
    )
    for puppet, value in ((good, 4), (bad, 6)):
        assert puppet.submit(puppet.task("train"), weights(value)) == "OK"

    results = cluster.finish(job_id)
    assert model_of(results)["w"].tolist() == [5] * 4
    assert results.summary["samples"] == 60
    assert results.summary["rejected_updates"] == {
        "non_finite": 1, "truncated": 1, "checksum": 1, "layout": 1, "stale": 1, "repeated": 2,
    }  # fmt: skip
    until(lambda: not list((cluster.state / "spool").iterdir()), "the spool to empty")


def test_the_order_of_arrival_changes_no_byte(cluster, join):
    puppets = [join(name) for name in "abc"]
    # Even in double precision, this sum depends on its order.
    values = [1e30, -1e30, 1]
    for order in ([0, 1, 2], [2, 1, 0], [1, 2, 0]):
        job_id = begin(cluster, puppets, weights(0))
        for i in order:
            assert puppets[i].submit(puppets[i].task("train"), weights(values[i])) == "OK"
        assert model_of(cluster.finish(job_id))["w"].equal(weights(1 / 3)["w"])


def test_batch_norm_tied_and_half_precision_tensors(cluster, join):
    def make(scale, variance, batches):
        module = torch.nn.Sequential(
            torch.nn.Embedding(3, 2), torch.nn.BatchNorm1d(2), torch.nn.Linear(2, 3, bias=False)
        )
        module[2].weight = module[0].weight
        module[0].weight.data.fill_(scale)
        module[1].running_var.fill_(variance)
        module[1].num_batches_tracked.fill_(batches)
        return module

    def state(*arguments):
        tensors = make(*arguments).state_dict()
        del tensors["2.weight"]
        return tensors

    layout = {
        "buffers": {"1.running_mean", "1.running_var", "1.num_batches_tracked"},
        "aliases": {"0.weight": ["2.weight"]},
    }
    puppets = [join("a"), join("b")]
    # A rate of 3 would take the variance from 1 to 1 - 3 * 0.8.
    fedavg = {"outer_optimizer": {"sgd": {"lr": 3, "momentum": 0.5}}}
    job_id = begin(cluster, puppets, state(1, 1, 0), fedavg=fedavg, **layout)
    for puppet, update in zip(puppets, [state(0.5, 0.1, 2**53 + 1), state(1, 0.3, 7)], strict=True):
        assert puppet.submit(puppet.task("train"), update, **layout) == "OK"
    merged = torch.load(cluster.finish(job_id).folder / "model.pt", weights_only=True)
    torch.testing.assert_close(merged, make(1 - 3 * 0.25, 0.2, 2**53 + 1).state_dict())
    assert merged["1.num_batches_tracked"].item() == 2**53 + 1
    assert merged["2.weight"].data_ptr() == merged["0.weight"].data_ptr()

    torch.manual_seed(0)
    start, *updates = (
        {
            "b": torch.randn(999).bfloat16(),
            "h": torch.randn(7).half(),
            "w": torch.randn(3),
            "e": torch.zeros(0),
        }
        for _ in range(3)
    )
    job_id = begin(cluster, puppets, start)
    for puppet, update in zip(puppets, updates, strict=True):
        task = puppet.task("train")
        assert next(puppet.fetch(task)) == raw(start["b"])
        assert puppet.submit(task, update) == "OK"
    results = cluster.finish(job_id)
    mean = {
        name: ((updates[0][name].double() + updates[1][name].double()) / 2).to(start[name].dtype)
        for name in start
    }
    for merged in (
        model_of(results),
        dict(torch.load(results.folder / "model.pt", weights_only=True)),
    ):
        torch.testing.assert_close(merged, mean, atol=0, rtol=0)


def test_a_joiner_that_dies_before_its_first_round_is_never_counted(cluster, join):
    steady = join("a")
    job_id = cluster.submit(small_job(rounds=1, timeouts={"join": "0s"}))
    steady.describe()
    assert steady.submit(steady.task("initialize"), weights(0)) == "OK"
    joiner = join("b")
    joiner.task("describe")
    joiner.close()
    status = cluster.until(job_id, lambda status: present(status) == {"a"})
    assert status["quorum"]["members"] == ["a"]
    for value in (1, 3):
        assert steady.submit(steady.task("train"), weights(value)) == "OK"
    assert [update["worker"] for update in cluster.finish(job_id).rounds[0]["updates"]] == [
        "a",
        "a",
    ]


def test_a_worker_gets_only_jobs_that_it_understands(cluster, join):
    join("a")
    job_id = cluster.submit(small_job(count=1, partition="balanced"))
    assert "a does not support partition:balanced" in cluster.status(job_id)["waiting_for"]


@pytest.mark.long
@pytest.mark.trainer_only
def test_a_tensor_of_over_2_gib_arrives_intact(cluster, join):
    if shutil.disk_usage(cluster.folder).free < 12 << 30:
        pytest.skip("it needs 12 GiB of free disk")
    puppet = join("a")
    state = {"w": torch.empty((1 << 29) + 5).uniform_()}
    job_id = begin(cluster, [puppet], state)
    try:
        task = puppet.task("train")
        crc = 0
        for data in puppet.fetch(task):
            crc = zlib.crc32(data, crc)
        assert crc == zlib.crc32(raw(state["w"]))
        state["w"] += 1
        assert puppet.submit(task, state) == "OK"
        folder = cluster.finish(job_id, 600).folder
        assert torch.load(folder / "model.pt", weights_only=True, mmap=True)["w"].equal(state["w"])
    finally:
        for path in list(cluster.folder.rglob("*.safetensors")) + list(
            cluster.folder.rglob("*.pt")
        ):
            path.unlink()
