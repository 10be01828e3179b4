"""The units of deploy/systemd. systemd checks them, and the tests start them in its place."""

import functools
import os
import re
import shlex
import shutil
import socket
from collections import defaultdict

import pytest

from tests.cluster.jobs import mesh_job, small_job
from tests.deploy.sandbox import DEPLOY, documented, get, run, sandboxed, share, stop
from tools.processes import BUILD

UNITS = DEPLOY / "systemd"
NAMES = ["regatta-coordinator", "regatta-lighthouse", "regatta-worker@"]
HOST = "node"

pytestmark = pytest.mark.skipif(
    shutil.which("systemd-analyze") is None, reason="systemd-analyze is not installed"
)


def verify(folder, name, text):
    """systemd's complaints. It only warns of unknown settings, and then exits with 0."""
    (folder / f"{name}.service").write_text(text.replace("/opt/regatta/bin", f"{BUILD}/bin"))
    unit = folder / f"{name.replace('@', '@3')}.service"
    script = 'systemd-analyze verify --man=no "$0" 2>&1 || echo failed'
    return run("sh", "-c", script, unit)


@pytest.mark.parametrize("name", NAMES)
def test_systemd_finds_no_fault(name, tmp_path):
    text = (UNITS / f"{name}.service").read_text()
    assert verify(tmp_path, name, text) == ""
    assert "ProtectHouse" in verify(tmp_path, name, text.replace("ProtectHome", "ProtectHouse"))


@pytest.mark.parametrize("name", NAMES)
def test_systemd_rates_the_exposure_below_two_of_ten(name, tmp_path):
    unit = shutil.copy(UNITS / f"{name}.service", tmp_path / "unit@0.service")
    report = run("systemd-analyze", "security", "--offline=true", unit)
    assert float(re.search(r"Overall exposure level for \S+: (\S+)", report)[1]) < 2


@pytest.mark.parametrize("name", NAMES)
def test_a_program_can_learn_which_user_calls_it(name):
    text = (UNITS / f"{name}.service").read_text()
    assert "AF_NETLINK" in re.search(r"^RestrictAddressFamilies=(.*)", text, re.M)[1].split()
    assert "ProcSubset=" not in text


def test_every_worker_makes_the_same_device_files(tmp_path):
    """With -u, any minor but 0 would replace /dev/nvidia-uvm for the whole machine."""
    spy = tmp_path / "nvidia-modprobe"
    spy.write_text('#!/bin/sh\necho "$@"\n')
    spy.chmod(0o755)
    for bus, minor in (("0000:17:00.0", 3), ("0000:65:00.0", 1)):
        (tmp_path / bus).mkdir()
        (tmp_path / bus / "information").write_text(f"IRQ: \t 7\nDevice Minor: \t {minor}\n")
    unit = (UNITS / "regatta-worker@.service").read_text()
    unit = (
        unit.replace("%i", "1")
        .replace("$$", "$")
        .replace("/proc/driver/nvidia/gpus", str(tmp_path))
    )
    commands = map(shlex.split, re.findall(r"^ExecStartPre=-\+(.*)", unit, re.M))
    calls = "".join(run("env", f"PATH={tmp_path}:/usr/bin:/bin", *command) for command in commands)
    assert calls.splitlines() == ["-u -c 0", "-c 255", "-c 3", "-c 1"]


@functools.cache
def system_calls(name):
    if not name.startswith("@"):
        return {name}
    lines = run("systemd-analyze", "syscall-filter", name).splitlines()[1:]
    members = [line.strip() for line in lines if line.strip() and "#" not in line]
    return set().union(*map(system_calls, members))


