"""The model, each client's points, and the loops over them."""

import math

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset


def make_model() -> nn.Module:
    return nn.Sequential(nn.Linear(2, 32), nn.Tanh(), nn.Linear(32, 2))


def load_data(partition: int) -> tuple[DataLoader, DataLoader]:
    """Two interleaved half circles. Later clients have more points."""
    draw = torch.Generator().manual_seed(partition)
    count = 300 + 100 * partition
    labels = torch.randint(2, [count], generator=draw)
    angles = math.pi * (torch.rand(count, generator=draw) + labels)
    points = torch.stack([angles.cos() + labels, angles.sin() + labels / 2], 1)
    points += 0.1 * torch.randn(count, 2, generator=draw)
    training, test = (TensorDataset(points[at], labels[at]) for at in (slice(50, None), slice(50)))
    return DataLoader(training, 16, shuffle=True, generator=draw), DataLoader(test, 50)


def train(model: nn.Module, loader: DataLoader, epochs: int, rate: float) -> float:
    optimizer = torch.optim.SGD(model.parameters(), rate, momentum=0.5)
    total = 0.0
    for _ in range(epochs):
        for points, labels in loader:
            optimizer.zero_grad()
            loss = nn.functional.cross_entropy(model(points), labels)
            loss.backward()
            optimizer.step()
            total += loss.item()
    return total / (epochs * len(loader))


@torch.no_grad()
def test(model: nn.Module, loader: DataLoader) -> tuple[float, float]:
    """The loss and the accuracy."""
    [(points, labels)] = loader
    scores = model(points)
    accuracy = (scores.argmax(1) == labels).float().mean().item()
    return nn.functional.cross_entropy(scores, labels).item(), accuracy
