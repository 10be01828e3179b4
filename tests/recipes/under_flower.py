"""CLIENTS: runs the app in the current folder by Flower's own ServerApp and FedAvg, in one process.

It writes the last weights that the clients were sent to oracle.npz, and prints their last loss.
"""

import importlib
import sys
import tomllib
from pathlib import Path
from types import SimpleNamespace

import numpy
from flwr.app import Context, RecordDict
from flwr.common import serde
from flwr.serverapp import Grid
from flwr.supercore.task_identity import TaskIdentity


class InMemory(Grid):
    run = SimpleNamespace(run_id=1)

    def __init__(self, app, clients, config):
        self.app, self.losses = app, {}
        self.contexts = {
            node + 10: Context(
                1,
                node + 10,
                {"partition-id": node, "num-partitions": clients},
                RecordDict(),
                config,
            )
            for node in range(clients)
        }

    def get_node_ids(self):
        return list(self.contexts)

    def send_and_receive(self, messages, *, timeout=None):
        return [self.answer(serde.message_from_proto(serde.message_to_proto(m))) for m in messages]

    def answer(self, message):
        evaluates = message.metadata.message_type == "evaluate"
        if evaluates:
            [arrays] = message.content.array_records.values()
            self.weights = {name: array.numpy() for name, array in arrays.items()}
        reply = self.app(message, self.contexts[message.metadata.dst_node_id])
        if evaluates:
            figures = {k: v for r in reply.content.metric_records.values() for k, v in r.items()}
            self.losses[message.metadata.dst_node_id] = (
                figures.get("loss", figures.get("eval_loss")),
                figures.get("num_examples", figures.get("num-examples")),
            )
        return reply

    def unused(self, *_, **__):
        raise NotImplementedError

    set_run = create_message = push_messages = pull_messages = get_nodes = unused


def main():
    sys.path.insert(0, ".")
    TaskIdentity.run_id = TaskIdentity.node_id = TaskIdentity.task_id = 1
    app = tomllib.loads(Path("pyproject.toml").read_text())["tool"]["flwr"]["app"]
    server, client = (
        importlib.import_module(app["components"][part].split(":")[0]).app
        for part in ("serverapp", "clientapp")
    )
    grid = InMemory(client, int(sys.argv[1]), app["config"])
    server(grid, Context(1, 1, {}, RecordDict(), app["config"]))
    numpy.savez("oracle.npz", **grid.weights)
    losses, counts = zip(*grid.losses.values(), strict=True)
    print(numpy.average(losses, weights=counts))


if __name__ == "__main__":
    main()
