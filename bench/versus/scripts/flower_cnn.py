"""ADDRESS DATA SHARD SHARDS usual|tuned: a Flower client that trains the cnn for an epoch."""

import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import flwr
import torch
from torch import Tensor

from tools.reference import Cnn, as_input, read_idx

MEAN, STD, BATCH = 0.286, 0.353, 128

Batches = Iterable[tuple[Tensor, Tensor]]


def usual_batches(root: Path, shard: slice) -> Batches:
    from torchvision import datasets, transforms  # The tuned client saves this import's time.

    transform = transforms.Compose([transforms.ToTensor(), transforms.Normalize(MEAN, STD)])
    images = datasets.FashionMNIST(root, transform=transform)
    own = torch.utils.data.Subset(images, range(len(images))[shard])
    return torch.utils.data.DataLoader(own, batch_size=BATCH, shuffle=True)


def tuned_batches(root: Path, shard: slice) -> Batches:
    images, labels = (part[shard] for part in read_idx(root / "FashionMNIST/raw", "train"))
    for chosen in torch.randperm(len(labels)).split(BATCH):
        inputs = as_input(images[chosen], MEAN, STD)
        yield inputs.contiguous(memory_format=torch.channels_last), labels[chosen]


class Trainer(flwr.client.NumPyClient):  # type: ignore[misc]
    def __init__(self, batches: Batches, tuned: bool) -> None:
        self.batches, self.tuned, self.model = batches, tuned, Cnn()
        if tuned:
            # Pooling before the ReLU is the same function on a quarter of the values.
            for at in (1, 4):
                self.model.net[at], self.model.net[at + 1] = (
                    torch.nn.MaxPool2d(2),
                    torch.nn.ReLU(True),
                )
            self.model.to(memory_format=torch.channels_last)  # type: ignore[call-overload]

    def get_parameters(self, config: object) -> list[Any]:
        return [tensor.numpy() for tensor in self.model.state_dict().values()]

    def fit(self, arrays: list[Any], config: object) -> tuple[list[Any], int, dict[str, float]]:
        names = self.model.state_dict()
        self.model.load_state_dict(dict(zip(names, map(torch.tensor, arrays), strict=True)))
        optimizer = torch.optim.AdamW(self.model.parameters(), lr=0.001, fused=self.tuned)
        samples = 0
        for images, labels in self.batches:
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(self.model(images), labels).backward()
            optimizer.step()
            samples += len(labels)
        return self.get_parameters(config), samples, {}


if __name__ == "__main__":
    address, data, number, shards, loop = sys.argv[1:]
    make = tuned_batches if loop == "tuned" else usual_batches
    trainer = Trainer(make(Path(data), slice(int(number), None, int(shards))), loop == "tuned")
    flwr.client.start_client(server_address=address, client=trainer.to_client())
