"""Prints as JSON what a tool has stored. It runs where the tools are installed."""

import json
import sys
from pathlib import Path


def mlflow_runs():
    from mlflow import MlflowClient

    client = MlflowClient()
    for run in client.search_runs([client.get_experiment_by_name("regatta").experiment_id]):
        curves = {
            name: sorted(
                [m.step, m.value] for m in client.get_metric_history(run.info.run_id, name)
            )
            for name in run.data.metrics
        }
        withdrawn = "regatta.rolled_back" in run.data.tags
        yield {
            "settings": run.data.params,
            "curves": curves,
            "withdrawn": withdrawn,
            "state": run.info.status,
        }


def wandb_runs():
    from wandb.proto.wandb_internal_pb2 import Record

    for path in sorted(Path("wandb").glob("offline-run-*/*.wandb")):
        run = {"settings": {}, "curves": {}, "withdrawn": False}
        for data in records_of(path.read_bytes()):
            record = Record.FromString(data)
            run["withdrawn"] |= "rolled_back" in record.run.tags
            run["settings"] |= dict(map(entry_of, record.config.update))
            figures = dict(map(entry_of, record.history.item))
            for name, value in figures.items():
                run["curves"].setdefault(name, []).append([record.history.step.num, value])
        yield run


def entry_of(item):
    return item.key or ".".join(item.nested_key), json.loads(item.value_json)


def records_of(log):
    """Of a file in LevelDB's log format, after a header of seven bytes."""
    block, header, at, record = 32768, 7, 7, b""
    while at + header <= len(log):
        if block - at % block < header:
            at += block - at % block
            continue
        size, kind = int.from_bytes(log[at + 4 : at + 6], "little"), log[at + 6]
        record += log[at + header : at + header + size]
        at += header + size
        # A whole record, or the last piece of one.
        if kind in (1, 4):
            yield record
            record = b""


if __name__ == "__main__":
    print(json.dumps(list({"mlflow": mlflow_runs, "wandb": wandb_runs}[sys.argv[1]]())))
