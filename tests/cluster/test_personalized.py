"""`personalized` against whole rounds in PyTorch, and what it reports and keeps to itself."""

import json
import re

import pytest
import torch
from peft import PeftModel
from safetensors.torch import load_file

from tests.cluster.adapters import save_base, save_clients
from tests.cluster.collaboration import is_shared, run_rounds
from tests.cluster.jobs import personalized_job, small_job
from tests.cluster.text import client_tensors
from tools.cluster import Results

pytestmark = pytest.mark.trainer_only

ROUTED = {"experts": [3], "router": {"balance_weight": 0.5}}
TURNS = {"every": 2, "steps": 2, "lr_scale": 3}
PRUNED = {"ranks": [5, 2, 3], "pruning": {"weight": 2, "keep": 0.6}}
TOPICS = [[1, 0], [0.75, 0.25], [0, 1]]

CASES = {
    "comigs": (
        "gpt2",
        {"experts": [2, 3, 1], "router": {"alternating": TURNS, "balance_weight": 0.5}},
        {"share": "expert_0", "trust": {"validation": {}, "temperature": 0.3}},
    ),
    "perplexity": (
        "llama",
        {},
        {"trust": {"validation": {"score": "perplexity"}, "temperature": 20, "top_k": 2}},
    ),
    "weights": (
        "gpt2",
        ROUTED,
        {"share": "expert_01", "trust": {"weights": {}, "temperature": 0.05}},
    ),
    "predictions": ("gpt2", ROUTED, {"share": "fedsalora", "trust": {"predictions": {}}}),
    "oracle": (
        "gpt2",
        {"experts": [2], "router": {"alternating": TURNS | {"data": "train"}}},
        {"share": "experts", "trust": {"oracle": {"topics": TOPICS}}},
    ),
    "ffalora": ("llama", {"ranks": [2, 4, 3]}, {"share": "ffalora", "aggregation": "default"}),
    "flexlora": ("llama", {"ranks": [2, 4, 3]}, {"aggregation": "flexlora"}),
    "hetlora": ("gpt2", PRUNED, {"aggregation": "hetlora"}),
}


@pytest.mark.parametrize("case", CASES)
def test_rounds_match_an_independent_calculation(shared, case):
    family, lora, settings = CASES[case]
    base, model = save_base(shared, family)
    data, samples = save_clients(shared, family, [6, 3, 5])
    job = personalized_job(model, data, lora, export_private=True, **settings)
    results = shared.train(job)
    starts = client_tensors(shared.download(results.summary["id"], "--round=0").folder)
    # Every client starts from the same factors, as far as its rank goes.
    for name, tensor in starts[0].items():
        if "lora_A" in name and name in starts[1]:
            assert tensor[:2].equal(starts[1][name][:2])
            assert 0.5 < tensor.abs().max() * tensor.shape[1] ** 0.5 <= 1

    job = json.loads((results.folder / "job.json").read_text())
    clients, matrices = run_rounds(job, base, starts, samples)
    found = [torch.tensor(line["trust"]) for line in results.rounds if line["trust"]]
    torch.testing.assert_close(found, matrices, atol=2e-4, rtol=0)
    for matrix in matrices[:1]:
        assert (matrix - 1 / 3).abs().max() > 0.03, "uniform weights would pass"
        assert matrix.diag().min() < 0.97, "no mixing would pass"
    ours = client_tensors(results.folder)
    torch.testing.assert_close(ours, [client.tensors for client in clients], atol=2e-4, rtol=0)
    for client, result in zip(clients, results.summary["eval"]["clients"], strict=True):
        assert result["loss"] == pytest.approx(client.model.loss(client.samples["test"]), abs=1e-3)
    if case == "hetlora":
        assert min(t for name, t in ours[0].items() if "active_rank" in name) < 5
    if "experts" not in lora:
        ids = samples[1]["test"]
        logits = PeftModel.from_pretrained(base, results.folder / "client_1")(ids).logits
        torch.testing.assert_close(logits, clients[1].model.logits(ids), atol=2e-3, rtol=0)


