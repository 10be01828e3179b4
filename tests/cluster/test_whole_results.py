"""Results open whole in their own libraries, and weights come in the forms that those save."""

import json
import shutil
import subprocess
import zipfile

import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file, save_file
from torch import nn
from transformers import AutoModelForCausalLM, AutoTokenizer, GenerationConfig, pipeline

import regatta
from tests.cluster.adapters import LLAMA, probe, save_base
from tests.cluster.jobs import small_job
from tests.cluster.tables import failure_of, predict
from tests.cluster.test_huggingface import LocalHub
from tests.cluster.test_pretrained import IDS, edit_config
from tests.cluster.test_streamed_data import hdf5_data
from tests.cluster.test_text import save_tokenizer
from tests.cluster.text import LENGTH, loss_on, make_tokens, tensors_of, windows
from tools.cluster import Cluster
from tools.launch import Launch
from tools.processes import BIN

pytestmark = [pytest.mark.trainer_only, pytest.mark.filterwarnings("ignore:.*torch.jit")]

TEMPLATE = "{% for turn in messages %}<{{ turn.role }}>{{ turn.content }}{% endfor %}"
CHAT = [{"role": "user", "content": "the boat won"}]
TEXT = {"synthetic": {"samples": 20}, "sequence_length": LENGTH}
TWO_STEPS = {"single": {"steps": 2}}
CLIENTS = {"personalized": {"rounds": 1, "local_steps": 2, "aggregation": "default"}}


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    with Cluster(tmp_path_factory.mktemp("site")) as running:
        running.start_coordinator()
        running.start_workers(2, "--allow-torchscript", "--min-rows=0")
        yield running


def job_of(model, strategy=TWO_STEPS, data=TEXT, rate=0.05):
    count = 1 if "single" in strategy else 2
    settings = {"optimizer": {"sgd": {"lr": rate}}, "batch_size": 4, "workers": {"count": count}}
    return {"model": model, "data": data, "strategy": strategy} | settings


def both_downloads(site, job):
    """The command line's folder, which has the same models and tokenizers as Python's."""
    results, theirs = site.train(job), site.fresh_path("out")
    with regatta.Client(site.address) as client:
        client.download(results.summary["id"], theirs)
    for pattern in ("module.*", "*.safetensors", "token*", "*.jinja", "generation_config.json"):
        ours, pythons = (
            {path.relative_to(folder): path.read_bytes() for path in folder.rglob(pattern)}
            for folder in (results.folder, theirs)
        )
        assert ours == pythons
    return results.folder, theirs


def save_chat_model(cluster, family, **config):
    module, model = save_base(cluster, family, vocab_size=800, **config)
    folder = save_tokenizer(cluster.folder / model["pretrained"]["path"])
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    (folder / "notes.txt").write_text("This stays at the site.")
    GenerationConfig(eos_token_id=[2, 7], repetition_penalty=1.25).save_pretrained(folder)
    return module, model, folder


def assert_same_tokenizer(folder, base):
    ours, theirs = (AutoTokenizer.from_pretrained(path) for path in (folder, base))
    assert (type(ours), ours.eos_token_id) == (type(theirs), theirs.eos_token_id)
    assert ours.apply_chat_template(CHAT) == theirs.apply_chat_template(CHAT)
    assert GenerationConfig.from_pretrained(folder) == GenerationConfig.from_pretrained(base)
    assert not (folder / "notes.txt").exists()


def merge(cluster, results, *flags):
    out = cluster.fresh_path("merged")
    command = [BIN / "worker", "merge", results, "--out", out, *flags]
    done = subprocess.run(
        command, capture_output=True, text=True, timeout=60, check=False, env=cluster.env
    )
    return out, done.stderr if done.returncode else ""


