"""`model.huggingface`, against a plain loop of transformers and PEFT."""

import copy
import json
import os
import re
import shutil
import subprocess
import sys

import peft
import pytest
import torch
from huggingface_hub import snapshot_download
from transformers import pipeline

import regatta
from tests.clients.oracle import draws, shuffle
from tests.cluster.gpus import REAL
from tests.cluster.test_huggingface import LocalHub
from tests.recipes import tiny_qwen
from tests.recipes.tiny_qwen import LORA, load_start, loss_on, make_chats, save_chats
from tools.cluster import Results
from tools.processes import ROOT, free_port

SEED, RATE, CLIP = 5, 0.3, 2.0
CHATS, TESTS = make_chats(16), make_chats(12, seed=1)


def prepare(scripts, strategy, lora=True, **fields):
    """Gives the job, the tokenizer, and the model as the job starts."""
    folder = scripts.folder
    tokenizer = tiny_qwen.save_model(folder / "base")
    save_chats(folder / "train.jsonl", CHATS)
    save_chats(folder / "test.jsonl", TESTS)
    model = {"huggingface": {"name": "base"}}
    if lora:
        tiny_qwen.save_adapter(folder / "base", folder / "start")
        model["huggingface"]["lora"] = LORA
        model["init_from"] = "start/adapter_model.safetensors"
    job = {
        "seed": SEED,
        "model": model,
        "data": {"dataset": {"path": "train.jsonl", "test_path": "test.jsonl"}},
        "optimizer": {"sgd": {"lr": RATE}, "clip_grad_norm": CLIP},
        "batch_size": 4,
        "micro_batch_size": 3,
        "strategy": strategy,
        "workers": {"count": 2},
    }
    return job | fields, tokenizer, load_start(folder / "base", lora and folder / "start")


def step(model, tokenizer, chats, rate=RATE):
    model.zero_grad()
    loss, targets = loss_on(model, tokenizer, chats)
    loss.backward()
    torch.nn.utils.clip_grad_norm_(model.parameters(), CLIP)
    torch.optim.SGD([p for p in model.parameters() if p.requires_grad], rate).step()
    return targets


def check(scripts, results, expected, tokenizer):
    lora = isinstance(expected, peft.PeftModel)
    ours = (
        load_start(scripts.folder / "base", results.folder) if lora else load_start(results.folder)
    )
    torch.testing.assert_close(ours.state_dict(), expected.state_dict(), rtol=0, atol=1e-5)
    loss = loss_on(expected, tokenizer, TESTS)[0].item()
    assert results.summary["eval"]["loss"] == pytest.approx(loss, abs=1e-5)


def take_joined_steps(model, tokenizer, rates):
    order = shuffle(range(16), draws(SEED, 1, 0, 0)) + shuffle(range(16), draws(SEED, 1, 0, 1))
    for at, rate in enumerate(rates):
        step(model, tokenizer, [CHATS[row] for row in order[8 * at : 8 * at + 8]], rate)


@pytest.mark.parametrize(("kind", "lora"), [("ddp", True), ("fsdp", True), ("fsdp", False)])
def test_joined_steps_match_a_plain_loop(scripts, kind, lora):
    job, tokenizer, model = prepare(scripts, {kind: {"epochs": 2}}, lora)
    job["optimizer"]["schedule"] = {"cosine": {}}
    job["model"]["activation_checkpointing"] = kind == "ddp"
    results = scripts.run(job)
    take_joined_steps(model, tokenizer, [RATE * s for s in (1, 0.85355339, 0.5, 0.14644661)])
    check(scripts, results, model, tokenizer)


@pytest.mark.skipif(not REAL, reason="only a GPU keeps the frozen base in bfloat16")
@pytest.mark.parametrize("kind", ["ddp", "fsdp"])
def test_the_default_precision_of_a_gpu_stays_near_a_plain_loop(scripts, kind):
    job, tokenizer, model = prepare(scripts, {kind: {"epochs": 2}}, precision="auto")
    before = loss_on(model, tokenizer, TESTS)[0].item()
    results = scripts.run(job)
    take_joined_steps(model, tokenizer, [RATE] * 4)
    after = loss_on(model, tokenizer, TESTS)[0].item()
    ours = loss_on(load_start(scripts.folder / "base", results.folder), tokenizer, TESTS)[0].item()
    assert abs(ours - after) < 0.2 * (before - after)


def test_it_runs_under_a_launcher(scripts):
    job, tokenizer, model = prepare(scripts, {"ddp": {"epochs": 2}})
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    command += [f"--master-port={free_port()}", "-m", "regatta.recipes.huggingface"]
    env = scripts.env | {"REGATTA_JOB": str(scripts.write(job)), "REGATTA_OUT": "out"}
    subprocess.run(command, cwd=scripts.folder, env=env, timeout=200, check=True)
    take_joined_steps(model, tokenizer, [RATE] * 4)
    check(scripts, Results(scripts.folder / "out"), model, tokenizer)


