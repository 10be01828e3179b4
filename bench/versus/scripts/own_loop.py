"""plain|regatta: one training loop on a DataLoader, or with Regatta's three lines and run.log."""

import sys
import time
from collections.abc import Iterator

import torch
from torch import Tensor
from torch.optim.lr_scheduler import OneCycleLR
from torch.utils.data import DataLoader, Dataset

from bench.versus.scripts.workloads import WORKLOADS, images, step, weights_of

BATCH, STEPS_PER_EPOCH, EPOCHS = 48, 128, 4
WORKLOAD = WORKLOADS["cnn"]


class Images(Dataset[tuple[Tensor, Tensor]]):
    """Read sample by sample, which a TensorDataset need not be."""

    def __init__(self) -> None:
        self.inputs, self.labels = images(WORKLOAD.shape, BATCH * STEPS_PER_EPOCH, client=0)

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: int) -> tuple[Tensor, Tensor]:
        return self.inputs[index], self.labels[index]


def main(plain: bool) -> None:
    data, model = Images(), WORKLOAD.model()
    optimizer = WORKLOAD.optimizer(model.parameters())
    scheduler = OneCycleLR(optimizer, WORKLOAD.lr, total_steps=EPOCHS * STEPS_PER_EPOCH)
    batches: Iterator[list[Tensor]]
    if plain:
        torch.manual_seed(0)
        loader = DataLoader(data, BATCH, shuffle=True)
        batches = (batch for _ in range(EPOCHS) for batch in loader)
    else:
        import regatta

        run = regatta.init(batch_size=BATCH, epochs=EPOCHS)
        run.attach(model, optimizer, scheduler)
        batches = run.batches(data)

    start, steps, samples = 0.0, 0, 0
    for x, y in batches:
        start = start or time.perf_counter()
        loss = step(model, optimizer, x, y)
        scheduler.step()
        if not plain:
            run.log(loss=loss)
        steps, samples = steps + 1, samples + len(y)
    seconds = (time.perf_counter() - start) / steps
    final_loss = WORKLOAD.held_out_loss(weights_of(model))
    print(f"\nseconds {seconds}\nsamples {samples}\nloss {final_loss}", flush=True)


if __name__ == "__main__":
    main({"plain": True, "regatta": False}[sys.argv[1]])