class Machine:
    """Does with a unit what systemd would, as far as the programs can tell."""

    def __init__(self, sandbox):
        self.sandbox = sandbox
        self.etc = sandbox.folder()
        self.kept = {}
        accounts = sandbox.folder()
        (accounts / "etc").mkdir()
        run("systemd-sysusers", f"--root={accounts}", UNITS / "regatta.sysusers")
        rows = [line.split(":") for line in (accounts / "etc/passwd").read_text().splitlines()]
        self.users = {row[0]: (int(row[2]), int(row[3])) for row in rows}

    def install(self, source, name, user):
        target = self.etc / name
        target.mkdir(0o750, exist_ok=True)
        os.chown(target, 0, self.users[user][1])
        share(source, target, self.users[user][1])

    def configure(self, name, *enabled):
        """Installs an example file, with the lines that set these variables uncommented."""
        text = (UNITS / name).read_text()
        for variable in enabled:
            assert f"#{variable}=" in text
            text = text.replace(f"#{variable}=", f"{variable}=")
        (self.etc / name).write_text(text)

    def command(self, name):
        template, _, instance = re.fullmatch(r"([^@]+(@)?)(.*)", name).groups()
        specifiers = {"i": instance, "l": HOST, "S": "/var/lib", "C": "/var/cache"}
        text = (UNITS / f"{template}.service").read_text()
        text = re.sub("%(.)", lambda found: specifiers[found[1]], text)
        unit = defaultdict(list)
        for key, value in re.findall(r"^(\w+)=(.*)", text, re.M):
            unit[key].append(value)
        assert unit["Type"] == ["notify"]
        user = self.users[unit["User"][0]]

        env = {"PATH": "/usr/bin:/bin", "NOTIFY_SOCKET": "/run/systemd/notify"}
        env |= dict(pair.split("=", 1) for line in unit["Environment"] for pair in line.split())
        for path in unit["EnvironmentFile"]:
            file = self.etc / path.lstrip("-").removeprefix("/etc/regatta/")
            if file.exists() or not path.startswith("-"):
                env |= dict(re.findall(r"^(\w+)=(.*)", file.read_text(), re.M))

        notices = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
        notices.settimeout(30)
        runtime = self.sandbox.folder()
        # An address has at most 107 bytes, which a test's folder may exceed.
        opened = os.open(runtime, os.O_PATH)
        notices.bind(f"/proc/self/fd/{opened}/notify")
        os.close(opened)
        (runtime / "notify").chmod(0o777)

        mounts = {
            "/etc/regatta": (self.etc, False),
            "/run/systemd": (runtime, False),
            "/srv/regatta": (self.sandbox.folder(), False),
            "/tmp": (self.sandbox.folder(mode=0o1777), True),
        }
        for key, base in (("StateDirectory", "/var/lib"), ("CacheDirectory", "/var/cache")):
            for path in (f"{base}/{folder}" for folder in unit[key]):
                mounts[path] = (self.kept.setdefault(path, self.sandbox.folder(user, 0o700)), True)

        allowed, denied = unit["SystemCallFilter"]
        calls = system_calls(allowed) - system_calls(denied.removeprefix("~"))
        words = [word.replace("$$", "$") for word in shlex.split(unit["ExecStart"][0])]
        return self.sandbox.confine(words, env, user, mounts, calls), notices

    def start(self, name):
        command, notices = self.command(name)
        process = self.sandbox.cluster.start(name, *command)
        try:
            assert b"READY=1" in notices.recv(1000).split()
        except TimeoutError:
            pytest.fail(f"{name} never said that it was ready:\n{process.output()}")
        return process, notices

    def stop(self, process, notices):
        stop(process)
        with notices:
            assert b"STOPPING=1" in notices.recv(1000).split()


@pytest.fixture
def machine(tmp_path):
    """With the manual's credentials in tmp_path/credentials, and installed."""
    with sandboxed(tmp_path) as sandbox:
        fresh = Machine(sandbox)
        credentials = tmp_path / "credentials"
        options = documented("coordinator credentials credentials --host hub")[3:]
        sandbox.cluster.cli("credentials", credentials, *options)
        sandbox.address("hub.example.org")
        sandbox.use(credentials / "admins/admin")
        fresh.install(credentials / "server", "server", "regatta")
        fresh.install(credentials / f"workers/{HOST}-any", "worker", "regatta-worker")
        yield fresh


