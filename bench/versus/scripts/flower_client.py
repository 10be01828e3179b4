"""ADDRESS WORKLOAD CLIENT: a process that trains one client for flower_server."""

import sys
from typing import Any

import flwr

from bench.versus.scripts.workloads import WORKLOADS, Workload, load_weights, weights_of


class Client(flwr.client.NumPyClient):  # type: ignore[misc]
    def __init__(self, workload: Workload, number: int) -> None:
        self.workload, self.number, self.model = workload, number, workload.model()

    def get_parameters(self, config: object) -> list[Any]:
        return weights_of(self.model)

    def fit(self, arrays: list[Any], config: object) -> tuple[list[Any], int, dict[str, float]]:
        load_weights(self.model, arrays)
        samples = self.workload.train_epoch(self.model, self.number)
        print("samples", samples, flush=True)
        return weights_of(self.model), samples, {}


if __name__ == "__main__":
    address, name, number = sys.argv[1:]
    client = Client(WORKLOADS[name], int(number))
    flwr.client.start_client(server_address=address, client=client.to_client())
