"""Runs the real programs with the paths, names, ports and users that a deployment gives them.

The test moves to a network namespace that has only a loopback interface, where every port is free.
Each program gets a root folder with the system's libraries, the build as /opt/regatta, and
otherwise only what its deployment mounts.
"""

import functools
import itertools
import json
import os
import re
import shlex
import shutil
import ssl
import subprocess
import sys
import urllib.error
import urllib.request
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

import pytest

from tools.cluster import Cluster
from tools.network import ip, why_unavailable
from tools.processes import BIN, BUILD, ROOT, Process, until

DEPLOY = ROOT / "deploy"


def tool(name):
    """Skips the test if it is not installed."""
    folder = ROOT / ".env-deploy/bin"
    if not (folder / name).exists():
        pytest.skip(f"{name} is not in .env-deploy: see environment-deploy.yml")
    return folder / name


def run(*command, code=0, **options):
    """Gives what it printed, to stderr if it is meant to fail."""
    done = subprocess.run(
        command, capture_output=True, text=True, timeout=120, check=False, **options
    )
    assert done.returncode == code, done.stdout + done.stderr
    return done.stderr if code else done.stdout


def get(url, context=None, token=None):
    """The status and the body. The status is 0 if nothing listens."""
    direct = urllib.request.build_opener(
        urllib.request.ProxyHandler({}), urllib.request.HTTPSHandler(context=context)
    )
    headers = {"Authorization": f"Bearer {token}"} if token else {}
    try:
        with direct.open(urllib.request.Request(url, headers=headers), timeout=10) as page:
            return page.status, page.read().decode()
    except urllib.error.HTTPError as error:
        return error.code, error.read().decode()
    except urllib.error.URLError as error:
        if isinstance(error.reason, ConnectionError):
            return 0, ""
        raise


def trusting(ca):
    return ssl.create_default_context(cafile=ca)


def documented(start):
    """The words of the one command in docs/deployment.md that starts so."""
    text = (ROOT / "docs/deployment.md").read_text().replace("\\\n", " ")
    [line] = [line for line in text.splitlines() if line.startswith(start)]
    return shlex.split(line, comments=True)


@dataclass
class Image:
    """What a target of the Dockerfile sets."""

    env: dict = field(default_factory=dict)
    user: tuple = (0, 0)
    command: list = field(default_factory=list)
    folders: list = field(default_factory=list)

    @staticmethod
    def named(name):
        """For regatta-TARGET:TAG."""
        return Image.stage(re.fullmatch(r"regatta-(.+):.+", name)[1])

    @staticmethod
    def stage(name):
        text = (DEPLOY / "containers/Dockerfile").read_text().replace("\\\n", " ")
        parent, body = re.search(
            rf"^FROM (\S+) AS {name}\n((?:(?!FROM ).*\n)*)", text, re.M
        ).groups()
        image = Image() if ":" in parent else Image.stage(parent)
        for instruction, rest in re.findall(r"^([A-Z]+) (.*)", body, re.M):
            if instruction == "ENV":
                image.env |= dict(pair.split("=", 1) for pair in shlex.split(rest))
            elif instruction == "USER":
                image.user = tuple(map(int, rest.split(":")))
            elif instruction == "CMD":
                image.command = json.loads(rest)
            elif made := re.search(r"install -d -o (\d+) -g (\d+) (.*)", rest):
                image.folders += [(path, (int(made[1]), int(made[2]))) for path in made[3].split()]
        return image


@functools.cache
def libraries():
    trainer = BUILD / "libexec/trainer"
    listing = run("ldd", *(BIN / name for name in ("coordinator", "worker")), trainer)
    return [Path(os.path.normpath(path)) for path in re.findall(r"=> (/\S+)", listing)]


class Sandbox:
    def __init__(self, cluster):
        self.cluster = cluster
        self.numbers = itertools.count(1)
        self.hosts = cluster.folder / "hosts"
        self.hosts.write_text("127.0.0.1 localhost\n")
        self.hosts.chmod(0o644)
        folders = {"/usr", "/bin", "/lib", "/lib64", "/sys"}
        folders |= {str(library.parent) for library in libraries()}
        self.system = {folder: (folder, False) for folder in folders} | {
            "/dev": ("/dev", True),
            "/dev/shm": (self.folder(mode=0o1777), True),
            "/proc": ("/proc", True),
            "/etc/hosts": (self.hosts, False),
            "/opt/regatta": (BUILD, False),
        }

    def folder(self, owner=(0, 0), mode=0o755):
        path = self.cluster.fresh_path("folder")
        path.mkdir()
        os.chown(path, *owner)
        path.chmod(mode)
        return path

    def address(self, *names):
        """A new one on the loopback interface, which the programs take for a network's."""
        address = f"10.77.0.{next(self.numbers)}"
        ip("address", "add", f"{address}/32", "dev", "lo")
        with self.hosts.open("a") as hosts:
            hosts.writelines(f"{address} {name}\n" for name in names)
        return address

    def confine(self, command, env, user, mounts, calls=()):
        """A command that runs `command`. `mounts` maps paths to (source, writable)."""
        plan = {
            "root": self.folder(),
            "command": command,
            "env": env,
            "uid": user[0],
            "gid": user[1],
            "mounts": self.system | mounts,
            "calls": sorted(calls),
        }
        path = self.cluster.fresh_path("plan.json")
        path.write_text(json.dumps(plan, default=str))
        return [sys.executable, "-I", Path(__file__).with_name("enter.py"), path]

    def start(self, name, *arguments, **options):
        return self.cluster.start(name, *self.confine(*arguments, **options))

    def use(self, credentials):
        """Client commands show these from now on."""
        self.cluster.env["REGATTA_CREDENTIALS"] = str(credentials)

    def wait(self, condition, what):
        """Fails at once, with its log, if a process ends meanwhile."""
        running = [process for process in self.cluster.processes.values() if process.running]

        def check():
            for process in running:
                assert process.running, process.output()
            return condition()

        return until(check, what)


@contextmanager
def sandboxed(folder):
    """Its cluster's client commands go to the customary port."""
    if reason := why_unavailable():
        pytest.skip(reason)
    if any(re.match("lib[at]san", library.name) for library in libraries()):
        pytest.skip("the sanitizers need files and system calls that a deployment does not have")
    with open("/proc/thread-self/ns/net") as outside:
        os.unshare(os.CLONE_NEWNET)
        try:
            ip("link", "set", "lo", "up")
            with Cluster(folder) as cluster:
                cluster.env["REGATTA_COORDINATOR"] = "localhost:29520"
                yield Sandbox(cluster)
        finally:
            os.setns(outside, os.CLONE_NEWNET)


def share(source, target, group):
    """Copies credentials so that root owns them and `group` reads them, each file in one step."""
    for file in source.iterdir():
        copy = Path(shutil.copy(file, target / ".new"))
        os.chown(copy, 0, group)
        copy.chmod(0o440)
        copy.replace(target / file.name)


def stop(process: Process):
    process.popen.terminate()
    assert process.wait(30) == 0, process.output()
