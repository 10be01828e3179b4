"""The user's loss, in either of its two forms. Whatever the size of a micro-batch, the gradients
are those of the whole batch's loss."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from numbers import Real
from typing import Any, NamedTuple

import torch

from regatta._loop.errors import Unfit
from regatta._worker import targets
from regatta._worker.passes import Passes, backward_from, cut, detached_outputs, join

LossFn = Callable[[Any, Any], torch.Tensor]
TrainStep = Callable[[Any, Any], torch.Tensor | tuple[torch.Tensor, torch.Tensor | float]]
EvalStep = Callable[[Any, Any], torch.Tensor | tuple[torch.Tensor, torch.Tensor | int]]


class Score(NamedTuple):
    """The result of evaluating some test samples."""

    loss: float
    # The samples that have a target.
    rows: int
    # What the loss is the mean over, if that is not the rows.
    weight: float | None = None
    # The samples that were predicted rightly, if there is such a thing.
    correct: int | None = None


class _Part(NamedTuple):
    """A micro-batch's mean loss, and its weight in the batch's loss."""

    loss: torch.Tensor
    rows: int
    weight: float


class Objective(ABC):
    def __init__(self, eval_step: EvalStep | None) -> None:
        self._eval_step = eval_step

    @abstractmethod
    def backward(self, passes: Passes, indices: Sequence[int], scale: float) -> float:
        """Gives the batch's loss, and leaves its gradients, times `scale`, on the parameters."""

    def score(self, passes: Passes, indices: Sequence[int]) -> Iterator[Score]:
        if self._eval_step is None:
            yield from self._score(passes, indices)
            return
        for part in cut(indices, passes.size):
            result = self._eval_step(passes.module, passes.load(part))
            loss, correct = (
                (result[0], int(result[1])) if isinstance(result, tuple) else (result, None)
            )
            if correct is not None and not 0 <= correct <= len(part):
                raise Unfit(
                    "eval_step counted more right than the batch has samples, or fewer than none. "
                    "Count samples, not tokens or pixels."
                )
            yield Score(_scalar(loss).item(), len(part), correct=correct)

    def count(self, passes: Passes, indices: Sequence[int]) -> int:
        """The sum of the rows that `score` gives."""
        return sum(score.rows for score in self.score(passes, indices))

    @abstractmethod
    def _score(self, passes: Passes, indices: Sequence[int]) -> Iterator[Score]:
        """Scores by the training loss, for a Worker without an `eval_step`."""


def choose_objective(
    loss_fn: LossFn | None, train_step: TrainStep | None, eval_step: EvalStep | None
) -> Objective:
    if train_step is not None and loss_fn is None:
        return _Stepped(train_step, eval_step)
    if loss_fn is None or train_step is not None:
        raise ValueError(
            "give either loss_fn(outputs, targets) or train_step(model, batch), and not both."
        )
    if getattr(loss_fn, "reduction", "mean") in ("sum", "none"):
        raise ValueError('loss_fn must give the mean over a batch. Use reduction="mean".')
    return _Supervised(loss_fn, eval_step)


class _Stepped(Objective):
    """The objective of a `train_step`. Only the user's function knows what its loss is the mean
    of."""

    def __init__(self, train_step: TrainStep, eval_step: EvalStep | None) -> None:
        super().__init__(eval_step)
        self._train_step = train_step

    def backward(self, passes: Passes, indices: Sequence[int], scale: float) -> float:
        def parts() -> Iterator[_Part]:
            for part in cut(indices, passes.size):
                loss, count = self._run(passes, part)
                if count is None and len(part) < len(indices):
                    raise Unfit(
                        "micro_batch_size needs to know what train_step's loss is the mean of. "
                        "Return (loss, count), with the number of samples or of targets that it "
                        "is divided by. Or leave micro_batch_size out of the job."
                    )
                yield _Part(loss, len(part), len(part) if count is None else count)

        return _accumulate(passes, parts(), len(indices), scale)

    def _score(self, passes: Passes, indices: Sequence[int]) -> Iterator[Score]:
        for part in cut(indices, passes.size):
            loss, count = self._run(passes, part)
            yield Score(loss.item(), len(part), count)

    def _run(self, passes: Passes, indices: Sequence[int]) -> tuple[torch.Tensor, float | None]:
        batch = passes.load(indices)
        with passes.forward(len(indices)):
            result = self._train_step(passes.module, batch)
        if not isinstance(result, tuple) or len(result) != 2:
            return _scalar(result), None
        loss, given = result
        count = given.item() if isinstance(given, torch.Tensor) and given.numel() == 1 else given
        if not isinstance(count, Real) or not 0 <= float(count) < math.inf:
            raise Unfit("train_step's count is not one number of 0 or more. Return (loss, count).")
        return _scalar(loss), float(count)


