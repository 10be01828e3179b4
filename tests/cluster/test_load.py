"""`regatta.load`, against what the C++ trainer says of the same models."""

import shutil

import pandas
import pytest
import torch

import regatta
from tests.cluster.adapters import save_base, save_clients
from tests.cluster.jobs import personalized_job
from tests.cluster.tables import as_csv, boats, predict, save, table_job
from tests.cluster.text import TINY, loss_on
from tools.cluster import Results
from tools.reference import write_idx

pytestmark = pytest.mark.trainer_only


def run(cluster, job):
    out = cluster.fresh_path("out")
    cluster.cli("run", cluster.write(job), "--out", out)
    return Results(out)


@pytest.mark.parametrize(
    ("family", "lora", "share"),
    [
        ("gpt2", {"experts": [2]}, "expert_0"),
        ("llama", {"experts": [2, 3, 4], "top_k": 1}, "expert_0"),
        ("llama", {"experts": [3]}, "all"),
        ("gpt2", {"experts": [2], "router": {"none": {}}}, "ffalora"),
    ],
)
def test_routed_experts_give_the_summarys_loss_and_generate(
    cluster, monkeypatch, family, lora, share
):
    _, model = save_base(cluster, family, shard_size="20KB")
    data, clients = save_clients(cluster, family, [12, 12, 12])
    results = run(cluster, personalized_job(model, data, lora, share=share))
    with pytest.raises(regatta.RegattaError, match="Pass its folder as `base`"):
        regatta.load(results.folder, 0)
    monkeypatch.chdir(cluster.folder)
    for client, reported in enumerate(results.summary["eval"]["clients"]):
        module = regatta.load(results.folder, client)
        samples = clients[client]["test"]
        assert loss_on(module, samples).item() == pytest.approx(reported["loss"], abs=2e-5)
    prompt = samples[:1, :2]
    tokens = module.generate(prompt, min_new_tokens=4, max_new_tokens=4, eos_token_id=None)
    assert tokens[0, 2:].tolist() == module(tokens).logits[0, 1:-1].argmax(-1).tolist()

    with pytest.raises(regatta.RegattaError, match="from 0 to 2"):
        regatta.load(results.folder)
    other = cluster.folder / save_base(cluster, family, torch.float16)[1]["pretrained"]["path"]
    with pytest.raises(regatta.RegattaError, match="is not the model"):
        regatta.load(results.folder / "client_1", base=other)
    if share == "expert_0":
        kept = shutil.move(results.folder / "private", cluster.folder)
        with pytest.raises(regatta.RegattaError, match="has kept on its worker"):
            regatta.load(results.folder, 2)
        module = regatta.load(results.folder, 2, private=f"{kept}/{reported['worker']}")
        assert loss_on(module, samples).item() == pytest.approx(reported["loss"], abs=2e-5)


def test_a_whole_language_model_loads_and_predict_says_so(cluster):
    data, clients = save_clients(cluster, "gpt2", [12])
    job = {"model": {"gpt2": TINY}, "data": data, "strategy": {"single": {}}}
    results = run(cluster, job)
    loss = loss_on(regatta.load(results.folder), clients[0]["test"]).item()
    assert loss == pytest.approx(results.summary["eval"]["loss"], abs=2e-5)
    assert "regatta.load" in predict(cluster, results.folder, results.folder / "job.json", code=2)


@pytest.mark.parametrize("kind", ["mlp", "cnn", "resnet50"])
def test_a_network_gives_the_summarys_loss(cluster, kind):
    images, labels = torch.randint(256, [40, 12, 12]).byte(), torch.arange(40) % 3
    for split in ("train", "t10k"):
        write_idx(cluster.folder / "images", split, images, labels)
    data = {"idx": {"path": "images"}, "normalize": {"mean": [0.4], "std": [0.3]}}
    job = {"model": {kind: {}}, "data": data, "batch_size": 16, "strategy": {"single": {}}}
    results = run(cluster, job)
    module = regatta.load(results.folder)
    scores = module(module.preprocess(images))
    loss = torch.nn.functional.cross_entropy(scores, labels.long()).item()
    assert loss == pytest.approx(results.summary["eval"]["loss"], rel=1e-4)
    assert module.predict(images) == scores.argmax(1).tolist()


@pytest.mark.parametrize("label", ["kind", "weight"])
def test_a_tables_module_predicts_as_the_worker_does(cluster, label):
    job = table_job(save(cluster, as_csv(boats())).name, label=label)
    results = run(cluster, job | ({"loss": "mse"} if label == "weight" else {}))
    new = save(cluster, as_csv(boats(20, seed=1)))
    expected = [row["prediction"] for row in predict(cluster, results.folder, new)]
    if label == "weight":
        expected = pytest.approx(list(map(float, expected)), rel=1e-5)
    module, frame = regatta.load(results.folder), pandas.read_csv(new)
    as_text = pandas.read_csv(new, dtype=str, keep_default_na=False).rename(columns=str.upper)
    for table in (frame, frame.to_dict("records"), as_text[as_text.columns[::-1]]):
        assert module.predict(table) == expected
    with pytest.raises(ValueError, match="needs one column 'length'"):
        module.predict(frame.drop(columns="length"))
    with pytest.raises(ValueError, match="NaN or infinity for sample 0"):
        module.predict(frame.assign(length=float("inf")))
    with pytest.raises(TypeError, match="list of dicts"):
        module.predict(frame.iloc[0])
    with pytest.raises(ValueError, match="no plain number"):
        module.predict(frame.assign(length="long"))
    with pytest.raises(ValueError, match="only in letter case"):
        module.predict(frame.assign(hull=frame["hull"].str.upper()))
    with pytest.warns(UserWarning, match="has not seen 'concrete' in the column 'hull'"):
        module.predict(frame.assign(hull="concrete"))


def test_a_torchscript_module_is_loaded_only_on_request(cluster):
    torch.jit.script(torch.nn.Linear(5, 3)).save(cluster.folder / "module.pt")
    job = table_job(save(cluster, as_csv(boats())).name)
    results = run(cluster, job | {"model": {"torchscript": {"path": "module.pt"}}})
    with pytest.raises(regatta.RegattaError, match="allow_torchscript=True"):
        regatta.load(results.folder)
    new = save(cluster, as_csv(boats(20, seed=1)))
    rows = predict(cluster, results.folder, new, flags=["--allow-torchscript"])
    module = regatta.load(results.folder, allow_torchscript=True)
    assert module.predict(pandas.read_csv(new)) == [row["prediction"] for row in rows]
