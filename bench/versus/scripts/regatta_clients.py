"""The script of a `fedavg` job, whose config names the workload."""

import regatta
from bench.versus.scripts.workloads import WORKLOADS, step


def main() -> None:
    run = regatta.init()
    workload = WORKLOADS[run.config["workload"]]
    model = workload.model()
    optimizer = workload.optimizer(model.parameters())
    run.attach(model, optimizer)
    for x, y in run.batches(workload.dataset):
        step(model, optimizer, x, y)


if __name__ == "__main__":
    main()
