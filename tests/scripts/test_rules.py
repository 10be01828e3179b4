"""What a loop may rely on. One process plays every shard."""

import copy
import os
import random
import threading

import numpy
import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import nn
from torch.optim import lr_scheduler
from torch.utils.data import IterableDataset, TensorDataset

import regatta
from regatta._loop.schedules import Schedules
from tests.clients.oracle import draws, shuffle
from tests.cluster.gpus import DEVICE
from tests.scripts.loops import FEDAVG, ROWS, Counting, Keeps, loop, parts, step
from tools.cluster import Results

forks = pytest.mark.filterwarnings("ignore:This process.*multi-threaded")


def stored(results):
    return load_file(results.folder / "model.safetensors", DEVICE)


def test_the_job_gives_the_config_the_seed_and_the_steps(alone):
    script = {"path": "train.py", "config": {"width": 128, "lr": 0.5, "sizes": [1, 2], "on": True}}
    script["config"]["a/b"] = {"betas": [0.0, 0.9, 3, 1e20]}
    run = alone.init(FEDAVG, 2, model={"script": script})
    assert run.config == script["config"] and type(run.config["sizes"][0]) is int
    assert repr(run.config["a/b"]["betas"]) == "[0.0, 0.9, 3, 1e+20]"
    assert torch.rand(()) == torch.rand((), generator=torch.Generator().manual_seed(5))
    assert random.random() == random.Random(5).random()
    assert (run.shards, run.total_steps(ROWS), run.data_dir) == (2, 6, alone.folder)
    with pytest.raises(ValueError, match="function from shard to dataset"):
        _ = run.shard
    model, optimizer = parts()
    assert run.fully_shard(model) is model
    run.attach(model, optimizer)
    steps = [(run.step, step(model, optimizer, batch))[0] for batch in run.batches(ROWS)]
    assert steps == [0, 1, 0, 1, 2, 3, 2, 3, 4, 5, 4, 5]
    assert (run.step, run.is_main) == (6, True)
    torch.testing.assert_close(stored(alone.results()), dict(model.state_dict()), rtol=0, atol=0)


def test_the_arguments_make_a_job_where_there_is_none(alone):
    run = regatta.init(batch_size=5, epochs=2)
    alone.runs.append(run)
    model, optimizer = parts()
    run.attach(model, optimizer)
    sizes = [len(batch[0]) for batch in run.batches(ROWS) if step(model, optimizer, batch)]
    assert sizes == 2 * [5, 5, 5, 5, 5, 5, 2] and run.shard == 0


def test_a_skipped_batch_counts_and_stop_ends_the_job_at_its_next_commit(alone):
    run = alone.init({"single": {"epochs": 50}})
    model, optimizer = parts()
    run.attach(model, optimizer)
    seen = []
    for batch in run.batches(ROWS):
        seen.append(run.step)
        if run.step == 1:
            run.skip()
            continue
        step(model, optimizer, batch)
        if run.step == 5:
            run.stop()
    summary = alone.results().summary
    assert seen == [0, 1, 2, 3, 4, 5]
    assert (summary["state"], summary["round"], summary["samples"]) == ("succeeded", 2, 48)


@pytest.mark.parametrize(
    "strategy", [{"single": {"epochs": 9}}, {"local_sgd": {"rounds": 9, "sync_every": 4}}]
)
@pytest.mark.parametrize("where", ["above", "within", "below"])
def test_a_break_after_stop_keeps_the_model_that_it_stopped_on(alone, strategy, where):
    run = alone.init(strategy)
    model, optimizer = parts()
    run.attach(model, optimizer)
    stopped_on = []

    def stops(place, at):
        if place == where and run.step == at:
            stopped_on.append(copy.deepcopy(dict(model.state_dict())))
            run.stop()
        return stopped_on

    for batches in run.epochs(ROWS):
        if stops("above", 8):
            break
        for batch in batches:
            if stops("within", 6):
                break
            step(model, optimizer, batch)
        if stops("below", 8):
            break
    results = alone.results()
    assert results.summary["state"] == "succeeded" and results.summary["round"] <= 3
    torch.testing.assert_close(stored(results), stopped_on[0], rtol=0, atol=1e-15)


def test_a_break_above_an_epoch_takes_no_outer_step_even_from_a_named_loop(alone):
    run = alone.init({"diloco": {"rounds": 9, "sync_every": 2}}, 2)
    model, optimizer = parts()
    run.attach(model, optimizer)
    epochs = run.epochs(ROWS)
    for batches in epochs:
        if run.epoch == 2:
            stopped_on = copy.deepcopy(dict(model.state_dict()))
            run.stop()
            break
        for batch in batches:
            step(model, optimizer, batch)
    assert run.step > 4
    torch.testing.assert_close(stored(alone.results()), stopped_on, rtol=0, atol=0)


