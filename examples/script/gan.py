"""A GAN with two optimisers, which learns to draw points around (2, -1)."""

from collections.abc import Iterable

import torch
from torch import Tensor, nn
from torch.nn.functional import softplus
from torch.utils.data import TensorDataset

import regatta

CENTRE = torch.tensor([2.0, -1.0])

run = regatta.init(batch_size=64, epochs=10)
points = CENTRE + 0.3 * torch.randn(4500, 2)
generator = nn.Sequential(nn.Linear(4, 32), nn.ReLU(), nn.Linear(32, 2))
critic = nn.Sequential(nn.Linear(2, 32), nn.LeakyReLU(0.2), nn.Linear(32, 1))
model = nn.ModuleDict({"generator": generator, "critic": critic}).to(run.device)
for_generator = torch.optim.Adam(generator.parameters(), 1e-3, betas=(0.5, 0.999))
for_critic = torch.optim.Adam(critic.parameters(), 4e-3, betas=(0.5, 0.999))


def draw(count: int) -> Tensor:
    fakes: Tensor = generator(torch.randn(count, 4, device=run.device))
    return fakes


def evaluate(_: nn.Module, batches: Iterable[list[Tensor]]) -> dict[str, Tensor]:
    real = torch.cat([batch for (batch,) in batches]).to(run.device)
    return {"distance": (draw(len(real)) - real).norm(dim=1).mean()}


run.attach(model, for_generator, for_critic, test=TensorDataset(points[4000:]), evaluate=evaluate)
for (real,) in run.batches(TensorDataset(points[:4000])):
    fakes = draw(len(real))
    for_critic.zero_grad()
    critic_loss = (softplus(-critic(real.to(run.device))) + softplus(critic(fakes.detach()))).mean()
    critic_loss.backward()
    for_critic.step()

    for_generator.zero_grad()
    generator_loss = softplus(-critic(fakes)).mean()
    generator_loss.backward()
    for_generator.step()
    run.log(critic=critic_loss, generator=generator_loss)
