"""A training script for unmodified torchft. It prints a line for each step that commits."""

import json
import sys
import time
from datetime import timedelta

import torch
import torchft
from torch.distributed import TCPStore
from torchft.checkpointing.pg_transport import PGTransport

TIMEOUT = timedelta(seconds=20)


def main(number):
    torch.set_num_threads(1)
    torch.manual_seed(number)
    model = torch.nn.Linear(4, 1)
    inner = torch.optim.Adam(model.parameters(), lr=0.02)

    def load(state):
        model.load_state_dict(state["model"])
        inner.load_state_dict(state["optimizer"])

    store = TCPStore("localhost", 0, is_master=True, wait_for_workers=False)
    group = torchft.ProcessGroupGloo(TIMEOUT)
    manager = torchft.Manager(
        pg=group,
        load_state_dict=load,
        state_dict=lambda: {"model": model.state_dict(), "optimizer": inner.state_dict()},
        min_replica_size=1,
        replica_id=f"replica_{number}",
        rank=0,
        world_size=1,
        store_addr="localhost",
        store_port=store.port,
        hostname="localhost",
        timeout=TIMEOUT,
        quorum_retries=5,
        checkpoint_transport=PGTransport(group, TIMEOUT, torch.device("cpu")),
    )
    optimizer = torchft.Optimizer(manager, inner)
    for _ in range(20000):
        before = manager.current_step()
        inputs = torch.randn(32, 4)
        optimizer.zero_grad()
        loss = (model(inputs) - inputs.sum(1, keepdim=True)).square().mean()
        loss.backward()
        # torchft 0.2.0's DistributedDataParallel raises if a peer dies before its hook runs.
        for parameter in model.parameters():
            manager.allreduce(parameter.grad).wait()
        optimizer.step()
        if manager.current_step() > before:
            line = {
                "step": manager.current_step(),
                "replicas": manager.num_participants(),
                "loss": loss.item(),
                "weights": model.weight.tolist(),
            }
            print(json.dumps(line), flush=True)
        time.sleep(0.02)


if __name__ == "__main__":
    main(int(sys.argv[1]))
