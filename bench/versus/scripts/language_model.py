"""[ddp|fsdp|torchft SETUP]: one rank of a transformer's training, under Regatta or under that peer.

SETUP is JSON, and Regatta's is the job's config. The model, the data and the loop are the same for
all. At its end each rank prints its mean step after the warm-up, and its peak memory.
"""

import json
import os
import statistics
import sys
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, distributed, nn
from torch.utils.data import DataLoader, DistributedSampler

from tools.processes import status_field

# This share of the tokens is random, so the loss stays far enough from 0 to compare by ratio.
NOISE = 0.3


@dataclass(frozen=True)
class Setup:
    width: int
    layers: int
    words: int
    tokens: int
    # Of each rank.
    batch_size: int
    # An epoch has this many steps, of which the first tenth are the warm-up.
    steps: int
    ranks: int = 2
    loaders: int = 0
    shard: str = "full"

    def dataset(self) -> Any:
        """Sentences that count upwards. A list is read sample by sample on every side."""
        draw = torch.Generator().manual_seed(1)
        shape = (self.steps * self.ranks * self.batch_size, self.tokens + 1)
        others = torch.randint(self.words, shape, generator=draw)
        counting = (others[:, :1] + torch.arange(shape[1])) % self.words
        return list(others.where(torch.rand(shape, generator=draw) < NOISE, counting))


class Transformer(nn.Module):
    def __init__(self, setup: Setup) -> None:
        """With the same weights in every process."""
        super().__init__()
        torch.manual_seed(0)
        width = setup.width
        self.words = nn.Embedding(setup.words, width)
        self.places = nn.Embedding(setup.tokens, width)
        self.blocks = nn.ModuleList(
            nn.TransformerEncoderLayer(width, 4, 4 * width, 0.0, batch_first=True, norm_first=True)
            for _ in range(setup.layers)
        )
        self.head = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, setup.words))

    def forward(self, sentences: Tensor) -> Tensor:
        """Gives the loss."""
        inputs, labels = sentences[:, :-1], sentences[:, 1:]
        mask = nn.Transformer.generate_square_subsequent_mask(inputs.shape[1])
        hidden = self.words(inputs) + self.places(torch.arange(inputs.shape[1]))
        for block in self.blocks:
            hidden = block(hidden, mask, is_causal=True)
        return nn.functional.cross_entropy(self.head(hidden).flatten(0, 1), labels.flatten())


def optimizer_of(model: nn.Module) -> torch.optim.Optimizer:
    return torch.optim.AdamW(model.parameters(), 3e-4, fused=True)


def train(
    model: nn.Module,
    optimizer: torch.optim.Optimizer,
    batches: Iterable[Tensor],
    after_backward: Callable[[Tensor], object],
) -> None:
    starts, losses, samples = [], [], 0
    for batch in batches:
        starts.append(time.perf_counter())
        optimizer.zero_grad()
        loss = model(batch)
        loss.backward()
        after_backward(loss)
        optimizer.step()
        losses.append(loss.item())
        samples += len(batch)
    # Regatta's loop ends only after its last checkpoint, so the peak includes that.
    timed = starts[len(starts) // 10 :]
    figures = {
        "ms": 1000 * (timed[-1] - timed[0]) / (len(timed) - 1),
        "MiB": status_field(os.getpid(), "VmHWM") / 1024,
        # Under a worker, the parent is the host, which sends the checkpoints.
        "parent": status_field(os.getppid(), "VmHWM") / 1024,
        "samples": samples,
        "loss": statistics.mean(losses[len(losses) // 2 :]),
    }
    # In one write, since the ranks of a launcher share their output.
    os.write(1, "".join(f"\n{name} {value}\n" for name, value in figures.items()).encode())


def under_regatta() -> None:
    import regatta

    run = regatta.init()
    setup = Setup(**run.config)
    model = Transformer(setup)
    run.fully_shard(model, model.blocks)
    optimizer = optimizer_of(model)
    run.attach(model, optimizer)
    batches = run.batches(setup.dataset(), num_workers=setup.loaders)
    train(model, optimizer, batches, lambda loss: run.log(loss=loss))


def loader_of(setup: Setup) -> Iterable[Tensor]:
    data = setup.dataset()
    sampler: Any = DistributedSampler(data, setup.ranks, int(os.environ["RANK"]))
    return DataLoader(data, setup.batch_size, sampler=sampler, num_workers=setup.loaders)


def under_ddp(setup: Setup) -> None:
    distributed.init_process_group("gloo")
    model = nn.parallel.DistributedDataParallel(
        Transformer(setup), gradient_as_bucket_view=True, static_graph=True
    )
    train(model, optimizer_of(model), loader_of(setup), lambda _: None)
    distributed.barrier()


def under_fsdp(setup: Setup) -> None:
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    distributed.init_process_group("gloo")
    model, mesh = Transformer(setup), init_device_mesh("cpu", (setup.ranks,))
    for block in model.blocks:
        fully_shard(block, mesh=mesh, reshard_after_forward=setup.shard == "full")
    fully_shard(model, mesh=mesh, reshard_after_forward=False)
    train(model, optimizer_of(model), loader_of(setup), lambda _: None)
    distributed.barrier()


def under_torchft(setup: Setup) -> None:
    from bench.versus.scripts.torch_rank import one_bucket, with_torchft

    model = Transformer(setup)
    manager, optimizer = with_torchft(model, optimizer_of(model), int(os.environ["RANK"]))
    average = one_bucket(manager, model)
    train(model, optimizer, loader_of(setup), lambda _: average())
    if manager.current_step() != setup.steps:
        raise AssertionError(f"{manager.current_step()} of {setup.steps} steps were committed")


if __name__ == "__main__":
    if len(sys.argv) == 1:
        under_regatta()
    else:
        peers = {"ddp": under_ddp, "fsdp": under_fsdp, "torchft": under_torchft}
        peers[sys.argv[1]](Setup(**json.loads(sys.argv[2])))
        # Its peers may be gone, and a torchft manager would wait for them.
        os._exit(0)
