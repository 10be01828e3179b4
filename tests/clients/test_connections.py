"""The clients behind a proxy, which here is the only one to know the coordinator's name."""

import os
import select
import signal
import socket
import socketserver
import sys
import threading
import time
from contextlib import suppress

import pytest

import regatta
from regatta._proxy import proxy_variable
from regatta._rpc import Backoff
from tests.clients.test_languages import run
from tests.clients.workload import job_for
from tests.cluster.jobs import small_job
from tools.processes import ROOT, until

HUB = "hub.invalid:29520"


class Proxy(socketserver.ThreadingTCPServer):
    """Leads every tunnel to `target`. While `flowing` is clear, it holds up those that have carried
    more than a few calls' worth."""

    daemon_threads = True

    def __init__(self, target):
        super().__init__(("127.0.0.1", 0), None)
        self.url = f"http://127.0.0.1:{self.server_address[1]}"
        self.target = target.split(":")
        self.asked = []
        self.refusing = False
        self.flowing, self.holding = threading.Event(), threading.Event()
        self.flowing.set()

    def finish_request(self, near, _):
        head = b""
        while not head.endswith(b"\r\n\r\n") and (byte := near.recv(1)):
            head += byte
        self.asked.append(head.decode().split()[:2])
        near.sendall(b"HTTP/1.1 %s\r\n\r\n" % (b"403 Forbidden" if self.refusing else b"200 OK"))
        carried = 0
        with suppress(OSError), socket.create_connection(self.target) as far:
            while not self.refusing:
                for source in select.select([near, far], [], [])[0]:
                    if not (data := source.recv(1 << 14)):
                        return
                    carried += len(data)
                    if carried > 1 << 16 and not self.flowing.is_set():
                        self.holding.set()
                        self.flowing.wait(60)
                    (far if source is near else near).sendall(data)


@pytest.fixture
def environment(monkeypatch):
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)
    return monkeypatch


@pytest.fixture
def proxy(hub, environment):
    with Proxy(hub.address) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        environment.setenv("https_proxy", server.url)
        yield server
        server.flowing.set()
        server.shutdown()


@pytest.fixture
def large_job(hub):
    """It has succeeded, with a model of 1.4 MB."""
    hub.start_workers(1)
    job_id = hub.submit(small_job(1, count=1, model={"mlp": {"hidden": [10000]}}))
    hub.client.wait(job_id, timeout=60)
    return job_id


def test_a_site_with_only_a_proxy_submits_trains_and_downloads(hub, proxy, tmp_path):
    with regatta.Client(hub.address) as direct, pytest.raises(regatta.CallFailed):
        direct.status("absent")
    assert proxy.asked == []
    hub.start_thread(coordinator=HUB)
    with regatta.Client(HUB) as client:
        job_id = client.submit(job_for(count=1))
        client.wait(job_id, timeout=60)
        assert client.download(job_id, tmp_path / "out").round == 2
    assert proxy.asked and all(asked == ["CONNECT", HUB] for asked in proxy.asked)


def test_a_proxy_that_refuses_is_named(proxy, go_client):
    proxy.refusing = True
    with regatta.Client(HUB, patience=0.2) as client, pytest.raises(regatta.Unreachable) as failed:
        client.status("any")
    for text in (str(failed.value), run(go_client, f"-coordinator={HUB}", "watch", "a").stderr):
        assert "the proxy in https_proxy" in text and "no_proxy" in text and "403" in text


@pytest.mark.parametrize(
    ("address", "variables", "expected"),
    [
        (HUB, {}, "http_proxy"),
        (HUB, {"grpc_proxy": "http://p:1", "https_proxy": "http://p:1"}, "grpc_proxy"),
        (HUB, {"grpc_proxy": ""}, None),
        (HUB, {"no_proxy": "other, .INVALID"}, None),
        (HUB, {"no_proxy": "other,"}, "http_proxy"),
        ("192.0.2.7:1", {"no_proxy": "192.0.2.0/24"}, None),
        *((f"{host}:1", {}, None) for host in ("LocalHost", "127.0.0.9", "[::1]")),
    ],
)
def test_the_variable_that_counts(environment, address, variables, expected):
    for name, value in ({"http_proxy": "http://p:1"} | variables).items():
        environment.setenv(name, value)
    assert proxy_variable(address) == expected


def test_go_replaces_no_file_and_leaves_no_part_of_one(hub, proxy, go_client, large_job):
    folder = hub.fresh_path("go")
    folder.mkdir()
    path = folder / "model.safetensors"
    hub.env["grpc_proxy"], hub.env["no_grpc_proxy"] = proxy.url, ""

    def held_download(name):
        proxy.flowing.clear()
        proxy.holding.clear()
        go = hub.start(name, go_client, f"-coordinator={HUB}", "download", large_job, path)
        until(proxy.holding.is_set, "the transfer")
        assert not path.exists()
        return go

    go = held_download("interrupted")
    go.signal(signal.SIGTERM)
    assert go.wait() == 1
    assert list(folder.iterdir()) == []

    go = held_download("overtaken")
    path.write_text("mine")
    proxy.flowing.set()
    assert go.wait() == 1 and "exists" in go.output()
    assert [file.read_text() for file in folder.iterdir()] == ["mine"]


@pytest.mark.long
def test_a_transfer_outlasts_a_relay_that_holds_up_its_pings(hub, proxy, large_job, tmp_path):
    proxy.flowing.clear()
    threading.Timer(20, proxy.flowing.set).start()
    start = time.monotonic()
    with regatta.Client(HUB) as client:
        client.download(large_job, tmp_path / "out")
    assert time.monotonic() - start > 19
    assert len(proxy.asked) == 2, "one for calls, and one for tensors"


@pytest.mark.parametrize(
    ("given", "used"), [({}, "native"), ({"GRPC_DNS_RESOLVER": "ares"}, "ares")]
)
def test_the_systems_resolver_is_the_default(given, used):
    env = {"PYTHONPATH": str(ROOT / "clients/python/src")} | given
    script = "import os, regatta; print(os.environ['GRPC_DNS_RESOLVER'])"
    assert run(sys.executable, "-c", script, env=env).stdout == f"{used}\n"


def test_retries_back_off():
    backoff = Backoff()
    assert [backoff.next() for _ in range(6)] == [0.1, 0.2, 0.4, 0.8, 1, 1]
    backoff.reset()
    assert backoff.next() == 0.1
