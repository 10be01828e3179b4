"""regatta.Client, against the command line."""

import json
import threading
import zlib
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import save_file

import regatta
from regatta._results import write_results
from regatta._results_folder import replacing_results
from regatta.v1 import coordinator_pb2, hub_pb2
from regatta.v1.job_pb2 import JobSpec
from tests.clients.conftest import Site
from tests.clients.workload import job_for
from tests.cluster.jobs import endless_job, mesh_job, small_job
from tools.processes import free_port

GPT2 = {"vocab_size": 40, "n_positions": 8, "n_embd": 8, "n_layer": 1, "n_head": 2}
LLAMA = {
    "vocab_size": 40,
    "max_position_embeddings": 8,
    "hidden_size": 8,
    "intermediate_size": 8,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "rope_scaling": {},
}
TEXT = {"synthetic": {"samples": 60}, "sequence_length": 8}


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    """With two C++ workers, and a Python one."""
    with Site(tmp_path_factory.mktemp("served")) as site:
        site.start_coordinator()
        site.start_workers(2, "--allow-torchscript")
        site.start_thread()
        yield site


def contents(folder):
    """Of every file, but for a zip file's own bytes and the way that JSON is spelt."""

    def read(path):
        if path.name == "regatta.json":
            manifest = json.loads(path.read_text())
            return manifest | {"files": sorted(manifest["files"])}
        if path.name == "model.pt":
            state = torch.load(path, weights_only=True)
            return [(name, tensor.dtype, tensor.tolist()) for name, tensor in state.items()]
        if path.suffix in (".safetensors", ".pt"):
            return path.read_bytes()
        texts = path.read_text().splitlines() if path.suffix == ".jsonl" else [path.read_text()]
        return [json.loads(text) for text in texts]

    return {str(p.relative_to(folder)): p.is_file() and read(p) for p in folder.rglob("*")}


def test_downloads_equal_the_command_lines(served):
    ours, theirs = served.folder / "ours", served.folder / "theirs"

    def check(job, *names):
        job_id = served.client.submit(job)
        served.client.wait(job_id, timeout=120)
        served.client.download(job_id, ours, overwrite=True)
        served.cli("download", job_id, "--out", theirs, "--overwrite")
        assert contents(ours) == contents(theirs)
        assert set(names) <= contents(ours).keys()
        return job_id

    # Each replaces the one before.
    check(job_for(count=1, name="süß"), "model.pt", "model.safetensors", "metrics.jsonl")
    normalized = small_job()
    normalized["data"]["normalize"] = {"std": [2]}
    check(normalized, "preprocess.json")
    check(small_job(1, model={"llama": LLAMA}, data=TEXT), "config.json")
    base = check(small_job(1, model={"gpt2": GPT2}, data=TEXT), "config.json")
    served.client.download(base, served.folder / "base")
    tuned = {"gpt2": {}, "pretrained": {"path": "base"}, "lora": {"ranks": [2]}}
    personalized = {"personalized": {"rounds": 1, "local_steps": 1}}
    job = small_job(model=tuned, data=TEXT, strategy=personalized)
    check(job, "client_1/adapter_model.safetensors")
    check(small_job(1, model=tuned, data=TEXT), "adapter_config.json")

    rows = [f"{i % 7},{'ab'[i % 2]},{i % 3},{('No', 'Yes')[i % 2]}" for i in range(40)]
    (served.folder / "table.csv").write_text("\n".join(["size,kind,grade,answer", *rows]))
    categories = {"kind": ["a", "b"], "grade": [0, 1, 2]}
    table = {"csv": {"path": "table.csv", "label": "answer", "categories": categories}}
    check(small_job(1, data=table), "preprocess.json")
    module = served.folder / "linear.pt"
    torch.jit.script(torch.nn.Linear(24, 10)).save(module)
    check(small_job(1, model={"torchscript": {"path": module}}), "module.pt")
    trained = torch.jit.load(ours / "module.pt").state_dict()
    torch.testing.assert_close(trained, torch.load(ours / "model.pt"), atol=0, rtol=0)
    with pytest.raises(regatta.InvalidJob, match=r"is not TorchScript: write it with"):
        served.client.submit(small_job(model={"torchscript": {"path": ours / "model.pt"}}))


