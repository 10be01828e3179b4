"""What a step of `ddp` or `fsdp` does to the state beside the parameters."""

import pytest
import torch
from torch import nn

from tests.clients.oracle import draws, shuffle
from tests.scripts import joint
from tests.scripts.loops import ROWS, parts, step

pytestmark = pytest.mark.filterwarnings("ignore:.*lr_scheduler.step")
KINDS = pytest.mark.parametrize("kind", ["ddp", "fsdp"])
LARGE = 200_000
LOWEST = torch.finfo(torch.float32).min


class Buffered(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.head = nn.BatchNorm1d(1, momentum=0.5), nn.Linear(1, 1)
        self.register_buffer("mask", torch.full([LARGE], LOWEST))
        self.register_buffer("table", torch.zeros(LARGE // 10))

    def forward(self, x):
        x = x.to(self.table.device)
        self.table += x.mean()
        return self.head(self.norm(x))


def train_buffered(run):
    """The rank with the row 0 skips it, and gets a stand-in. `evaluate` changes the buffers."""
    model = run.fully_shard(Buffered().to(run.device))
    optimizer = torch.optim.SGD(model.parameters(), 0.1)

    def evaluate(model, batches):
        return {"loss": torch.cat([model.train()(x) for (x,) in batches]).mean()}

    run.attach(model, optimizer, test=ROWS, evaluate=evaluate)
    for (x,) in run.batches(ROWS):
        if not x.all():
            run.skip()
            continue
        optimizer.zero_grad()
        model(x).square().mean().backward()
        optimizer.step()
    return {name: buffer.to("cpu", copy=True) for name, buffer in model.named_buffers()}


@KINDS
def test_buffers_take_the_mean_of_the_ranks_that_trained(ranks, kind):
    results = ranks.train(2, {kind: {"epochs": 2}}, train_buffered)
    mean = table = 0
    for epoch in range(2):
        order = shuffle(range(32), draws(joint.SEED, 1, 0, epoch))
        for at in (0, 16):
            shares = [order[at : at + 8], order[at + 8 : at + 16]]
            own = ROWS[[row for share in shares if 0 not in share for row in share]][0].mean()
            mean, table = (mean + own) / 2, table + own
    for buffers in [*ranks.given, torch.load(results.folder / "model.pt")]:
        torch.testing.assert_close(buffers["norm.running_mean"][0], mean)
        torch.testing.assert_close(buffers["table"], table.expand(LARGE // 10))
        assert buffers["norm.num_batches_tracked"] == 4 and (buffers["mask"] == LOWEST).all()


def schedule_first(run):
    model, optimizer = parts()
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    run.attach(model, optimizer, scheduler)
    for batch in run.batches(ROWS):
        scheduler.step()
        if batch[0].all():
            step(model, optimizer, batch)
        else:
            run.skip()
    return optimizer.param_groups[0]["lr"], model.weight.item()


def test_a_scheduler_that_steps_before_a_skip_counts_once(ranks):
    ranks.train(2, {"ddp": {"epochs": 2}}, schedule_first)
    assert ranks.given[0] == ranks.given[1]
    assert ranks.given[0][0] == pytest.approx(0.1 / 2**4)


def in_place():
    return nn.Sequential(nn.Linear(1, 4), nn.ReLU(inplace=True), nn.Linear(4, 1)).double()


def take_step(model, optimizer, x):
    optimizer.zero_grad()
    # With three dimensions, a Linear gives a view.
    model(x.double()[:, None]).square().mean().backward()
    optimizer.step()


def train_in_place(run):
    model = run.fully_shard(in_place().to(run.device))
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    run.attach(model, optimizer)
    for (x,) in run.batches(ROWS):
        take_step(model, optimizer, x.to(run.device))


def test_a_blocks_output_may_be_changed_in_place(ranks):
    results = ranks.train(2, {"fsdp": {"epochs": 3}}, train_in_place, batch_size=16)
    torch.manual_seed(joint.SEED)
    model = in_place()
    for _ in range(3):
        take_step(model, torch.optim.SGD(model.parameters(), 0.1), ROWS[:][0])
    torch.testing.assert_close(torch.load(results.folder / "model.pt"), model.state_dict())


def count_steps(run):
    model, optimizer = parts()
    run.attach(model, optimizer)
    counts = set()
    for batch in run.batches(ROWS):
        counts.add(run.total_steps(ROWS))
        step(model, optimizer, batch)
        counts.add(run.total_steps(range(64)))
    return counts, run.total_steps(range(128))


@pytest.mark.parametrize(
    ("strategy", "expected"),
    [
        ({"ddp": {"epochs": 2}}, ({4, 8}, 16)),
        ({"local_sgd": {"rounds": 2, "sync_every": 3}}, ({6}, 6)),
    ],
)
def test_the_steps_may_be_counted_within_the_loop_and_after_it(ranks, strategy, expected):
    ranks.train(2, strategy, count_steps)
    assert ranks.given == [expected] * 2
