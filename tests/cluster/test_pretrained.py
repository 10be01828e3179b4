"""Llama, pretrained checkpoints, adapters and their exports, against transformers and PEFT."""

import json
import re
import shutil
import subprocess
from pathlib import Path

import pytest
import torch
from huggingface_hub import snapshot_download
from peft import PeftModel
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.cluster.adapters import (
    LLAMA,
    VOCABULARY,
    Adapted,
    balance_factors,
    probe,
    save_base,
    save_clients,
)
from tests.cluster.jobs import phases
from tests.cluster.test_huggingface import LocalHub
from tests.cluster.test_text import jumble, save_tokenizer
from tests.cluster.text import LENGTH, assert_same_model, loss_on, tensors_of, windows
from tools.cluster import Results
from tools.processes import BIN

pytestmark = pytest.mark.trainer_only

IDS = torch.randint(0, VOCABULARY, (3, LENGTH + 1), generator=torch.Generator().manual_seed(0))
LLAMA3 = {
    "rope_type": "llama3",
    "rope_theta": 500.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 8.0,
    "original_max_position_embeddings": 40,
}


def lora_job(model, data, strategy=None, **lora):
    return {
        "model": model | {"lora": {"ranks": [3]} | lora},
        "data": data,
        "optimizer": {"sgd": {"lr": 0.05}},
        "batch_size": 4,
        "strategy": strategy or {"single": {"steps": 3}},
    }


def resolved(cluster, model):
    job = {"model": model, "data": {"synthetic": {}}, "strategy": {"single": {}}}
    return json.loads(cluster.cli("validate", cluster.write(job), "--json").stdout)["model"]


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("gpt2", {"dtype": torch.float16}),
        ("llama", {"shard_size": "10KB", "attention_bias": True, "mlp_bias": True}),
        (
            "llama",
            {"dtype": torch.bfloat16, "tie_word_embeddings": True, "rope_parameters": LLAMA3},
        ),
    ],
)
def test_a_checkpoint_has_the_logits_and_gradients_of_transformers(cluster, family, options):
    module, model = save_base(cluster, family, **options)
    loss = loss_on(module, IDS)
    loss.backward()
    expected = {name: parameter.grad for name, parameter in module.named_parameters()}
    expected |= {"logits": module(IDS[:, :-1]).logits.detach(), "loss": loss.detach()}
    torch.testing.assert_close(probe(cluster, model, IDS), expected, atol=1e-4, rtol=0)


@pytest.mark.long
@pytest.mark.parametrize(
    ("family", "name"),
    [("gpt2", "distilbert/distilgpt2"), ("llama", "HuggingFaceTB/SmolLM2-135M-Instruct")],
)
def test_a_real_model_has_the_logits_of_transformers(cluster, family, name):
    try:
        snapshot_download(
            name, allow_patterns=["config.json", "model.safetensors"], etag_timeout=10
        )
    except Exception as error:
        pytest.skip(f"{name} cannot be had here: {type(error).__name__}")
    ids = torch.randint(0, 49000, (2, 41), generator=torch.Generator().manual_seed(0))
    found = probe(cluster, {family: {}, "pretrained": {"hub": name}, "lora": {}}, ids)
    shutil.rmtree(cluster.folder / "cache", ignore_errors=True)
    module = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    expected = module(ids[:, :-1]).logits.detach()
    print("largest difference:", (found["logits"] - expected).abs().max().item())
    torch.testing.assert_close(found["logits"], expected, atol=1e-3, rtol=0)


def test_the_oracle_has_the_published_balance_factors():
    assert balance_factors(4, 0.5).tolist() == [0.5, 1.5, 1.5, 1.5]
    assert balance_factors(2, 0.9).tolist() == pytest.approx([0.5556, 5], abs=1e-4)


