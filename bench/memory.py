"""The coordinator's peak memory with a 256 MiB model, through two rounds and a download.

Each real worker needs about 1 GiB.
"""

import argparse

from bench.common import fresh_cluster, wait_quietly
from tools.processes import status_field

MIB = 1 << 20


def measure(workers: int) -> None:
    job = {
        "model": {"mlp": {"hidden": [8192, 8192]}},
        "data": {"synthetic": {"samples": 80, "shape": [4], "classes": 2}},
        "optimizer": {"sgd": {}},
        "strategy": {"fedavg": {"rounds": 2, "outer_optimizer": {"sgd": {"momentum": 0.9}}}},
        "workers": {"count": workers, "min": workers},
    }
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
    for workers in parser.parse_args().workers or [2, 16]:
        measure(workers)


if __name__ == "__main__":
    main()
