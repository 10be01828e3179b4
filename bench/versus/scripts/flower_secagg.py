"""VALUES CLIENTS ROUNDS: Flower's SecAgg+ in its simulation, with an actor to a core.

Each client sends back what it was sent. Nothing crosses a socket of gRPC's, and nothing is stored.
"""

import os
import sys
import time
from typing import Any

import numpy as np
from flwr.app import Context
from flwr.client import ClientApp, NumPyClient
from flwr.client.mod import secaggplus_mod
from flwr.common import ndarrays_to_parameters
from flwr.server import Grid, LegacyContext, ServerApp, ServerConfig
from flwr.server.strategy import FedAvg
from flwr.server.workflow import DefaultWorkflow, SecAggPlusWorkflow
from flwr.simulation import run_simulation


class Echo(NumPyClient):  # type: ignore[misc]
    def fit(self, parameters: Any, config: Any) -> Any:
        return parameters, 100, {}


def main(values: int, clients: int, rounds: int) -> None:
    def note_time(number: int, *_: object) -> None:
        if number > 0:
            print("stored", time.time(), flush=True)

    def serve(grid: Grid, context: Context) -> None:
        exchange = grid.send_and_receive

        def counting(*arguments: Any, **options: Any) -> Any:
            replies = list(exchange(*arguments, **options))
            for record in (r for reply in replies for r in reply.content.config_records.values()):
                if masked := record.get("masked_params"):
                    print("masked", sum(map(len, masked)), flush=True)
            return replies

        grid.send_and_receive = counting
        strategy = FedAvg(
            fraction_evaluate=0,
            min_fit_clients=clients,
            min_available_clients=clients,
            initial_parameters=ndarrays_to_parameters([np.zeros(values, np.float32)]),
            evaluate_fn=note_time,
        )
        masks = SecAggPlusWorkflow(num_shares=clients, reconstruction_threshold=clients // 2 + 1)
        DefaultWorkflow(masks)(grid, LegacyContext(context, ServerConfig(rounds), strategy))

    server = ServerApp()
    server.main()(serve)
    client = ClientApp(lambda context: Echo().to_client(), mods=[secaggplus_mod])
    backend = {
        "client_resources": {"num_cpus": 1, "num_gpus": 0},
        "init_args": {"num_cpus": len(os.sched_getaffinity(0)), "include_dashboard": False},
    }
    run_simulation(server, client, clients, backend_config=backend)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