def test_a_fine_tune_has_the_tokenizer_and_the_special_ids_of_its_base(site):
    _, model, base = save_chat_model(site, "llama", bos_token_id=5, eos_token_id=7, pad_token_id=3)
    job = job_of(model | {"llama": {"attention_dropout": 0.25}}, {"ddp": {"steps": 2}})
    for folder in (*both_downloads(site, job), Launch(site, job, ranks=2).finish().folder):
        assert_same_tokenizer(folder, base)
        tuned, report = AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
        assert not any(report.values())
        config = tuned.config
        assert (config.bos_token_id, config.eos_token_id, config.pad_token_id) == (5, 7, 3)
        assert (config.attention_dropout, tuned.generation_config.eos_token_id) == (0.25, [2, 7])
    said = pipeline("text-generation", str(folder))("the boat", max_new_tokens=2)
    assert said[0]["generated_text"].startswith("the boat")


def test_each_clients_adapter_has_the_tokenizer_though_only_the_config_named_its_class(
    site, monkeypatch
):
    _, model, base = save_chat_model(site, "gpt2")
    (base / "tokenizer_config.json").write_text('{"model_max_length": 13}')
    monkeypatch.chdir(site.folder)
    for folder in both_downloads(site, job_of(model | {"lora": {}}, CLIENTS)):
        assert_same_tokenizer(folder / "client_1", base)
    opened = pipeline("text-generation", str(folder / "client_1")).model
    expected = PeftModel.from_pretrained(
        AutoModelForCausalLM.from_pretrained(base), folder / "client_1"
    )
    torch.testing.assert_close(opened(IDS[:, :-1]).logits, expected(IDS[:, :-1]).logits)


def test_only_the_workers_own_folder_opens_if_a_client_keeps_tensors_back(cluster, monkeypatch):
    _, model, base = save_chat_model(cluster, "gpt2")
    strategy = {"personalized": CLIENTS["personalized"] | {"share": "fedsalora"}}
    out = cluster.folder / "out"
    cluster.cli("run", cluster.write(job_of(model | {"lora": {}}, strategy)), "--out", out)
    monkeypatch.chdir(cluster.folder)
    with pytest.raises(ValueError, match="Unrecognized model"):
        AutoModelForCausalLM.from_pretrained(out / "client_0")
    own = next((out / "private").iterdir())
    assert_same_tokenizer(own, base)
    assert merge(cluster, own)[1] == ""


def test_a_model_is_still_given_if_its_attachments_are_lost(site):
    _, model = save_base(site, "llama")
    whole = site.train(job_of(model))
    (site.state / "jobs" / whole.summary["id"] / "attachments.safetensors").unlink()
    out = site.fresh_path("out")
    assert "Copy the tokenizer" in site.cli("download", whole.summary["id"], "--out", out).stderr
    ours, theirs = (AutoModelForCausalLM.from_pretrained(path) for path in (out, whole.folder))
    assert ours(IDS).logits.equal(theirs(IDS).logits)


def test_merge_takes_the_commit_that_was_trained_on_and_no_other_base(cluster):
    module, _, base = save_chat_model(cluster, "gpt2")
    other = shutil.copytree(base, cluster.folder / "other")
    tensors = load_file(other / "model.safetensors")
    tensors["transformer.ln_f.bias"][3] += 1
    save_file(tensors, other / "model.safetensors")
    job = job_of({"gpt2": {}, "pretrained": {"hub": "club/boat"}, "lora": {}})
    with LocalHub() as hub:
        commit = hub.publish("club/boat", base)
        cluster.env |= hub.variables(cluster.folder / "home")
        out = Launch(cluster, job, ranks=1).finish().folder
        hub.publish("club/boat", other)
        cluster.env |= hub.variables(cluster.folder / "another home")
        merged, error = merge(cluster, out)
    assert (error, json.loads((out / "base.json").read_text())["commit"]) == ("", commit)
    for folder in (out, merged):
        assert_same_tokenizer(folder, base)
    expected = PeftModel.from_pretrained(module, out)(IDS[:, :-1]).logits
    logits = AutoModelForCausalLM.from_pretrained(merged)(IDS[:, :-1]).logits
    torch.testing.assert_close(logits, expected, atol=1e-4, rtol=0)
    assert "not the model that the adapter" in merge(cluster, out, "--base", other)[1]
    # As in the results of earlier releases.
    (out / "base.json").unlink()
    assert merge(cluster, out, "--base", other)[1] == ""


