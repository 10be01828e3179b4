"""Who gets in: another user of the machine, another user of the cluster, another job's worker."""

import json
import os
import shutil
import socket
import stat
import struct
import subprocess
import sys

import grpc
import pytest

from tests.cluster.jobs import endless_job, long_round_job, mesh_job, small_job
from tests.cluster.keys import Keys
from tests.cluster.meshes import see_train
from tools.launch import Launch
from tools.processes import BIN, ROOT, children_of, free_port, until

AS_STRANGER = ["setpriv", "--reuid=65534", "--regid=65534", "--clear-groups"]
REFUSAL = "admits only the user who started it"
WATCH_VIEW = """
import grpc, sys
channel = grpc.insecure_channel(sys.argv[1], [("grpc.enable_http_proxy", 0)])
watch = channel.unary_stream("/regatta.v1.LighthouseService/WatchView")
next(watch(b"", timeout=30, wait_for_ready=True))
"""


@pytest.fixture
def stranger(cluster):
    """Runs a command as another user. Gives its exit code, and what it wrote."""

    def run(*command, given=b""):
        done = subprocess.run(
            [*AS_STRANGER, *command], input=given, stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT, env=cluster.env, timeout=60, check=False,
        )  # fmt: skip
        return done.returncode, done.stdout.decode()

    if os.geteuid() != 0 or run(BIN / "coordinator", "--version")[0] != 0:
        pytest.skip("playing another user needs root, and programs that everyone may run")
    return run


def page_code(stranger, address, path):
    flags = ["-s", "--noproxy", "*", "-o", "/dev/null", "-w", "%{http_code}"]
    return int(stranger("curl", *flags, f"http://{address}{path}")[1])


def test_another_user_gets_only_the_probes_and_the_metrics(cluster, stranger):
    cluster.start_lighthouse()
    cluster.start_coordinator()
    cluster.start_workers(1)
    job_id = cluster.submit(small_job(count=1))
    cluster.finish(job_id)
    for words in (["list"], ["status", job_id], ["delete", job_id], ["evict", "w0"]):
        code, output = stranger(BIN / "coordinator", *words)
        assert code == 1 and REFUSAL in output
    assert cluster.status(job_id)["state"] == "succeeded"
    for name, process in cluster.processes.items():
        rpc, http = process.addresses()
        assert REFUSAL in stranger(sys.executable, "-c", WATCH_VIEW, rpc)[1], name
        for path in ("/healthz", "/readyz", "/metrics"):
            assert page_code(stranger, http, path) == 200
    http = cluster.processes["coordinator"].addresses()[1]
    for path in ("/", "/api/cluster", f"/api/jobs/{job_id}"):
        assert page_code(stranger, http, path) == 403
        assert cluster.scrape("coordinator", path)


def test_insecure_admits_everyone(cluster, stranger):
    http = cluster.start_coordinator("--insecure").addresses()[1]
    job_id = cluster.submit(small_job())
    assert page_code(stranger, http, "/api/cluster") == 200
    assert stranger(BIN / "coordinator", "cancel", job_id)[0] == 0
    assert cluster.status(job_id)["state"] == "cancelled"


def test_run_refuses_another_user_who_reads_its_port_from_the_workers(cluster, stranger):
    job = cluster.write(endless_job(count=1))
    cluster.env["REGATTA_INSECURE"] = "1"
    run = cluster.start("run", BIN / "coordinator", "run", job, "--out", cluster.folder / "out")
    run.expect("round 2 of")
    with open(f"/proc/{children_of(run.pid)[0]}/cmdline") as file:
        [flag] = [word for word in file.read().split("\0") if word.startswith("--coordinator=")]
    code, output = stranger(BIN / "coordinator", "list", flag)
    assert code == 1 and REFUSAL in output


def whole_call(method, message):
    """All that a gRPC client sends for one call, without waiting for any answer."""

    def frame(kind, flags, stream, body):
        return struct.pack(">I", len(body))[1:] + struct.pack(">BBI", kind, flags, stream) + body

    fields = {":method": "POST", ":scheme": "http", ":path": method, ":authority": "localhost"}
    fields |= {"content-type": "application/grpc", "te": "trailers"}
    headers = b"".join(
        bytes([0, len(name)]) + name.encode() + bytes([len(value)]) + value.encode()
        for name, value in fields.items()
    )
    body = struct.pack(">BI", 0, len(message)) + message
    opening = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n" + frame(4, 0, 0, b"")
    return opening + frame(1, 4, 1, headers) + frame(0, 1, 1, body)


def test_a_call_whose_socket_is_closed_already_is_not_taken_for_roots(cluster, stranger, api):
    coordinator = cluster.start_coordinator()
    job_id = cluster.submit(small_job())
    request = api.CancelJobRequest(job_id=job_id).SerializeToString()
    call = whole_call("/regatta.v1.CoordinatorService/CancelJob", request)
    host, port = cluster.address.split(":")
    coordinator.freeze()
    for _ in range(5):
        assert stranger("bash", "-c", f"cat > /dev/tcp/{host}/{port}", given=call)[0] == 0
    coordinator.thaw()
    assert [cluster.status(job_id)["state"] for _ in range(3)] == ["queued"] * 3
    with socket.create_connection((host, int(port))) as own:
        own.sendall(call)
        until(lambda: cluster.status(job_id)["state"] == "cancelled", "the owner's call")


