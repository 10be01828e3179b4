"""A job's lines and settings, in the flat form that the tools take."""

import json
import time
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from google.protobuf.timestamp_pb2 import Timestamp

from regatta._track.sources import Json


@dataclass(frozen=True)
class Point:
    round: int
    # The line's time as text. It tells this line from one of the same round that a rollback
    # replaced.
    stamp: str
    # The line's time, in seconds since the Unix epoch.
    seconds: float
    # By tag, such as "eval/loss". `coordinator tensorboard` has the same tags.
    figures: dict[str, float]


def point_of(line: Json) -> Point:
    figures = {
        "train/loss": line["train_loss"],
        "train/samples": line["samples"],
        "train/seconds": line["seconds"],
    }
    for name, value in line.get("train_metrics", {}).items():
        # A logged figure does not mingle with ours of the same name.
        figures[f"train/logged_{name}" if name in ("samples", "seconds") else f"train/{name}"] = (
            value
        )
    if len(line["updates"]) > 1:
        figures |= {f"client_{u['shard']}/train_loss": u["train_loss"] for u in line["updates"]}
    if result := line["eval"]:
        figures |= _scores("eval", result)
        for client in result["clients"]:
            figures |= _scores(f"client_{client['shard']}", client)
    moment = Timestamp(seconds=int(time.time()))
    if line["time"]:
        moment.FromJsonString(line["time"])
    finite = {tag: float(value) for tag, value in figures.items() if value is not None}
    return Point(line["round"], line["time"] or "", moment.ToMicroseconds() / 1e6, finite)


def _scores(group: str, result: Json) -> dict[str, float | None]:
    """An earlier release stored no named figures."""
    named = {name: result[name] for name in ("loss", "accuracy", "perplexity")}
    return {f"{group}/{n}": v for n, v in (named | result.get("metrics", {})).items()}


def flatten(settings: Json, path: str = "") -> Iterator[tuple[str, Any]]:
    """Each setting by the path that --set takes. A list or an empty choice becomes its JSON."""
    for key, value in settings.items():
        if isinstance(value, dict) and value:
            yield from flatten(value, f"{path}{key}.")
        else:
            yield path + key, value if isinstance(value, str | int | float) else json.dumps(value)


def best_of(status: Json) -> dict[str, float]:
    """The figures of the job's best round, by which runs are compared."""
    if not (best := status.get("best_eval")):
        return {}
    figures = {"best/round": best["round"]} | _scores("best", best)
    return {tag: value for tag, value in figures.items() if value is not None}