class Awkward(nn.Module):
    """With tensors that are strided, tied, parts of one storage, and alike at the start."""

    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(2, 4, 2).to(memory_format=torch.channels_last)
        self.norm = nn.BatchNorm2d(4)
        self.turned = nn.Parameter(torch.randn(3, 16).t())
        self.again = self.turned
        flat = torch.zeros(7)
        self.first, self.second = nn.Parameter(flat[1:4]), nn.Parameter(flat[4:])
        self.register_buffer("spread", torch.ones(1, 3).expand(2, 3))
        self.register_buffer("nothing", torch.zeros(0))

    def forward(self, x):
        x = self.norm(self.conv(x)).flatten(1)
        return (x @ self.turned + self.first) * self.spread[0] + (x @ self.again) * self.second


def module_job(site, module, strategy):
    path = site.fresh_path("given.pt")
    torch.jit.script(module).save(path)
    data = hdf5_data(site, x=torch.randn(30, 2, 3, 3), y=torch.arange(30) % 3)
    return job_of({"torchscript": {"path": path.name}}, strategy, data)


def test_a_module_opens_with_its_trained_tensors(site):
    module = Awkward()
    job = module_job(site, module, CLIENTS)
    job["strategy"] = {"personalized": {"rounds": 1, "local_steps": 2, "trust": {"local": {}}}}
    folders = [out / f"client_{i}" for out in both_downloads(site, job) for i in range(2)]
    assert not (folders[0].parent / "module.pt").exists()
    launch = Launch(site, module_job(site, module, TWO_STEPS), ranks=1)
    for folder in [*folders, launch.finish().folder]:
        state = torch.load(folder / "model.pt", mmap=True)
        assert {tensor.data_ptr() % 64 for tensor in state.values()} == {0}
        assert not any(state[name].equal(value) for name, value in module.named_parameters())
        opened = torch.jit.load(folder / "module.pt").state_dict()
        torch.testing.assert_close(dict(opened), dict(state), atol=0, rtol=0)
        for name in ("module.pt", "model.pt"):
            with zipfile.ZipFile(folder / name) as archive:
                assert archive.testzip() is None


def test_a_module_that_cannot_hold_its_trained_tensors_does_not_open_but_predicts(site):
    module = Awkward()
    module.second.data = module.first.data.as_strided([3], [1], 2)
    job = module_job(site, module, TWO_STEPS)
    folder, _ = both_downloads(site, job)
    assert not (folder / "module.pt").exists()
    given, flags = site.folder / job["data"]["hdf5"]["path"], ["--allow-torchscript"]
    rows = predict(site, folder, given, flags=flags)
    # Earlier releases wrote the module as it was given.
    (folder / "module.safetensors").unlink()
    shutil.copy(site.folder / job["model"]["torchscript"]["path"], folder / "module.pt")
    assert len(rows) == 30
    assert predict(site, folder, given, flags=flags) == rows


def test_weights_may_have_the_names_that_wrappers_give_them(site):
    plain = tensors_of(site.train(small_job(1, count=1)))

    def job_from(rename, strategy):
        path = site.fresh_path("start.safetensors")
        save_file({rename(name): tensor for name, tensor in plain.items()}, path)
        job = small_job(1)
        return job_of(job["model"] | {"init_from": path.name}, strategy, job["data"], rate=1e-30)

    for rename, strategy in [
        (lambda name: "module._orig_mod." + name, {"fedavg": {"rounds": 1}}),
        (lambda name: "net." + name.replace(".", "._orig_mod."), {"fsdp": {"steps": 1}}),
    ]:
        torch.testing.assert_close(tensors_of(site.train(job_from(rename, strategy))), plain)
    mixed = job_from(lambda name: ("a." if "bias" in name else "b.") + name, TWO_STEPS)
    assert "lacks the tensor" in failure_of(site, mixed)


def save_adapter(site, module, **settings):
    adapted = get_peft_model(module, LoraConfig(r=2, init_lora_weights=False, **settings)).eval()
    folder = site.fresh_path("adapter")
    adapted.save_pretrained(folder)
    return adapted, f"{folder.name}/adapter_model.safetensors"


