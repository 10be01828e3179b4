"""One script on two ranks: under Regatta's ddp and fsdp, and under PyTorch's and torchft.

Every rank has one thread and the same heap settings. A contest fails unless the sides train as many
samples, to about the same loss.
"""

import json
import statistics
import sys
from dataclasses import asdict, replace
from functools import partial

from bench.common import LANGUAGE_MODEL, SCRIPT_FLAGS, language_model_job, lend_script
from bench.versus.contest import OURS, Contest, Costs, figures, finish, scratch
from bench.versus.loops import SAME_WORK
from bench.versus.scripts.language_model import Setup
from bench.versus.steps import start_torchft_lighthouse
from tools.cluster import Cluster, Json
from tools.processes import Process, free_port

# With 4.2 million, 17,000 and 36 million parameters.
SMALL = Setup(width=256, layers=4, words=2048, tokens=64, batch_size=4, steps=100)
TINY = Setup(width=32, layers=1, words=64, tokens=16, batch_size=4, steps=2000)
LARGE = Setup(width=512, layers=10, words=4096, tokens=64, batch_size=4, steps=20)

# What a script that a worker starts has by default.
HEAP = {"MALLOC_MMAP_THRESHOLD_": str(32 << 20), "MALLOC_TRIM_THRESHOLD_": str(1 << 30)}
LAUNCHED = "under torchrun"
HOST, WITH_HOST = "the host", "MiB with the host"


def prepare(cluster: Cluster) -> None:
    lend_script(cluster, LANGUAGE_MODEL)
    cluster.env |= HEAP | {"REGATTA_DEVICE": "cpu"}


def job_of(strategy: str, setup: Setup) -> Json:
    settings = {"shard": setup.shard} if strategy == "fsdp" else {}
    return language_model_job(asdict(setup), {strategy: settings})


def costs_of(processes: list[Process], setup: Setup) -> Costs:
    """From what the ranks have printed. The memory is the largest rank's."""

    def printed(mark: str) -> list[float]:
        values = [value for process in processes for value in figures(process, mark)]
        if len(values) != setup.ranks:
            logs = "".join(process.output()[-3000:] for process in processes)
            raise AssertionError(f"{len(values)} ranks have printed their {mark}:\n{logs}")
        return values

    return {
        "ms": max(printed("ms")),
        "MiB": max(printed("MiB")),
        "samples": sum(printed("samples")),
        "loss": statistics.mean(printed("loss")),
    }


def torchrun(cluster: Cluster, setup: Setup, *arguments: str) -> Costs:
    launcher = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={setup.ranks}"]
    launcher += ["--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    process = cluster.start("torchrun", *launcher, cluster.folder / LANGUAGE_MODEL.name, *arguments)
    return costs_of([finish(process)], setup)


def on_cluster(strategy: str, setup: Setup) -> Costs:
    with scratch() as cluster:
        prepare(cluster)
        cluster.start_lighthouse()
        cluster.start_coordinator()
        workers = cluster.start_workers(setup.ranks, *SCRIPT_FLAGS)
        cluster.cli("wait", cluster.submit(job_of(strategy, setup)))
        costs = costs_of(workers, setup)
        peaks = [(figures(worker, "MiB")[0], figures(worker, "parent")[0]) for worker in workers]
        script_peak, host_peak = max(peaks, key=sum)
        return costs | {HOST: host_peak, WITH_HOST: script_peak + host_peak}


def launched(strategy: str, setup: Setup) -> Costs:
    with scratch() as cluster:
        prepare(cluster)
        cluster.env["REGATTA_JOB"] = str(cluster.write(job_of(strategy, setup)))
        cluster.env["REGATTA_OUT"] = str(cluster.fresh_path("out"))
        return torchrun(cluster, setup)


def peer(framework: str, setup: Setup) -> Costs:
    with scratch() as cluster:
        prepare(cluster)
        if framework == "torchft":
            start_torchft_lighthouse(cluster, free_port())
        costs = torchrun(cluster, setup, framework, json.dumps(asdict(setup)))
        return costs | {WITH_HOST: costs["MiB"]}


def ddp(name: str, setup: Setup) -> Contest:
    targets = {"PyTorch DDP": 0.95, "torchft": 1.3}
    return Contest(
        f"a script's ddp step, {name}",
        {
            OURS: partial(on_cluster, "ddp", setup),
            "PyTorch DDP": partial(peer, "ddp", setup),
            LAUNCHED: partial(launched, "ddp", setup),
            "torchft": partial(peer, "torchft", setup),
        },
        [(other, "ms", targets[other], side) for other in targets for side in (OURS, LAUNCHED)],
        SAME_WORK,
    )


def fsdp(shard: str, setup: Setup = LARGE) -> Contest:
    setup, other = replace(setup, shard=shard), "PyTorch FSDP2"
    # The memory may be a tenth more.
    targets = {"ms": 0.95, "MiB": 1 / 1.1, WITH_HOST: 1 / 1.1}
    return Contest(
        f"a script's fsdp step, {shard}",
        {OURS: partial(on_cluster, "fsdp", setup), other: partial(peer, "fsdp", setup)},
        [(other, unit, target, OURS) for unit, target in targets.items()],
        SAME_WORK,
        parts={WITH_HOST: HOST},
    )
