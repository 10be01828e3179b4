"""WORKLOAD CLIENTS PER_ROUND ROUNDS FOLDER: FedAvg in Flower's simulation, an actor to a core."""

import os
import sys
import time
from pathlib import Path

import numpy as np
from flwr.app import ArrayRecord, Context, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import Grid, ServerApp
from flwr.serverapp.strategy import FedAvg
from flwr.simulation import run_simulation

from bench.versus.scripts.workloads import WORKLOADS, load_weights, shared_model, weights_of


def client_app(name: str) -> ClientApp:
    def train(message: Message, context: Context) -> Message:
        workload = WORKLOADS[name]
        model = shared_model(name)
        load_weights(model, message.content["arrays"].to_numpy_ndarrays())
        samples = workload.train_epoch(model, int(context.node_config["partition-id"]))
        content = {
            "arrays": ArrayRecord(weights_of(model)),
            "metrics": MetricRecord({"num-examples": samples}),
        }
        return Message(RecordDict(content), reply_to=message)

    app = ClientApp()
    app.train()(train)
    return app


def server_app(name: str, clients: int, per_round: int, rounds: int, folder: Path) -> ServerApp:
    def count(replies: list[RecordDict], key: str) -> MetricRecord:
        print("samples", sum(reply["metrics"][key] for reply in replies), flush=True)
        return MetricRecord()

    def after_round(number: int, arrays: ArrayRecord) -> None:
        if number == rounds:
            np.savez(folder / "model.npz", *arrays.to_numpy_ndarrays())
        if number > 0:
            print("merged", time.time(), flush=True)

    def serve(grid: Grid, _: Context) -> None:
        strategy = FedAvg(
            fraction_train=per_round / clients,
            fraction_evaluate=0,
            min_train_nodes=per_round,
            min_available_nodes=clients,
            train_metrics_aggr_fn=count,
        )
        weights = ArrayRecord(weights_of(WORKLOADS[name].model()))
        strategy.start(grid, weights, num_rounds=rounds, evaluate_fn=after_round)

    app = ServerApp()
    app.main()(serve)
    return app


def main(name: str, clients: int, per_round: int, rounds: int, folder: Path) -> None:
    backend = {
        # The default is two cores for each client, which trains on one thread.
        "client_resources": {"num_cpus": 1, "num_gpus": 0},
        "init_args": {"num_cpus": len(os.sched_getaffinity(0)), "include_dashboard": False},
    }
    server = server_app(name, clients, per_round, rounds, folder)
    run_simulation(server, client_app(name), clients, backend_config=backend)


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]), int(sys.argv[3]), int(sys.argv[4]), Path(sys.argv[5]))
