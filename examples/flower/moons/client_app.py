"""The clients. Each lowers its rate by the rounds that it remembers."""

from flwr.app import ArrayRecord, ConfigRecord, Context, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp

from moons import task

app = ClientApp()


@app.train()
def train(message: Message, context: Context) -> Message:
    model = task.make_model()
    model.load_state_dict(message.content["arrays"].to_torch_state_dict())
    memory = context.state.setdefault("memory", ConfigRecord({"rounds": 0}))
    rate = message.content["config"]["lr"] * 0.9 ** memory["rounds"]
    loader, _ = task.load_data(context.node_config["partition-id"])
    loss = task.train(model, loader, context.run_config["local-epochs"], rate)
    memory["rounds"] += 1
    metrics = MetricRecord({"train_loss": loss, "num-examples": len(loader.dataset)})
    content = RecordDict({"arrays": ArrayRecord(model.state_dict()), "metrics": metrics})
    return Message(content, reply_to=message)


@app.evaluate()
def evaluate(message: Message, context: Context) -> Message:
    model = task.make_model()
    model.load_state_dict(message.content["arrays"].to_torch_state_dict())
    _, loader = task.load_data(context.node_config["partition-id"])
    loss, accuracy = task.test(model, loader)
    metrics = {"eval_loss": loss, "accuracy": accuracy, "num-examples": len(loader.dataset)}
    return Message(RecordDict({"metrics": MetricRecord(metrics)}), reply_to=message)
