"""Workers on a GPU whose driver and tuned path have the faults that a test asks for."""

import os

from tools.processes import BIN, BUILD

# Whether the tests run on a real GPU. Otherwise a stand-in driver shows a T4, which the CPU plays.
REAL = os.environ.get("REGATTA_DEVICE") == "cuda"
DEVICE = "cuda" if REAL else "cpu"
# What the ranks of a mesh can sum their gradients with. On one GPU they take NCCL only if their
# NCCL_HOSTIDs differ.
COLLECTIVES = ["gloo", "nccl"] if REAL else ["gloo"]
STAND_IN = BUILD / "tests/fake_gpu/bin/worker"


def stand_in(cluster, **settings):
    """The start of a command that runs `worker`. `settings` are the fakes' variables."""
    drivers = cluster.folder / "drivers"
    if not drivers.exists():
        drivers.mkdir()
        for name in ("libcuda.so.1", "libnvidia-ml.so.1"):
            (drivers / name).symlink_to(BUILD / "tests/libfake_cuda_driver.so")
    variables = [f"{name}={value}" for name, value in settings.items()]
    return ["env", f"LD_LIBRARY_PATH={drivers}", *variables, STAND_IN]


def faulty(cluster, fault):
    """The same for a GPU whose tuned path is "wrong", or will "crash". Its verdict stays apart."""
    own = f"REGATTA_CACHE_DIR={cluster.folder}/own-cache"
    if not REAL:
        return ["env", own, *stand_in(cluster, FAKE_GPU_FAULT=fault)]
    spoiler = f"LD_PRELOAD={BUILD}/tests/libbroken_graphs.so"
    return ["env", own, spoiler, f"FAKE_GPU_FAULT={fault}", BIN / "worker"]
