"""FOLDER CLIENTS: an app in Flower's simulation, an actor to a core.

`flwr run` would first start a SuperLink and build the app, so this is Flower's quickest way.
"""

import importlib
import os
import sys
import tomllib
from pathlib import Path

from flwr.app import Context, Message
from flwr.clientapp import ClientApp
from flwr.serverapp import Grid, ServerApp
from flwr.simulation import run_simulation


def main(folder: str, clients: int) -> None:
    os.chdir(folder)
    sys.path.insert(0, folder)
    os.environ["PYTHONPATH"] = os.pathsep.join([folder, os.environ.get("PYTHONPATH", "")])
    app = tomllib.loads(Path("pyproject.toml").read_text())["tool"]["flwr"]["app"]
    server_module, client_module = (
        app["components"][part].partition(":")[0] for part in ("serverapp", "clientapp")
    )

    # This way of starting takes no run config, so these two hand it on.
    def serve(grid: Grid, context: Context) -> None:
        context.run_config.update(app["config"])
        importlib.import_module(server_module).app(grid, context)

    def answer(message: Message, context: Context) -> Message:
        own = Context(
            context.run_id, context.node_id, context.node_config, context.state, app["config"]
        )
        return importlib.import_module(client_module).app(message, own)

    server, client = ServerApp(), ClientApp()
    server.main()(serve)
    client.train()(answer)
    client.evaluate()(answer)
    backend = {
        "client_resources": {"num_cpus": 1, "num_gpus": 0},
        "init_args": {"num_cpus": len(os.sched_getaffinity(0)), "include_dashboard": False},
    }
    run_simulation(server, client, clients, backend_config=backend)


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]))
