"""Text and vision under `single`, `ddp` and the three levels of `fsdp`, on synthetic data.

`text` is the small GPT-2, and `vision` is ResNet-50 at 224 x 224. `state` is a GPT-2 of 85 million
parameters on 16 tokens, whose weights, gradients and optimiser are nearly all of its memory.
"""

import argparse
import json
import math
import statistics
import tempfile
from pathlib import Path

from tools.cluster import Cluster, Json
from tools.launch import Launch

MIB = 1 << 20
SMALL_GPT2 = {"n_layer": 4, "n_head": 4, "n_embd": 256}
# The model, the data, and what a sample counts for in the throughput.
WORKLOADS: dict[str, tuple[Json, Json, int, str]] = {
    "text": ({"gpt2": SMALL_GPT2}, {"sequence_length": 128}, 128, "tokens"),
    "vision": (
        {"resnet50": {}},
        {"synthetic": {"shape": [3, 224, 224], "classes": 1000}},
        1,
        "images",
    ),
    "state": ({"gpt2": {"vocab_size": 256, "n_positions": 16}}, {}, 16, "tokens"),
}
STRATEGIES = ["single", "ddp", "fsdp-optimizer", "fsdp-gradients", "fsdp-full"]


def job_for(workload: str, strategy: str, ranks: int, options: argparse.Namespace) -> Json:
    model, data, _, _ = WORKLOADS[workload]
    kind, _, shard = strategy.partition("-")
    samples = {"samples": 2 * ranks * options.batch_size}
    return {
        "model": model,
        "data": data | {"synthetic": data.get("synthetic", {}) | samples},
        "optimizer": {"adam": {"lr": options.lr}},
        "batch_size": options.batch_size,
        "precision": options.precision,
        "strategy": {
            kind: {"steps": options.warmup + options.steps} | ({"shard": shard} if shard else {})
        },
        "checkpoint": {"interval": "86400s"},
        "evaluation": {"every_rounds": 0, "holdout": 0},
    }


def percentile(values: list[float], share: float) -> float:
    return sorted(values)[math.ceil(share * len(values)) - 1]


def measure(workload: str, strategy: str, options: argparse.Namespace) -> Json:
    ranks = 1 if strategy == "single" else options.ranks
    with tempfile.TemporaryDirectory() as folder, Cluster(Path(folder)) as cluster:
        flags = [f"--threads={options.threads}"] if options.threads else []
        launch = Launch(cluster, job_for(workload, strategy, ranks, options), ranks, *flags)
        launch.finish(seconds=86400)
        profiles, memory = launch.profiles(), launch.memory()
    steady = slice(options.warmup, None)
    seconds = profiles[0]["seconds"][steady]
    _, _, per_sample, unit = WORKLOADS[workload]
    return {
        "workload": workload,
        "strategy": strategy,
        "ranks": ranks,
        "device": profiles[0]["device"],
        "throughput": per_sample * sum(profiles[0]["samples"][steady]) / sum(seconds),
        "unit": f"{unit}/s",
        "step_seconds": {f"p{p}": percentile(seconds, p / 100) for p in (50, 90, 99)},
        # What the computing did not hide. It includes waiting for a slower rank.
        "communicating": statistics.mean(
            sum(p["waiting_seconds"][steady]) / sum(p["seconds"][steady]) for p in profiles
        ),
        "peak_memory_above_idle_bytes": memory,
    }


def describe(row: Json) -> str:
    times = " ".join(f"{1000 * seconds:7.0f}" for seconds in row["step_seconds"].values())
    memory = " ".join(f"{peak / MIB:.0f}" for peak in row["peak_memory_above_idle_bytes"])
    return (
        f"{row['workload']:8} {row['strategy']:14} {row['ranks']:5} {row['throughput']:10.1f} "
        f"{row['unit']:8} {times} {row['communicating']:6.1%}  {memory}"
    )


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be at least 1")
    return int(text)


def parse(arguments: list[str] | None = None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workload", nargs="+", choices=WORKLOADS, default=["text", "vision"])
    parser.add_argument("--strategy", nargs="+", choices=STRATEGIES, default=STRATEGIES)
    parser.add_argument("--ranks", type=positive, default=2)
    parser.add_argument(
        "--threads", type=positive, help="per rank (default: its share of the cores)"
    )
    parser.add_argument("--batch-size", type=positive, default=32, help="per rank")
    parser.add_argument("--steps", type=positive, default=10, help="after the warm-up")
    parser.add_argument("--warmup", type=positive, default=2)
    parser.add_argument("--lr", type=float, default=1e-4)
    parser.add_argument("--precision", choices=["auto", "fp32", "bf16", "fp16"], default="auto")
    parser.add_argument("--json", type=Path, help="write the JSON here, and not after the table")
    return parser.parse_args(arguments)


def main() -> None:
    options = parse()
    print(
        f"workload strategy       ranks {'throughput':19}  p50 ms  p90 ms  p99 ms  comm.  peak MiB"
    )
    rows = []
    for workload in options.workload:
        for strategy in options.strategy:
            rows.append(measure(workload, strategy, options))
            print(describe(rows[-1]), flush=True)
    if options.json:
        options.json.write_text(json.dumps(rows, indent=2) + "\n")
    else:
        print(json.dumps(rows))


if __name__ == "__main__":
    main()