@pytest.mark.parametrize("family", ["gpt2", "llama"])
@pytest.mark.parametrize(
    "lora",
    [
        {"experts": [4], "router": {"balance_weight": 1}, "pruning": {"weight": 0.1, "keep": 0.5}},
        {"experts": [2], "top_k": 1, "router": {"balance_weight": 1, "expert0_importance": 0.9}},
        {"experts": [3], "top_k": 5, "router": {"balance_weight": 1, "expert0_importance": 0}},
        {"experts": [3], "router": {"none": {}}, "scaling": "rank", "alpha": 2},
    ],
    ids=["top2", "top1", "dense", "no_router"],
)
def test_experts_have_the_logits_and_gradients_of_whole_copies(cluster, family, lora):
    base, model = save_base(cluster, family, **({"mlp_bias": True} if family == "llama" else {}))
    model |= {"lora": lora | {"ranks": [4]}, "activation_checkpointing": "top_k" in lora}
    fresh = probe(cluster, model, IDS)
    torch.testing.assert_close(fresh["logits"], base(IDS[:, :-1]).logits, atol=1e-4, rtol=0)

    names = fresh.keys() - {"logits", "loss"}
    tensors = {name: 0.1 * torch.randn_like(fresh[name]) for name in sorted(names)}
    for name, tensor in tensors.items():
        tensor.mul_(10 if ".router." in name else 1).requires_grad_()
    oracle = Adapted(base, resolved(cluster, model)["lora"], tensors)
    # The job's seed, which the routers' noise follows. A GPU draws other numbers from it.
    torch.manual_seed(0)
    expected = {"loss": oracle.backward(IDS), "logits": oracle.logits(IDS[:, :-1])}
    expected |= {name: tensor.grad for name, tensor in tensors.items()}
    assert min(tensor.grad.abs().max() for tensor in tensors.values()) > 5e-4
    torch.testing.assert_close(probe(cluster, model, IDS, tensors), expected, atol=5e-5, rtol=1e-4)


def test_adapter_dropout_acts_only_in_training_and_keeps_the_mean(cluster):
    _, model = save_base(cluster, "llama")
    plain = model | {"lora": {"alpha": 0.2}}
    fresh = probe(cluster, plain, IDS)
    tensors = {n: 0.2 * torch.randn_like(t) for n, t in fresh.items() if "lora" in n}
    ids = IDS.repeat(300, 1)
    kept = probe(cluster, plain, ids, tensors)
    dropped = probe(cluster, model | {"lora": {"alpha": 0.2, "dropout": 0.3}}, ids, tensors)
    assert dropped["logits"].equal(kept["logits"])
    ours, theirs = (torch.cat([found[n].flatten() for n in tensors]) for found in (dropped, kept))
    assert 0.005 < (ours - theirs).norm() / theirs.norm() < 0.1


@pytest.mark.parametrize(("family", "scaling"), [("gpt2", "sqrt_rank"), ("llama", "rank")])
def test_peft_and_the_merged_folder_give_our_logits(shared, family, scaling):
    base, model = save_base(shared, family, dtype=torch.bfloat16, shard_size="10KB")
    data, _ = save_clients(shared, family, [8])
    job = lora_job(model, data, scaling=scaling)
    results = shared.train(job)
    ours = probe(shared, job["model"], IDS, tensors_of(results))["logits"]
    assert (ours - base(IDS[:, :-1]).logits).abs().max() > 0.1

    merged = shared.fresh_path("merged")
    merge = [BIN / "worker", "merge", results.folder, "--out", merged, "--data-dir", shared.folder]
    subprocess.run(merge, check=True, timeout=60)
    whole, report = AutoModelForCausalLM.from_pretrained(merged, output_loading_info=True)
    assert not any(report.values())
    for module in (whole, PeftModel.from_pretrained(base, results.folder)):
        torch.testing.assert_close(module(IDS[:, :-1]).logits, ours, atol=1e-4, rtol=0)
    again = subprocess.run(merge, check=False, timeout=60, capture_output=True, text=True)
    assert again.returncode == 2
    assert "not an empty folder" in again.stderr