def test_uniform_trust_is_the_default_aggregation_and_local_trust_is_training_alone(shared):
    _, model = save_base(shared, "gpt2")
    data, _ = save_clients(shared, "gpt2", [9, 7, 8])

    def train(**settings):
        return client_tensors(
            shared.train(personalized_job(model, data, ROUTED, **settings)).folder
        )

    exactly = {"atol": 0, "rtol": 0}
    uniform, local = train(trust={"uniform": {}}), train(trust={"local": {}})
    torch.testing.assert_close(uniform, train(aggregation="default"), **exactly)
    torch.testing.assert_close(
        local, train(trust={"local": {}}, rounds=1, local_steps=9), **exactly
    )
    torch.testing.assert_close(local, train(trust={"uniform": {}, "first_round": 4}), **exactly)
    assert not any(tensor.equal(local[0][name]) for name, tensor in uniform[0].items())


def test_each_phase_of_alternation_changes_only_its_own_tensors(shared):
    _, model = save_base(shared, "llama")
    data, _ = save_clients(shared, "llama", [4, 4, 4])
    other, _ = save_clients(shared, "llama", [4, 4, 4])
    (shared.folder / other["tokens"]["path"] / "valid_0.bin").write_bytes(bytes([7, 0, 0, 0] * 50))

    def train(data, steps):
        lora = {"experts": [2], "router": {"alternating": {"every": 3, "steps": steps}}}
        results = shared.train(personalized_job(model, data, lora, rounds=1, trust={"local": {}}))
        start = shared.download(results.summary["id"], "--round=0")
        return client_tensors(start.folder)[0], client_tensors(results.folder)[0]

    def changed(before, after):
        return {".router." in name for name in before if not before[name].equal(after[name])}

    start, adapters_only = train(data, steps=0)
    assert changed(start, adapters_only) == {False}
    both = train(data, steps=2)[1]
    assert changed(adapters_only, both) == {True}
    assert changed(both, train(other, steps=2)[1]) == {True}


def test_private_tensors_stay_with_their_worker(shared):
    base, model = save_base(shared, "gpt2")
    data, samples = save_clients(shared, "gpt2", [4, 4, 4])
    job = personalized_job(model, data, {}, share="fedsalora")
    assert "stay in each worker" in shared.cli("validate", shared.write(job)).stderr
    results = shared.train(job)
    job_id, public = results.summary["id"], client_tensors(results.folder)
    assert all(is_shared("fedsalora", name) for name in public[0])
    assert results.summary["bytes_sent"] == 9 * sum(t.nbytes for t in public[0].values())
    for stored in (shared.state / "jobs" / job_id).iterdir():
        assert all(is_shared("fedsalora", name) for name in load_file(stored))
    assert not (results.folder / "client_0/adapter_config.json").exists()

    client = results.summary["eval"]["clients"][0]
    own = shared.folder / f"xdg/regatta/worker/{client['worker']}.private" / job_id
    assert own.parent.stat().st_mode & 0o077 == 0
    test = samples[0]["test"]
    loss = PeftModel.from_pretrained(base, own)(test, labels=test).loss.item()
    assert loss == pytest.approx(client["loss"], abs=1e-4)


def test_run_keeps_the_private_tensors_and_replaces_an_earlier_runs_clients(cluster):
    _, model = save_base(cluster, "gpt2")
    data, _ = save_clients(cluster, "gpt2", [4, 4, 4])
    job = cluster.write(personalized_job(model, data, ROUTED, share="expert_0", rounds=1))
    assert "cannot be exported in PEFT's format" in cluster.cli("validate", job).stderr
    out = cluster.folder / "out"
    printed = cluster.cli("run", job, "--out", out).stdout
    assert re.search(r"Client 2: perplexity [\d.]+, from perplexity", printed)
    whole = load_file(out / "private/worker-2/model.safetensors")
    assert whole.keys() > client_tensors(out)[2].keys()
    data, _ = save_clients(cluster, "gpt2", [4, 4])
    job = cluster.write(personalized_job(model, data, ROUTED, share="expert_0", rounds=1))
    cluster.cli("run", job, "--out", out, "--workers=2", "--overwrite")
    assert not (out / "private/worker-2").exists()
    assert len(client_tensors(out)) == len(Results(out).summary["trust"]) == 2


