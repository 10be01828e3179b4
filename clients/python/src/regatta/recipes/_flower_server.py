"""Finds out what a ServerApp would give its clients, and what else it would do.

The ServerApp runs only up to the moment at which it would begin the first round.
"""

import inspect
import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any, NoReturn
from unittest import mock

from flwr.app import Context, RecordDict
from flwr.common import parameters_to_ndarrays
from flwr.server.strategy import FedAvg as OlderFedAvg
from flwr.server.workflow import DefaultWorkflow
from flwr.serverapp.strategy import FedAvg, Strategy
from flwr.serverapp.strategy.strategy_utils import aggregate_metricrecords

from regatta._loop.errors import Unfit
from regatta.recipes._flower_app import App
from regatta.v1.job_pb2 import JobSpec

Config = Callable[[int], dict[str, Any]]

_NOT_RUN = "the ServerApp's {} is not run. {}"
_OWN_LOOP = _NOT_RUN.format("own loop", "The job's fedavg takes its place.")


@dataclass
class Server:
    """What the clients get from the ServerApp. The configs are functions of the round."""

    arrays: dict[str, Any] = field(default_factory=dict)
    train_config: Config = lambda _: {}
    evaluate_config: Config = lambda _: {}
    evaluates: bool = True
    # The names of the records in a message, and of the metric that weighs a reply.
    arrays_key: str = "arrays"
    config_key: str = "config"
    weight_key: str = "num-examples"
    notes: list[str] = field(default_factory=list)


class _FirstRound(BaseException):
    """Stops the ServerApp as it begins the first round. Its argument is the Server."""


def inspect_server(app: App, job: JobSpec) -> Server:
    if app.server is None:
        return Server()
    context = Context(1, 1, {}, RecordDict(), dict(app.run_config))
    main = app.server._main
    if main is not None:
        _refuse_protection(getattr(getattr(inspect.unwrap(main), "__code__", ()), "co_names", ()))
    with app.server._lifespan(context):
        if main is None:
            server = _of_components(app.server, context, job)
        else:
            server = _of_main(main, context, job)
    server.notes.append(
        "the ServerApp only gives the first weights and the clients' config. Whatever it does "
        "after training is not run, and the results have the model."
    )
    return server


def _refuse_protection(names: Iterable[str]) -> None:
    """Refuses an app that uses Flower's secure aggregation or differential privacy. To go on
    without them would give away what the app's sites take to be protected."""
    for name in names:
        if "SecAgg" in name or "DifferentialPrivacy" in name:
            raise Unfit(
                f"model.flower: the ServerApp uses {name}, which Regatta does not run. Take it "
                "out of the app, and give the job `privacy` instead."
            )


def _of_components(server_app: Any, context: Context, job: JobSpec) -> Server:
    """For the older style, whose ServerApp only names its strategy."""
    strategy, config, own = server_app._strategy, server_app._config, server_app._server
    if server_app._server_fn is not None:
        parts = server_app._server_fn(context)
        strategy, config, own = parts.strategy, parts.config, parts.server
    server = _of_older_strategy(own.strategy if own else strategy or OlderFedAvg(), config, job)
    server.notes += [_OWN_LOOP] * (own is not None)
    return server


def _of_older_strategy(strategy: Any, config: Any, job: JobSpec) -> Server:
    first = getattr(strategy, "initial_parameters", None)
    extra = {"proximal_mu": strategy.proximal_mu} if hasattr(strategy, "proximal_mu") else {}
    on_fit: Config = getattr(strategy, "on_fit_config_fn", None) or (lambda _: {})
    server = Server(
        arrays={str(at): a for at, a in enumerate(parameters_to_ndarrays(first) if first else [])},
        train_config=lambda number: {**on_fit(number), **extra},
        evaluate_config=getattr(strategy, "on_evaluate_config_fn", None) or (lambda _: {}),
    )
    _note_strategy(server, strategy, config.num_rounds if config else 1, job)
    for name in ("evaluate_fn", "fit_metrics_aggregation_fn", "evaluate_metrics_aggregation_fn"):
        if getattr(strategy, name, None) is not None:
            _note_hook(server, name)
    return server


