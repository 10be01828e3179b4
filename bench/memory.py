"""The coordinator's peak memory with a 256 MiB model, through two rounds and a download.

Each real worker needs about 1 GiB.
"""

import argparse

from bench.common import fresh_cluster, wait_quietly
from tools.cluster import Json
from tools.processes import status_field

MIB = 1 << 20


def measure(workers: int, masked: bool) -> None:
    job: Json = {
        "model": {"mlp": {"hidden": [8192, 8192]}},
        "data": {"synthetic": {"samples": 80, "shape": [4], "classes": 2}},
        "optimizer": {"sgd": {}},
        "strategy": {"fedavg": {"rounds": 2, "outer_optimizer": {"sgd": {"momentum": 0.9}}}},
        "workers": {"count": workers, "min": workers},
    }
    if masked:
        job["privacy"] = {"secure_aggregation": {}}
    with fresh_cluster() as cluster:
        cluster.start_workers(workers)
        results = wait_quietly(cluster, cluster.submit(job))
        model = (results.folder / "model.safetensors").stat().st_size / MIB
        peak = status_field(cluster.processes["coordinator"].pid, "VmHWM") / 1024
    limit = 3 * model + 200
    print(
        f"{workers:3} workers, model {model:.0f} MiB: peak {peak:.0f} MiB (limit {limit:.0f})",
        flush=True,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workers", type=int, action="append")
    parser.add_argument("--masked", action="store_true", help="with secure aggregation")
    options = parser.parse_args()
    for workers in options.workers or ([3] if options.masked else [2, 16]):
        measure(workers, options.masked)


if __name__ == "__main__":
    main()
