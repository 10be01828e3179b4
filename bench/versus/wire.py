"""Streams, quorums, and a slow link."""

from functools import partial

from bench.common import committed_per_second, wait_quietly
from bench.versus.contest import LOAD, OURS, Contest, Costs, load, scratch
from bench.versus.slow_link import slow_link
from tools.processes import free_port, status_field

SYNC_EVERY = 150


def quorum_step(server: str, protocol: str, replicas: int, *options: str) -> Costs:
    """The load shares the cores with the server, so heartbeats get a long timeout."""
    address = f"127.0.0.1:{free_port()}"
    flags = [f"--bind={address}", f"--min_replicas={replicas}", "--heartbeat_timeout_ms=60000"]
    with scratch() as cluster:
        cluster.env["RUST_LOG"] = "warn"
        if server == "ours":
            process = cluster.start_server("lighthouse", *flags)
        else:
            process = cluster.start("torchft", "torchft_lighthouse", *flags)
        seconds = load(protocol, address, replicas, 10, *options)
        peak = status_field(process.pid, "VmHWM") / 1024
        process.kill()
        return {"s": seconds, "MiB": peak}


def diloco(slow: bool) -> Costs:
    job = {
        "model": {"cnn": {}},
        "data": {"builtin": "fashion_mnist"},
        "strategy": {"diloco": {"rounds": 3, "sync_every": SYNC_EVERY, "transport": "hub"}},
        "compression": "int8",
        "workers": {"count": 2, "min": 2},
        "evaluation": {"every_rounds": 0, "max_batches": 1},
    }
    with scratch() as cluster, slow_link(cluster.address) as far:
        cluster.start_coordinator()
        cluster.start_workers(
            2, "--device=cpu", f"--coordinator={far if slow else cluster.address}"
        )
        return {"ms": 128_000 / committed_per_second(wait_quietly(cluster, cluster.submit(job)))}


def our_stream() -> Costs:
    address = f"127.0.0.1:{free_port()}"
    with scratch() as cluster:
        cluster.start("source", LOAD, "source", address)
        return {"s": load("stream", address)}


def stream() -> Contest:
    sides = {OURS: our_stream, "plain TCP": lambda: {"s": load("tcp")}}
    return Contest("1 GiB in one stream", sides, [("plain TCP", "s", 0.7, OURS)])


def quorum() -> Contest:
    peer, theirs = "torchft's lighthouse", "on its protocol"
    sides = {OURS: ("ours", "mesh"), theirs: ("ours", "torchft"), peer: ("theirs", "torchft")}
    return Contest(
        "a quorum of 1,000",
        {name: partial(quorum_step, *how, 1000) for name, how in sides.items()},
        [(peer, "s", 3, OURS), (peer, "s", 1, theirs)],
    )


def far_diloco() -> Contest:
    return Contest(
        f"diloco batch at 100 Mbit/s and 50 ms, sync_every {SYNC_EVERY}",
        {OURS: partial(diloco, True), "loopback": partial(diloco, False)},
        [("loopback", "ms", 0.9, OURS)],
    )
