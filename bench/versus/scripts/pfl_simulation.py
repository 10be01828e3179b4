"""WORKLOAD CLIENTS PER_ROUND ROUNDS FOLDER: one of the processes of FedAvg in pfl-research."""

import os
import sys
import time
from pathlib import Path
from typing import Any

import numpy as np
import torch
from pfl.aggregate.simulate import SimulatedBackend
from pfl.algorithm import FederatedAveraging, NNAlgorithmParams
from pfl.callback.base import TrainingProcessCallback
from pfl.data import FederatedDataset, get_user_sampler
from pfl.data.dataset import Dataset
from pfl.hyperparam import NNEvalHyperParams, NNTrainHyperParams
from pfl.metrics import Metrics, Weighted
from pfl.model.pytorch import PyTorchModel
from torch import Tensor, nn

from bench.versus.scripts.workloads import WORKLOADS, weights_of


class WithLoss(nn.Module):
    """pfl owns the loop, and asks the model for these two methods."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model, self.samples = model, 0

    def loss(self, x: Tensor, y: Tensor) -> Tensor:
        self.samples += len(y)
        return nn.functional.cross_entropy(self.model(x), y)

    def metrics(self, x: Tensor, y: Tensor) -> dict[str, Any]:
        # pfl always evaluates in its first round, which is not timed.
        return {"batch size": Weighted(len(y), 1)}


class Clock(TrainingProcessCallback):  # type: ignore[misc]
    def after_central_iteration(self, *_: object, **__: object) -> tuple[bool, Metrics]:
        print("merged", time.time(), flush=True)
        return False, Metrics()


def main(name: str, clients: int, per_round: int, rounds: int, folder: Path) -> None:
    # The processes share out a round's clients by drawing the same ones.
    np.random.seed(0)
    workload = WORKLOADS[name]
    module = WithLoss(workload.model())
    data = FederatedDataset(
        lambda client: Dataset(workload.dataset(client).tensors),
        get_user_sampler("minimize_reuse", list(range(clients))),
    )
    FederatedAveraging().run(
        NNAlgorithmParams(
            central_num_iterations=rounds,
            evaluation_frequency=rounds,
            train_cohort_size=per_round,
            val_cohort_size=None,
        ),
        SimulatedBackend(training_data=data, val_data=None),
        PyTorchModel(module, workload.optimizer_class, torch.optim.SGD(module.parameters(), 1.0)),
        NNTrainHyperParams(
            local_batch_size=workload.batch_size,
            local_num_epochs=1,
            local_learning_rate=workload.lr,
        ),
        NNEvalHyperParams(local_batch_size=None),
        callbacks=[Clock()],
        send_metrics_to_platform=False,
    )
    print("samples", module.samples, flush=True)
    if os.environ["PFL_WORKER_RANK"] == "0":
        np.savez(folder / "model.npz", *weights_of(module.model))
    # pfl leaves its group open, and Gloo's threads may then abort the exit.
    if torch.distributed.is_initialized():
        torch.distributed.barrier()
        torch.distributed.destroy_process_group()


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]), int(sys.argv[3]), int(sys.argv[4]), Path(sys.argv[5]))