def test_plain_lora_takes_pytorchs_step_under_every_strategy_and_only_adapters_travel(shared):
    base, model = save_base(shared, "gpt2")
    data, clients = save_clients(shared, "gpt2", [4, 4])
    outer = {"sync_every": 1, "rounds": 3, "outer_optimizer": {"sgd": {"lr": 1, "momentum": 0}}}
    strategies = [{"fedavg": {"rounds": 3}}, {"diloco": outer}, {"ddp": {"steps": 3}}]
    extra = {"workers": {"count": 2}, "checkpoint": {"keep": 9}}
    runs = [shared.train(lora_job(model, data, strategy) | extra) for strategy in strategies]
    start = tensors_of(shared.download(runs[0].summary["id"], "--round=0"))
    assert all(".lora_" in name for name in start)
    assert runs[0].summary["bytes_sent"] == 6 * sum(t.nbytes for t in start.values())
    lora = json.loads((runs[0].folder / "job.json").read_text())["model"]["lora"]
    oracle = Adapted(base, lora, {name: tensor.requires_grad_() for name, tensor in start.items()})
    optimizer = torch.optim.SGD(start.values(), lr=0.05)
    for _ in range(3):
        oracle.backward(torch.cat([client["train"] for client in clients]))
        optimizer.step()
    for results in runs:
        torch.testing.assert_close(tensors_of(results), start, atol=1e-5, rtol=0)
        losses = [client["loss"] for client in results.summary["eval"]["clients"]]
        assert losses == pytest.approx([oracle.loss(c["test"]) for c in clients], abs=1e-4)


def test_a_whole_llama_is_fine_tuned_under_fsdp_and_opens_in_transformers(shared):
    base, model = save_base(shared, "llama", rope_parameters=LLAMA3, tie_word_embeddings=True)
    data, clients = save_clients(shared, "llama", [4, 4])
    job = lora_job(model, data, {"fsdp": {"steps": 2}}) | {"model": model, "workers": {"count": 2}}
    results = shared.train(job)
    optimizer = torch.optim.SGD(base.parameters(), lr=0.05)
    for _ in range(2):
        optimizer.zero_grad()
        loss_on(base, torch.cat([client["train"] for client in clients])).backward()
        optimizer.step()
    test = torch.cat([client["test"] for client in clients])
    logits = AutoModelForCausalLM.from_pretrained(results.folder)(test[:, :-1]).logits
    torch.testing.assert_close(logits, base(test[:, :-1]).logits, atol=1e-4, rtol=0)
    right = (logits.argmax(-1) == test[:, 1:]).float().mean().item()
    assert results.summary["eval"]["accuracy"] == pytest.approx(right)


def test_a_llama_learns_from_scratch(shared):
    data = {"synthetic": {"samples": 400}, "sequence_length": 16}
    job = {"model": {"llama": LLAMA}, "data": data, "batch_size": 16}
    results = shared.train(
        job | {"optimizer": {"adam": {"lr": 0.01}}, "strategy": {"single": {"epochs": 4}}}
    )
    assert results.summary["eval"]["accuracy"] > 0.8


def test_launch_trains_the_same_adapter(shared):
    _, model = save_base(shared, "gpt2")
    job = lora_job(model, save_clients(shared, "gpt2", [8])[0], {"ddp": {"steps": 3}})
    out = shared.fresh_path("out")
    command = [BIN / "worker", "launch", shared.write(job), "--out", out, "--threads=1"]
    subprocess.run(command, check=True, timeout=60, env=shared.env)
    assert_same_model(Results(out), shared.train(job), tolerance=0)
    assert (out / "adapter_config.json").exists()


def test_trainers_map_one_copy_of_the_frozen_weights(shared):
    _, model = save_base(shared, "gpt2", dtype=torch.bfloat16, n_inner=51)
    data, _ = save_clients(shared, "gpt2", [4, 4])
    endless = lora_job(model, data, {"fedavg": {"local_steps": 10**8}}) | {"workers": {"count": 2}}
    job_id = shared.submit(endless)
    shared.until(job_id, lambda status: phases(status) == ["training"] * 2)
    mappings = []
    for name in shared.workers():
        pid = shared.processes[name].pid
        for child in Path(f"/proc/{pid}/task/{pid}/children").read_text().split():
            lines = Path(f"/proc/{child}/maps").read_text().splitlines()
            mappings += [line.split()[1:] for line in lines if line.endswith(".safetensors")]
    shared.cli("cancel", job_id)
    assert len(mappings) == 2
    assert mappings[0] == mappings[1]
    assert mappings[0][0] == "r--s"


def edit_config(folder, **fields):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | fields))


