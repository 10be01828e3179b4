"""A small language model, whose loss is the mean over tokens however they fall into micro-batches
and workers. Its sentences count upwards, and differ in length."""

import math
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

import regatta

WORDS, IGNORED = 20, -100

run = regatta.init(batch_size=32, micro_batch_size=8, epochs=2)
starts, lengths = torch.randint(WORDS, (2, 1200))
sentences = [
    (start + torch.arange(3 + int(n))) % WORDS for start, n in zip(starts, lengths, strict=True)
]
model = nn.Sequential(nn.Embedding(WORDS, 32), nn.Tanh(), nn.Linear(32, WORDS)).to(run.device)
optimizer = torch.optim.AdamW(model.parameters(), 0.01)


def collate(some: list[Tensor]) -> dict[str, Tensor]:
    return {
        "inputs": pad_sequence([words[:-1] for words in some], batch_first=True),
        "labels": pad_sequence([words[1:] for words in some], True, IGNORED),
    }


def tokens_in(batch: dict[str, Tensor]) -> Tensor:
    return (batch["labels"] != IGNORED).sum()


def loss_of(batch: dict[str, Tensor]) -> Tensor:
    logits = model(batch["inputs"].to(run.device))
    return nn.functional.cross_entropy(logits.transpose(1, 2), batch["labels"].to(run.device))


def evaluate(_: nn.Module, batches: Iterable[dict[str, Tensor]]) -> dict[str, Any]:
    # The mean is over tokens and not samples, so the workers pool its two sums.
    sums = [0.0, 0.0]
    for batch in batches:
        sums[0] += float(loss_of(batch)) * int(tokens_in(batch))
        sums[1] += int(tokens_in(batch))
    return {
        "loss": regatta.Pooled(sums, lambda total: total[0] / total[1]),
        "perplexity": regatta.Pooled(sums, lambda total: math.exp(total[0] / total[1])),
    }


run.attach(model, optimizer, test=sentences[900:], evaluate=evaluate)
for batch in run.batches(sentences[:900], collate_fn=collate):
    optimizer.zero_grad()
    for part, share in run.micro_batches(batch, count=tokens_in):
        loss = loss_of(part)
        (loss * share).backward()
        run.log(loss=loss)
    optimizer.step()
