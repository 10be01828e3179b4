"""TLS, tokens and roles, on real processes."""

import base64
import hashlib
import json
import re
import shutil
import ssl
import subprocess
import urllib.error
import urllib.request
from pathlib import Path

import grpc
import pytest
import torch
from google.protobuf import descriptor_pb2

from tests.cluster.jobs import SAMPLES, endless_job, mesh_job, small_job
from tests.cluster.keys import Keys
from tests.cluster.puppet import Puppet
from tools.cluster import Cluster, Results
from tools.processes import BIN, ROOT, until

HOLDERS = {
    "worker": "workers/wany", "admin": "admins/root", "user": "users/ada", "viewer": "viewers/vic",
    "nobody": None,
}  # fmt: skip
# By service, who may call each of its methods. A new method fails the test until it is listed.
ALLOWED = {
    "regatta.v1.CoordinatorService": {
        "viewer user admin": "GetJob WatchJob ListJobs ReadLog ReadMetrics ListWorkers",
        "user admin": "SubmitJob PauseJob ResumeJob CancelJob ChangeJob DeleteJob Download",
        "admin": "DrainWorker EvictWorker ReadAudit",
    },
    "regatta.v1.HubService": {"worker": "Attend Report Fetch Lease Submit Record"},
    "regatta.v1.LighthouseService": {"worker": "Heartbeat", "viewer user admin": "WatchView"},
    "regatta.v1.MeshService": {"worker": "Replicate Share"},
    "torchft.LighthouseService": {"worker": "Quorum Heartbeat"},
    "grpc.health.v1.Health": {"worker viewer user admin nobody": "Check Watch"},
    "grpc.reflection.v1.ServerReflection": {"worker viewer user admin": "ServerReflectionInfo"},
    "grpc.reflection.v1alpha.ServerReflection": {
        "worker viewer user admin": "ServerReflectionInfo"
    },
}


@pytest.fixture
def keys(cluster):
    return Keys(cluster)


def served_methods(cluster, keys, address):
    """From the descriptors that the server itself gives."""
    described = cluster.fresh_path("descriptors")
    flags = [
        f"-cacert={keys.folder}/server/ca.crt",
        "-expand-headers",
        f"-protoset-out={described}",
    ]
    command = ["grpcurl", *flags, "-H", "authorization: Bearer ${TOKEN}", address, "list"]
    env = cluster.env | {"TOKEN": keys.token("viewers/vic")}
    services = subprocess.check_output(command, text=True, env=env, timeout=30).split()
    files = descriptor_pb2.FileDescriptorSet.FromString(described.read_bytes()).file
    known = {f"{file.package}.{s.name}": s.method for file in files for s in file.service}
    return [(service, method.name) for service in services for method in known[service]]


def code_of(call):
    try:
        result = call()
        if hasattr(result, "cancel"):
            next(result, None)
            result.cancel()
    except grpc.RpcError as error:
        return error.code().name, error.details()
    return "OK", ""


def test_every_method_of_each_server_takes_its_roles_and_no_other(cluster, keys):
    cluster.start_coordinator(keys.server)
    cluster.start_lighthouse(keys.server)
    tried = set()
    for address in (cluster.address, cluster.lighthouse_address):
        for service, method in served_methods(cluster, keys, address):
            [roles] = [
                r.split() for r, names in ALLOWED[service].items() if method in names.split()
            ]
            tried.add(method)
            for role, holder in HOLDERS.items():
                with keys.channel(holder, address) as channel:
                    call = channel.stream_stream(f"/{service}/{method}")
                    code, why = code_of(lambda call=call: call(iter([b""]), timeout=5))
                if role in roles:
                    # An empty request may well name a worker that it is not.
                    assert code != "UNAUTHENTICATED" and "needs a" not in why, (method, role, why)
                    assert "no role" not in why, (method, role, why)
                else:
                    refusal = "UNAUTHENTICATED" if role == "nobody" else "PERMISSION_DENIED"
                    assert code == refusal and "needs a" in why, (method, role, why)
    assert tried == {m for roles in ALLOWED.values() for ms in roles.values() for m in ms.split()}


