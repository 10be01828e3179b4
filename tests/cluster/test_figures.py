"""`evaluation.metrics`, `best`, `patience` and `class_weights`, beside scikit-learn and torch."""

import copy
import itertools

import h5py
import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from sklearn import metrics
from sklearn.utils.class_weight import compute_class_weight
from torch import nn

from tests.cluster.jobs import small_job
from tests.cluster.tables import as_csv, failure_of
from tools.launch import Launch

pytestmark = pytest.mark.trainer_only

OF_CLASSES = ["auc", "f1", "precision", "recall"]
# The last has more test samples than a site sends quantiles of.
SITES = [60, 300, 5000]


def labels_of(kind, x, chance):
    noisy = x[:, :3] + chance.normal(size=(len(x), 3))
    return {
        "rare": (noisy[:, 0] > 1.5).astype(np.int64),
        "several": (noisy + np.array([1, 0, -1])).argmax(1),
        "lists": (noisy > 0.5).astype(np.float32),
        "numbers": (noisy[:, :2] * [1, 5] + 3).astype(np.float32),
    }[kind]


def save_sites(cluster, kind, sizes=SITES):
    """Gives the job's `data`, and each site's training and test arrays."""
    folder = cluster.fresh_path("sites")
    folder.mkdir()
    sites = []
    for shard, size in enumerate(sizes):
        chance, arrays = np.random.default_rng(shard), {}
        for split, count in (("", 120), ("test_", size)):
            x = (chance.normal(size=(count, 4)) + 0.3 * shard).astype(np.float32)
            arrays |= {f"{split}inputs": x, f"{split}labels": labels_of(kind, x, chance)}
        with h5py.File(folder / f"{shard}.h5", "w") as file:
            file.update(arrays)
        sites.append(arrays)
    source = {"path": f"{folder.name}/{{shard}}.h5"} | {name: name for name in sites[0]}
    return {"hdf5": source, "partition": {"local": {}}}, sites


def job_on(data, count=3, **fields):
    model = {"mlp": {"hidden": [8], "dropout": 0}}
    optimizer = {"adam": {"lr": 0.03}}
    return small_job(count=count, model=model, data=data, optimizer=optimizer) | fields


def module_of(results):
    first, bias, last = (
        t
        for _, t in sorted(
            load_file(results.folder / "model.safetensors").items(),
            key=lambda item: (item[0][0], "bias" in item[0]),
        )
    )
    module = nn.Sequential(
        nn.Linear(*first.shape[::-1]), nn.ReLU(), nn.Linear(*last.shape[::-1], bias=False)
    )
    module.load_state_dict({"0.weight": first, "0.bias": bias, "2.weight": last})
    return module


def expected(kind, outputs, labels):
    if kind == "numbers":
        return {
            "mae": metrics.mean_absolute_error(labels, outputs),
            "rmse": metrics.root_mean_squared_error(labels, outputs),
            "r2": metrics.r2_score(labels, outputs),
        }
    if kind == "lists" or outputs.shape[1] == 1:
        scores = outputs.sigmoid().squeeze(1)
        predicted = scores > 0.5
    else:
        scores, predicted = outputs.softmax(1), outputs.argmax(1)
        scores = scores[:, 1] if kind == "rare" else scores
    how = {"average": "binary" if kind == "rare" else "macro", "zero_division": 0}
    return {
        "auc": metrics.roc_auc_score(labels, scores, multi_class="ovr"),
        "f1": metrics.f1_score(labels, predicted, **how),
        "precision": metrics.precision_score(labels, predicted, **how),
        "recall": metrics.recall_score(labels, predicted, **how),
    }


def check(found, kind, module, sites):
    x, labels = (
        np.concatenate([s[f"test_{part}"] for s in sites]) for part in ("inputs", "labels")
    )
    for name, value in expected(kind, module(torch.tensor(x)).detach().double(), labels).items():
        assert found[name] == pytest.approx(value, abs=0.001 if name == "auc" else 1e-5), name


