"""The recipes of docs/clients.md, as they are written there, and the checks on the protos."""

import json
import os
import re
import shutil
import subprocess

import grpc
import pytest
import torch
from safetensors.torch import load_file

from regatta.v1.coordinator_pb2 import GetJobRequest
from regatta.v1.coordinator_pb2_grpc import CoordinatorServiceStub
from tests.clients.workload import job_for
from tests.cluster.jobs import small_job
from tools.processes import ROOT, free_port

# It has every kind of value that a job can hold.
JOB = job_for(
    priority=-3,
    seed=2**40,
    optimizer={"adam": {"lr": 0.01, "betas": [0.8, 0.9], "amsgrad": True}},
    workers={"count": 1, "labels": {"site": "ä"}, "devices": ["cpu"]},
    timeouts={"stall": "90.5s"},
    microBatchSize=8,
)


def need(*tools):
    if missing := [tool for tool in tools if not shutil.which(tool)]:
        pytest.skip(f"{' and '.join(missing)} not found; `./dev test` installs it")


def run(*command, **arguments):
    return subprocess.run(
        command, capture_output=True, text=True, timeout=600, check=False, **arguments
    )


def follow_recipe(hub, heading):
    """Runs the section's commands, and checks the job and its model. Gives their output."""
    page = (ROOT / "docs/clients.md").read_text()
    section = page.split(f"\n## {heading}\n")[1].split("\n## ")[0]
    script = "".join(re.findall(r"```sh\n(.*?)```", section, re.DOTALL)) + 'echo "$id"'
    (hub.folder / "job.json").write_text(json.dumps(JOB))
    hub.start_thread(labels={"site": "ä"})
    env = hub.env | {"GOTOOLCHAIN": "local", "GOPROXY": "off"}
    done = run("bash", "-euo", "pipefail", "-c", script, cwd=hub.folder, env=env)
    assert done.returncode == 0, done.stderr
    results = hub.download(done.stdout.split()[-1])
    resolved = hub.cli("validate", hub.folder / "job.json").stdout
    assert (results.folder / "job.json").read_text() == resolved
    ours, theirs = (
        load_file(place / "model.safetensors") for place in (hub.folder, results.folder)
    )
    torch.testing.assert_close(ours, theirs, atol=0, rtol=0)
    return done.stdout


def test_grpcurl_submits_watches_and_downloads(hub):
    need("grpcurl", "jq")
    assert '"state":"JOB_STATE_SUCCEEDED","round":"2"' in follow_recipe(hub, "grpcurl")
    assert len((hub.folder / "rounds.jsonl").read_text().splitlines()) == 2


def test_go_submits_watches_and_downloads(hub):
    need("go", "protoc-gen-go-grpc")
    for part in ("clients/go", "protos"):
        shutil.copytree(ROOT / part, hub.folder / part)
    assert "succeeded, round 2 of 2, loss 0." in follow_recipe(hub, "Go")

    def refusal(*arguments):
        done = run(hub.folder / "regatta-go", *arguments, cwd=hub.folder, env=hub.env)
        assert done.returncode == 1
        return done.stderr

    for fields, message in [
        ({"optimizer": {"sgd": {"rate": 1}}}, 'unknown field "rate"'),
        ({"optimizer": {"sgd": {}, "adam": {}}}, "is already set"),
        ({"batch_size": 2**32}, "invalid value for uint32"),
        ({"batch_size": 0}, "batch_size"),
        ({"model": {"mlp": {}, "init_from": "a"}}, "uploads no files"),
        ({"model": {"script": {"path": "train.py"}}}, "uploads no files"),
        ({"model": {"mlp": {}, "init_from": "job:absent"}}, "no job"),
    ]:
        assert message in refusal("submit", hub.write(small_job(**fields)))
    assert "absent" in refusal("watch", "absent")
    assert "model.safetensors exists" in refusal("download", "absent", "model.safetensors")
    assert "no coordinator answers" in refusal(
        f"-coordinator=127.0.0.1:{free_port()}", "watch", "a"
    )

    table = {"path": "a.csv", "label": "y", "categories": {"x": ["one", 2]}}
    path = hub.write(small_job(data={"csv": table}, time_limit="1h30m"))
    job_id = run(hub.folder / "regatta-go", "submit", path, env=hub.env).stdout.strip()
    with grpc.insecure_channel(hub.address, [("grpc.enable_http_proxy", 0)]) as channel:
        stored = CoordinatorServiceStub(channel).GetJob(GetJobRequest(job_id=job_id), timeout=30)
    assert list(stored.job.data.csv.categories["x"]) == ["one", 2]
    assert stored.job.time_limit.seconds == 5400
    watcher = hub.start("watcher", hub.folder / "regatta-go", "watch", job_id)
    watcher.expect("queued")
    hub.processes["coordinator"].restart()
    hub.client.cancel(job_id)
    assert watcher.wait() == 1
    assert f"job {job_id} cancelled" in watcher.output()


def test_a_breaking_change_to_the_protos_is_caught(tmp_path):
    need("buf")
    shutil.copytree(ROOT / "protos", tmp_path / "protos")
    for name in ("dev", "buf.yaml"):
        shutil.copy(ROOT / name, tmp_path)
    git = ["git", "-c", "user.name=Test", "-c", "user.email=test@example.org"]
    for command in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "-m", "Copy"]):
        assert run(*git, *command, cwd=tmp_path).returncode == 0
    proto = tmp_path / "protos/regatta/v1/tensor.proto"
    original = proto.read_text()

    def check(field, commit="HEAD"):
        proto.write_text(original.replace("fixed32 crc32 = 4;", field))
        env = os.environ | {"BUF_CACHE_DIR": str(tmp_path / "cache")}
        done = run(tmp_path / "dev", "breaking", commit, env=env)
        return done.returncode, done.stdout + done.stderr

    assert check("fixed32 crc32 = 4; bool last = 100;")[0] == 0
    code, output = check("string crc32 = 4;")
    assert code == 1 and "crc32" in output
    assert check("fixed32 crc32 = 4;", "nothing") == (1, "dev: 'nothing' is not a commit.\n")