def _of_main(main: Any, context: Context, job: JobSpec) -> Server:
    """For a ServerApp that starts a strategy or a workflow, or sends messages itself."""
    signature = inspect.signature(Strategy.start)

    def start(*arguments: Any, **named: Any) -> NoReturn:
        call = signature.bind(*arguments, **named)
        call.apply_defaults()
        raise _FirstRound(_of_start(call.arguments, job))

    def work(workflow: Any, grid: Any, context: Any) -> NoReturn:
        _refuse_protection(kind.__name__ for kind in type(workflow.fit_workflow).__mro__)
        raise _FirstRound(_of_older_strategy(context.strategy, context.config, job))

    try:
        with (
            mock.patch.object(Strategy, "start", start),
            mock.patch.object(DefaultWorkflow, "__call__", work),
        ):
            main(_Grid(job.workers.count), context)
    except _FirstRound as reached:
        server: Server = reached.args[0]
        return server
    return Server()


def _arrays_of(record: Any) -> dict[str, Any]:
    return {name: array.numpy().copy() for name, array in record.items()}


def _of_start(call: dict[str, Any], job: JobSpec) -> Server:
    strategy = call["self"]
    extra = {"proximal-mu": strategy.proximal_mu} if hasattr(strategy, "proximal_mu") else {}
    server = Server(
        arrays=_arrays_of(call["initial_arrays"]),
        train_config=lambda _: dict(call["train_config"] or {}) | extra,
        evaluate_config=lambda _: dict(call["evaluate_config"] or {}),
        arrays_key=getattr(strategy, "arrayrecord_key", Server.arrays_key),
        config_key=getattr(strategy, "configrecord_key", Server.config_key),
        weight_key=getattr(strategy, "weighted_by_key", Server.weight_key),
    )
    _note_strategy(server, strategy, call["num_rounds"], job)
    if call["evaluate_fn"] is not None:
        _note_hook(server, "evaluate_fn")
    for name in ("train_metrics_aggr_fn", "evaluate_metrics_aggr_fn"):
        if getattr(strategy, name, aggregate_metricrecords) is not aggregate_metricrecords:
            _note_hook(server, name)
    return server


class _Grid:
    """Stands for the clients, until a ServerApp with a loop of its own first writes to them."""

    def __init__(self, clients: int) -> None:
        self._clients = clients

    def get_node_ids(self) -> list[int]:
        # A loop may wait until there are enough.
        return list(range(1, max(self._clients, 1000) + 1))

    def push_messages(self, messages: Iterable[Any], **_: object) -> NoReturn:
        server = Server(notes=[_OWN_LOOP])
        for message in list(messages)[:1]:
            for server.arrays_key, arrays in message.content.array_records.items():
                server.arrays = _arrays_of(arrays)
            for server.config_key, config in message.content.config_records.items():
                server.train_config = server.evaluate_config = _constant(config)
        raise _FirstRound(server)

    send_and_receive = push_messages


def _constant(config: Any) -> Config:
    return lambda _: dict(config)


def _note_hook(server: Server, name: str) -> None:
    instead = "The job's figures are the clients' metrics, weighted by their examples."
    server.notes.append(_NOT_RUN.format(name, instead))


def _note_strategy(server: Server, strategy: Any, rounds: int, job: JobSpec) -> None:
    _refuse_protection(kind.__name__ for kind in type(strategy).__mro__)
    fedavg, notes = job.strategy.fedavg, server.notes
    if type(strategy) not in (FedAvg, OlderFedAvg):
        instead = "The job's fedavg combines the updates, by its aggregator and outer_optimizer."
        notes.append(_NOT_RUN.format(f"strategy {type(strategy).__name__}", instead))
    if rounds != fedavg.rounds:
        notes.append(f"the job's rounds count, which are {fedavg.rounds}, not the app's {rounds}.")
    fraction = getattr(strategy, "fraction_train", getattr(strategy, "fraction_fit", 1))
    if not math.isclose(fraction, fedavg.fraction):
        notes.append(
            f"the job's fraction of the clients trains, which is {fedavg.fraction:g}, not the "
            f"app's {fraction:g}."
        )
    evaluating = getattr(strategy, "fraction_evaluate", 1)
    server.evaluates = evaluating > 0
    if not server.evaluates:
        notes.append("no client evaluates, as the app's fraction_evaluate is 0.")
    if 0 < evaluating < 1:
        notes.append(f"all the clients evaluate, not the app's share of {evaluating:g}.")
