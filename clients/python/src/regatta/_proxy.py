"""Which connections go through a proxy. gRPC reads the variables, and makes the connection."""

import ipaddress
import os


def host_of(address: str) -> str:
    return address.rpartition(":")[0].strip("[]")


def is_loopback(address: str) -> bool:
    host = host_of(address)
    return host.lower() == "localhost" or _lies_in(host, "127.0.0.0/8") or _lies_in(host, "::1")


def proxy_variable(address: str) -> str | None:
    """The environment variable that names the proxy through which gRPC reaches HOST:PORT, if it
    uses any."""
    host = host_of(address).lower()
    listed = os.environ.get("no_grpc_proxy", os.environ.get("no_proxy", ""))  # noqa: SIM112
    entries = filter(None, map(str.strip, listed.lower().split(",")))
    if is_loopback(address) or any(host.endswith(e) or _lies_in(host, e) for e in entries):
        return None
    for name in ("grpc_proxy", "https_proxy", "http_proxy"):
        if name in os.environ:
            return name if os.environ[name] else None
    return None


def _lies_in(host: str, network: str) -> bool:
    try:
        return ipaddress.ip_address(host) in ipaddress.ip_network(network, strict=False)
    except ValueError:
        return False
