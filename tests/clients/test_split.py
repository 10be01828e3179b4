"""Which samples a Python worker holds out and evaluates on, and what it says of them."""

from types import SimpleNamespace

import pytest
import torch
from torch import nn

import regatta
from regatta._job_file import load_job
from regatta._worker.order import hold_out
from regatta._worker.tasks import TaskRunner
from regatta.v1.hub_pb2 import Assignment, DataSummary
from tests.clients.oracle import draws, hashes, held_out, shuffle
from tests.clients.workload import job_for


def test_the_share_is_nearly_exact_for_any_count_and_any_stride():
    for count in range(5, 400):
        assert abs(len(hold_out(0.2, count)[1]) - 0.2 * count) < 2.5
    for stride in (2, 3, 5, 10):
        kinds = [index % stride for index in hold_out(0.2, 500 * stride)[1]]
        assert all(90 < kinds.count(kind) < 110 for kind in range(stride))


@pytest.mark.parametrize("share", [0.1, 0.5])
def test_a_sample_stays_on_its_side_as_the_data_grows(share):
    everything = held_out(3000, share)
    assert len(everything) == pytest.approx(3000 * share, rel=0.15)
    for count in (30, 31, 250, 3000):
        train, test = hold_out(share, count)
        assert list(test) == [index for index in everything if index < count]
        assert sorted([*train, *test]) == list(range(count))


def test_neither_side_is_empty_by_chance():
    assert (held_out(3, 0.02), held_out(4, 0.13), len(held_out(5, 0.99))) == ([], [], 5)
    assert hold_out(0.02, 3)[1] == []
    assert hold_out(0.13, 4)[1] == [hashes(4).argmin()]
    assert hold_out(0.99, 5)[0] == [hashes(5).argmax()]
    assert hold_out(0.99, 1) == ([0], [])


class Run:
    """Does a job's tasks without a coordinator. Each sample is its own index."""

    def __init__(self, folder, agreed=None, test_dataset=None, **fields):
        self.seen, self.results = [], []
        job = job_for({"fedavg": {"rounds": 1, "local_epochs": 1}}, precision="fp32")
        job |= {"micro_batch_size": 16, "compression": "none", "evaluation": {"holdout": 0.2}}
        self.assignment = Assignment(job=load_job(job | fields).spec, data=agreed)
        arguments = {"train_step": self.step, "test_dataset": test_dataset, "device": "cpu"}
        workload = regatta.Worker(nn.Linear(1, 1), range(200), name="net", **arguments)._workload
        self.model = workload.fresh_model(0).travelling()
        self.runner = TaskRunner(self.assignment, workload, folder / "snapshot", self.hear, print)
        self.summary = self.do(describe={}).data
        self.assignment.data.CopyFrom(self.summary)

    def hear(self, *_):
        pass

    def step(self, model, batch):
        self.seen += batch.tolist()
        return model(torch.zeros(1)).square().mean()

    def do(self, **task):
        self.seen.clear()
        self.assignment.task.CopyFrom(Assignment(task=task).task)
        hub = SimpleNamespace(
            fetch=lambda: self.model, submit=lambda r, *_: self.results.append(r), lease=None
        )
        self.runner.run(self.assignment, hub)
        return self.results[-1]

    def evaluated(self):
        self.do(evaluate={"range": {"end": 1000}})
        return list(self.seen)


def test_the_seed_does_not_move_the_holdout(tmp_path):
    for seed in (1, 2):
        run = Run(tmp_path, seed=seed)
        assert (run.summary.format, run.summary.holdout) == (2, 0.2)
        assert run.evaluated() == held_out(200)
        result = run.do(train={"round": 1, "shard": 1})
        own = [index for index in range(200) if index not in held_out(200)][1::2]
        assert (sorted(run.seen), result.shard_samples) == (own, len(own))


def test_max_batches_takes_a_seeded_sample(tmp_path):
    for seed in (1, 2):
        run = Run(tmp_path, test_dataset=range(500), seed=seed, evaluation={"max_batches": 2})
        assert (run.summary.test_samples, run.summary.holdout) == (500, 0)
        assert run.evaluated() == sorted(shuffle(range(500), draws(seed, 7, 1))[:32])


def test_a_stored_job_keeps_the_split_that_it_began_with(tmp_path):
    run = Run(
        tmp_path, DataSummary(train_samples=160), evaluation={"holdout": 0.2, "max_batches": 2}
    )
    assert (run.summary.format, run.summary.train_samples) == (0, 160)
    assert run.evaluated() == sorted(shuffle(range(200), draws(5, 7))[:40])[:32]