@pytest.mark.parametrize(
    "strategy",
    [
        {"fedavg": {"rounds": 2}},
        {"local_sgd": {"rounds": 2, "sync_every": 1, "transport": "mesh"}},
    ],
    ids=["fedavg", "local_sgd"],
)
def test_sites_weigh_as_their_tokens_and_only_the_adapter_is_stored(scripts, strategy):
    job, tokenizer, model = prepare(scripts, strategy, batch_size=12)
    sites = [make_chats(12, seed=2), [chat[:2] for chat in make_chats(12, seed=3)]]
    for site, chats in enumerate(sites):
        save_chats(scripts.folder / f"site{site}.jsonl", chats)
    job["data"]["dataset"]["path"] = "site{shard}.jsonl"
    job["data"]["partition"] = {"local": {}}
    scripts.start_coordinator()
    scripts.start_workers(2, "--allow-scripts")
    job_id = scripts.submit(job)
    results = scripts.finish(job_id)
    for _ in range(2):
        own = [copy.deepcopy(model) for _ in sites]
        weights = [step(one, tokenizer, chats) for one, chats in zip(own, sites, strict=True)]
        for mean, *parts in zip(*(one.parameters() for one in (model, *own)), strict=True):
            mean.data = sum(w * part for w, part in zip(weights, parts, strict=True)) / sum(weights)
    check(scripts, results, model, tokenizer)
    adapter = (scripts.folder / "start/adapter_model.safetensors").stat().st_size
    rounds = [path.stat().st_size for path in scripts.state.rglob("round-*.safetensors")]
    assert rounds and max(rounds) < 1.5 * adapter

    with regatta.Client(scripts.address) as client:
        client.download(job_id, scripts.folder / "by-python")
    for path in results.folder.glob("[atcg]*"):
        assert (scripts.folder / "by-python" / path.name).read_bytes() == path.read_bytes()


@pytest.mark.parametrize("lora", [False, True])
def test_the_result_opens_in_pipeline_and_stops_at_its_end_token(scripts, monkeypatch, lora):
    """As a base model does, this one has a template and stops at another token than the turn's."""
    tiny_qwen.save_model(scripts.folder / "base", stop="<|endoftext|>")
    asked = [[{"role": "user", "content": f"berth {n}?"}] for n in range(40)]
    save_chats(
        scripts.folder / "d.jsonl", [[*c, {"role": "assistant", "content": "aye"}] for c in asked]
    )
    job = {
        "model": {"huggingface": {"name": "base"} | ({"lora": LORA | {"r": 16}} if lora else {})},
        "data": {"dataset": {"path": "d.jsonl"}},
        "optimizer": {"adamw": {"lr": 0.02}},
        "strategy": {"single": {"steps": 80}},
        "evaluation": {"every_rounds": 0},
    }
    results = scripts.run(job)
    monkeypatch.chdir(scripts.folder)
    chat = pipeline("text-generation", str(results.folder), device="cpu")
    [answer] = chat(asked[0], max_new_tokens=30, do_sample=False)
    assert answer["generated_text"][-1]["content"] == "aye"
    prompt = chat.tokenizer.apply_chat_template(
        asked[0], add_generation_prompt=True, return_tensors="pt"
    )
    tokens = regatta.load(results.folder).generate(**prompt, max_new_tokens=30)
    assert chat.tokenizer.decode(tokens[0]).endswith("assistant\naye<|im_end|>")


MISTAKES = {
    "column": ({"text": "body"}, None, "no column 'body'.*its columns are messages"),
    "template": ({}, None, "the model has no chat template"),
    "gated": ({}, "club/boat", "club/boat is gated.*HF_TOKEN"),
}


@pytest.mark.parametrize("mistake", MISTAKES)
def test_a_job_that_cannot_run_gets_one_message(scripts, mistake):
    dataset, name, message = MISTAKES[mistake]
    tiny_qwen.save_model(scripts.folder / "base", template=None)
    save_chats(scripts.folder / "d.jsonl", CHATS)
    job = {"model": {"huggingface": {"name": name or "base"}}, "strategy": {"ddp": {}}}
    job["data"] = {"dataset": {"path": "d.jsonl"} | dataset}
    with LocalHub() as hub:
        hub.publish("club/boat", scripts.folder / "base")
        hub.token = "another"
        scripts.env |= hub.variables(scripts.folder / "hub") | {"HF_HUB_OFFLINE": "0"}
        said = scripts.run(job, code=1)
    assert re.search(message, said.splitlines()[-1]) and "Traceback" not in said


@pytest.mark.long
def test_two_sites_fine_tune_a_real_model(scripts):
    folder = shutil.copytree(ROOT / "examples/huggingface", scripts.folder / "example")
    job = json.loads((folder / "job.json").read_text())
    try:
        snapshot_download(job["model"]["huggingface"]["name"], allow_patterns=["config.json"])
    except OSError as error:
        pytest.skip(f"the model hub cannot be reached: {error}")
    scripts.env = {k: v for k, v in scripts.env.items() if not k.startswith("HF_")}
    scripts.env |= {k: v for k, v in os.environ.items() if k.startswith("HF_")}
    scripts.cli("run", folder / "job.json", "--out", folder / "out")
    losses = [line["eval"]["loss"] for line in Results(folder / "out").rounds]
    assert losses == sorted(losses, reverse=True) and losses[-1] < 0.5 * losses[0]
    assert (folder / "out/model.safetensors").stat().st_size < 12e6
    chat = pipeline("text-generation", str(folder / "out"), device="cpu")
    asked = [{"role": "user", "content": "Is berth 4 free for Swift?"}]
    [answer] = chat(asked, max_new_tokens=60, do_sample=False)
    assert answer["generated_text"][-1]["content"].endswith("Over.")


@pytest.mark.parametrize("transport", ["hub", "mesh"])
def test_diloco_with_a_plain_outer_step_matches_a_plain_loop(scripts, transport):
    outer = {"sgd": {"lr": 1, "momentum": 0, "nesterov": False}}
    diloco = {"rounds": 2, "sync_every": 1, "transport": transport, "outer_optimizer": outer}
    job, tokenizer, model = prepare(
        scripts, {"diloco": diloco}, batch_size=16, workers={"count": 1}
    )
    results = scripts.run(job)
    for _ in range(2):
        step(model, tokenizer, CHATS)
    check(scripts, results, model, tokenizer)