def test_a_worker_acts_only_as_itself_and_fetches_only_its_own_task(cluster, keys, api):
    cluster.start_coordinator(keys.server)
    honest = Puppet(api, None, "w0", keys.channel("workers/wany"))
    try:
        job_id = cluster.submit(small_job(count=1))
        honest.describe()
        assert honest.submit(honest.task("initialize"), {"w": torch.ones(3)}) == "OK"
        task = honest.task("train")
        ref, own = task.ref, honest.info.incarnation
        with keys.channel("workers/solo") as channel:
            hub, mesh = api.HubServiceStub(channel), api.MeshServiceStub(channel)
            beat = api.HeartbeatRequest(member={"id": "w0", "incarnation": own})
            vote = api.ReplicateRequest(job_id=job_id, replica={"worker": "w0"})
            for call in (
                lambda: hub.Attend(api.AttendRequest(worker=honest.info)),
                lambda: hub.Attend(api.AttendRequest(worker={"id": "solo", "incarnation": own})),
                lambda: hub.Report(api.ReportRequest(incarnation=own, draining=True)),
                lambda: hub.Fetch(api.FetchRequest(ref=ref)),
                lambda: hub.Fetch(api.FetchRequest(ref=ref, module=True)),
                lambda: hub.Lease(api.LeaseRequest(ref=ref)),
                lambda: hub.Submit(honest.requests(task, {"w": torch.zeros(3)})),
                lambda: hub.Record(iter([api.RecordRequest(ref=ref, progress={"round": 1})])),
                lambda: api.LighthouseServiceStub(channel).Heartbeat(iter([beat])),
                lambda: mesh.Replicate(iter([vote])),
            ):
                assert code_of(call)[0] == "PERMISSION_DENIED"
            share = api.ShareRequest(job_id=job_id, key="k")
            assert "not in the job's quorum" in code_of(lambda: mesh.Share(share))[1]
            attending = hub.Attend(api.AttendRequest(worker={"id": "solo", "incarnation": 7}))
            next(attending)
            blame = api.ReportRequest(incarnation=7, failure={"ref": ref, "permanent": True})
            assert code_of(lambda: hub.Report(blame))[0] == "PERMISSION_DENIED"
        assert b"".join(honest.fetch(task)) == torch.ones(3).numpy().tobytes()
        assert honest.submit(task, {"w": torch.zeros(3)}) == "OK"
    finally:
        honest.close()


def test_each_bad_credential_gets_a_refusal_that_says_what_to_do(cluster, keys):
    other = Keys(cluster, name="other")
    keys.issue("--user=late", "--worker=late", "--token-days=1e-9")
    keys.issue("--user=old", "--days=1e-9")
    cluster.start_coordinator(keys.server)
    del cluster.env["REGATTA_CREDENTIALS"]
    ca = f"--tls-ca={keys.folder}/server/ca.crt"
    for flags, code, cause in (
        ([], 1, "If it uses TLS, give --credentials"),
        ([ca], 1, "this needs a token"),
        ([ca, f"--token-file={other.folder}/users/ada/token"], 1, "the token is not known here"),
        ([other.flag("users/ada")], 1, "not from the authority in --tls-ca"),
        ([keys.flag("users/late")], 1, "the token of user late expired at"),
        ([keys.flag("users/old")], 2, "tls.crt expired on"),
        ([keys.pool], 1, "ListJobs needs a viewer's"),
        ([keys.flag("")], 2, "Name one holder's folder"),
        ([ca, f"--token-file={keys.folder}/server/tokens"], 2, "must hold one token"),
        ([ca, f"--token-file={keys.token('users/ada')}"], 2, "a secret was given"),
        ([keys.flag("users/ada"), f"--tls-key={keys.folder}/server/tls.key"], 2, "is not the cert"),
    ):
        refusal = cluster.cli("list", *flags, code=code).stderr
        assert cause in refusal and "rgt_" not in refusal
    workers = {
        "needs a token": cluster.start_worker("w0", ca),
        "expired at": cluster.start_worker("late", keys.flag("workers/late")),
        'cannot act as worker "w2"': cluster.start_worker("w2", keys.flag("workers/solo")),
        "needs a worker's": cluster.start_worker("w3", keys.flag("users/ada")),
    }
    for cause, worker in workers.items():
        assert worker.wait() == 1
        assert cause in worker.output().splitlines()[-1]


