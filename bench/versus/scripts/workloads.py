"""The models, data and training step that every side of the contests in loops.py shares."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

from tools.reference import Cnn

CLASSES = 10
# This share of the labels is random, so the loss stays far enough from 0 to compare by ratio.
MISLABELLED = 0.3
# A client that no contest trains on.
HELD_OUT = 1_000_000


def cifar_cnn() -> nn.Module:
    """Of the size of the one in pfl's CIFAR-10 benchmark: 1.6 million parameters."""
    return nn.Sequential(
        nn.Conv2d(3, 32, 3),
        nn.ReLU(),
        nn.Conv2d(32, 64, 3),
        nn.ReLU(),
        nn.MaxPool2d(2),
        nn.Flatten(),
        nn.Linear(64 * 14 * 14, 128),
        nn.ReLU(),
        nn.Linear(128, CLASSES),
    )


def cifar_mlp() -> nn.Module:
    """0.2 million parameters."""
    return nn.Sequential(
        nn.Flatten(), nn.Linear(3 * 32 * 32, 64), nn.ReLU(), nn.Linear(64, CLASSES)
    )


@cache
def class_patterns(shape: tuple[int, ...]) -> Tensor:
    """Of 4 by 4 patches, which a cnn tells apart within a few rounds."""
    patches = torch.randn(CLASSES, shape[0], 4, 4, generator=torch.Generator().manual_seed(0))
    return nn.functional.interpolate(patches, shape[1:])


def images(shape: tuple[int, ...], count: int, client: int) -> tuple[Tensor, Tensor]:
    """Each is its class's pattern under noise. Gives them with their labels."""
    draw = torch.Generator().manual_seed(1 + client)
    classes, others = torch.randint(CLASSES, (2, count), generator=draw)
    inputs = torch.empty(count, *shape).uniform_(-1, 1, generator=draw)
    inputs += class_patterns(shape)[classes]
    return inputs, others.where(torch.rand(count, generator=draw) < MISLABELLED, classes)


def step(model: nn.Module, optimizer: torch.optim.Optimizer, x: Tensor, y: Tensor) -> Tensor:
    optimizer.zero_grad()
    loss = nn.functional.cross_entropy(model(x), y)
    loss.backward()
    optimizer.step()
    return loss.detach()


@dataclass(frozen=True)
class Workload:
    architecture: Callable[[], nn.Module]
    shape: tuple[int, ...]
    optimizer_class: Callable[..., torch.optim.Optimizer]
    lr: float
    batch_size: int
    # Of each client.
    samples: int

    def model(self) -> nn.Module:
        """With the same weights in every process."""
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(0)
            return self.architecture()

    def optimizer(self, parameters: Iterable[Tensor]) -> torch.optim.Optimizer:
        return self.optimizer_class(parameters, lr=self.lr)

    def dataset(self, client: int) -> TensorDataset:
        return TensorDataset(*images(self.shape, self.samples, client))

    def train_epoch(self, model: nn.Module, client: int) -> int:
        """The plain loop, with a fresh optimiser. Gives the samples that it trained on."""
        optimizer, samples = self.optimizer(model.parameters()), 0
        for x, y in DataLoader(self.dataset(client), self.batch_size, shuffle=True):
            step(model, optimizer, x, y)
            samples += len(y)
        return samples

    def held_out_loss(self, weights: Sequence[Any]) -> float:
        model = self.model()
        load_weights(model, weights)
        x, y = images(self.shape, 500, HELD_OUT)
        with torch.no_grad():
            return float(nn.functional.cross_entropy(model(x), y))


def weights_of(model: nn.Module) -> list[Any]:
    return [tensor.numpy() for tensor in model.state_dict().values()]


def load_weights(model: nn.Module, weights: Sequence[Any]) -> None:
    model.load_state_dict(dict(zip(model.state_dict(), map(torch.as_tensor, weights), strict=True)))


cifar = partial(Workload, shape=(3, 32, 32), optimizer_class=torch.optim.SGD, batch_size=10)

WORKLOADS = {
    # The `launch` contest's, on data of Fashion-MNIST's shape and size.
    "cnn": Workload(Cnn, (1, 28, 28), torch.optim.AdamW, lr=0.001, batch_size=128, samples=15_000),
    "cifar-cnn": cifar(cifar_cnn, lr=0.03, samples=50),
    "cifar-mlp": cifar(cifar_mlp, lr=0.005, samples=50),
}


@cache
def shared_model(name: str) -> nn.Module:
    """One for all the clients that a process plays, which spares each the cost of making it."""
    return WORKLOADS[name].model()
