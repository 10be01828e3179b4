"""A LightningModule under fedavg. The four marked lines are all that is Regatta's."""

import lightning
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import regatta


class Regression(lightning.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.net = nn.Sequential(nn.Linear(4, 16), nn.Tanh(), nn.Linear(16, 1))

    def training_step(self, batch: list[torch.Tensor], _: int) -> torch.Tensor:
        loss = nn.functional.mse_loss(self.net(batch[0]), batch[1])
        self.log("loss", loss, on_step=False, on_epoch=True)
        return loss

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.parameters(), 0.02)


def data_of(shard: int) -> TensorDataset:
    x = torch.randn(200 + 100 * shard, 4, generator=torch.Generator().manual_seed(shard))
    return TensorDataset(x, x[:, :1] * x[:, 1:2].tanh() + x[:, 2:3])


if __name__ == "__main__":
    run = regatta.init()  # 1
    model = Regression()
    for task in run.rounds(model):  # 2
        data = data_of(task.shard)  # 3
        trainer = lightning.Trainer(
            max_epochs=task.local_epochs,
            accelerator=run.device.type,
            devices=[run.device.index] if run.device.type == "cuda" else 1,
            logger=False,
            enable_checkpointing=False,
            enable_progress_bar=False,
            enable_model_summary=False,
        )
        trainer.fit(model, DataLoader(data, task.batch_size, shuffle=True))
        task.send(samples=len(data), metrics=trainer.callback_metrics)  # 4
