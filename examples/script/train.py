"""Finds the rare images that hold a cross. An ordinary training script, but for the marked lines.

python train.py
regatta run job.json
regatta submit job.json
torchrun --nproc-per-node 2 train.py
"""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.lr_scheduler import OneCycleLR
from torch.utils.data import Dataset

import regatta

SIDE = 8


class Strokes(Dataset[tuple[Tensor, Tensor]]):
    """Noisy images of a line. One in five has a second line across it."""

    def __init__(self, count: int, seed: int, augment: bool) -> None:
        draw = torch.Generator().manual_seed(seed)
        self.augment = augment
        self.labels = (torch.rand(count, generator=draw) < 0.2).long()
        self.images = 0.3 * torch.randn(count, 1, SIDE, SIDE, generator=draw)
        rows, columns = torch.randint(SIDE, (2, count), generator=draw)
        self.images[torch.arange(count), 0, rows, :] += 1
        self.images[torch.arange(count), 0, :, columns] += self.labels[:, None]

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: int) -> tuple[Tensor, Tensor]:
        image = self.images[index]
        if self.augment and torch.rand(()) < 0.5:
            image = image.flip(-1)
        return image, self.labels[index]


def make_model(width: int) -> nn.Module:
    return nn.Sequential(
        nn.Conv2d(1, width, 3, padding=1, bias=False),
        nn.BatchNorm2d(width),
        nn.ReLU(),
        nn.AdaptiveAvgPool2d(2),
        nn.Flatten(),
        nn.Dropout(0.1),
        nn.Linear(4 * width, 2),
    )


def parameter_groups(model: nn.Module) -> list[dict[str, Any]]:
    """Only matrices decay."""
    return [
        {"params": [p for p in model.parameters() if p.ndim > 1], "weight_decay": 0.05},
        {"params": [p for p in model.parameters() if p.ndim == 1], "weight_decay": 0.0},
    ]


def f1_of(counts: Tensor) -> float:
    """From the true positives, the predicted positives and the actual ones."""
    return float(2 * counts[0] / (counts[1] + counts[2]).clamp(min=1))


def main() -> None:
    run = regatta.init(batch_size=32, epochs=3)  # 1
    torch.set_default_dtype(getattr(torch, run.config.get("dtype", "float32")))
    train_set = Strokes(run.config.get("samples", 2000), seed=1, augment=True)
    test_set = Strokes(400, seed=2, augment=False)
    model = make_model(run.config.get("width", 16)).to(run.device)
    run.fully_shard(model)  # Only fsdp needs this line.
    optimizer = torch.optim.AdamW(parameter_groups(model))
    scheduler = OneCycleLR(optimizer, 0.03, total_steps=run.total_steps(train_set))

    def evaluate(model: nn.Module, batches: Iterable[list[Tensor]]) -> dict[str, Any]:
        losses, counts = [], torch.zeros(3, dtype=torch.long)
        for x, y in batches:
            logits = model(x.to(run.device)).cpu()
            losses.append(nn.functional.cross_entropy(logits, y, reduction="none"))
            found = logits.argmax(1)
            counts += torch.stack([(found & y).sum(), found.sum(), y.sum()])
        return {"loss": torch.cat(losses).mean(), "f1": regatta.Pooled(counts, f1_of)}

    run.attach(model, optimizer, scheduler, test=test_set, evaluate=evaluate)  # 2
    for x, y in run.batches(train_set, num_workers=2):  # 3
        optimizer.zero_grad()
        loss = nn.functional.cross_entropy(model(x.to(run.device)), y.to(run.device))
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimizer.step()
        scheduler.step()
        run.log(loss=loss)

    if run.is_main:
        (run.out_dir / "report.txt").write_text(f"F1 after {run.step} steps: {run.metrics['f1']}\n")


if __name__ == "__main__":
    main()
