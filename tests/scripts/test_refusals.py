"""What a job or a loop is refused. One process plays every shard."""

import pytest
from torch.optim import lr_scheduler
from torch.utils.data import DataLoader

import regatta
from tests.scripts.loops import FEDAVG, ROWS, Counting, Keeps, loop, parts, step
from tools.processes import free_port


def test_ranks_of_a_launcher_do_not_each_train_a_job_of_the_hub(alone, capfd):
    for name, value in {"RANK": "1", "WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1"}.items():
        alone.monkeypatch.setenv(name, value)
    alone.monkeypatch.setenv("MASTER_PORT", str(free_port()))
    with pytest.raises(regatta.InvalidJob):
        alone.init(FEDAVG)
    assert "This job needs a coordinator" in capfd.readouterr().err


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"strategy": {"fsdp": {"shard": "optimizer"}}}, "FSDP2"),
        ({"optimizer": {"sgd": {}}}, "optimizer"),
        ({"loss": "mse"}, "loss"),
        ({"evaluation": {"holdout": 0.1}}, "holdout"),
    ],
)
def test_what_a_scripts_job_cannot_have_is_refused_by_name(alone, capfd, fields, named):
    with pytest.raises(regatta.InvalidJob):
        alone.init(**fields)
    assert named in capfd.readouterr().err


def reads_ahead(run, model, optimizer):
    run.attach(model, optimizer)
    list(run.batches(ROWS))


def forgets_later(run, model, optimizer):
    run.attach(model, optimizer)
    for batch in run.batches(ROWS):
        if run.step < 2:
            step(model, optimizer, batch)
            optimizer.zero_grad()


def forgets_with_old_gradients(run, model, optimizer):
    run.attach(model, optimizer)
    for batch in run.batches(ROWS):
        if run.step < 2:
            step(model, optimizer, batch)


def loops_twice(run, model, optimizer):
    run.attach(model, optimizer)
    run.batches(ROWS)
    run.batches(ROWS)


def breaks(run, model, optimizer):
    run.attach(model, optimizer)
    for _ in run.batches(ROWS):
        break
    run.close()


def breaks_an_epoch(run, model, optimizer):
    run.attach(model, optimizer)
    for batches in run.epochs(ROWS):
        step(model, optimizer, next(batches))


def counts_epochs(run, model, optimizer):
    run.attach(model, optimizer)
    for _ in enumerate(run.epochs(ROWS)):
        pass


def never_steps(run, model, optimizer):
    run.attach(model, optimizer)
    for (x,) in run.batches(ROWS):
        model(x.double()).sum().backward()


def forgets_the_scheduler(run, model, optimizer):
    lr_scheduler.StepLR(optimizer, 1)
    run.attach(model, optimizer)


def thaws(run, model, optimizer):
    model.bias.requires_grad_(False)
    run.attach(model, optimizer)
    model.bias.requires_grad_(True)
    for batch in run.batches(ROWS):
        step(model, optimizer, batch)


def never_sends(run, model, _):
    list(run.rounds(model))


def sends_twice(run, model, _):
    task = next(run.rounds(model))
    task.send(samples=1)
    task.send(samples=1)


def evaluating(evaluate):
    return lambda r, m, o: loop(r, m, o, o, test=ROWS, evaluate=evaluate)


MISTAKES = {
    "reads ahead": (reads_ahead, {}, "no backward pass.*run.rounds"),
    "forgets later": (forgets_later, {}, r"run.skip\(\)"),
    "old gradients": (forgets_with_old_gradients, {}, r"run.skip\(\)"),
    "loops twice": (loops_twice, {}, "run.epochs"),
    "breaks": (breaks, {}, r"run.stop\(\)"),
    "breaks an epoch": (breaks_an_epoch, {}, r"run.stop\(\)"),
    "counts epochs": (counts_epochs, {}, "run.epoch"),
    "never steps": (never_steps, {}, r"without optimizer.step\(\).*run.micro_batches"),
    "no mean": (
        evaluating(lambda m, b: {"accuracy": sum(len(x) for (x,) in b) / len(ROWS)}),
        {"evaluation": {"max_batches": 2}},
        r"'accuracy' grows.*len\(batches.dataset\)",
    ),
    "no attach": (lambda r, m, o: r.batches(ROWS), {}, "call run.attach"),
    "no optimiser": (loop, {}, "SGD that is not attached"),
    "no scheduler": (forgets_the_scheduler, {}, "scheduler that is not attached"),
    "thaws": (thaws, {}, "'bias' had no requires_grad"),
    "no state": (lambda r, m, o: r.attach(m, [o]), {}, "list, which lacks state_dict"),
    "needs pickle": (lambda r, m, o: r.attach(m, Keeps(print)), {}, "holds a builtin_function"),
    "test alone": (lambda r, m, o: r.attach(m, o, test=ROWS), {}, "test and evaluate together"),
    "a loader": (
        lambda r, m, o: loop(r, m, o, o, dataset=DataLoader(ROWS)),
        {},
        "DataLoader's `dataset`",
    ),
    "whole batch": (lambda r, m, o: loop(r, m, o, o), {"micro_batch_size": 4}, "run.micro_batches"),
    "stream": (
        lambda r, m, o: loop(r, m, o, o, dataset=Counting()),
        {"strategy": FEDAVG, "count": 2},
        "IterableDataset cannot be dealt",
    ),
    "no labels": (
        lambda r, m, o: loop(r, m, o, o),
        {"strategy": FEDAVG, "count": 2, "data": {"partition": {"dirichlet": {}}}},
        "labels=",
    ),
    "function": (
        lambda r, m, o: loop(r, m, o, o, dataset=lambda _: ROWS),
        {"strategy": {"local_sgd": {}}, "count": 2},
        "deals out the samples of one dataset",
    ),
    "rounds": (never_sends, {"strategy": {"diloco": {}}}, "needs the strategy fedavg"),
    "never sends": (never_sends, {"strategy": FEDAVG}, "task.send"),
    "sends twice": (sends_twice, {"strategy": FEDAVG}, "sent already"),
    "no dict": (evaluating(lambda m, b: len(list(b))), {}, "dict of figures"),
    "no number": (evaluating(lambda m, b: {"f1": list(b)}), {}, "'f1' is a list"),
    "some batches": (evaluating(lambda m, b: {"loss": 1}), {}, "evaluation.max_batches"),
    **{
        option: (
            lambda r, m, o, x=option: loop(r, m, o, o, options={x: 1}),
            {},
            f"takes no {option}",
        )
        for option in ("shuffle", "sampler", "batch_size", "drop_last")
    },
}


@pytest.mark.parametrize("mistake", MISTAKES)
def test_a_loop_that_would_be_wrong_raises_and_says_what_to_write(alone, mistake):
    script, fields, message = MISTAKES[mistake]
    with pytest.raises(ValueError, match=message):
        script(alone.init(**fields), *parts())
