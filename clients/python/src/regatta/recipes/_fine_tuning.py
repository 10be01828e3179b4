"""The training loop of `model.huggingface`."""

import math
from collections.abc import Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any

import datasets
import torch
import transformers
from torch import nn
from torch.nn.utils.rnn import pad_sequence

from regatta._loop.device import describe_device
from regatta._loop.figures import Pooled
from regatta._loop.run import Run
from regatta._worker.device import AUTOCAST_TYPES, choose_precision
from regatta._worker.optimizer import make_optimizer
from regatta.recipes._chats import IGNORED
from regatta.recipes._language_model import Pretrained
from regatta.recipes._texts import load_samples

Batch = dict[str, torch.Tensor]


def collate(samples: Sequence[Mapping[str, Any]]) -> Batch:
    """Padding comes last, where no token attends to it."""

    def padded(rows: Iterable[Any], value: int) -> torch.Tensor:
        return pad_sequence([torch.tensor(r) for r in rows], batch_first=True, padding_value=value)

    return {
        "input_ids": padded((sample["input_ids"] for sample in samples), 0),
        "labels": padded((sample["labels"] for sample in samples), IGNORED),
        "attention_mask": padded(([1] * len(sample["labels"]) for sample in samples), 0),
    }


def count_targets(batch: Batch) -> int:
    """Nothing predicts a sample's first token."""
    return int((batch["labels"][:, 1:] != IGNORED).sum())


def fine_tune(run: Run) -> None:
    session = run._session
    job = session.job
    transformers.logging.disable_progress_bar()
    datasets.disable_progress_bars()
    precision = choose_precision(job.precision, describe_device(run.device))
    pretrained = Pretrained(job, run.data_dir)
    samples = load_samples(job, pretrained, run.data_dir, session.welcome.slot)

    # A frozen base needs no finer type than it computes in. FSDP2 wants one type in each block.
    narrow = precision == "bf16" and run.device.type == "cuda" and not session.welcome.sharded
    model, trained = pretrained.load(run, torch.bfloat16 if narrow else torch.float32)
    session.of_recipe.notes.extend(samples.notes)
    session.of_recipe.frozen_digest = pretrained.digest()
    session.of_recipe.attachments.update(pretrained.files(model, samples.end_of_turn))

    def autocast() -> AbstractContextManager[Any]:
        kind = AUTOCAST_TYPES.get(precision)
        return torch.autocast(run.device.type, kind, enabled=kind is not None)

    def loss_of(batch: Batch) -> torch.Tensor:
        longest = int(batch["attention_mask"].sum(1).max())
        inputs = {name: values[:, :longest].to(run.device) for name, values in batch.items()}
        with autocast():
            loss: torch.Tensor = model(**inputs, use_cache=False).loss
        return loss

    def evaluate(_: nn.Module, batches: Iterable[Batch]) -> dict[str, Pooled]:
        total = tokens = 0.0
        for batch in batches:
            targets = count_targets(batch)
            total += loss_of(batch).item() * targets
            tokens += targets
        return {
            "loss": Pooled([total, tokens], lambda sums: sums[0] / sums[1]),
            "perplexity": Pooled([total, tokens], lambda s: math.exp(min(s[0] / s[1], 700))),
        }

    parameters = [parameter for parameter in trained.parameters() if parameter.requires_grad]
    optimizer = make_optimizer(job.optimizer, parameters)
    scaler = torch.GradScaler(run.device.type, enabled=precision == "fp16")
    run.attach(trained, optimizer, scaler, test=samples.test, evaluate=evaluate)
    for batch in run.batches(samples.train, data_version=samples.version, collate_fn=collate):
        optimizer.zero_grad()
        for part, share in run.micro_batches(batch, count_targets):
            loss = loss_of(part)
            run.log(loss=loss)
            scaler.scale(loss * share).backward()
        if job.optimizer.HasField("clip_grad_norm"):
            scaler.unscale_(optimizer)
            norm = nn.utils.clip_grad_norm_(parameters, job.optimizer.clip_grad_norm)
            if not job.strategy.HasField("fsdp"):
                run.log(grad_norm=norm)
        optimizer.param_groups[0]["lr"] = run._rate
        scaler.step(optimizer)
        scaler.update()