@pytest.mark.parametrize(
    ("kind", "loss", "strategy"),
    [
        ("rare", "cross_entropy", {"fedavg": {"rounds": 3}}),
        ("rare", "bce", {"ddp": {"epochs": 3}}),
        ("several", "cross_entropy", {"fsdp": {"epochs": 2}}),
        ("several", "cross_entropy", {"diloco": {"rounds": 2, "sync_every": 5}}),
        ("lists", "bce", {"fedavg": {"rounds": 2}}),
        ("numbers", "mse", {"fedavg": {"rounds": 2}}),
    ],
)
def test_pooled_figures_are_those_of_the_joined_data(shared, kind, loss, strategy):
    data, sites = save_sites(shared, kind)
    names = ["mae", "rmse", "r2"] if kind == "numbers" else OF_CLASSES
    job = job_on(data, loss=loss, strategy=strategy, evaluation={"metrics": names})
    results = shared.train(job | ({"class_weights": "balanced"} if kind == "rare" else {}))
    result, module = results.summary["eval"], module_of(results)
    check(result["metrics"], kind, module, sites)
    assert all(result["metrics"][name] != 0 for name in names), "a constant model would pass"
    for client, site in zip(result["clients"], sites, strict=True):
        if kind != "numbers" and len(site["test_labels"]) == SITES[0]:
            labels = site["test_labels"]
            counts = labels.sum(0) if kind == "lists" else np.bincount(labels)
            if counts.min() < 10:
                assert "recall" not in client["metrics"], "it would be about a few rows"
                continue
        check(client["metrics"], kind, module, [site])
    assert results.rounds[-1]["eval"] == result


def test_on_shared_data_the_figures_do_not_depend_on_who_evaluates(shared):
    data, sites = save_sites(shared, "several", [4000])
    data = {"hdf5": data["hdf5"] | {"path": data["hdf5"]["path"].replace("{shard}", "0")}}
    job = job_on(data, evaluation={"metrics": OF_CLASSES}, optimizer={"sgd": {"lr": 0}})
    found = [shared.train(job | {"workers": {"count": count}}) for count in (1, 3)]
    check(found[0].summary["eval"]["metrics"], "several", module_of(found[0]), sites)
    figures = [[r.summary["eval"]["metrics"][name] for name in OF_CLASSES] for r in found]
    assert figures[0] == figures[1]


def test_a_tables_errors_are_in_its_own_units(shared):
    rows = [[i % 17, 100_000 + 40 * (i % 17) + i % 5] for i in range(200)]
    path = shared.fresh_path("prices.csv")
    path.write_text(as_csv(rows, ["size", "price"]))
    source = {"path": path.name, "test_path": path.name, "label": "price"}
    job = job_on(
        {"csv": source}, count=2, loss="mse", evaluation={"metrics": ["mae", "rmse", "r2"]}
    )
    results = shared.train(job)
    x, y = torch.tensor(rows).double().split(1, 1)
    outputs = module_of(results).double()((x - x.mean()) / x.std(correction=0)).detach()
    wanted = expected("numbers", outputs * y.std(correction=0) + y.mean(), y)
    assert {name: results.summary["eval"]["metrics"][name] for name in wanted} == pytest.approx(
        wanted, rel=1e-4
    )


@pytest.mark.parametrize(
    "strategy", [{"fedavg": {"rounds": 1}}, {"ddp": {"steps": 1}}, {"fsdp": {"steps": 1}}]
)
@pytest.mark.parametrize("weights", ["balanced", [1, 2, 7]])
def test_a_weighted_step_and_its_figures_are_pytorchs(shared, strategy, weights):
    data, sites = save_sites(shared, "several", [20, 20])
    job = job_on(data, count=2, strategy=strategy, batch_size=120, micro_batch_size=50)
    results = shared.train(job | {"class_weights": weights, "optimizer": {"sgd": {"lr": 0.5}}})
    start = module_of(shared.download(results.summary["id"], "--round=0"))
    if weights == "balanced":
        labels = np.concatenate([site["labels"] for site in sites])
        weights = compute_class_weight("balanced", classes=np.arange(3), y=labels)
    gradients, losses = [], []
    for site in sites:
        module, labels = copy.deepcopy(start), torch.tensor(site["labels"])
        each = nn.functional.cross_entropy(
            module(torch.tensor(site["inputs"])), labels, reduction="none"
        )
        losses.append((each * torch.tensor(weights)[labels]).mean())
        losses[-1].backward()
        gradients.append(torch.cat([p.grad.flatten() for p in module.parameters()]))
    flat, mean = nn.utils.parameters_to_vector, torch.stack(gradients).mean(0)
    torch.testing.assert_close(
        flat(module_of(results).parameters()), flat(start.parameters()) - 0.5 * mean
    )
    norm = torch.stack(gradients).norm(dim=1).mean() if "fedavg" in strategy else mean.norm()
    assert results.summary["train_metrics"] == pytest.approx(
        {"lr": 0.5, "grad_norm": norm.item()}, rel=1e-5
    )
    assert results.summary["train_loss"] == pytest.approx(sum(losses).item() / 2, rel=1e-5)