def test_the_units_train_and_take_new_tokens_without_a_restart(machine, tmp_path):
    cluster = machine.sandbox.cluster
    machine.configure("coordinator.env", "REGATTA_LIGHTHOUSE", "REGATTA_MUTUAL_TLS")
    machine.configure("lighthouse.env", "REGATTA_HEARTBEAT_TIMEOUT", "REGATTA_MUTUAL_TLS")
    machine.configure(
        "worker.env",
        *("REGATTA_DEVICE", "REGATTA_LABEL", "REGATTA_OPEN_MESH", "REGATTA_LOG_FORMAT"),
        *("HTTP_HOST", "REGATTA_PUBLIC_METRICS"),
        *("REGATTA_MIN_ROWS", "REGATTA_LEND_HUB_LOGIN", "HF_TOKEN_PATH"),
    )
    for number in (0, 10):
        (machine.etc / f"worker-{number}.env").write_text("REGATTA_THREADS=1\n")
    # Workers are ready before there is a coordinator.
    names = ["regatta-worker@0", "regatta-worker@10", "regatta-lighthouse", "regatta-coordinator"]
    services = [machine.start(name) for name in names]
    outside = machine.sandbox.address()
    assert f'worker="{HOST}-0"' in get(f"http://{outside}:29531/metrics")[1]
    assert f'worker="{HOST}-10"' in get(f"http://{outside}:29541/metrics")[1]

    workers = {"count": 2, "labels": {"site": "a"}}
    assert cluster.train(small_job(workers=workers)).summary["round"] == 3

    credentials = tmp_path / "credentials"
    cluster.cli("credentials", credentials, "--revoke", f"{HOST}-*")
    cluster.cli("credentials", credentials, "--worker", f"{HOST}-*", "--user", "second")
    machine.sandbox.use(credentials / "users/second")
    cluster.cli("list", code=1)
    machine.install(credentials / "server", "server", "regatta")
    machine.install(credentials / f"workers/{HOST}-any", "worker", "regatta-worker")
    machine.sandbox.wait(lambda: cluster.cli("list", code=None).returncode == 0, "the new token")
    assert cluster.train(mesh_job("diloco", 2, count=2)).summary["round"] == 2
    assert "needs an admin's" in cluster.cli("drain", f"{HOST}-10", code=1).stderr
    machine.sandbox.use(credentials / "admins/admin")
    cluster.cli("drain", f"{HOST}-10")
    drained, notices = services.pop(1)
    with notices:
        assert drained.wait(30) == 0

    for service in services:
        machine.stop(*service)
    coordinator = machine.start("regatta-coordinator")
    assert cluster.cli("list").stdout.count("succeeded") == 2
    machine.stop(*coordinator)


def test_a_coordinator_needs_no_settings_and_a_worker_keeps_to_loopback(machine):
    machine.configure("worker.env", "REGATTA_DEVICE")
    services = [machine.start("regatta-worker@0"), machine.start("regatta-coordinator")]
    machine.sandbox.wait(lambda: get("http://127.0.0.1:29531/readyz")[0] == 200, "the worker")
    assert get(f"http://{machine.sandbox.address()}:29531/readyz")[0] == 0
    for service in services:
        machine.stop(*service)


def test_a_worker_without_its_gpu_fails_instead_of_training_on_the_cpu(machine):
    machine.configure("worker.env")
    command, notices = machine.command("regatta-worker@99")
    with notices:
        assert "--device" in run(*command, code=2)


@pytest.mark.parametrize("name", ["regatta-coordinator", "regatta-lighthouse"])
def test_a_server_without_its_tokens_does_not_start(machine, name):
    (machine.etc / "server/tokens").unlink()
    command, notices = machine.command(name)
    with notices:
        assert "token" in run(*command, code=2)
