"""Logistic regression in NumPy, on many clients with a few samples each. It needs no PyTorch."""

from typing import Any

import numpy

import regatta

FEATURES, SAMPLES = 10, 60
TRUTH = numpy.linspace(-2, 2, FEATURES)


def data_of(client: int) -> tuple[Any, Any]:
    draw = numpy.random.default_rng(client)
    inputs = draw.normal(draw.normal(scale=0.3, size=FEATURES), size=(SAMPLES, FEATURES))
    return inputs, inputs @ TRUTH > 0


def probability(inputs: Any) -> Any:
    return 1 / (1 + numpy.exp(-(inputs @ model["weights"] + model["bias"])))


run = regatta.init(batch_size=20, epochs=10)
model = {"weights": numpy.zeros(FEATURES), "bias": numpy.zeros(1)}

for task in run.rounds(model):
    inputs, labels = data_of(task.shard)
    accuracy = numpy.mean((probability(inputs) > 0.5) == labels)
    rate = task.config.get("lr", 0.5)
    for _ in range(task.local_epochs):
        for at in range(0, SAMPLES, task.batch_size):
            some = slice(at, at + task.batch_size)
            error = probability(inputs[some]) - labels[some]
            model["weights"] -= rate * inputs[some].T @ error / len(error)
            model["bias"] -= rate * error.mean()
    task.send(samples=SAMPLES, metrics={"accuracy": accuracy})
