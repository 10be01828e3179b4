"""A model with its optimiser: one step at a time."""

import math
from collections.abc import Sequence

import torch
from torch import nn

from regatta._loop.device import describe_device
from regatta._loop.figures import Means
from regatta._loop.generators import seed_generators
from regatta._loop.step_figures import STEPS_PER_NORM, gradient_norm
from regatta._loop.tensors import Tensors
from regatta._worker.data import Split
from regatta._worker.device import AUTOCAST_TYPES, choose_precision
from regatta._worker.model import Model
from regatta._worker.objective import Score
from regatta._worker.optimizer import make_optimizer
from regatta._worker.passes import Passes, cut
from regatta._worker.workload import Workload
from regatta.v1.job_pb2 import JobSpec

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
        self._optimizer = make_optimizer(self._job.optimizer, self.model.parameters)
        self._scale, self._steady_steps = _FIRST_SCALE, 0.0
        self._steps = 0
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

    def backward(self, split: Split, indices: Sequence[int], seed: int) -> float | None:
        """Gives the batch's mean loss, or None if it has no targets."""
        if self.precision == "fp16":
            loss = self._backward_scaled(split, indices, seed)
        else:
            loss = self._backward(split, indices, seed, 1)
        # PyTorch's mean over no targets is NaN, with gradients of zero.
        no_targets = math.isnan(loss) and not any(g.any() for g in self._gradients())
        return None if no_targets else loss

    def step(self, rate: float, figures: Means, samples: int) -> None:
        """Adds the rate to `figures`, and in some steps the gradient's norm."""
        figures.add("lr", rate, samples)
        if self._steps % STEPS_PER_NORM == 0:
            figures.add("grad_norm", gradient_norm(self.model.parameters), samples)
        self._steps += 1
        with torch.no_grad():
            for parameter, anchor in zip(self.model.parameters, self._anchors, strict=False):
                pull = (parameter - anchor).mul_(self._job.strategy.fedavg.proximal_mu)
                if parameter.grad is not None:
                    parameter.grad = pull.add_(parameter.grad)
                elif pull.any():  # With a gradient of zeros, an unused parameter would decay.
                    parameter.grad = pull
        if self._job.optimizer.HasField("clip_grad_norm"):
            nn.utils.clip_grad_norm_(self.model.parameters, self._job.optimizer.clip_grad_norm)
        self._optimizer.param_groups[0]["lr"] = rate
        self._optimizer.step()

    def score(self, split: Split, indices: Sequence[int], seed: int) -> list[Score]:
        """Gives a Score for each batch or micro-batch, without autocast."""
        seed_generators(seed, self.device)
        passes = self._passes(split, None)
        with torch.no_grad():
            batches = cut(indices, self._job.batch_size)
            return [score for batch in batches for score in self._objective.score(passes, batch)]

    def count(self, split: Split, indices: Sequence[int], seed: int) -> int:
        """The sum of the rows that `score` would give, at less cost."""
        seed_generators(seed, self.device)
        passes = self._passes(split, None)
        with torch.no_grad():
            batches = cut(indices, self._job.batch_size)
            return sum(self._objective.count(passes, batch) for batch in batches)

    def _passes(self, split: Split, autocast: torch.dtype | None) -> Passes:
        size = self._job.micro_batch_size
        return Passes(self.model.module, split.batch, size, self.device, autocast)

    def _gradients(self) -> list[torch.Tensor]:
        return [p.grad for p in self.model.parameters if p.grad is not None]

    def _backward(self, split: Split, indices: Sequence[int], seed: int, scale: float) -> float:
        seed_generators(seed, self.device)
        self._optimizer.zero_grad()
        passes = self._passes(split, AUTOCAST_TYPES.get(self.precision))
        return self._objective.backward(passes, indices, scale)

    def _backward_scaled(self, split: Split, indices: Sequence[int], seed: int) -> float:
        """Where GradScaler skips a step that overflows, this repeats it at half the scale, so that
        every sample that is counted has been trained on."""
        self._steady_steps += 1
        if self._steady_steps > _STEPS_BEFORE_GROWTH:
            self._scale, self._steady_steps = 2 * self._scale, 0.0
        module = self.model.module
        buffers = {name: buffer.clone() for name, buffer in module.named_buffers()}
        while True:
            loss = self._backward(split, indices, seed, self._scale)
            gradients = self._gradients()
            norms = [gradient.norm() for gradient in gradients]
            if self._scale <= 1 or not norms or torch.stack(norms).isfinite().all():
                break
            self._scale, self._steady_steps = self._scale / 2, 0.0
            # Running statistics must count the batch once.
            module.load_state_dict(buffers, strict=False)
        for gradient in gradients:
            gradient.div_(self._scale)
        return loss
