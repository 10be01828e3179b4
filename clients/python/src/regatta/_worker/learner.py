"""A model with its optimiser: one step at a time."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import nn

from regatta._report import as_settings
from regatta._worker.data import Split
from regatta._worker.device import choose_precision, describe_device, seed_generators
from regatta._worker.model import Model
from regatta._worker.tensors import Tensors
from regatta._worker.workload import Workload
from regatta.v1.job_pb2 import JobSpec

_OPTIMIZERS: dict[str, Any] = {
    "sgd": torch.optim.SGD,
    "adam": torch.optim.Adam,
    "adamw": torch.optim.AdamW,
}
_AUTOCAST_TYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}
# The numbers of PyTorch's GradScaler.
_FIRST_SCALE = 65536.0
_STEPS_BEFORE_GROWTH = 2000.0


class Learner:
    def __init__(self, job: JobSpec, workload: Workload, model: Model) -> None:
        self.model = model
        self.device = workload.device
        self.precision = choose_precision(job.precision, describe_device(self.device))
        self._job = job
        self._objective = workload.objective
        self._anchors: list[torch.Tensor] = []
        self.load_inner_state({})

    def inner_state(self) -> Tensors:
        """The optimiser's live tensors, and the loss scale."""
        state = {"loss_scale": torch.tensor([self._scale, self._steady_steps], device="cpu")}
        for index, memories in self._optimizer.state_dict()["state"].items():
            state |= {f"{index}/{name}": v for name, v in memories.items() if v is not None}
        return state

    def load_inner_state(self, state: Tensors) -> None:
        """Copies what `inner_state` gave. With nothing, it starts afresh."""
        [(kind, settings)] = (
            item for item in as_settings(self._job.optimizer).items() if item[0] in _OPTIMIZERS
        )
        self._optimizer: torch.optim.Optimizer = _OPTIMIZERS[kind](
            self.model.parameters, **settings
        )
        self._scale, self._steady_steps = _FIRST_SCALE, 0.0
        whole = self._optimizer.state_dict()
        for key, value in state.items():
            if key == "loss_scale":
                self._scale, self._steady_steps = value.tolist()
            else:
                index, name = key.split("/")
                whole["state"].setdefault(int(index), {})[name] = value.clone()
        self._optimizer.load_state_dict(whole)

    def anchor(self) -> None:
        """Takes the present weights as those that `proximal_mu` pulls towards."""
        if self._job.strategy.fedavg.proximal_mu > 0:
            self._anchors = [parameter.detach().clone() for parameter in self.model.parameters]

    def step(self, split: Split, indices: Sequence[int], seed: int, rate: float) -> torch.Tensor:
        """Gives the loss, summed over the samples."""
        if self.precision == "fp16":
            loss = self._backward_scaled(split, indices, seed)
        else:
            loss = self._backward(split, indices, seed, 1)
        with torch.no_grad():
            for parameter, anchor in zip(self.model.parameters, self._anchors, strict=False):
                pull = (parameter - anchor).mul_(self._job.strategy.fedavg.proximal_mu)
                parameter.grad = pull if parameter.grad is None else pull.add_(parameter.grad)
        if self._job.optimizer.HasField("clip_grad_norm"):
            nn.utils.clip_grad_norm_(self.model.parameters, self._job.optimizer.clip_grad_norm)
        self._optimizer.param_groups[0]["lr"] = rate
        self._optimizer.step()
        return loss

    def score(self, split: Split, indices: Sequence[int], seed: int) -> tuple[float, int | None]:
        """The sums of the loss and of the right predictions, without autocast."""
        seed_generators(seed, self.device)
        loss_sum, correct_sum = 0.0, None
        with torch.no_grad():
            for part in self._micro_batches(indices):
                loss, correct = self._objective.score(self.model.module, split.batch(part))
                loss_sum += loss * len(part)
                if correct is not None:
                    correct_sum = (correct_sum or 0) + correct
        return loss_sum, correct_sum

    def _micro_batches(self, indices: Sequence[int]) -> Iterator[Sequence[int]]:
        size = self._job.micro_batch_size
        return (indices[begin : begin + size] for begin in range(0, len(indices), size))

    def _backward(
        self, split: Split, indices: Sequence[int], seed: int, scale: float
    ) -> torch.Tensor:
        seed_generators(seed, self.device)
        self._optimizer.zero_grad()
        total = torch.zeros((), dtype=torch.float64, device=self.device)
        for part in self._micro_batches(indices):
            batch = split.batch(part)
            with ExitStack() as stack:
                if dtype := _AUTOCAST_TYPES.get(self.precision):
                    stack.enter_context(torch.autocast(self.device.type, dtype))
                if len(part) == 1:
                    stack.enter_context(_allowing_lone_values(self.model.module))
                loss = self._objective.loss(self.model.module, batch).double()
            (loss * (scale * len(part) / len(indices))).backward()
            total += loss.detach() * len(part)
        return total

    def _backward_scaled(self, split: Split, indices: Sequence[int], seed: int) -> torch.Tensor:
        """Where GradScaler skips a step that overflows, this repeats it at half the scale, so that
        every sample that is counted has been trained on."""
        self._steady_steps += 1
        if self._steady_steps > _STEPS_BEFORE_GROWTH:
            self._scale, self._steady_steps = 2 * self._scale, 0.0
        module = self.model.module
        buffers = {name: buffer.clone() for name, buffer in module.named_buffers()}
        while True:
            loss = self._backward(split, indices, seed, self._scale)
            gradients = [p.grad for p in self.model.parameters if p.grad is not None]
            if self._scale <= 1 or torch.stack([g.norm() for g in gradients]).isfinite().all():
                break
            self._scale, self._steady_steps = self._scale / 2, 0.0
            # Running statistics must count the batch once.
            module.load_state_dict(buffers, strict=False)
        for gradient in gradients:
            gradient.div_(self._scale)
        return loss


@contextmanager
def _allowing_lone_values(module: nn.Module) -> Iterator[None]:
    """BatchNorm refuses to train on one value per channel, and an epoch's last batch may be just
    that. Such a layer then uses its running statistics."""

    def before(layer: nn.Module, inputs: tuple[torch.Tensor, ...]) -> None:
        layer.training = not inputs or inputs[0].numel() > inputs[0].shape[1]

    kinds = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm)
    with ExitStack() as stack:
        for layer in module.modules():
            if isinstance(layer, kinds) and layer.training:
                stack.enter_context(layer.register_forward_pre_hook(before))
                stack.callback(layer.train)
        yield
