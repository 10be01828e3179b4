"""Regatta beside Flower, pfl, torchft and PyTorch: the same work on the same cores, in turn.

A ratio is the peer's median cost over Regatta's, so above 1 Regatta is the better.
"""

import argparse
import json
from collections.abc import Callable
from functools import partial
from pathlib import Path

from bench.versus import federated, flower_app, loops, masked, ranks, steps, wire
from bench.versus.chart import draw
from bench.versus.contest import Contest
from tools.cluster import Json

CONTESTS: dict[str, Callable[[], Contest]] = {
    "launch": federated.launch,
    "large-round": partial(federated.empty_round, "256 MiB"),
    "small-round": partial(federated.empty_round, "1.7 MB"),
    "masked-round": masked.masked_round,
    "stream": wire.stream,
    "cnn": steps.cnn,
    "gpt2": partial(steps.large, "gpt2"),
    "resnet50": partial(steps.large, "resnet50"),
    "ddp": steps.ddp,
    "fsdp": steps.fsdp,
    "killed": partial(steps.lost_peer, "killed"),
    "frozen": partial(steps.lost_peer, "frozen"),
    "quorum": wire.quorum,
    "slow-link": wire.far_diloco,
    "script-steps": loops.script_steps,
    "script-launch": loops.script_launch,
    "many-clients": partial(loops.many_clients, "cnn", rounds=5),
    "many-clients-mlp": partial(loops.many_clients, "mlp", rounds=15),
    "flower-app": flower_app.launch,
    "script-ddp": partial(ranks.ddp, "4 million parameters", ranks.SMALL),
    "script-ddp-tiny": partial(ranks.ddp, "17,000 parameters", ranks.TINY),
    "script-fsdp": partial(ranks.fsdp, "full"),
    "script-fsdp-gradients": partial(ranks.fsdp, "gradients"),
}


def figure(value: float) -> str:
    """To three digits, with no exponent for thousands."""
    rounded = float(f"{value:.3g}")
    return f"{rounded:,g}"


def spread(side: Json) -> str:
    return f"{figure(side['median'])} ({figure(side['min'])} to {figure(side['max'])})"


def describe(row: Json) -> str:
    ours, theirs = spread(row["ours"]), spread(row["theirs"])
    if part := row.get("part"):
        ours += f", of which {part['name']} has {spread(part)}"
    verdict = "" if row["ratio"] >= row["target"] else ", **missed**"
    return (
        f"| {row['work']}, {row['unit']} | {ours} | {row['peer']} | {theirs} "
        f"| {row['ratio']:.2f} | {row['target']:.3g}{verdict} |"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("contests", nargs="*", choices=CONTESTS, help="by default, all")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--json", type=Path, help="write the rows here too")
    parser.add_argument("--chart", type=Path, help="draw them in this SVG file")
    options = parser.parse_args()
    print("| work | Regatta | peer | its figure | ratio | target |\n" + "|---" * 6 + "|")
    rows = []
    for name in options.contests or CONTESTS:
        for row in CONTESTS[name]().run(options.repeats):
            rows.append(row)
            print(describe(row), flush=True)
        if options.json:
            options.json.write_text(json.dumps(rows, indent=2) + "\n")
    if options.chart:
        options.chart.write_text(draw(rows))


if __name__ == "__main__":
    main()