class _Supervised(Objective):
    """The objective of a `loss_fn`. PyTorch's usual losses are computed for each micro-batch. Any
    other loss is given the outputs of the whole batch, since nothing says how its value follows
    from those of the parts."""

    def __init__(self, loss_fn: LossFn, eval_step: EvalStep | None) -> None:
        super().__init__(eval_step)
        self._loss_fn = loss_fn

    def backward(self, passes: Passes, indices: Sequence[int], scale: float) -> float:
        batch = _pair(passes.load(indices))
        if len(indices) > passes.size and not targets.is_known(self._loss_fn):
            return self._backward_in_two_passes(passes, batch, indices, scale)

        def parts() -> Iterator[_Part]:
            for rows, outputs, wanted in self._predict(passes, batch, indices):
                with passes.forward(rows):
                    loss = _scalar(self._loss_fn(outputs, wanted))
                alone = rows == len(indices)
                weight = None if alone else targets.weight_of(self._loss_fn, wanted)
                yield _Part(loss, rows, rows if weight is None else weight)

        return _accumulate(passes, parts(), len(indices), scale)

    def _backward_in_two_passes(
        self, passes: Passes, batch: Any, indices: Sequence[int], scale: float
    ) -> float:
        """The first pass finds the loss's gradient at the outputs, and the second propagates that
        through the model. Neither keeps more than one micro-batch's activations."""
        twins = []
        with passes.rehearsal():
            for rows, inputs in passes.split(batch, indices, side=0):
                with passes.forward(rows):
                    twins.append((rows, detached_outputs(passes.module, inputs)))
            with passes.forward(len(indices)):
                loss = _trainable(_scalar(self._loss_fn(join(twins), batch[1]))).double()
            (loss * scale).backward()
        for (rows, inputs), (_, twin) in zip(
            passes.split(batch, indices, side=0), twins, strict=True
        ):
            with passes.forward(rows):
                outputs = passes.module(inputs)
            backward_from(outputs, twin)
        return loss.item()

    def _predict(
        self, passes: Passes, batch: Any, indices: Sequence[int]
    ) -> Iterator[tuple[int, Any, Any]]:
        """The size, the outputs and the targets of each micro-batch."""
        sides = (passes.split(batch, indices, side) for side in (0, 1))
        for (rows, inputs), (_, wanted) in zip(*sides, strict=True):
            with passes.forward(rows):
                outputs = passes.module(inputs)
            yield rows, outputs, wanted

    def _score(self, passes: Passes, indices: Sequence[int]) -> Iterator[Score]:
        batch = _pair(passes.load(indices))
        if targets.is_known(self._loss_fn):
            for rows, outputs, wanted in self._predict(passes, batch, indices):
                yield self._judge(rows, outputs, wanted)
        else:
            parts = passes.split(batch, indices, side=0)
            outputs = join([(rows, passes.module(inputs)) for rows, inputs in parts])
            yield self._judge(len(indices), outputs, batch[1])

    def _judge(self, rows: int, outputs: Any, wanted: Any) -> Score:
        loss, correct = _scalar(self._loss_fn(outputs, wanted)).item(), None
        if _are_classes(outputs, wanted, rows):
            right = outputs.argmax(dim=1) == wanted
            kept = targets.counted(self._loss_fn, wanted)
            correct = int((right if kept is None else right & kept).sum())
        weight = targets.weight_of(self._loss_fn, wanted)
        return Score(loss, self._rows_of(wanted, rows), weight, correct)

    def count(self, passes: Passes, indices: Sequence[int]) -> int:
        return self._rows_of(_pair(passes.load(indices))[1], len(indices))

    def _rows_of(self, wanted: Any, rows: int) -> int:
        kept = targets.counted(self._loss_fn, wanted)
        if kept is None or kept.shape[:1] != (rows,) or kept.numel() == 0:
            return rows
        return int(kept.reshape(rows, -1).any(dim=1).sum())


def _accumulate(passes: Passes, parts: Iterable[_Part], rows: int, scale: float) -> float:
    """Accumulates the parts' gradients. The batch's weight is known only at the end. Until then it
    is guessed from the first part's, which keeps the gradients at a size that fp16 can hold."""
    total: torch.Tensor | float = 0.0
    weight = guess = 0.0
    for part in parts:
        loss = _trainable(part.loss).double()
        if part.weight == 0:  # Its loss may be NaN, and adds nothing.
            continue
        guess = guess or part.weight * rows / part.rows
        (loss * (scale * part.weight / guess)).backward()
        total, weight = total + loss.detach() * part.weight, weight + part.weight
    if weight == 0:
        # In a plain loop, a batch without targets gives gradients of zero, and momentum goes on.
        loss.backward()
        passes.module.zero_grad(set_to_none=False)
        return math.nan
    if weight != guess:
        for parameter in passes.module.parameters():
            if parameter.grad is not None:
                parameter.grad.mul_(guess / weight)
    return float(total) / weight


def _are_classes(outputs: Any, wanted: Any, rows: int) -> bool:
    if not isinstance(outputs, torch.Tensor) or not isinstance(wanted, torch.Tensor):
        return False
    scores_classes = outputs.ndim == 2 and outputs.shape[0] == rows and outputs.shape[1] > 1
    return scores_classes and wanted.shape == (rows,) and not wanted.is_floating_point()


def _pair(batch: Any) -> Any:
    if not isinstance(batch, list | tuple) or len(batch) != 2:
        raise Unfit(
            "loss_fn needs samples that are (input, target) pairs. For any others, give "
            "train_step(model, batch)."
        )
    return batch


def _trainable(loss: torch.Tensor) -> torch.Tensor:
    if not loss.requires_grad:
        raise Unfit(
            "the loss has no gradient. Return it as it is computed, without detach() or backward()."
        )
    return loss


def _scalar(loss: object) -> torch.Tensor:
    if not isinstance(loss, torch.Tensor):
        raise Unfit(f"the loss is a {type(loss).__name__}. Return a tensor, without item().")
    if loss.numel() != 1:
        raise Unfit(f"the loss has shape {list(loss.shape)}. Return its mean over the batch.")
    return loss.reshape(())
