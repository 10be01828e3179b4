"""A worker for "spirals" jobs: it tells three spiral arms apart. Start any number of them."""

import torch
from torch import nn
from torch.utils.data import TensorDataset

import regatta

torch.manual_seed(0)
arm = torch.arange(1500) % 3
radius = torch.rand(1500) + 0.1
angle = 4 * radius + 2.1 * arm + 0.15 * torch.randn(1500)
dataset = TensorDataset(torch.stack([radius * angle.cos(), radius * angle.sin()], dim=1), arm)

model = nn.Sequential(
    nn.Linear(2, 64), nn.BatchNorm1d(64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 3)
)

regatta.Worker(model, dataset, loss_fn=nn.CrossEntropyLoss(), name="spirals").run()
