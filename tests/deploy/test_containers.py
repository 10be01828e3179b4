"""deploy/containers. No image is built: Compose reads its file, and tests start its services."""

import json
import re
import shutil
from pathlib import Path

import pytest

from tests.cluster.jobs import mesh_job, small_job
from tests.deploy.sandbox import DEPLOY, Image, documented, get, run, sandboxed, stop, tool
from tools.processes import BIN, ROOT

COMPOSE = DEPLOY / "containers/compose.yaml"


def read_compose(folder, code=0, **variables):
    env = {"HOME": str(folder), "DOCKER_HOST": f"unix://{folder}/no-engine"} | variables
    command = [tool("docker-compose"), "-f", COMPOSE, "--profile=*", "config", "--format=json"]
    return run(*command, env=env, code=code)


@pytest.fixture
def services(tmp_path):
    text = read_compose(tmp_path, GRAFANA_PASSWORD="chosen", WORKER_THREADS="1")
    return json.loads(text)["services"]


def is_ours(service):
    return service["image"].startswith("regatta-")


def user_of(service):
    if "user" in service:
        return tuple(map(int, service["user"].split(":")))
    return Image.named(service["image"]).user


def test_every_image_is_built_once_from_its_target_and_has_our_version(services):
    version = run(BIN / "coordinator", "--version").split()[1]
    built = [service for service in services.values() if "build" in service]
    for service in built:
        build = service["build"]
        assert service["image"] == f"regatta-{build['target']}:{version}"
        assert Path(build["context"]) == ROOT
        assert f" AS {build['target']}\n" in (ROOT / build["dockerfile"]).read_text()
    used = {service["image"] for service in services.values() if is_ours(service)}
    assert sorted(service["image"] for service in built) == sorted(used)
    assert len(used) == 3


def test_nothing_runs_as_root_or_is_open_to_other_machines(services):
    for service in services.values():
        assert user_of(service)[0] != 0
        assert service["read_only"]
        assert all(port["host_ip"] == "127.0.0.1" for port in service.get("ports", []))


def test_only_workers_open_a_mesh_and_they_keep_their_rows_and_login(services):
    for name, service in services.items():
        env = service.get("environment", {})
        assert ("REGATTA_OPEN_MESH" in env) == name.startswith("worker")
        if name.startswith("worker"):
            assert (env["REGATTA_MIN_ROWS"], env["REGATTA_LEND_HUB_LOGIN"]) == ("10", "false")


def test_only_the_setup_service_sees_the_authority(services):
    whole = [
        name
        for name, service in services.items()
        for mount in service["volumes"]
        if mount["source"] == "credentials" and not mount.get("volume", {}).get("subpath")
    ]
    assert whole == ["credentials"]


def test_the_files_that_are_mounted_exist(services):
    mounts = [mount for service in services.values() for mount in service["volumes"]]
    files = [Path(mount["source"]) for mount in mounts if mount["type"] == "bind"]
    assert len(files) == 4
    assert [file for file in files if not file.exists()] == []


def test_grafana_has_no_default_password(tmp_path):
    assert "GRAFANA_PASSWORD" in read_compose(tmp_path, code=1)


def test_data_dir_is_what_the_workers_read(tmp_path):
    text = read_compose(tmp_path, GRAFANA_PASSWORD="chosen", DATA_DIR=str(tmp_path))
    worker = json.loads(text)["services"]["worker-1"]
    folder = Image.named(worker["image"]).env["REGATTA_DATA_DIR"]
    [data] = [mount for mount in worker["volumes"] if mount["target"] == folder]
    assert (data["type"], data["source"], data["read_only"]) == ("bind", str(tmp_path), True)


def test_the_build_context_has_every_source():
    if not (ROOT / ".git").exists():
        pytest.skip("this is not a git checkout")
    # Docker's patterns start at the root, which in git's takes a slash.
    patterns = re.findall(r"^[^#\n].*", (ROOT / ".dockerignore").read_text(), re.M)
    excluded = [f"--exclude=/{pattern}" for pattern in patterns]
    assert run("git", "-C", ROOT, "ls-files", "--cached", "--ignored", *excluded) == ""


