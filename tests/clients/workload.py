"""A user's model, loss and data. As a script, a worker for them: ID SWITCHES.

Files in the folder SWITCHES make its training steps slow, hang or fail.
"""

import signal
import sys
import time
from contextlib import suppress
from pathlib import Path

import torch
from torch import nn
from torch.utils.data import TensorDataset

SAMPLES = 250
# Those that the default holdout leaves.
TRAINING_SAMPLES = 200
FEATURES = 6
CLASSES = 3


class Net(nn.Module):
    """With a frozen layer, BatchNorm, tied weights and dropout."""

    def __init__(self, dropout=0.1, width=20, seed=1):
        super().__init__()
        self.frozen = nn.Linear(FEATURES, width).requires_grad_(False)
        self.first = nn.Linear(width, width, bias=False)
        self.norm = nn.BatchNorm1d(width)
        self.dropout = nn.Dropout(dropout)
        self.second = nn.Linear(width, width, bias=False)
        self.second.weight = self.first.weight
        self.head = nn.Linear(width, CLASSES)
        generator = torch.Generator().manual_seed(seed)
        for parameter in (*self.frozen.parameters(), self.first.weight, *self.head.parameters()):
            nn.init.normal_(parameter, std=0.3, generator=generator)

    def forward(self, x):
        x = self.norm(self.first(self.frozen(x).tanh())).tanh()
        return self.head(self.second(self.dropout(x)).tanh())


def focal_loss(logits, labels):
    surprise = nn.functional.cross_entropy(logits, labels, reduction="none")
    return ((1 - (-surprise).exp()) ** 2 * surprise).mean()


def make_data(count=SAMPLES, seed=0):
    labels = torch.arange(count) % CLASSES
    inputs = torch.randn(count, FEATURES, generator=torch.Generator().manual_seed(seed))
    inputs[torch.arange(count), labels] += 2
    return TensorDataset(inputs, labels)


def job_for(strategy=None, count=2, **fields):
    return {
        "seed": 5,
        "model": {"external": {"name": "net"}},
        "optimizer": {"sgd": {"lr": 0.05, "momentum": 0.9}},
        "batch_size": 16,
        "strategy": strategy or {"fedavg": {"rounds": 2}},
        "workers": {"count": count, "min": count},
    } | fields


def fumble(switches, name):
    def once(switch):
        with suppress(FileNotFoundError):
            (switches / f"{name}-{switch}").unlink()
            return True
        return False

    if (switches / "slow").exists() or (switches / f"{name}-slow").exists():
        time.sleep(0.03)
    if once("throw"):
        raise OSError("the disk hiccupped")
    if once("hang"):
        time.sleep(300)
    if once("wedge"):
        # As a call into native code that never returns.
        signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        time.sleep(300)


def main(name, switches):
    import regatta

    def loss_fn(logits, labels):
        if logits.requires_grad:
            fumble(Path(switches), name)
        return focal_loss(logits, labels)

    torch.set_num_threads(1)
    regatta.Worker(Net(), make_data(), loss_fn=loss_fn, name="net", id=name, device="cpu").run()


if __name__ == "__main__":
    main(*sys.argv[1:])
