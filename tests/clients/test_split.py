"""Which samples a Python worker holds out and evaluates on."""

import pytest
import torch
from torch import nn

from tests.clients.oracle import draws, hashes, held_out, shuffle
from tests.clients.workload import job_for


class Spy:
    """A worker whose samples are their own indices."""

    def __init__(self, hub, count, **arguments):
        self.hub, self.seen = hub, {True: [], False: []}
        hub.start_thread(
            nn.Linear(1, 1), range(count), train_step=self.step, min_rows=0, **arguments
        )

    def step(self, model, batch):
        self.seen[model.training] += batch.tolist()
        return model(torch.zeros(1)).square().mean()

    def split(self, **fields):
        """What a job trains on, and what it evaluates."""
        self.seen = {True: [], False: []}
        self.hub.train(job_for({"fedavg": {}}, count=1, **fields))
        return sorted(self.seen[True]), self.seen[False]


@pytest.mark.parametrize("count", [30, 200])
def test_a_sample_stays_on_its_side_under_any_seed_and_as_the_data_grows(hub, count):
    spy, test = Spy(hub, count), [index for index in held_out(3000) if index < count]
    assert abs(len(test) - 0.2 * count) < 2.5
    for seed in (1, 2):
        assert spy.split(seed=seed) == ([i for i in range(count) if i not in test], test)


def test_neither_side_is_empty_by_chance(hub):
    assert (held_out(4, 0.13), len(held_out(4, 0.99))) == ([], 4)
    spy = Spy(hub, 4)
    assert spy.split(evaluation={"holdout": 0.02})[1] == []
    assert spy.split(evaluation={"holdout": 0.13})[1] == [hashes(4).argmin()]
    assert spy.split(evaluation={"holdout": 0.99})[0] == [hashes(4).argmax()]


def test_max_batches_takes_a_seeded_sample(hub):
    spy = Spy(hub, 20, test_dataset=range(500))
    for seed in (1, 2):
        train, test = spy.split(seed=seed, evaluation={"max_batches": 2})
        assert (train, test) == (
            list(range(20)),
            sorted(shuffle(range(500), draws(seed, 7, 1))[:32]),
        )