def test_an_mlp_on_skewed_shards_is_better_than_the_average_and_reports_its_trust(shared):
    def job(**settings):
        strategy = {"personalized": {"rounds": 4, "local_steps": 20} | settings}
        skewed = small_job(count=3, strategy=strategy)
        skewed["data"] |= {"partition": {"dirichlet": {"alpha": 0.1}}}
        return skewed

    trusting = shared.train(job())
    assert (
        trusting.summary["eval"]["loss"]
        < shared.train(job(aggregation="default")).summary["eval"]["loss"]
    )
    clients = trusting.summary["eval"]["clients"]
    assert sum(client["samples"] for client in clients) == 400
    assert all(client["accuracy"] > 0.8 for client in clients)
    assert trusting.summary["initial_eval"]["accuracy"] < 0.3
    assert trusting.summary["trust"] == trusting.rounds[-1]["trust"]
    module = torch.nn.ModuleDict(
        {"0": torch.nn.Linear(24, 32), "3": torch.nn.Linear(32, 10, False)}
    )
    module.load_state_dict(torch.load(trusting.folder / "client_2/model.pt", weights_only=True))

    job_id = shared.submit(job(rounds=10**8, trust={"predictions": {}}))
    shared.reach(job_id, 2)
    page, text = shared.scrape("coordinator"), shared.cli("status", job_id).stdout
    shared.cli("cancel", job_id)
    weights = re.findall(r'^regatta_trust_ratio\{.*client="1".*\} (\S+)', page, re.MULTILINE)
    assert len(weights) == 3
    assert sum(map(float, weights)) == pytest.approx(1)
    assert len(re.findall("^regatta_client_eval_accuracy_ratio", page, re.MULTILINE)) == 3
    assert re.search(r"client 2( +[01]\.\d{3}){3}\n", text)


def test_a_site_scores_on_as_many_rows_as_its_floor_or_on_none(cluster):
    cluster.start_coordinator()
    cluster.start_workers(3)
    _, model = save_base(cluster, "gpt2")

    def trust_with(rows, batches):
        data, _ = save_clients(cluster, "gpt2", [12] * 3, validation=rows)
        job = personalized_job(model, data, {}, trust={"validation": {"batches": batches}})
        return torch.tensor(cluster.train(job | {"batch_size": 5}).summary["trust"])

    # Two batches are the default floor of ten rows.
    at_the_floor = trust_with(20, batches=2)
    assert at_the_floor.diag().min() < 0.97
    assert trust_with(20, batches=1).equal(at_the_floor)
    assert trust_with(9, batches=2).equal(torch.eye(3))


def test_a_small_site_holds_out_enough_rows_to_score_on(cluster):
    cluster.start_coordinator()
    cluster.start_workers(3)
    _, model = save_base(cluster, "gpt2")
    data, _ = save_clients(cluster, "gpt2", [20, 40, 19])
    for file in (cluster.folder / data["tokens"]["path"]).glob("valid_*.bin"):
        file.unlink()
    job = personalized_job(model, data, {}, trust={"validation": {}}, rounds=1)
    job_id = cluster.submit(job | {"batch_size": 5})
    trust = torch.tensor(cluster.finish(job_id).summary["trust"])
    assert trust[0, 0] < 0.97 and trust[1, 1] < 0.97
    # The last site cannot both train on ten rows and score on ten.
    assert trust[2].tolist() == [0, 0, 1]
    assert "trains alone" in cluster.events(job_id, "withheld")[0]["text"]