def test_a_download_takes_a_round_and_replaces_only_results(served, tmp_path):
    client = served.client
    job_id = client.submit(small_job(rounds=3))
    last = client.wait(job_id, timeout=60)
    assert regatta.as_dict(last) == json.loads(served.cli("status", job_id, "--json").stdout)
    assert client.download(job_id, tmp_path / "a", round=2).round == 2
    best = served.download(job_id, "--best").summary["round"]
    assert client.download(job_id, tmp_path / "a", best=True).round == best
    with pytest.raises(regatta.CallFailed, match="9"):
        client.download(job_id, tmp_path / "a", round=9)

    (tmp_path / "model.pt").write_text("mine")
    with pytest.raises(FileExistsError, match="Choose another folder"):
        client.download(job_id, tmp_path)
    assert (tmp_path / "model.pt").read_text() == "mine"


def test_a_job_is_paused_resumed_and_cancelled(served):
    client = served.client
    job_id = client.submit(endless_job(), request_id="once")
    assert client.submit(endless_job(), request_id="once") == job_id
    assert any(status.round >= 2 for status in client.watch(job_id, timeout=60))
    client.pause(job_id)
    assert client.status(job_id).state == regatta.JobState.JOB_STATE_PAUSED
    client.resume(job_id)
    with pytest.raises(TimeoutError, match="is at round"):
        client.wait(job_id, timeout=0.3)
    client.cancel(job_id)
    with pytest.raises(regatta.JobFailed, match=f"job {job_id} cancelled"):
        client.wait(job_id, timeout=60)
    assert "committed" in {entry.kind for entry in client.log(job_id)}
    with pytest.raises(regatta.CallFailed) as refused:
        client.status("absent")
    assert refused.value.code == "NOT_FOUND"


def test_pause_returns_once_a_mesh_has_stored_its_work(served):
    job_id = served.client.submit(mesh_job("ddp", count=2))
    seen = served.reach(job_id, 5)["round"]
    served.client.pause(job_id)
    status = served.status(job_id)
    assert status["state"] == "paused" and status["checkpoint_round"] == status["round"] >= seen
    served.client.cancel(job_id)


def test_pause_asks_again_while_the_job_is_still_stopping(monkeypatch):
    states = ["JOB_STATE_PAUSED", "JOB_STATE_RUNNING", "JOB_STATE_RUNNING"]
    stub = SimpleNamespace(
        PauseJob=lambda *_: None,
        GetJob=lambda *_: coordinator_pb2.GetJobResponse(status={"state": states.pop()}),
    )
    with regatta.Client(f"127.0.0.1:{free_port()}") as client:
        monkeypatch.setattr(client, "_stub", stub)
        client.pause("a")
    assert states == []


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_means_what_it_does_to_the_command_line(served, encoding):
    path = served.fresh_path("job.json")
    text = """{ // A comment, with "quotes".
        "name": "a // b \\" /* é */", /* Another,
        on two lines. */ "model": {"mlp": {}}, "data": {"synthetic": {"shape": [2]}},
        "batchSize": 500, "strategy": {"single": {}}, "timeouts": {"stall": "1h1.5m20ms"}}"""
    path.write_text(text, encoding)
    results = served.finish(served.client.submit(path))
    resolved = json.loads((results.folder / "job.json").read_text())
    assert resolved == json.loads(served.cli("validate", path).stdout)


