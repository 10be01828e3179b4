"""Training speed on one thread of one core: Regatta against PyTorch in Python, on Fashion-MNIST.

Regatta's figure is a real `single` job's, so it includes moving the model and its optimiser between
the worker and the coordinator in each epoch. Each side warms up first.
"""

import argparse
import os
import statistics
import time
from collections.abc import Iterable

import torch
from torch import Tensor
from torch.utils.data import DataLoader, Subset
from torchvision import datasets, transforms

from bench.common import fashion_mnist_root, fresh_cluster, wait_quietly
from tools.cluster import Cluster
from tools.reference import Cnn, Mlp

MEAN, STD, BATCH = 0.286, 0.353, 128
SAMPLES = {"cnn": 6400, "mlp": 25600}
TARGETS = {"cnn": 1.8, "mlp": 12}

Batches = Iterable[tuple[Tensor, Tensor]]


def regatta_speed(cluster: Cluster, model: str) -> float:
    normalize = {"mean": [MEAN], "std": [STD]}
    job = {
        "model": {model: {}},
        "data": {"builtin": "fashion_mnist", "normalize": normalize, "limit": SAMPLES[model]},
        "optimizer": {"adamw": {"lr": 0.001}} if model == "cnn" else {"sgd": {"lr": 0.01}},
        "batch_size": BATCH,
        "strategy": {"single": {"epochs": 2}},
        "evaluation": {"every_rounds": 0, "max_batches": 1},
    }
    epoch = wait_quietly(cluster, cluster.submit(job)).rounds[1]
    return float(epoch["samples"] / epoch["seconds"])


def python_speed(model: str, warm_up: Batches, batches: Batches) -> float:
    module = Cnn() if model == "cnn" else Mlp()
    optimizer = (
        torch.optim.AdamW(module.parameters(), lr=0.001)
        if model == "cnn"
        else torch.optim.SGD(module.parameters(), lr=0.01)
    )

    def train(epoch: Batches) -> float:
        start = time.perf_counter()
        for images, labels in epoch:
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(module(images), labels).backward()
            optimizer.step()
        return time.perf_counter() - start

    train(warm_up)
    return SAMPLES[model] / train(batches)


def usual_loader(cluster: Cluster, model: str) -> Batches:
    """torchvision's own data set class, on the files that Regatta has cached."""
    transform = transforms.Compose([transforms.ToTensor(), transforms.Normalize(MEAN, STD)])
    images = datasets.FashionMNIST(fashion_mnist_root(cluster), transform=transform)
    return DataLoader(Subset(images, range(SAMPLES[model])), batch_size=BATCH, shuffle=True)


def compare(cluster: Cluster, model: str, repeats: int) -> None:
    speeds: dict[str, list[float]] = {"Regatta": [], "usual loop": [], "prepared batches": []}
    for _ in range(repeats):
        speeds["Regatta"].append(regatta_speed(cluster, model))
        loader = usual_loader(cluster, model)
        prepared = list(loader)
        speeds["usual loop"].append(python_speed(model, prepared[:20], loader))
        speeds["prepared batches"].append(python_speed(model, prepared[:20], prepared))
    ours = statistics.median(speeds["Regatta"])
    for name, values in speeds.items():
        median = statistics.median(values)
        ratio = "" if name == "Regatta" else f"Regatta is {ours / median:.2f}x"
        target = f" (target {TARGETS[model]}x)" if name == "usual loop" else ""
        spread = f"({min(values):.0f} to {max(values):.0f})"
        print(f"{model} {name:17}{median:7.0f} samples/s {spread:20}{ratio}{target}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=3)
    repeats = parser.parse_args().repeats
    os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
    torch.set_num_threads(1)
    with fresh_cluster() as cluster:
        cluster.start_workers(1, "--device=cpu")
        for model in SAMPLES:
            compare(cluster, model, repeats)


if __name__ == "__main__":
    main()
