"""torchft's client against our lighthouse. It listens everywhere, so it gets its own host."""

import json
import re
import sys
from pathlib import Path

import pytest

from tools.cluster import Cluster
from tools.processes import BIN, until


def steps_of(replica):
    lines = map(json.loads, re.findall(r'^{"step".*}$', replica.output(), re.M))
    return {line["step"]: line for line in lines}


def next_step(replica, replicas):
    seen = max(steps_of(replica), default=0)

    def found():
        later = (
            n for n, line in steps_of(replica).items() if n > seen and line["replicas"] == replicas
        )
        return next(later, None)

    return until(found, f"a step of {replicas} replicas", 120)


def test_it_trains_and_recovers_from_a_killed_replica(tmp_path, network):
    with Cluster(tmp_path, network) as cluster:
        cluster.on_host = lambda _, command: [*network.prefix("host"), *command]
        cluster.env |= {"TORCHFT_LIGHTHOUSE": "http://127.0.0.1:29510", "GLOO_SOCKET_IFNAME": "lo"}
        flags = ["--min_replicas", "1", "--join_timeout_ms", "3000", "--quorum_tick_ms", "50"]
        flags += ["--heartbeat_timeout_ms", "2000", "--bind", "127.0.0.1:29510"]
        cluster.start("lighthouse", BIN / "lighthouse", *flags).addresses()
        script = Path(__file__).with_name("torchft_replica.py")
        survivor, victim = (cluster.start(f"r{i}", sys.executable, script, str(i)) for i in (0, 1))

        next_step(victim, 2)
        victim.kill()
        alone = next_step(survivor, 1)
        victim.start()
        rejoined = next_step(victim, 2)
        assert min(steps_of(victim)) > alone
        last = max(rejoined + 20, 150)
        until(lambda: last in steps_of(victim) and last in steps_of(survivor), "more steps", 120)
        ours, theirs = steps_of(survivor), steps_of(victim)
        assert all(ours[n]["weights"] == theirs[n]["weights"] for n in range(rejoined, last + 1))
        assert ours[last]["loss"] < ours[min(ours)]["loss"] / 20


@pytest.mark.parametrize(
    ("flag", "error"),
    [("--bind=[::]:29510", "add --insecure"), ("--quorum_tick_ms=0", "must be from 1")],
)
def test_a_bad_flag_stops_the_lighthouse(cluster, flag, error):
    lighthouse = cluster.start("lighthouse", BIN / "lighthouse", flag)
    assert lighthouse.wait() == 2
    assert error in lighthouse.output()
