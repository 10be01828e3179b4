"""A job's tasks as the messages of a ClientApp, in either of Flower's two styles."""

import abc
import warnings
from collections.abc import Mapping
from functools import partial
from numbers import Real
from pathlib import Path
from typing import Any

import numpy
from flwr import common
from flwr.app import Array, ArrayRecord, ConfigRecord, Context, Message, RecordDict
from flwr.common import serde
from flwr.compat.common import recorddict_compat as compat
from flwr.proto.recorddict_pb2 import RecordDict as StoredRecords

from regatta._loop.arrays import zeros_of
from regatta._loop.errors import Unfit
from regatta._loop.rounds import EvaluateShard, ShardTask
from regatta.internal.host_pb2 import Welcome
from regatta.recipes._flower_app import App
from regatta.recipes._flower_server import Server

Model = dict[str, Any]
# A reply's number of examples, and its metrics.
Figures = tuple[int, dict[str, Any]]


class Client(abc.ABC):
    """It plays whichever shard a task names, with that shard's `context.state`."""

    def __init__(self, app: App, server: Server, shards: int, data_dir: Path | None) -> None:
        self._app, self._server = app, server
        self._node_config: dict[str, Any] = {"num-partitions": shards}
        if data_dir is not None:
            self._node_config["data-dir"] = str(data_dir)

    @abc.abstractmethod
    def first_arrays(self, welcome: Welcome) -> Model:
        """The starting weights, for an app whose ServerApp gives none."""

    @abc.abstractmethod
    def _train(self, task: ShardTask, model: Model) -> tuple[Model, Figures]: ...

    @abc.abstractmethod
    def _evaluate(self, task: ShardTask, model: Model) -> Figures: ...

    def train(self, task: ShardTask, model: Model) -> Figures:
        """Changes the model and the task's state."""
        trained, (examples, metrics) = self._train(task, model)
        if trained.keys() != model.keys():
            raise Unfit(
                f"the client was sent {len(model)} arrays, and gave back {len(trained)}, of which "
                f"{min(trained.keys() ^ model.keys())!r} is in only one of the two. Give back all."
            )
        model.update(trained)
        return examples, _as_figures(metrics)

    def evaluator(self, model: Model) -> EvaluateShard | None:
        handled = self._app.has_client_fn or self._app.handles("evaluate")
        return partial(self._score, model) if handled and self._server.evaluates else None

    def _score(self, model: Model, task: ShardTask) -> Figures:
        state = task.state
        examples, metrics = self._evaluate(task, model)
        if task.state != state:
            warnings.warn("only training's changes to context.state are kept.", stacklevel=1)
        return examples, _as_figures(metrics)

    def _call(self, kind: str, content: RecordDict, task: ShardTask) -> RecordDict:
        node = task.shard + 1
        context = Context(
            run_id=1,
            node_id=node,
            node_config=self._node_config | {"partition-id": task.shard},
            state=serde.recorddict_from_proto(StoredRecords.FromString(task.state)),
            run_config=dict(self._app.run_config),
        )
        # A reply fails once its message has expired.
        message = Message(content, node, kind, group_id=str(task.round), ttl=1e9)
        reply = self._app.client(message, context)
        if not isinstance(reply, Message):
            raise Unfit(f"the client's {kind} gave no Message. Return one, with reply_to.")
        if reply.has_error():
            raise RuntimeError(f"the client's {kind} replied with an error: {reply.error.reason}")
        task.state = serde.recorddict_to_proto(context.state).SerializeToString()
        return reply.content