@pytest.mark.parametrize(
    ("job", "message"),
    [
        (small_job(optimizer={"sgd": {"rate": 1}}), "optimizer.sgd.rate: there is no such field"),
        (small_job(timeouts={"join": 30}), "timeouts.join: 30 is not a duration"),
        (small_job(batch_size="many"), "batch_size"),
        (small_job(batch_size=0), "batch_size"),
        (small_job(batchSize=1), "in two spellings"),
        ('{"seed": 1, "seed": 2}', "the key 'seed' appears twice"),
        ('/* a\nb */ {"seed" 1}', "line 2 column 14"),
        ("[]", "must hold a JSON object"),
    ],
)
def test_a_bad_job_is_refused_by_name(served, job, message):
    if isinstance(job, str):
        path = served.fresh_path("job.json")
        path.write_text(job)
        job = path
    with pytest.raises(regatta.InvalidJob, match=message):
        served.client.submit(job)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda data: data[:-1], "not fully covered"),
        (lambda data: b"\xff" * 8 + data[8:], "header too large"),
        (lambda data: b"PK\3\4" + data, "torch.save wrote it"),
        (lambda data: data.replace(b"[3]", b"[4]"), "invalid shape"),
        (lambda data: data.replace(b"shape", b"ships"), "missing field"),
        (lambda data: data[:-4] + b"\xff" * 4, "NaN"),
        (None, "No such file"),
    ],
)
def test_a_bad_init_from_is_refused(served, tmp_path, spoil, message):
    path = tmp_path / "init.safetensors"
    if spoil:
        save_file({"weight": torch.ones(3)}, path)
        path.write_bytes(spoil(path.read_bytes()))
    with pytest.raises(regatta.InvalidJob, match=f"model.init_from.*{message}"):
        served.client.submit(small_job(model={"mlp": {}, "init_from": path}))


def test_an_absent_coordinator_is_named():
    address = f"127.0.0.1:{free_port()}"
    with (
        regatta.Client(address, patience=0.1) as client,
        pytest.raises(regatta.Unreachable, match=f"{address}. Start one"),
    ):
        client.status("any")


def test_watching_outlasts_the_coordinator(site):
    coordinator = site.start_coordinator()
    job_id = site.submit(job_for(count=1))
    statuses = site.client.watch(job_id, timeout=60)
    assert next(statuses).state == regatta.JobState.JOB_STATE_QUEUED
    coordinator.kill()
    threading.Timer(0.3, coordinator.start).start()
    site.start_thread()
    assert list(statuses)[-1].state == regatta.JobState.JOB_STATE_SUCCEEDED


LAYOUT = {"tensors": [{"name": "w", "dtype": "U8", "shape": [4], "role": 2}]}
FIRST = {"data": b"ab", "crc32": zlib.crc32(b"ab")}
SOUND = [FIRST, FIRST | {"offset": 2}]
DAMAGED = {
    "checksum": [FIRST, FIRST | {"offset": 2, "data": b"aB"}],
    "ends after 2 of 4": [FIRST],
    "lacks its chunk": [FIRST, FIRST],
    "chunks follow": [*SOUND, FIRST],
}


@pytest.mark.parametrize("message", DAMAGED)
def test_a_damaged_download_leaves_nothing(tmp_path, message):
    parts = [{"header": {"layout": LAYOUT}}, *({"chunk": chunk} for chunk in DAMAGED[message])]
    with (
        pytest.raises(Exception, match=message),
        replacing_results(tmp_path, "a", JobSpec(), overwrite=False) as staging,
    ):
        write_results((coordinator_pb2.DownloadResponse(**part) for part in parts), staging)
    assert list(tmp_path.iterdir()) == []


class Stream:
    """What a stub's Fetch gives."""

    def __init__(self, chunks):
        self.parts = iter([{"layout": LAYOUT}, *({"chunk": chunk} for chunk in chunks)])

    def __iter__(self):
        return self

    def __next__(self):
        return hub_pb2.FetchResponse(**next(self.parts))

    def cancel(self):
        self.parts = iter(())


def test_close_returns_after_a_ctrl_c_just_as_a_stream_began(hub, monkeypatch):
    """grpcio then has a call, and no thread to see it end."""

    def interrupted(*_):
        raise KeyboardInterrupt

    job_id = hub.client.submit(endless_job())
    client = regatta.Client(hub.address)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr("grpc._channel._run_channel_spin_thread", interrupted)
        list(client.watch(job_id))
    closing = threading.Thread(target=client.close, daemon=True)
    closing.start()
    closing.join(30)
    assert not closing.is_alive()