def test_a_job_is_its_owners_and_events_name_who_acted(cluster):
    keys = Keys(cluster, "--user=bob")
    bob, admin = keys.flag("users/bob"), keys.admin
    cluster.start_coordinator(keys.server)
    cluster.start_workers(1, keys.pool)
    job_id = cluster.submit(endless_job(count=1))
    cluster.reach(job_id, 1)
    assert json.loads(cluster.cli("status", job_id, "--json", bob).stdout)["owner"] == "ada"
    out = cluster.folder / "out"
    for words in (["download", "--out", out], ["pause"], ["resume"], ["cancel"], ["delete"]):
        assert "belongs to ada" in cluster.cli(*words, job_id, bob, code=1).stderr
    assert not out.exists()
    for word in ("drain", "evict"):
        assert "admin" in cluster.cli(word, "w0", code=1).stderr
    cluster.cli("pause", job_id, admin)
    cluster.cli("resume", job_id)
    cluster.until(job_id, lambda status: status["workers"][0]["phase"] != "left")
    cluster.cli("evict", "w0", admin)
    actors = {
        kind: [event["actor"] for event in cluster.events(job_id, kind)][-1]
        for kind in ("submitted", "paused", "queued", "left")
    }
    assert actors == {"submitted": "ada", "paused": "root", "queued": "ada", "left": "root"}
    cluster.cli("cancel", job_id)
    cluster.cli("download", job_id, "--out", out, admin)
    cluster.cli("delete", job_id, admin)


def test_a_job_without_an_owner_belongs_to_every_user(cluster):
    shutil.copytree(ROOT / "tests/fixtures/state-v1", cluster.state)
    [job_id] = os.listdir(cluster.state / "jobs")
    keys = Keys(cluster)
    cluster.start_coordinator(keys.server)
    cluster.cli("cancel", job_id, keys.flag("viewers/vic"), code=1)
    cluster.cli("cancel", job_id)


def test_a_request_id_counts_for_one_user_and_one_job(cluster, api):
    keys = Keys(cluster, "--user=bob")
    cluster.start_coordinator(keys.server)

    def submit(user, seed):
        job = {"seed": seed, "model": {"mlp": {}}, "data": {"synthetic": {}}}
        request = api.SubmitJobRequest(request_id="once", job=job | {"strategy": {"single": {}}})
        with keys.channel(f"users/{user}") as channel:
            return api.CoordinatorServiceStub(channel).SubmitJob(iter([request])).job_id

    first = submit("ada", 1)
    assert submit("ada", 1) == first
    assert len({first, submit("bob", 1), submit("ada", 2)}) == 3


def test_a_worker_cannot_touch_the_quorum_of_a_job_that_it_was_not_given(cluster, api):
    keys = Keys(cluster)
    cluster.start_coordinator(keys.server)
    cluster.start_workers(2, keys.pool, "--duty-cycle=0.2")
    job_id = cluster.submit(mesh_job("ddp", count=2))
    generation = see_train(cluster, job_id, "w0", "w1")["generation"]
    with keys.channel("workers/solo") as channel:
        claim = {"job_id": job_id, "generation": generation + 5}
        beat = api.HeartbeatRequest(member={"id": "solo", "incarnation": 7, "claim": claim})
        next(api.LighthouseServiceStub(channel).Heartbeat(iter([beat])), None)
        share = api.ShareRequest(job_id=job_id, key="k")
        with pytest.raises(grpc.RpcError, match="not in the job's quorum"):
            api.MeshServiceStub(channel).Share(share, timeout=10)
        later = cluster.reach(job_id, cluster.status(job_id)["round"] + 200)
    assert later["generation"] == generation


def test_a_rank_with_another_secret_is_refused_and_the_launch_goes_on(cluster):
    job = cluster.write(mesh_job("ddp", 5, count=2))
    shared = ["WORLD_SIZE=2", "MASTER_ADDR=127.0.0.1", f"MASTER_PORT={free_port()}"]
    for name in ("ours", "theirs", "open"):
        (cluster.folder / name).write_text(f"{name * 8}\n")
        (cluster.folder / name).chmod(0o644 if name == "open" else 0o600)

    def rank(name, number, secret):
        flags = [f"--out={cluster.folder}/out-{name}", f"--secret-file={cluster.folder / secret}"]
        command = [BIN / "worker", "launch", job, *flags]
        return cluster.start(name, "env", f"RANK={number}", *shared, *command)

    careless = rank("careless", 1, "open")
    assert careless.wait() == 2 and "mode 0600" in careless.output()
    first = rank("first", 0, "ours")
    intruder = rank("intruder", 1, "theirs")
    assert intruder.wait() != 0 and "secret" in intruder.output()
    assert rank("second", 1, "ours").wait() == first.wait() == 0


def shown_to_others(folder):
    """What others could read, since they may also enter each folder on the way from `folder`."""
    if not stat.S_IMODE(folder.stat().st_mode) & 0o55:
        return []
    return (
        [p for e in folder.iterdir() for p in shown_to_others(e)] if folder.is_dir() else [folder]
    )


def test_state_snapshots_and_a_launchs_secret_are_the_owners_alone(cluster):
    mask = os.umask(0o022)
    try:
        cluster.start_coordinator()
        cluster.start_workers(1, "--duty-cycle=0.05")
        cluster.submit(long_round_job(count=1, partition="local"))
        launch = Launch(cluster, mesh_job("ddp", count=2, checkpoint={"every_rounds": 2}), 2)
    finally:
        os.umask(mask)
    until(lambda: list(cluster.folder.glob("xdg/**/w0.snapshot")), "a snapshot")
    until(lambda: list(launch.out.glob("checkpoints/round-*")), "a checkpoint")
    assert list(cluster.state.glob("jobs/*/round-*"))
    for path in (cluster.state, cluster.folder / "xdg", launch.out / "checkpoints"):
        assert shown_to_others(path) == []
    assert stat.S_IMODE((launch.out / ".secret").stat().st_mode) == 0o600
