"""Test hosts in network namespaces of our own, joined by a bridge in another one."""

import json
import os
import shutil
import subprocess
from typing import Self


def ip(*arguments: str) -> None:
    subprocess.run(["ip", *arguments], check=True, capture_output=True, timeout=30)


def why_unavailable() -> str | None:
    if shutil.which("ip") is None:
        return "network namespaces need iproute2"
    try:
        with Network() as network:
            network.address("probe")
    except subprocess.CalledProcessError as error:
        return f"network namespaces need root: {error.stderr.decode().strip()}"
    return None


class Network:
    """Nothing in it can reach, or be reached from, this machine's own network."""

    def __init__(self) -> None:
        self.switch = f"regatta-{os.getpid()}-{os.urandom(3).hex()}"
        self.hosts: dict[str, int] = {}

    def __enter__(self) -> Self:
        ip("netns", "add", self.switch)
        return self

    def __exit__(self, *_: object) -> None:
        for namespace in [*map(self.namespace, self.hosts), self.switch]:
            ip("netns", "delete", namespace)

    def namespace(self, host: str) -> str:
        return f"{self.switch}-{host}"

    def address(self, host: str) -> str:
        """The host's address. The first call for a host creates it."""
        if host not in self.hosts:
            self._add(host)
        return f"10.77.0.{self.hosts[host]}"

    def prefix(self, host: str) -> list[str]:
        """The prefix that runs a command on the host, under the same process id."""
        self.address(host)
        return ["ip", "netns", "exec", self.namespace(host)]

    def _add(self, host: str) -> None:
        if not self.hosts:
            ip("-n", self.switch, "link", "add", "br0", "up", "type", "bridge")
        own = self.namespace(host)
        ip("netns", "add", own)
        number = self.hosts[host] = len(self.hosts) + 1
        ip(
            "-n",
            self.switch,
            "link",
            "add",
            f"p{number}",
            "type",
            "veth",
            "peer",
            "eth0",
            "netns",
            own,
        )
        ip("-n", self.switch, "link", "set", f"p{number}", "master", "br0", "up")
        ip("-n", own, "address", "add", f"10.77.0.{number}/24", "dev", "eth0")
        ip("-n", own, "link", "set", "eth0", "up")
        ip("-n", own, "link", "set", "lo", "up")

    def bytes_sent(self, host: str) -> int:
        """The bytes that the host has sent, including packet headers."""
        command = [*self.prefix(host), "ip", "-json", "-stats", "link", "show", "eth0"]
        [link] = json.loads(subprocess.check_output(command, timeout=30))
        return int(link["stats64"]["tx"]["bytes"])

    def cut(self, host: str, other: str | None = None) -> None:
        """Silently drops all the host's traffic, or only that with `other`."""
        if other is None:
            ip("-n", self.switch, "link", "set", f"p{self.hosts[host]}", "nomaster")
        else:
            ip("-n", self.namespace(other), "route", "add", "blackhole", self.address(host))

    def mend(self, host: str, other: str | None = None) -> None:
        if other is None:
            ip("-n", self.switch, "link", "set", f"p{self.hosts[host]}", "master", "br0")
        else:
            ip("-n", self.namespace(other), "route", "delete", "blackhole", self.address(host))
