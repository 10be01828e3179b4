"""Runs a Flower app's ClientApp for each task of a job."""

import regatta
from regatta._extras import missing_extra
from regatta._loop.errors import Unfit
from regatta._loop.generators import seed_generators
from regatta._loop.settings import as_python


def main() -> None:
    if missing := missing_extra("flower", "flwr"):
        raise Unfit(f"model.flower: {missing}")
    from regatta.recipes._flower_app import App
    from regatta.recipes._flower_client import make_client
    from regatta.recipes._flower_server import inspect_server

    run = regatta.init()
    session = run._session
    app = App(as_python(session.job.model.flower.config))
    # Importing the app may have brought in a library whose generator is still unseeded.
    seed_generators(session.job.seed)
    server = inspect_server(app, session.job)
    session.of_recipe.notes.extend(server.notes)
    client = make_client(app, server, run.shards, run.data_dir)
    model = server.arrays or client.first_arrays(session.welcome)

    for task in run.rounds(model, client.evaluator(model)):
        task.send(*client.train(task, model))