class Engine:
    """Does with a service what Docker would, as far as the programs can tell."""

    def __init__(self, sandbox):
        self.sandbox = sandbox
        self.volumes = {}

    def command(self, service, arguments=None, **variables):
        image = Image.named(service["image"]) if is_ours(service) else Image({"PATH": "/usr/bin"})
        user = user_of(service)
        mounts = {path: (self.sandbox.folder(mode=0o1777), True) for path in service["tmpfs"]}
        for mount in service["volumes"]:
            source = Path(mount["source"])
            if mount["type"] == "volume":
                owner = dict(image.folders).get(mount["target"], (0, 0)) if image.folders else user
                volume = self.volumes.setdefault(mount["source"], self.sandbox.folder(owner))
                source = volume / mount.get("volume", {}).get("subpath", "")
            mounts[mount["target"]] = (source, not mount.get("read_only"))
        words = (service["entrypoint"] or []) + (arguments or service["command"] or image.command)
        env = image.env | service.get("environment", {}) | variables
        return self.sandbox.confine(words, env, user, mounts)


@pytest.fixture
def engine(services, tmp_path):
    """With the manual's credentials made, and the servers started."""
    with sandboxed(tmp_path) as sandbox:
        fresh = Engine(sandbox)
        options = documented("docker compose run --rm credentials --host")[5:]
        run(*fresh.command(services["credentials"], options))
        sandbox.use(fresh.volumes["credentials"] / "admins/admin")
        for name in ("lighthouse", "coordinator"):
            sandbox.address(name)
            sandbox.cluster.start(name, *fresh.command(services[name])).addresses()
        yield fresh


def test_the_services_train_on_a_hub_and_in_a_mesh(engine, services):
    cluster = engine.sandbox.cluster
    workers = [
        cluster.start("worker-0", *engine.command(services["worker-0"])),
        # Unlike containers, the two share their ports.
        cluster.start("worker-1", *engine.command(services["worker-1"], REGATTA_HTTP="0.0.0.0:0")),
    ]
    address = engine.sandbox.address()
    engine.sandbox.wait(lambda: get(f"http://{address}:29531/readyz")[0] == 200, "the worker")
    assert 'worker="worker-0"' in get(f"http://{address}:29531/metrics")[1]

    assert cluster.train(small_job()).summary["round"] == 3
    assert cluster.train(mesh_job("diloco", 2, count=2)).summary["round"] == 2
    assert set(cluster.workers()) == {"worker-0", "worker-1"}
    assert (engine.volumes["coordinator-state"] / "coordinator/regatta.db").exists()
    for worker in workers:
        stop(worker)


def test_the_gpu_worker_insists_on_its_gpu_and_otherwise_joins(engine, services):
    service = services["worker-gpu0"]
    assert "--device" in run(*engine.command(service, CUDA_VISIBLE_DEVICES=""), code=2)
    engine.sandbox.cluster.start("gpu", *engine.command(service, REGATTA_DEVICE="cpu"))
    engine.sandbox.wait(lambda: "worker-gpu0" in engine.sandbox.cluster.workers(), "the worker")


@pytest.mark.skipif(not shutil.which("prometheus", path="/usr/bin"), reason="needs Prometheus")
def test_prometheus_scrapes_the_servers_with_what_is_mounted(engine, services, tmp_path):
    service = services["prometheus"] | {"entrypoint": ["prometheus"]}
    [config] = [it for it in service["volumes"] if it["target"].endswith("/prometheus.yml")]
    sooner = tmp_path / "prometheus.yml"
    sooner.write_text(re.sub(r"interval: \w+", "interval: 2s", Path(config["source"]).read_text()))
    config["source"] = sooner
    engine.sandbox.cluster.start("prometheus", *engine.command(service))
    port = services["grafana"]["environment"]["PROMETHEUS_URL"].removeprefix("http://prometheus:")

    def scraped():
        status, body = get(f"http://127.0.0.1:{port}/api/v1/targets")
        targets = json.loads(body)["data"]["activeTargets"] if status == 200 else []
        health = {target["labels"]["instance"]: target["health"] for target in targets}
        return health and "unknown" not in health.values() and health

    health = engine.sandbox.wait(scraped, "a scrape of each server")
    assert health == {"coordinator:29521": "up", "lighthouse:29511": "up"}
