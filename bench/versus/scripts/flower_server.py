"""ADDRESS CLIENTS ROUNDS FOLDER: FedAvg in Flower's own server mode, which is its fastest."""

import os
import sys
import time
from pathlib import Path
from typing import Any

import flwr
import numpy as np

from tools.processes import status_field


def main(address: str, clients: int, rounds: int, folder: Path) -> None:
    def checkpoint(number: int, arrays: list[Any], _: object) -> None:
        if number == 0:
            return
        with (folder / "model.npz").open("wb") as file:
            np.savez(file, *arrays)
            file.flush()
            os.fsync(file.fileno())
        print("stored", time.time(), flush=True)

    strategy = flwr.server.strategy.FedAvg(
        fraction_evaluate=0,
        min_fit_clients=clients,
        min_available_clients=clients,
        evaluate_fn=checkpoint,
        inplace=True,
    )
    config = flwr.server.ServerConfig(num_rounds=rounds)
    flwr.server.start_server(server_address=address, config=config, strategy=strategy)
    print("peak", status_field(os.getpid(), "VmHWM") / 1024)


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]), int(sys.argv[3]), Path(sys.argv[4]))
