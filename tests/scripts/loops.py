"""The smallest job, data, model and step for a loop under test."""

import os
import random

import torch
from torch import nn
from torch.utils.data import IterableDataset, TensorDataset

FEDAVG = {"fedavg": {"rounds": 3}}
ROWS = TensorDataset(torch.arange(32.0)[:, None] / 32)


def parts(**settings):
    model = nn.Linear(1, 1).double().to(os.environ.get("REGATTA_DEVICE", "cpu"))
    return model, torch.optim.SGD(model.parameters(), **{"lr": 0.1} | settings)


def step(model, optimizer, batch):
    optimizer.zero_grad()
    loss = (model(batch[0].to(next(model.parameters()).device, torch.float64)) - 1).square().mean()
    loss.backward()
    optimizer.step()
    return loss


def loop(run, model, optimizer, *attached, dataset=ROWS, options=None, **arguments):
    run.attach(model, *attached, **arguments)
    for batch in run.batches(dataset, **options or {}):
        step(model, optimizer, batch)


class Keeps:
    def __init__(self, value):
        self.value = value

    def state_dict(self):
        return {"value": self.value}

    def load_state_dict(self, state):
        self.value = state["value"]


class Counting(IterableDataset):
    def __iter__(self):
        return ((torch.tensor([n + random.random()]),) for n in range(20))
