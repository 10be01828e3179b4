"""Small jobs and data for the tests."""

import torch

from tools.reference import write_idx

SIDE = 8
CLASSES = 4
# What `small_job` trains on in each round.
SAMPLES = 1600
# For workers, so that a test has time to strike between a long round's first snapshot and its end.
LONG_ROUND_PACE = "--duty-cycle=0.2"


def small_job(rounds=3, count=2, minimum=None, fedavg=None, partition="strided", **fields):
    """A round takes some milliseconds."""
    return {
        "name": "small",
        "seed": 7,
        "model": {"mlp": {"hidden": [32]}},
        "data": {"synthetic": {"samples": 2000, "shape": [24]}, "partition": {partition: {}}},
        "optimizer": {"adam": {"lr": 0.003}},
        "batch_size": 20,
        "strategy": {"fedavg": {"rounds": rounds} | (fedavg or {})},
        "workers": {"count": count} | ({"min": minimum} if minimum else {}),
    } | fields


def endless_job(**arguments):
    return small_job(rounds=10**8, **arguments)


def long_round_job(rounds=1, steps=10**8, **arguments):
    return small_job(rounds, fedavg={"local_steps": steps}, **arguments)


def mesh_job(kind, length=10**8, count=3, minimum=2, **fields):
    """Endless, unless given its rounds or steps."""
    settings = {"steps": length} if kind == "ddp" else {"rounds": length, "sync_every": 10}
    return small_job(count=count, minimum=minimum, strategy={kind: settings}, **fields)


def personalized_job(model, data, lora, **settings):
    """Three clients. With this `eps`, Adam does not blow up the rounding of tiny gradients."""
    adamw = {"lr": 0.01, "betas": [0.9, 0.95], "eps": 1e-3}
    return {
        "seed": 2,
        "model": model | {"lora": {"ranks": [3], "alpha": 4} | lora},
        "data": data,
        "optimizer": {"adamw": adamw, "schedule": {"cosine": {}}},
        "batch_size": 6,
        "strategy": {"personalized": {"rounds": 3, "local_steps": 3} | settings},
        "workers": {"count": 3},
        "checkpoint": {"keep": 9},
    }


def make_images(folder, train, seed=0, test=150, classes=CLASSES, side=SIDE):
    """An IDX folder in which class c has a bright row c."""
    generator = torch.Generator().manual_seed(seed)
    for split, count in (("train", train), ("t10k", test)):
        labels = torch.arange(count)[torch.randperm(count, generator=generator)] % classes
        images = torch.randint(0, 200, (count, side, side), generator=generator)
        images[torch.arange(count), labels] += 55
        write_idx(folder, split, images, labels)
    return folder


def phases(status):
    return [worker["phase"] for worker in status["workers"]]


def present(status):
    return {worker["id"] for worker in status["workers"] if worker["phase"] != "left"}