class _NumPyClient(Client):
    """A client in the NumPyClient's style. Its arrays are a list, so their positions serve as
    names."""

    def first_arrays(self, welcome: Welcome) -> Model:
        asked = compat.getparametersins_to_recorddict(common.GetParametersIns({}))
        shard = welcome.slot if welcome.job.data.partition.HasField("local") else 0
        reply = self._call("get_parameters", asked, ShardTask(0, shard, {}, b""))
        parameters = compat.recorddict_to_getparametersres(reply, keep_input=False).parameters
        return _by_place(parameters) or _given_arrays(welcome, "its get_parameters")

    def _train(self, task: ShardTask, model: Model) -> tuple[Model, Figures]:
        orders = common.FitIns(_as_parameters(model), self._server.train_config(task.round))
        reply = self._call("train", compat.fitins_to_recorddict(orders, keep_input=False), task)
        result = compat.recorddict_to_fitres(reply, keep_input=False)
        if result.status.code != common.Code.OK:
            raise Unfit("the client has no fit, or its status was not OK. Give it one.")
        return _by_place(result.parameters), (result.num_examples, dict(result.metrics))

    def _evaluate(self, task: ShardTask, model: Model) -> Figures:
        orders = common.EvaluateIns(_as_parameters(model), self._server.evaluate_config(task.round))
        content = compat.evaluateins_to_recorddict(orders, keep_input=False)
        result = compat.recorddict_to_evaluateres(self._call("evaluate", content, task))
        if result.status.code != common.Code.OK:
            return 0, {}
        return result.num_examples, {**result.metrics, "loss": result.loss}


class _MessageClient(Client):
    def first_arrays(self, welcome: Welcome) -> Model:
        return _given_arrays(welcome, "its client")

    def _exchange(self, kind: str, task: ShardTask, model: Model, config: Model) -> RecordDict:
        arrays = ArrayRecord({name: Array(numpy.asarray(array)) for name, array in model.items()})
        settings = ConfigRecord(config | {"server-round": task.round})
        content = RecordDict({self._server.arrays_key: arrays, self._server.config_key: settings})
        return self._call(kind, content, task)

    def _figures_of(self, reply: RecordDict) -> Figures:
        metrics, key = dict(_only(reply.metric_records, "MetricRecord")), self._server.weight_key
        examples = metrics.pop(key, None)
        if not isinstance(examples, int | float) or examples % 1:
            raise Unfit(f"the client's MetricRecord needs {key!r}, as a whole number.")
        return int(examples), metrics

    def _train(self, task: ShardTask, model: Model) -> tuple[Model, Figures]:
        reply = self._exchange("train", task, model, self._server.train_config(task.round))
        arrays = _only(reply.array_records, "ArrayRecord")
        return {name: array.numpy() for name, array in arrays.items()}, self._figures_of(reply)

    def _evaluate(self, task: ShardTask, model: Model) -> Figures:
        config = self._server.evaluate_config(task.round)
        return self._figures_of(self._exchange("evaluate", task, model, config))


def make_client(app: App, server: Server, shards: int, data_dir: Path | None) -> Client:
    return (_NumPyClient if app.has_client_fn else _MessageClient)(app, server, shards, data_dir)


def _only(records: Mapping[str, Any], kind: str) -> Any:
    if len(records) != 1:
        raise Unfit(f"the client's reply has {len(records)} of {kind}. As for FedAvg, give one.")
    return next(iter(records.values()))


def _by_place(parameters: Any) -> Model:
    return {str(at): array for at, array in enumerate(common.parameters_to_ndarrays(parameters))}


def _as_parameters(model: Model) -> Any:
    return common.ndarrays_to_parameters(list(model.values()))


def _given_arrays(welcome: Welcome, other_source: str) -> Model:
    """Arrays of the shapes in `model.init_from`. The job brings their values."""
    tensors = list(welcome.init_layout.tensors)
    if not tensors:
        raise Unfit(
            f"model.flower: neither the app's ServerApp nor {other_source} gives the first "
            "weights. Name a safetensors file with them in model.init_from."
        )
    if all(info.name.isdecimal() for info in tensors):
        tensors.sort(key=lambda info: int(info.name))
    return {info.name: zeros_of(info) for info in tensors}


def _as_figures(metrics: Mapping[str, Any]) -> dict[str, Any]:
    """The metrics that are numbers. If exactly one has "loss" in its name, such as "train_loss", it
    is also the job's loss."""
    figures = {name: value for name, value in metrics.items() if isinstance(value, Real)}
    for name in metrics.keys() - figures.keys():
        warnings.warn(f"the metric {name!r} is no number, and is left out.", stacklevel=1)
    losses = [value for name, value in figures.items() if "loss" in name.lower()]
    return {"loss": losses[0]} | figures if len(losses) == 1 else figures
