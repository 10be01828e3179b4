"""MODEL WRAPPER BATCH STEPS RANK RANKS PORT: PyTorch's eager step on prepared batches.

It prints the time of each step that commits, and at the end its peak memory above the idle process.
"""

import os
import sys
import time
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
from torch import Tensor, distributed, nn
from torch._C._distributed_c10d import TCPStore
from torch.distributed.device_mesh import init_device_mesh

from tools.processes import status_field
from tools.reference import Mlp

# torchft's own examples give Gloo this long, which is also both lighthouses' heartbeat timeout.
TIMEOUT = timedelta(seconds=5)

Loss = Callable[[Any], Tensor]


def classifier(shape: tuple[int, ...], classes: int, layout: Any = torch.contiguous_format) -> Loss:
    inputs, labels = torch.randn(shape).to(memory_format=layout), torch.randint(classes, shape[:1])
    return lambda model: nn.functional.cross_entropy(model(inputs), labels)


def builder(name: str, batch: int) -> tuple[Callable[[], nn.Module], Loss]:
    """What the model needs is imported here, and so counts as idle memory."""
    if name == "gpt2":
        from transformers import GPT2Config, GPT2LMHeadModel

        config = GPT2Config(n_layer=4, n_head=4, n_embd=256, use_cache=False)
        ids = torch.randint(config.vocab_size, (batch, 128))
        return lambda: GPT2LMHeadModel(config), lambda model: model(ids, labels=ids).loss
    if name == "resnet50":
        from torchvision.models import resnet50

        layout = torch.channels_last
        return lambda: resnet50().to(memory_format=layout), classifier(
            (batch, 3, 224, 224), 1000, layout
        )
    if name == "wide":
        layers = [
            nn.Linear(16, 2048),
            nn.ReLU(),
            nn.Linear(2048, 2048),
            nn.ReLU(),
            nn.Linear(2048, 10),
        ]
        return lambda: nn.Sequential(*layers), classifier((batch, 16), 10)
    return Mlp, classifier((batch, 1, 28, 28), 10)


def with_torchft(model: nn.Module, optimizer: Any, rank: int) -> tuple[Any, Any]:
    import torchft
    from torchft.checkpointing.pg_transport import PGTransport

    store = TCPStore("localhost", 0, is_master=True, wait_for_workers=False)
    group = torchft.ProcessGroupGloo(TIMEOUT)
    manager = torchft.Manager(
        pg=group,
        load_state_dict=model.load_state_dict,
        state_dict=model.state_dict,
        min_replica_size=2,
        replica_id=f"replica_{rank}",
        rank=0,
        world_size=1,
        store_addr="localhost",
        store_port=store.port,
        hostname="localhost",
        timeout=TIMEOUT,
        quorum_timeout=timedelta(minutes=2),
        checkpoint_transport=PGTransport(group, TIMEOUT, torch.device("cpu")),
    )
    manager.keep_alive = store
    return manager, torchft.Optimizer(manager, optimizer)


def one_bucket(manager: Any, model: nn.Module) -> Callable[[], None]:
    """Gives what averages the gradients, in one bucket as torchft's DDP wrapper would make. That
    wrapper raises when a peer dies."""
    parameters = list(model.parameters())
    sizes = [parameter.numel() for parameter in parameters]
    bucket = torch.zeros(sum(sizes))
    views = [v.view_as(p) for v, p in zip(bucket.split(sizes), parameters, strict=True)]

    def average() -> None:
        for view, parameter in zip(views, parameters, strict=True):
            if parameter.grad is not None:
                parameter.grad = view.copy_(parameter.grad)
        manager.allreduce(bucket).wait()

    return average


def main(name: str, wrapper: str, batch: int, steps: int, rank: int, ranks: int, port: int) -> None:
    make, loss_of = builder(name, batch)
    if wrapper in ("ddp", "fsdp"):
        from torch.distributed.fsdp import fully_shard

        distributed.init_process_group(
            "gloo", f"tcp://127.0.0.1:{port}", rank=rank, world_size=ranks
        )
    idle = status_field(os.getpid(), "VmRSS")
    model: Any = make()
    if wrapper == "ddp":
        model = nn.parallel.DistributedDataParallel(
            model, gradient_as_bucket_view=True, static_graph=True
        )
    if wrapper == "fsdp":
        mesh = init_device_mesh("cpu", (ranks,))
        for part in [*model.transformer.h, model]:
            fully_shard(part, mesh=mesh)
    parameters = list(model.parameters())
    small = name in ("mlp", "wide")
    optimizer: Any = (torch.optim.SGD if small else torch.optim.Adam)(parameters, 1e-4, fused=True)
    manager = None
    if wrapper == "torchft":
        manager, optimizer = with_torchft(model, optimizer, rank)
        average = one_bucket(manager, model)
    for _ in range(steps):
        before = manager.current_step() if manager else 0
        optimizer.zero_grad()
        loss_of(model).backward()
        if manager:
            average()
        optimizer.step()
        if not manager or manager.current_step() > before:
            print("step", time.time(), flush=True)
    print("peak", (status_field(os.getpid(), "VmHWM") - idle) / 1024, flush=True)
    # Its peers may be gone, and a torchft manager would wait for them.
    os._exit(0)


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2], *map(int, sys.argv[3:]))
