"""Committed samples per second while one of four workers is killed and restarted every 15 s.

The workers run at duty cycle 0.4 and take turns to be killed. Each job is run undisturbed too.
"""

import argparse
import itertools
import subprocess

from bench.common import DATA_DIR, committed_per_second, fresh_cluster, mesh_job, mnist_job
from tools.cluster import Cluster, Json
from tools.processes import BIN

PERIOD = 15
# Each takes a minute or more on a core that trains the cnn at 4,000 samples/s.
JOBS = {
    "cnn-strided": mnist_job("cnn", "strided", rounds=8),
    "cnn-balanced": mnist_job("cnn", "balanced", rounds=8),
    "mlp-strided": mnist_job("mlp", "strided", rounds=140),
    "cnn-ddp": mesh_job("cnn", {"ddp": {"epochs": 6}}),
    "cnn-diloco": mesh_job("cnn", {"diloco": {"rounds": 36, "sync_every": 20}}),
    "mlp-ddp": mesh_job("mlp", {"ddp": {"epochs": 45}}),
    "mlp-diloco": mesh_job("mlp", {"diloco": {"rounds": 200, "sync_every": 50}}),
}


def measure(cluster: Cluster, job: Json, disturbed: bool) -> tuple[float, int]:
    """Gives the rate, and the number of kills."""
    job_id = cluster.submit(job)
    waiter = cluster.start("wait", BIN / "coordinator", "wait", job_id)
    kills = 0
    # Starting half a period in gives the run its fair number of kills.
    for pause in itertools.chain([PERIOD / 2], itertools.repeat(PERIOD, 200)):
        try:
            waiter.wait(pause)
            break
        except subprocess.TimeoutExpired:
            if disturbed:
                cluster.processes[f"w{kills % 4}"].restart()
                kills += 1
    results = cluster.finish(job_id)
    if "fedavg" in job["strategy"]:
        results.check_ledger(60000)
    else:
        results.check_stream()
    return committed_per_second(results), kills


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--job", choices=list(JOBS), action="append")
    with fresh_cluster() as cluster:
        cluster.start_workers(4, "--duty-cycle=0.4", data=DATA_DIR)
        for name in parser.parse_args().job or JOBS:
            calm, _ = measure(cluster, JOBS[name], disturbed=False)
            rough, kills = measure(cluster, JOBS[name], disturbed=True)
            print(
                f"{name:13} undisturbed {calm:6.0f} samples/s, with {kills} kills {rough:6.0f}:",
                f"{rough / calm:.1%} (target 90%)",
                flush=True,
            )


if __name__ == "__main__":
    main()