def test_an_exception_after_the_break_is_raised_at_the_end(alone):
    run = alone.init()
    run.attach(*parts(), test=ROWS, evaluate=lambda *_: {}["age"])
    for _ in run.batches(ROWS):
        run.stop()
        break
    with pytest.raises(KeyError, match="age"):
        run.close()


def test_a_break_after_stop_ends_a_loop_over_rounds(alone):
    run = alone.init({"fedavg": {"rounds": 9}}, 2)
    model = {"x": numpy.zeros(1)}
    for task in run.rounds(model):
        if task.round == 3:
            run.stop()
            break
        model["x"] += 1
        task.send(samples=1)
    assert model["x"] == 2 and stored(alone.results())["x"] == 2


def test_the_scripts_own_seed_is_the_jobs_where_there_is_none(alone, capfd):
    torch.manual_seed(77)
    alone.runs.append(regatta.init())
    assert torch.initial_seed() == 77 and "note" not in capfd.readouterr().err
    alone.init()
    assert "the job's seed is 5, and the script's 77" in capfd.readouterr().err


@pytest.mark.parametrize("strategy", [{"single": {"epochs": 4}}, {"single": {"steps": 16}}, FEDAVG])
def test_code_around_an_epoch_runs_once_for_each_shards_state(alone, strategy):
    count = 2 if "fedavg" in strategy else 1
    run = alone.init(strategy, count, checkpoint={"every_rounds": 3})
    model, optimizer = parts()
    scheduler, heads = lr_scheduler.MultiStepLR(optimizer, [1, 2], gamma=0.5), Keeps(0)
    run.attach(model, optimizer, scheduler, heads)
    seen = set()
    for batches in run.epochs(ROWS):
        heads.value += 1
        assert len(batches) == 4 // count
        for batch in batches:
            step(model, optimizer, batch)
            seen.add((run.epoch, heads.value, optimizer.param_groups[0]["lr"]))
        scheduler.step()
        assert run.step == (run.epoch + 1) * 4 // count
    assert sorted(seen) == [(0, 1, 0.1), (1, 2, 0.05), (2, 3, 0.025), (3, 4, 0.025)][: 5 - count]


@pytest.mark.parametrize("sizes", [(32, 8, 64, 16), (32, 32, 32, 32)])
def test_a_batch_scheduler_follows_an_equal_share_whatever_the_shard_trains(alone, sizes):
    run = alone.init({"fedavg": {"rounds": 4, "fraction": 0.5}}, 4)
    model, optimizer = parts()

    def data_of(shard):
        return TensorDataset(torch.full((sizes[shard], 1), shard / 10))

    def schedule(optimizer):
        return lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=16)

    assert run.total_steps(data_of) == 16
    scheduler, plain = schedule(optimizer), schedule(parts()[1])
    plain.optimizer.step()
    rates = [(plain.get_last_lr()[0], plain.step())[0] for _ in range(16)]
    run.attach(model, optimizer, scheduler)
    shards = set()
    for batch in run.batches(data_of):
        assert optimizer.param_groups[0]["lr"] == rates[run.step]
        shards.add(round(float(batch[0][0]) * 10))
        step(model, optimizer, batch)
        scheduler.step()
    assert len(shards) > 2
    for line in alone.results().rounds:
        assert [u["samples"] for u in line["updates"]] == [
            sizes[u["shard"]] for u in line["updates"]
        ]


def test_a_new_process_does_not_take_a_scheduler_of_every_fourth_batch_for_one_of_each():
    for job_has_trained in (True, False):
        _, optimizer = parts()
        scheduler = lr_scheduler.StepLR(optimizer, 1)
        optimizer.step()
        schedules = Schedules([optimizer, scheduler])
        schedules.learn([], job_has_trained)
        for at in range(43, 49):
            schedules.before_batch(at, may_repeat=False)
            if at % 4 == 3:
                scheduler.step()
            schedules.after_batch()
        assert (scheduler.last_epoch, schedules.per_batch) == (2, [])


def test_an_optimiser_within_an_attached_one_is_attached(alone):
    run = alone.init(FEDAVG, 2)
    model, inner = parts(momentum=0.9)
    wrapper = Keeps(0)
    wrapper.inner = inner
    run.attach(model, wrapper)
    for batch in run.batches(ROWS):
        assert bool(inner.state) == (run.step % 2 == 1)
        step(model, inner, batch)
    assert run.step == 6