@pytest.mark.parametrize(
    ("family", "targets", "strategy"),
    [
        ("llama", ["q_proj", "v_proj"], {"ddp": {"steps": 1}}),
        ("gpt2", "all-linear", {"personalized": {"rounds": 1, "aggregation": "hetlora"}}),
    ],
)
@pytest.mark.filterwarnings("ignore:fan_in_fan_out")
def test_a_job_starts_from_an_adapter_of_peft(site, family, targets, strategy):
    module, model = save_base(site, family)
    ids, data = make_tokens(site, 8)
    before = loss_on(module, windows(ids)).item()
    adapted, path = save_adapter(site, module, target_modules=targets, lora_alpha=6)
    lora = {"ranks": [2], "alpha": 6, "scaling": "rank"}
    results = site.train(job_of(model | {"lora": lora, "init_from": path}, strategy, data, 1e-30))
    loss = results.summary["initial_eval" if "personalized" in strategy else "eval"]["loss"]
    assert loss == pytest.approx(loss_on(adapted, windows(ids)).item(), abs=1e-4)
    assert abs(loss - before) > 1e-2
    log = site.cli("logs", results.summary["id"]).stdout
    assert ("no adapter for 10 layers" in log) == (family == "llama")


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"lora_alpha": 16}, '"ranks": [2], "alpha": 16, "scaling": "rank"'),
        ({"lora_alpha": 16, "use_rslora": True, "alpha_pattern": {"q_proj": 1}}, "alpha_pattern"),
    ],
)
def test_an_adapter_with_another_scale_than_the_jobs_is_refused(site, settings, message):
    module, model = save_base(site, "llama")
    _, path = save_adapter(site, module, **settings)
    job = site.write(job_of(model | {"lora": {"ranks": [2]}, "init_from": path}))
    assert message in site.cli("submit", job, code=2).stderr
    assert message in Launch(site, job, ranks=1).end(2)
    with regatta.Client(site.address) as client, pytest.raises(regatta.InvalidJob) as refusal:
        client.submit(job)
    assert message in str(refusal.value)


@pytest.mark.parametrize("pad", [int(IDS[0, 0]), -1])
def test_a_llama_keeps_its_own_head_and_its_padding_gets_no_gradient(cluster, pad):
    _, model = save_base(cluster, "llama")
    folder = cluster.folder / model["pretrained"]["path"]
    edit_config(folder, tie_word_embeddings=True, pad_token_id=pad)
    module, ids = AutoModelForCausalLM.from_pretrained(folder), IDS.clone()
    ids[1, 0] = LLAMA["vocab_size"] - 1
    loss_on(module, ids).backward()
    found = probe(cluster, model, ids)
    for name in ("lm_head.weight", "model.embed_tokens.weight"):
        torch.testing.assert_close(found[name], module.get_parameter(name).grad, atol=1e-4, rtol=0)


def test_the_padding_of_a_new_llama_stays_at_zero(site):
    ids, data = make_tokens(site, 8)
    results = site.train(job_of({"llama": LLAMA | {"pad_token_id": int(ids[0])}}, data=data))
    table = AutoModelForCausalLM.from_pretrained(results.folder).get_input_embeddings()
    assert table.padding_idx == ids[0]
    assert (table.weight == 0).all(1).nonzero().tolist() == [[ids[0]]]


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("lm_head.weight", "lm_head.weight differs"),
        ("transformer.h.2.ln_1.weight", 'the tensor "transformer.h.2.ln_1.weight"'),
        ("v_head.weight", None),
    ],
)
def test_no_tensor_of_a_checkpoint_is_dropped_silently(site, name, message):
    _, model = save_base(site, "gpt2")
    path = site.folder / model["pretrained"]["path"] / "model.safetensors"
    tensors = load_file(path) | {"transformer.h.0.attn.bias": torch.ones(1, 1, 13, 13).tril()}
    save_file(tensors | {name: torch.ones_like(tensors["transformer.wte.weight"])}, path)
    if message:
        assert message in failure_of(site, job_of(model))
    else:
        assert name in site.cli("logs", site.train(job_of(model)).summary["id"]).stdout