@pytest.mark.parametrize("how", ["fedavg", "ddp", "fsdp", "launch"])
def test_a_job_stops_once_its_best_figure_has_stood_for_its_patience(shared, how):
    data, _ = save_sites(shared, "several", [200, 200])
    strategy = (
        {"fedavg": {"rounds": 500}}
        if how == "fedavg"
        else {how.replace("launch", "ddp"): {"epochs": 500}}
    )
    job = job_on(
        data, count=2, strategy=strategy, evaluation={"best": {"metric": "f1"}, "patience": 3}
    )
    results = Launch(shared, job, 2).finish() if how == "launch" else shared.train(job)
    scores = [
        (line["eval"]["metrics"]["f1"], line["round"]) for line in results.rounds if line["eval"]
    ]
    records = [
        at for at, (f1, _) in enumerate(scores) if all(f1 > other for other, _ in scores[:at])
    ]
    assert records[-1] == len(scores) - 4
    assert all(later - earlier <= 3 for earlier, later in itertools.pairwise(records))
    summary = results.summary
    assert summary["stopped_early"] and summary["total_rounds"] == summary["round"] == scores[-1][1]
    assert summary["best_eval"]["round"] == scores[records[-1]][1]
    assert type(results)(results.folder / "best").summary["round"] == summary["best_eval"]["round"]


@pytest.mark.parametrize("how", ["single", "ddp", "launch"])
def test_the_logging_interval_sets_the_lines_and_changes_no_weight(shared, how):
    optimizer = {"adam": {"lr": 0.01}, "schedule": {"constant": {"warmup_steps": 100}}}
    job = small_job(
        count=1, strategy={how.replace("launch", "single"): {"steps": 30}}, optimizer=optimizer
    )
    train = (lambda job: Launch(shared, job, 1).finish()) if how == "launch" else shared.train
    results = train(job | {"logging": {"every_steps": 10}})
    assert [line["round"] for line in results.rounds] == [10, 20, 30]
    rates = [line["train_metrics"]["lr"] for line in results.rounds]
    assert rates == pytest.approx([0.01 * step / 100 for step in (4.5, 14.5, 24.5)])
    assert all(0 < line["train_metrics"]["grad_norm"] < 100 for line in results.rounds)
    assert results.model_bytes() == train(job).model_bytes()


@pytest.mark.parametrize(
    ("fields", "reason"),
    [
        ({"evaluation": {"metrics": ["mae"]}}, '"mae" is for numbers'),
        ({"class_weights": [1, 2]}, "has 2 weights, and the data has 10 classes"),
        ({"evaluation": {"patience": 2, "holdout": 0}}, "need test samples"),
    ],
)
def test_a_figure_that_the_data_cannot_give_fails_the_job_before_it_trains(shared, fields, reason):
    assert reason in failure_of(shared, small_job(**fields))


def test_a_site_keeps_the_count_of_a_rare_class_and_the_norm_of_a_small_batch(cluster):
    cluster.start_coordinator()
    cluster.start_workers(1, "--min-rows=25")
    data, _ = save_sites(cluster, "rare", [60])
    data["hdf5"]["classes"] = ["0", "1"]
    job = job_on(data, count=1)
    assert "Give the weights as a list" in failure_of(cluster, job | {"class_weights": "balanced"})
    cluster.processes["w0"].kill()
    cluster.processes["w0"].start()
    assert cluster.train(job | {"class_weights": [1, 5]}).summary["train_metrics"].keys() == {"lr"}