def test_in_a_notebook_the_loops_end_or_an_exception_writes_the_results(alone):
    alone.monkeypatch.setattr("regatta._loop.alone.script_name", lambda: None)
    run = alone.init()
    loop(run, *(own := parts()), own[1])
    assert run.out_dir == alone.folder / "runs/job0/out" and run.out_dir.is_dir()
    assert (alone.folder / "runs/job0/model.safetensors").exists()
    run = alone.init()
    run.attach(*(own := parts()))
    with pytest.raises(ZeroDivisionError):
        for batch in run.batches(ROWS):
            step(*own, batch) * (1 / (5 - run.step))
    assert Results(alone.folder / "runs/job1").summary["round"] == 1


def test_fedavg_clears_the_optimisers_state_and_keeps_the_rest_with_the_shard(alone):
    run = alone.init(FEDAVG, 2)
    model, optimizer = parts(momentum=0.9)
    own = Keeps([])
    run.attach(model, optimizer, own)
    for batch in run.batches(lambda shard: TensorDataset(torch.full((16, 1), float(shard)))):
        assert bool(optimizer.state) == (run.step % 2 == 1)
        assert own.value == [int(batch[0][0])] * run.step
        assert optimizer.param_groups[0]["lr"] == 0.1 / 2**run.step
        step(model, optimizer, batch)
        own.value.append(int(batch[0][0]))
        optimizer.param_groups[0]["lr"] /= 2
    assert alone.results().summary["samples"] == 96


def test_whatever_an_optimiser_trains_is_combined_by_weight_and_is_in_the_results(alone):
    run = alone.init({"fedavg": {"rounds": 1}}, 2)
    model, head, scale = nn.Linear(1, 1), nn.Linear(1, 1), nn.Parameter(torch.zeros(()))
    nn.init.zeros_(head.bias)
    optimizer = torch.optim.SGD([*model.parameters(), *head.parameters(), scale], lr=1)
    run.attach(torch.compile(model, backend="eager"), head, optimizer)
    for (x,) in run.batches(lambda shard: TensorDataset(torch.full((8, 1), 1.0 + shard))):
        run.weight(1 if x[0] == 1 else 3)
        optimizer.zero_grad()
        (-(scale + head.bias) * x.mean()).sum().backward()
        optimizer.step()
        run.log(seen=x.mean())
    results = alone.results()
    state = stored(results)
    assert state.keys() == {
        "weight",
        "bias",
        "attached.0.weight",
        "attached.0.bias",
        "attached.1.4",
    }
    assert state["attached.1.4"] == state["attached.0.bias"] == scale == 1.75
    assert (results.summary["train_metrics"]["seen"], results.summary["train_loss"]) == (
        1.75,
        None,
    )


def test_micro_batches_give_the_gradient_of_the_mean_over_tokens(alone):
    run = alone.init({"single": {"steps": 3}}, micro_batch_size=3)
    labels = torch.randint(3, (32, 5)).masked_fill(torch.rand(32, 5) < 0.5, -100)
    samples = [
        {"x": torch.randn(5, 2).double(), "y": y, "name": str(i)} for i, y in enumerate(labels)
    ]
    model = nn.Linear(2, 3).double()
    twin = copy.deepcopy(model)
    run.attach(model)

    def loss_of(module, batch):
        assert len(batch["name"]) == len(batch["y"])
        return nn.functional.cross_entropy(module(batch["x"]).transpose(1, 2), batch["y"])

    for batch in run.batches(samples):
        model.zero_grad()
        twin.zero_grad()
        for part, share in run.micro_batches(batch, count=lambda part: (part["y"] >= 0).sum()):
            assert len(part["y"]) <= 3
            (loss_of(model, part) * share).backward()
        loss_of(twin, batch).backward()
        torch.testing.assert_close(model.weight.grad, twin.weight.grad, rtol=0, atol=1e-12)
    assert alone.results().summary["round"] == 3


def test_evaluate_runs_in_eval_mode_and_leaves_no_trace(alone):
    run = alone.init(evaluation={"max_batches": 2})
    model = nn.Sequential(nn.Linear(1, 1), nn.Dropout(), nn.Dropout().eval()).double()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    tested = []

    def evaluate(module, batches):
        assert not torch.is_grad_enabled() and not any(m.training for m in module.modules())
        tested[:] = [round(float(x) * 32) for (batch,) in batches for x in batch]
        return {
            "accuracy": len(tested) / 4 / len(batches.dataset),
            "rows": regatta.Pooled(numpy.array([len(tested)]), lambda n: n[0]),
        }

    run.attach(model, optimizer, test=ROWS, evaluate=evaluate)
    for batch in run.batches(ROWS):
        assert [part.training for part in model] == [True, True, False]
        assert run.metrics == ({"accuracy": 0.25, "rows": 16} if run.epoch else {})
        step(model, optimizer, batch)
    assert tested == sorted(shuffle(range(32), draws(5, 7, 1))[:16])
    figures = alone.results().summary["eval"]
    assert (figures["loss"], figures["accuracy"], figures["samples"]) == (None, 0.25, 16)