def test_mutual_tls_demands_a_certificate_and_a_server_needs_its_own_name(cluster, keys):
    other = Keys(cluster, name="other")
    coordinator = cluster.start_coordinator(keys.server, "--mutual-tls")
    cluster.cli("list")
    foreign = [
        f"--tls-{k}={other.folder}/users/ada/tls.{e}" for k, e in (("cert", "crt"), ("key", "key"))
    ]
    assert "not accept this --tls-cert" in cluster.cli("list", *foreign, code=1).stderr
    for name in ("tls.crt", "tls.key"):
        (keys.folder / "users/ada" / name).unlink()
    assert "demands --tls-cert" in cluster.cli("list", code=1).stderr
    coordinator.kill()
    cluster.env["REGATTA_COORDINATOR"] = cluster.address = cluster.address.replace(".1:", ".2:")
    cluster.start_coordinator(keys.server)
    assert "certificate lacks this host" in cluster.cli("list", code=1).stderr


def test_a_server_refuses_half_of_a_set_up(cluster, keys):
    del cluster.env["REGATTA_CREDENTIALS"]
    cluster.env["REGATTA_LISTEN"] = "127.0.0.1:0"
    tls = [f"--tls-cert={keys.folder}/server/tls.crt", f"--tls-key={keys.folder}/server/tls.key"]
    (cluster.folder / "list").write_text(f"# ours\r\nuser ada {keys.token('users/ada')}\r\n")
    for flags, cause in (
        ([*tls, "--listen=0.0.0.0:0"], "nothing would protect it"),
        ([f"--token-file={keys.folder}/server/tokens"], "would travel in the clear"),
        ([*tls, "--mutual-tls"], "needs --tls-cert, --tls-key and --tls-ca"),
        ([keys.flag("users/ada")], "A server needs the folder `server`"),
        ([*tls, f"--token-file={cluster.folder}/list"], "line 2: the third word"),
    ):
        refusal = cluster.cli("serve", *flags, code=2).stderr
        assert cause in refusal and "rgt_" not in refusal


def fetch(cluster, keys, path, authorization=None):
    trust = ssl.create_default_context(cafile=keys.folder / "server/ca.crt")
    handlers = (urllib.request.ProxyHandler({}), urllib.request.HTTPSHandler(context=trust))
    url = f"https://{cluster.processes['coordinator'].addresses()[1]}{path}"
    request = urllib.request.Request(url, None, {"Authorization": authorization or ""})
    try:
        return urllib.request.build_opener(*handlers).open(request, timeout=10).status
    except urllib.error.HTTPError as error:
        return error.code


@pytest.mark.parametrize("public", [False, True])
def test_pages_take_a_viewers_token_and_probes_none(cluster, keys, public):
    cluster.start_coordinator(keys.server, *["--public-metrics"] * public)
    job_id = cluster.submit(small_job())
    basic = "Basic " + base64.b64encode(f"me:{keys.token('viewers/vic')}".encode()).decode()
    user, worker = (f"Bearer {keys.token(holder)}" for holder in ("users/ada", "workers/solo"))
    for path in ("/", "/page.js", "/api/cluster", f"/api/jobs/{job_id}", "/metrics", "/healthz"):
        codes = [fetch(cluster, keys, path, a) for a in (basic, user, worker, "Bearer no", None)]
        is_open = path == "/healthz" or (public and path == "/metrics")
        assert codes == ([200] * 5 if is_open else [200, 200, 403, 401, 401]), path


