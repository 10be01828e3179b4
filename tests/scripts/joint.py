"""A loop whose result depends only on its joined batches, and the same in plain PyTorch."""

import math
import time

import torch
from torch import nn
from torch.optim.lr_scheduler import CosineAnnealingLR, StepLR
from torch.utils.checkpoint import checkpoint
from torch.utils.data import TensorDataset

SEED = 5
# A rank skips the batch that has this row.
BAD_ROW = 7


def rows(count):
    draw = torch.Generator().manual_seed(1)
    x = torch.randn(count, 3, generator=draw, dtype=torch.float64)
    numbers = torch.arange(count)
    return TensorDataset(x, x.sum(1).sin(), (1 + numbers % 4).double(), numbers)


class Net(nn.Module):
    def __init__(self, reentrant=False):
        super().__init__()
        self.reentrant = reentrant
        self.layers = nn.ModuleList([nn.Linear(3, 5), nn.Linear(5, 5), nn.Linear(5, 5)])
        self.layers[2].bias = self.layers[1].bias
        self.layers[0].bias.requires_grad_(False)
        self.head = nn.Linear(5, 1)
        # It would decay if it got a gradient of zeros.
        self.unused = nn.Parameter(torch.ones(2))
        self.double()

    def forward(self, x):
        for layer in self.layers:
            x = layer(x).tanh()
        x = checkpoint(self.head, x, use_reentrant=True) if self.reentrant else self.head(x)
        return x.squeeze(1)


def loss_of(model, scale, batch, tokens):
    x, y, counts, _ = (part.to(scale.device) for part in batch)
    errors = (model(x) * scale - y).square()
    return (errors * counts).sum() / counts.sum() if tokens else errors.mean()


def optimizers_for(model, scale, steps):
    """The second is for a parameter outside the model, and its rate falls with each epoch."""
    first = torch.optim.AdamW(model.parameters(), 0.05, weight_decay=0.1)
    second = torch.optim.SGD([scale], 0.1, momentum=0.9)
    return first, second, CosineAnnealingLR(first, steps), StepLR(second, 1, 0.5)


def evaluate(model, batches):
    device = model.unused.device
    errors = torch.cat([(model(x.to(device)).cpu() - y).square() for x, y, *_ in batches])
    return {"loss": errors.mean()}


def train(
    run,
    count=48,
    tokens=False,
    micro=False,
    skips=False,
    scaled=False,
    compiled=False,
    reentrant=False,
    stop_at=None,
    pause=0,
    loaders=0,
    on_step=lambda run: None,
):
    data, model = rows(count), run.fully_shard(Net(reentrant).to(run.device))
    scale = nn.Parameter(torch.ones((), dtype=torch.float64, device=run.device))
    first, second, per_step, per_epoch = optimizers_for(model, scale, run.total_steps(data))
    scaler = torch.GradScaler(run.device.type, enabled=scaled)
    if compiled:
        model = torch.compile(model, backend="aot_eager")
    attached = (first, second, per_step, per_epoch, scaler)
    run.attach(model, *attached, test=rows(300), evaluate=evaluate)
    for batches in run.epochs(data, num_workers=loaders):
        epoch = run.epoch
        for batch in batches:
            assert run.epoch == epoch, "the code above an epoch has run for another"
            if skips and BAD_ROW in batch[3]:
                run.skip()
                per_step.step()
                continue
            assert run.step < run.total_steps(data)
            first.zero_grad()
            second.zero_grad(set_to_none=False)
            parts = [(batch, 1)]
            if micro:
                parts = run.micro_batches(batch, (lambda p: p[2].sum()) if tokens else None)
            elif tokens:
                run.weight(batch[2].sum())
            for part, share in parts:
                loss = loss_of(model, scale, part, tokens)
                run.log(loss=loss)
                on_step(run)
                time.sleep(pause)
                overflow = math.inf if scaled and BAD_ROW in part[3] else 1
                scaler.scale(loss * share * overflow).backward()
            scaler.unscale_(first)
            nn.utils.clip_grad_norm_(model.parameters(), 0.3)
            scaler.step(first)
            scaler.step(second)
            scaler.update()
            per_step.step()
            if run.step == stop_at and run.is_main:
                run.stop()
                break
        else:
            per_epoch.step()
            continue
        break
    return {name: tensor.cpu() for name, tensor in run.state_dict().items()}


def plain(orders, ranks, size, tokens=False, skips=False, scaled=False, stop_at=None, **_):
    """`orders` has the rows of each epoch. Gives the tensors, and each epoch's two losses."""
    torch.manual_seed(SEED)
    data, model, joined = rows(len(orders[0])), Net(), ranks * size
    scale = nn.Parameter(torch.ones((), dtype=torch.float64))
    steps = math.ceil(len(data) / joined)
    first, second, per_step, per_epoch = optimizers_for(model, scale, len(orders) * steps)
    losses = []
    for epoch, order in enumerate(orders):
        total = weight = 0
        for step in range(steps):
            if stop_at is not None and epoch * steps + step > stop_at:
                break
            own = order[step * joined :][:joined]
            if skips:
                shares = [own[at : at + size] for at in range(0, joined, size)]
                own = [row for share in shares if BAD_ROW not in share for row in share]
            first.zero_grad()
            second.zero_grad()
            if own:
                loss = loss_of(model, scale, data[own], tokens)
                loss.backward()
                part = data[own][2].sum().item() if tokens else len(own)
                total, weight = total + part * loss.item(), weight + part
            if own and not (scaled and BAD_ROW in own):
                nn.utils.clip_grad_norm_(model.parameters(), 0.3)
                first.step()
                second.step()
            per_step.step()
        per_epoch.step()
        with torch.no_grad():
            losses.append((total / (weight or 1), evaluate(model, [rows(300)[:]])["loss"].item()))
    return dict(model.state_dict()) | {"attached.1.0": scale.detach()}, losses


if __name__ == "__main__":
    import regatta

    own_run = regatta.init()
    tensors = train(own_run, **own_run.config)
    if own_run.is_main:
        torch.save(tensors, own_run.out_dir / "final.pt")
