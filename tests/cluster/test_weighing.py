"""How much each site counts: by its rows, unless it may be lying."""

import copy
import math

import pytest
import torch
from torch.nn.functional import cross_entropy

from tests.cluster.jobs import CLASSES, SIDE, small_job
from tests.cluster.oracle import (
    MEAN,
    SGD,
    STD,
    assert_matches,
    flat,
    job_for,
    make_optimizer,
    start,
)
from tests.cluster.tables import failure_of
from tests.cluster.test_protocol import begin, join, model_of  # noqa: F401
from tools.launch import Launch
from tools.reference import as_input, write_idx

pytestmark = pytest.mark.trainer_only

ROWS, BATCH = [3, 20, 61], 4
IMAGES = torch.randint(0, 256, (3, SIDE, SIDE), generator=torch.Generator().manual_seed(0))
LABELS = torch.tensor([0, 1, CLASSES - 1])
INPUTS = as_input(IMAGES, MEAN, STD)


def make_sites(cluster):
    """A site's rows are all alike, so a step depends only on how many it takes."""
    for site, rows in enumerate(ROWS):
        for split in ("train", "t10k"):
            alike = [site] * rows
            write_idx(cluster.folder / f"site{site}", split, IMAGES[alike], LABELS[alike])


def sites_job(cluster, strategy):
    make_sites(cluster)
    module, model = start(cluster, "mlp")
    return module, job_for(model, "site{shard}", "local", strategy, 3, batch_size=BATCH)


def step(module, counts):
    module.zero_grad()
    rows = [site for site, count in enumerate(counts) for _ in range(count)]
    cross_entropy(module(INPUTS[rows]), LABELS[rows]).backward()
    make_optimizer(SGD, module).step()


@pytest.mark.parametrize(("kind", "launched"), [("ddp", False), ("fsdp", False), ("ddp", True)])
def test_an_epoch_trains_each_row_of_each_site_once(shared, kind, launched):
    module, job = sites_job(shared, {kind: {"epochs": 2}})
    results = Launch(shared, job, ranks=3).finish() if launched else shared.train(job)
    assert [[u["samples"] for u in line["updates"]] for line in results.rounds] == [ROWS] * 2
    assert all("eval" in line for line in results.rounds)

    before, total = flat(module), sum(ROWS)
    steps = math.ceil(total / (3 * BATCH))
    reached = [[min(k * 3 * BATCH, total) * n // total for n in ROWS] for k in range(steps + 1)]
    for counts in torch.tensor(reached).diff(dim=0).tolist() * 2:
        step(module, counts)
    assert_matches(results, module, before)


@pytest.mark.parametrize(
    "strategy",
    [
        {"fedavg": {"rounds": 2, "local_steps": 2}},
        {"local_sgd": {"rounds": 2, "sync_every": 2, "transport": "hub"}},
        {"local_sgd": {"rounds": 2, "sync_every": 2, "transport": "mesh"}},
    ],
)
def test_sites_that_take_equally_many_steps_weigh_by_their_rows(shared, strategy):
    module, job = sites_job(shared, strategy)
    results = shared.train(job)
    before = flat(module)
    for _ in range(2):
        mean = 0
        for site, rows in enumerate(ROWS):
            local = copy.deepcopy(module)
            for _ in range(2):
                step(local, [int(other == site) for other in range(3)])
            mean += flat(local) * rows / sum(ROWS)
        torch.nn.utils.vector_to_parameters(mean, module.parameters())
    assert_matches(results, module, before)


def test_a_sites_floor_counts_the_rows_of_its_share(cluster):
    cluster.start_coordinator()
    cluster.start_workers(3, "--min-rows=3")
    _, job = sites_job(cluster, {"ddp": {"steps": 3}})
    assert "fewer than 3 of this site's rows" in failure_of(cluster, job)


def state(weight, mean, count):
    return {"w": torch.tensor([weight]), "mean": torch.tensor([mean]), "count": torch.tensor(count)}


@pytest.mark.parametrize(
    ("aggregator", "weight"),
    [
        ({"median": {}}, 1.0),
        ({"trimmed_mean": {}}, 1.0),
        # The bad change is clipped to -2, and weighs as much as the larger of the others.
        ({"norm_clip": {"max_norm": 2}}, (10 * 1 + 20 * 2 - 20 * 2) / 50),
    ],
)
def test_one_bad_site_of_three_is_withstood(cluster, request, aggregator, weight):
    puppets = [request.getfixturevalue("join")(name) for name in "abc"]
    layout = {"buffers": {"mean", "count"}}
    job_id = begin(cluster, puppets, state(0.0, 0.0, 0), 1, {"aggregator": aggregator}, **layout)
    updates = [state(1.0, 5.0, -3), state(2.0, 6.0, 4), state(-1e30, 1e30, 2**62)]
    for puppet, update, rows in zip(puppets, updates, [10, 20, 10**12], strict=True):
        assert puppet.submit(puppet.task("train"), update, samples=rows, **layout) == "OK"
    torch.testing.assert_close(model_of(cluster.finish(job_id)), state(weight, 6.0, 4))


def test_with_two_updates_the_global_model_is_the_third(cluster, api, request):
    good, bad, empty = puppets = [request.getfixturevalue("join")(name) for name in "abc"]
    layout = {"buffers": {"mean", "count"}}
    fedavg = {"aggregator": {"trimmed_mean": {}}}
    job_id = begin(cluster, puppets, state(0.0, 1.0, 2), 1, fedavg, **layout)
    assert good.submit(good.task("train"), state(1.0, 5.0, 3), **layout) == "OK"
    assert bad.submit(bad.task("train"), state(1e30, -1e30, 2**62), **layout) == "OK"
    assert empty.send([api.SubmitRequest(result={"ref": empty.task("train").ref})])[0] == "OK"
    torch.testing.assert_close(model_of(cluster.finish(job_id)), state(1.0, 1.0, 3))


@pytest.mark.parametrize(
    ("aggregator", "settings", "message"),
    [
        ({"median": {}}, {"count": 2}, "needs three updates"),
        ({"trimmed_mean": {}}, {"count": 4, "fraction": 0.5}, "a round has 2"),
        ({"median": {}}, {"count": 3, "minimum": 1}, "workers.min"),
        ({"median": {}}, {"count": 3, "partition": "balanced"}, "balanced"),
        ({"trimmed_mean": {"trim": 0}}, {"count": 3}, "drops nothing"),
    ],
)
def test_an_aggregator_that_could_withstand_nothing_is_refused(
    cluster, aggregator, settings, message
):
    settings = dict(settings)
    fedavg = {"aggregator": aggregator, "fraction": settings.pop("fraction", 1)}
    job = cluster.write(small_job(fedavg=fedavg, **settings))
    assert message in cluster.cli("validate", job, code=2).stderr