def test_tokens_rotate_and_end_under_a_running_job_and_never_show(cluster, keys):
    cluster.start_lighthouse(keys.server, "--mutual-tls")
    cluster.start_coordinator(keys.server, "--mutual-tls")
    workers = cluster.start_workers(2, keys.pool)
    job_id = cluster.submit(endless_job(minimum=2))
    watcher = cluster.start(
        "watcher", BIN / "coordinator", "watch", job_id, keys.flag("viewers/vic")
    )
    watcher.expect("committed")
    keys.issue("--worker=w*", "--viewer=vic", "--host=localhost", "--overlap=2s")
    for worker in workers:
        worker.expect("expired at")
    cluster.reach(job_id, cluster.status(job_id)["round"] + 5)
    assert all(process.running for process in cluster.processes.values())
    assert not cluster.events(job_id, "task_failed")

    tokens = keys.folder / "server/tokens"
    intact = tokens.read_text()
    tokens.write_text(intact[:-9])
    cluster.processes["coordinator"].expect("keeping the earlier tokens")
    cluster.download(job_id).check_ledger(SAMPLES)
    tokens.write_text(intact)

    pids = [p.pid for p in cluster.processes.values()] + [until(w.trainer, "it") for w in workers]
    shown = "".join(Path(f"/proc/{pid}/cmdline").read_text() for pid in pids)
    keys.issue("--revoke=w*", "--revoke=vic")
    assert watcher.wait() == 1
    assert "It was revoked" in watcher.output()
    until(lambda: not cluster.workers(), "the workers to be cut off")
    shown += "".join(p.output() for p in cluster.processes.values()) + intact
    shown += cluster.cli("logs", job_id).stdout
    assert "rgt_" not in shown and "PRIVATE KEY" not in shown
    assert hashlib.sha256(keys.token("users/ada").encode()).hexdigest() in intact
    assert {path.stat().st_mode & 0o77 for path in keys.folder.rglob("*")} == {0}


def test_a_replica_heals_in_a_secured_mesh(cluster, keys):
    cluster.start_coordinator(keys.server)
    workers = cluster.start_workers(3, keys.pool)
    job_id = cluster.submit(mesh_job("diloco"))
    cluster.reach(job_id, 2)
    workers[0].restart()
    workers[0].expect("healed at round")


def test_run_ignores_the_credentials_of_another_cluster(cluster, keys):
    cluster.cli("run", cluster.write(small_job(count=1)), "--out", cluster.folder / "out")
    assert Results(cluster.folder / "out").summary["round"] == 3


@pytest.mark.parametrize("name", ["../../up", "/etc", "a\nb", ".", "$(x) ' \"<b>"])
def test_no_name_leaves_its_folder(cluster, name):
    cluster.start_coordinator()
    job_id = cluster.submit(small_job(name=name.replace("\n", " ")))
    assert re.fullmatch(r"[a-z0-9][a-z0-9-]*", job_id)
    cluster.cli("cancel", job_id)
    cluster.cli("delete", job_id)
    refusal = cluster.cli("download", name, "--out", cluster.folder / "out", code=1).stderr
    assert "there is no job" in refusal
    assert cluster.start("worker", BIN / "worker", f"--id={name}").wait() == 2
    cluster.cli("credentials", cluster.folder / "keys", f"--worker={name}", code=2)
    assert not (cluster.folder / "keys").exists()


def test_the_operations_page_word_for_word_across_network_namespaces(tmp_path, network):
    section = (ROOT / "docs/operations.md").read_text().split("## Several machines")[1]
    make, serve, work, use = re.findall(r"```sh\n(.*?)```", section.split("###")[0], re.S)
    with Cluster(tmp_path, network) as cluster:
        del cluster.env["REGATTA_COORDINATOR"]
        cluster.env |= {"HUB": network.address("hub"), "PATH": f"{BIN}:{cluster.env['PATH']}"}

        def on(host, script, holder=None):
            home = tmp_path / host
            (home / "data").mkdir(parents=True)
            (home / "job.json").write_text(json.dumps(small_job(minimum=2)))
            if holder:
                shutil.copytree(tmp_path / "admin/keys" / holder, home / "keys" / holder)
            return cluster.start(host, "env", f"--chdir={home}", "bash", "-ec", script)

        assert on("admin", make).wait() == 0
        on("hub", f"exec {serve}", "server").addresses()
        for name in ("boat-1", "boat-2"):
            on(name, "exec " + work.replace("boat-1", name), f"workers/{name}")
        user = on("laptop", use, "users/ada")
        assert user.wait(120) == 0, user.output()
    results = Results(tmp_path / "laptop/results")
    results.check_ledger(SAMPLES)
    assert {worker["id"] for worker in results.summary["workers"]} == {"boat-1", "boat-2"}