def drop_tensor(folder):
    tensors = load_file(folder / "model.safetensors")
    del tensors["model.norm.weight"]
    save_file(tensors, folder / "model.safetensors")


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda f: edit_config(f, model_type="qwen2"), 'model_type is "qwen2"'),
        (lambda f: edit_config(f, hidden_act="gelu"), 'hidden_act is "gelu"'),
        (lambda f: edit_config(f, rope_scaling={"type": "yarn"}), 'rope_type is "yarn"'),
        (lambda f: edit_config(f, num_key_value_heads=4), "must divide"),
        (lambda f: edit_config(f, intermediate_size=7), "of the shape [7, 24]"),
        (lambda f: edit_config(f, max_position_embeddings=7), "Lower data.sequence_length"),
        (drop_tensor, '"model.norm.weight"'),
        (lambda f: (f / "model.safetensors").rename(f / "pytorch_model.bin"), "pickled"),
        (lambda f: (f / "vocab.json").symlink_to(BIN / "worker"), "outside the data folder"),
        (shutil.rmtree, "No such file"),
    ],
)
def test_a_checkpoint_that_cannot_be_used_fails_the_job_and_says_why(shared, damage, message):
    _, model = save_base(shared, "llama")
    damage(shared.folder / model["pretrained"]["path"])
    job_id = shared.submit(lora_job(model, {"synthetic": {}, "sequence_length": 8}))
    reason = shared.until(job_id, lambda status: status["state"] == "failed")["reason"]
    assert "model.pretrained" in reason
    assert message in reason


def test_workers_with_other_frozen_weights_are_told_apart(cluster):
    _, model = save_base(cluster, "gpt2")
    name = model["pretrained"]["path"]
    other = shutil.copytree(cluster.folder / name, cluster.folder / "other" / name)
    tensors = load_file(other / "model.safetensors")
    tensors["transformer.ln_f.bias"][3] += 1e-3
    save_file(tensors, other / "model.safetensors")
    cluster.start_coordinator()
    cluster.start_worker("a")
    cluster.start_worker("b", data=other.parent)
    job = lora_job(model, {"synthetic": {}, "sequence_length": 8}, {"fedavg": {}})
    job_id = cluster.submit(job | {"workers": {"count": 2, "min": 2}})
    assert "pretrained weights" in cluster.until(job_id, lambda s: s["state"] == "failed")["reason"]


def test_a_job_tokenises_its_text_with_the_tokenizer_of_a_hub_model(cluster):
    module, model = save_base(cluster, "gpt2", vocab_size=800)
    folder = save_tokenizer(cluster.folder / model["pretrained"]["path"])
    texts = {"train.txt": jumble(1, 300), "test.txt": jumble(2, 100)}
    texts = {name: re.sub("[\r\0]", "", text) for name, text in texts.items()}
    (cluster.folder / "train.txt").write_text(texts["train.txt"])
    chats = [{"messages": [{"role": "user", "content": texts["test.txt"]}]}]
    (cluster.folder / "test.json").write_text(json.dumps(chats, indent=2))
    data = {"text": {"path": "train.txt", "test_path": "test.json"}, "sequence_length": LENGTH}
    job = lora_job({"gpt2": {}, "pretrained": {"hub": "club/boat"}}, data)
    with LocalHub() as hub:
        hub.publish("club/boat", folder)
        cluster.env |= hub.variables(cluster.folder / "home")
        cluster.cli("run", cluster.write(job), "--out", cluster.folder / "out")
    tokenizer = AutoTokenizer.from_pretrained(folder)
    ids = tokenizer.encode("user: " + texts["test.txt"], add_special_tokens=False)
    tuned = PeftModel.from_pretrained(module, cluster.folder / "out").eval()
    expected = loss_on(tuned, windows(torch.tensor(ids))).item()
    assert Results(cluster.folder / "out").summary["eval"]["loss"] == pytest.approx(expected, 1e-5)


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_routed_experts_train_in_low_precision_nearly_as_in_float32(shared, precision):
    _, model = save_base(shared, "gpt2")
    job = lora_job(model, {"synthetic": {"samples": 40}, "sequence_length": LENGTH}, experts=[2])
    full, low = (shared.train(job | {"precision": p}) for p in ("fp32", precision))
    assert low.model_bytes() != full.model_bytes()
    assert low.summary["eval"]["loss"] == pytest.approx(full.summary["eval"]["loss"], 0.01)
