"""The built-in `mlp`, `cnn` and `resnet50`, with the names that their results have."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import nn

from regatta._errors import RegattaError
from regatta._extras import missing_extra
from regatta.v1.job_pb2 import JobSpec


class Mlp(nn.Sequential):
    def forward(self, input: torch.Tensor) -> Any:
        return super().forward(input.flatten(1))


class Cnn(nn.Module):
    def __init__(self, shape: Sequence[int], outputs: int) -> None:
        super().__init__()
        self.net = nn.Sequential(
            *(nn.Conv2d(shape[0], 32, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2)),
            *(nn.Conv2d(32, 64, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2)),
            nn.Flatten(),
            nn.Linear(64 * (shape[1] // 4) * (shape[2] // 4), 128),
            nn.ReLU(),
            nn.Linear(128, outputs),
        )

    def forward(self, images: torch.Tensor) -> Any:
        return self.net(images)


def make_network(job: JobSpec, description: Mapping[str, Any]) -> nn.Module:
    """`description` is the content of preprocess.json. The weights are still to be loaded."""
    shape, classes = description["input_shape"], description["classes"]
    outputs = description.get("targets") or (1 if job.loss == "bce" and classes == 2 else classes)
    if job.model.HasField("cnn"):
        return Cnn(shape, outputs)
    if job.model.HasField("resnet50"):
        if missing := missing_extra("load", "torchvision"):
            raise RegattaError(f"regatta.load: {missing}")
        from torchvision.models import resnet50

        module = resnet50(num_classes=outputs)
        module.conv1 = nn.Conv2d(shape[0], 64, 7, stride=2, padding=3, bias=False)
        return module  # type: ignore[no-any-return]
    widths = [math.prod(shape), *job.model.mlp.hidden]
    layers: list[nn.Module] = []
    for at, width in enumerate(widths[1:]):
        layers += [nn.Linear(widths[at], width), nn.ReLU()]
        layers += [nn.Dropout(job.model.mlp.dropout)] * (at == 0)
    return Mlp(*layers, nn.Linear(widths[-1], outputs, bias=False))