class Noisy:
    def __len__(self):
        return 32

    def __getitem__(self, index):
        noise = torch.rand(1) + random.random() + numpy.random.rand()
        return index + noise, os.getpid()


@forks
def test_loader_processes_live_for_the_job_and_change_no_sample(alone):
    seen = {}
    for workers in (0, 2):
        run = alone.init(FEDAVG, 2)
        model, optimizer = parts(lr=1e-4)
        run.attach(model, optimizer)
        batches = [
            b for b in run.batches(Noisy(), num_workers=workers) if step(model, optimizer, b)
        ]
        seen[workers] = [torch.cat(column) for column in zip(*batches, strict=True)]
        alone.results()
    assert seen[0][0].equal(seen[2][0]) and len(seen[0][0].unique()) == 96
    assert len(set(seen[2][1].tolist()) - {os.getpid()}) == 2


def test_a_site_reads_an_iterable_dataset_in_its_own_order(alone):
    run = alone.init({"fedavg": {"rounds": 2, "local_steps": 2}}, data={"partition": {"local": {}}})
    model, optimizer = parts(lr=1e-4)
    run.attach(model, optimizer)
    rows = [
        b[0].flatten().long().tolist() for b in run.batches(Counting()) if step(model, optimizer, b)
    ]
    assert rows == [[*range(8)], [*range(8, 16)], [*range(16, 20)], [*range(8)]]


class Shuffling(IterableDataset):
    def __iter__(self):
        return ((torch.tensor([n + random.random()]),) for n in torch.randperm(16).tolist())


@forks
@pytest.mark.parametrize("workers", [0, 1])
def test_an_iterable_dataset_draws_anew_in_each_epoch(alone, workers):
    run = alone.init({"single": {"epochs": 3}}, batch_size=16)
    model, optimizer = parts(lr=1e-4)
    run.attach(model, optimizer)
    batches = run.batches(Shuffling(), num_workers=workers)
    epochs = [b[0].flatten() for b in batches if step(model, optimizer, b)]
    assert len({tuple(epoch.long().tolist()) for epoch in epochs}) == 3
    assert len(torch.cat(epochs).frac().unique()) > 40


def test_dirichlet_deals_each_sample_to_one_shard_by_its_class(alone):
    run = alone.init(
        {"fedavg": {}}, 4, data={"partition": {"dirichlet": {"alpha": 0.001}}}, batch_size=32
    )
    model, optimizer = parts()
    run.attach(model, optimizer)
    names = ["odd" if n % 2 else "even" for n in range(32)]
    batches = [b[0] * 32 for b in run.batches(ROWS, labels=names) if step(model, optimizer, b)]
    assert sorted(torch.cat(batches).flatten().tolist()) == list(range(32))
    assert all(len(batch) % 16 == 0 for batch in batches)


@pytest.mark.parametrize("kind", ["arrays", "module"])
def test_rounds_start_from_the_given_weights_and_weigh_as_they_are_sent(alone, kind):
    save_file({"weight": torch.tensor([[10.0]])}, alone.folder / "start.safetensors")
    model = {"script": {"path": "train.py"}, "init_from": "start.safetensors"}
    run = alone.init({"fedavg": {"rounds": 2, "local_steps": 7}}, 2, model=model)
    module = nn.Linear(1, 1, bias=False)
    own = module if kind == "module" else {"weight": numpy.zeros((1, 1), "float32")}
    weight = module.weight.detach().numpy() if kind == "module" else own["weight"]
    seen = []
    for task in run.rounds(own):
        seen.append((task.round, task.shard, task.local_steps, weight.item()))
        weight += 4 * task.shard
        task.send(samples=1 + 2 * task.shard, metrics={"loss": task.shard})
    assert seen == [(1, 0, 7, 10), (1, 1, 7, 10), (2, 0, 7, 13), (2, 1, 7, 13)]
    results = alone.results()
    assert stored(results)["weight"] == weight.item() == 16
    assert results.summary["train_loss"] == 0.75


def test_two_runs_share_nothing_and_work_off_the_main_thread(alone):
    runs = [alone.init({"fedavg": {"rounds": rounds}}) for rounds in (2, 5)]
    models = [{"x": numpy.zeros(1)} for _ in runs]

    def train(run, model):
        for task in run.rounds(model):
            model["x"] = model["x"] + 1
            task.send(samples=1)
        run.close()

    threads = [threading.Thread(target=train, args=own) for own in zip(runs, models, strict=True)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join(60)
    assert [model["x"].item() for model in models] == [2, 5]
