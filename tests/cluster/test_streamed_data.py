"""`image_folder`, `hdf5` and `sample_folder`, with the three losses, against torchvision."""

import json
import os
import shutil

import h5py
import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file
from torch.nn import functional
from torchvision import datasets, transforms

from tests.cluster.jobs import phases
from tests.cluster.tables import failure_of, predict
from tools.processes import status_field

pytestmark = pytest.mark.trainer_only


def job_on(data, steps=2, lr=0.1, **fields):
    return {
        "model": {"mlp": {"hidden": [8], "dropout": 0}},
        "data": data,
        "optimizer": {"sgd": {"lr": lr}},
        "batch_size": 64,
        "micro_batch_size": 7,
        "strategy": {"single": {"steps": steps}},
        "checkpoint": {"keep": 9},
    } | fields


def forward(weights, inputs):
    hidden = functional.linear(inputs.flatten(1), weights["0.weight"], weights["0.bias"])
    return hidden.relu() @ weights["3.weight"].T


def weights_of(results):
    return load_file(results.folder / "model.safetensors")


def assert_trains_like_pytorch(cluster, job, inputs, loss_of, tolerance=1e-5):
    """All the samples are one batch, and are the test samples too."""
    results = cluster.train(job)
    weights = weights_of(cluster.download(results.summary["id"], "--round=0"))
    optimizer = torch.optim.SGD([w.requires_grad_() for w in weights.values()], lr=0.1)
    for _ in range(2):
        optimizer.zero_grad()
        loss_of(forward(weights, inputs)).backward()
        optimizer.step()
    torch.testing.assert_close(weights_of(results), weights, atol=tolerance, rtol=0)
    loss = loss_of(forward(weights, inputs)).item()
    assert results.summary["eval"]["loss"] == pytest.approx(loss, abs=10 * tolerance)
    return results


def picture(seed, width, height):
    noise = np.random.default_rng(seed).integers(0, 256, (5, 5, 3), dtype=np.uint8)
    return Image.fromarray(noise).resize((width, height), Image.Resampling.BICUBIC)


def make_pictures(folder, classes=("b", "A", "10", "9")):
    forms = [("RGB", "jpg"), ("L", "JPEG"), ("CMYK", "jpg"), ("RGBA", "png"), ("P", "PNG")]
    for label, name in enumerate(classes):
        (folder / name / "more").mkdir(parents=True)
        (folder / name / "._0.jpg").write_text("what a Mac leaves")
        (folder / name / "Thumbs.db").write_text("what Windows leaves")
        for i, (mode, extension) in enumerate(forms):
            image = picture(10 * label + i, 7 + 13 * i, 40 - 6 * label).convert(mode)
            image.save(folder / name / ("more" if i % 2 else "") / f"{i}.{extension}")
    return folder


@pytest.mark.parametrize("grayscale", [False, True])
def test_images_are_read_as_torchvision_reads_them(shared, grayscale):
    folder = make_pictures(shared.fresh_path("pictures"))
    steps = [transforms.Grayscale()] * grayscale + [transforms.Resize(12), transforms.CenterCrop(9)]
    theirs = datasets.ImageFolder(
        folder,
        transforms.Compose([*steps, transforms.ToTensor(), transforms.Normalize(0.4, 0.5)]),
        is_valid_file=lambda path: os.path.basename(path)[0].isdigit(),
    )
    settings = {"path": folder.name, "test_path": folder.name, "resize": 12, "crop": 9}
    data = {"image_folder": settings | {"grayscale": grayscale}}
    results = shared.train(job_on(data | {"normalize": {"mean": [0.4], "std": [0.5]}}, steps=30))
    saved = json.loads((results.folder / "preprocess.json").read_text())
    assert (saved["class_names"], saved["divide_by"]) == (theirs.classes, 255)
    logits = forward(weights_of(results), torch.stack([image for image, _ in theirs]))
    loss = functional.cross_entropy(logits, torch.tensor(theirs.targets)).item()
    assert results.summary["eval"]["loss"] == pytest.approx(loss, abs=2e-3)

    rows = {row["file"]: row for row in predict(shared, results.folder, folder)}
    assert len(rows) == len(theirs)
    for (path, _), expected in zip(theirs.samples, logits.softmax(1).tolist(), strict=True):
        row = rows[os.path.relpath(path, folder)]
        found = [float(row[f"probability_{name}"]) for name in theirs.classes]
        assert found == pytest.approx(expected, abs=5e-3)


def test_training_crops_and_flips_at_random_whatever_the_threads(shared):
    folder = shared.fresh_path("pictures")
    (folder / "other").mkdir(parents=True)
    (folder / "only").mkdir()
    image = picture(0, 6, 5)
    image.save(folder / "only/0.png")
    whole = transforms.ToTensor()(image)
    crops = [whole[:, y : y + 4, x : x + 4] for y in range(2) for x in range(3)]
    crops = torch.stack(crops + [crop.flip(2) for crop in crops])
    data = {"image_folder": {"path": folder.name, "crop": 4, "flip": True}}
    results = shared.train(
        job_on(data, steps=100, lr=0) | {"model": {"mlp": {"hidden": [64], "dropout": 0}}}
    )
    logits = forward(weights_of(results), crops)
    losses = functional.cross_entropy(logits, torch.zeros(12, dtype=torch.long), reduction="none")
    gaps = (torch.tensor([line["train_loss"] for line in results.rounds])[:, None] - losses).abs()
    assert gaps.min(1).values.max() < 1e-6
    assert len(set(gaps.argmin(1).tolist())) == 12

    many = {
        "path": make_pictures(shared.fresh_path("pictures")).name,
        "resize": 9,
        "crop": 6,
        "flip": True,
    }
    jobs = [
        job_on({"image_folder": many, "loader_threads": n}, 12, micro_batch_size=2, batch_size=5)
        for n in (0, 3)
    ]
    assert len({shared.train(job).model_bytes() for job in jobs}) == 1


def test_sites_number_their_class_folders_alike(shared):
    stem = shared.fresh_path("site").name
    make_pictures(shared.folder / f"{stem}0/train", ["oar", "sail"])
    make_pictures(shared.folder / f"{stem}1/train", ["mast", "sail"])
    for site in "01":
        shutil.copytree(shared.folder / f"{stem}{site}/train", shared.folder / f"{stem}{site}/val")
    data = {"image_folder": {"path": stem + "{shard}", "resize": 8}, "partition": {"local": {}}}
    job = job_on(data, strategy={"ddp": {"steps": 5}}, workers={"count": 2})
    results = shared.train(job)
    rows = predict(shared, results.folder, shared.folder / f"{stem}0/val")
    own = [float(row["probability_" + row["file"].split("/")[0]]) for row in rows]
    assert list(rows[0])[2:] == ["probability_mast", "probability_oar", "probability_sail"]
    assert results.summary["eval"]["clients"][0]["loss"] == pytest.approx(
        -np.log(own).mean(), abs=1e-5
    )


def test_a_bad_image_is_named(shared):
    folder = make_pictures(shared.fresh_path("pictures"))
    job = job_on({"image_folder": {"path": folder.name, "test_path": folder.name}})
    assert "Set data.image_folder.resize" in failure_of(shared, job)
    checked = shared.cli("validate", shared.write(job), "--data-dir", shared.folder, code=2)
    assert "Set data.image_folder.resize" in checked.stderr
    picture(0, 200, 200).save(folder / "b/0.jpg")
    (folder / "b/0.jpg").write_bytes((folder / "b/0.jpg").read_bytes()[:1500])
    job["data"]["image_folder"]["resize"] = 8
    assert "b/0.jpg: it cannot be decoded" in failure_of(shared, job)
    (folder / "b/0.jpg").unlink()
    (folder / "b/0.jpg").symlink_to(__file__)
    assert "outside the data folder" in failure_of(shared, job)


def hdf5_data(cluster, settings=None, **arrays):
    path = cluster.fresh_path("arrays.h5")
    with h5py.File(path, "w") as file:
        for name, values in arrays.items():
            file.create_dataset(name, data=values.numpy(), compression="gzip")
    return {"hdf5": {"path": path.name, "test_path": path.name} | (settings or {})}


def saved_data(cluster, samples):
    folder = cluster.fresh_path("samples")
    folder.mkdir()
    for i, sample in enumerate(samples):
        torch.save(sample, folder / f"{i:03}.pt")
    return {"sample_folder": {"path": folder.name, "test_path": folder.name}}


GENERATOR = torch.Generator().manual_seed(0)
INPUTS = torch.randn(20, 2, 3, generator=GENERATOR)
CLASSES = torch.arange(20) % 3
REALS = torch.rand(20, 2, generator=GENERATOR)
LOSSES = {
    "classes": ("cross_entropy", CLASSES, lambda out: functional.cross_entropy(out, CLASSES)),
    "numbers": ("mse", REALS, lambda out: functional.mse_loss(out, REALS)),
    "counts": ("mse", CLASSES, lambda out: functional.mse_loss(out[:, 0], CLASSES.float())),
    "tags": (
        "bce",
        REALS > 0.5,
        lambda out: functional.binary_cross_entropy_with_logits(out, REALS.round()),
    ),
    "binary": (
        "bce",
        CLASSES % 2,
        lambda out: functional.binary_cross_entropy_with_logits(out[:, 0], CLASSES % 2.0),
    ),
    "one_hot": (
        "bce",
        CLASSES,
        lambda out: functional.binary_cross_entropy_with_logits(out, torch.eye(3)[CLASSES]),
    ),
}


@pytest.mark.parametrize("source", ["hdf5", "sample_folder"])
@pytest.mark.parametrize("kind", LOSSES)
def test_arrays_train_under_each_loss_as_in_pytorch(shared, source, kind):
    loss, labels, loss_of = LOSSES[kind]
    if source == "hdf5":
        data = hdf5_data(shared, x=INPUTS.double(), y=labels)
    else:
        forms = [lambda x, y: (x, y), lambda x, y: {"x": x.T.contiguous().T, "label": y.clone()}]
        data = saved_data(shared, [forms[i % 2](INPUTS[i], labels[i]) for i in range(20)])
    results = assert_trains_like_pytorch(shared, job_on(data, loss=loss), INPUTS, loss_of)
    assert (results.summary["eval"]["accuracy"] is None) == (kind in ("numbers", "counts", "tags"))
    if kind == "numbers":
        rows = predict(shared, results.folder, shared.folder / data[source]["path"])
        found = torch.tensor([[float(row[f"prediction_{i}"]) for i in (0, 1)] for row in rows])
        torch.testing.assert_close(found, forward(weights_of(results), INPUTS))


def test_pixels_are_scaled_and_their_channels_moved_first(shared):
    pixels = torch.randint(0, 256, (20, 4, 5, 3), dtype=torch.uint8, generator=GENERATOR)
    names = {"inputs": "group/images", "labels": "kinds", "channels_last": True}
    data = hdf5_data(shared, names, **{"group/images": pixels, "kinds": CLASSES})
    mean, std = [0.1, 0.2, 0.3], [0.5, 0.6, 0.7]
    data |= {"normalize": {"mean": mean, "std": std}}
    inputs = transforms.Normalize(mean, std)(pixels.permute(0, 3, 1, 2) / 255)
    results = assert_trains_like_pytorch(shared, job_on(data), inputs, LOSSES["classes"][2])
    other = hdf5_data(shared, **{"group/images": pixels[:, :3]})["hdf5"]["path"]
    error = predict(shared, results.folder, shared.folder / other, code=2)
    assert "[3, 3, 5], but the model takes [3, 4, 5]" in error


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"images": INPUTS, "y": CLASSES}, 'Set data.hdf5.inputs to one of "images", "y"'),
        ({"x": INPUTS, "y": CLASSES[1:]}, "19 labels, but there are 20 samples"),
        ({"x": INPUTS, "y": CLASSES - 1}, "sample 0: its class is -1"),
        ({"x": INPUTS, "y": REALS}, 'Set "loss" to "bce" or "mse"'),
        ({"x": INPUTS.log(), "y": CLASSES}, "NaN or infinity in sample"),
    ],
)
def test_bad_arrays_are_named(shared, arrays, message):
    assert message in failure_of(shared, job_on(hdf5_data(shared, **arrays)))


def test_a_saved_sample_runs_no_code(shared):
    mark = shared.fresh_path("mark")

    class Calls:
        def __reduce__(self):
            return os.mkdir, (str(mark),)

    data = saved_data(shared, [(INPUTS[0], 1), (INPUTS[1], Calls())])
    assert "001.pt: it holds more than tensors" in failure_of(shared, job_on(data))
    assert not mark.exists()
    torch.load(shared.folder / data["sample_folder"]["path"] / "001.pt", weights_only=False)
    assert mark.exists(), "the sample would not have run code anyway"
    uneven = saved_data(shared, [(INPUTS[0], 1), (INPUTS[1, 0], 0)])
    assert "001.pt has an input of [3] reals, but" in failure_of(shared, job_on(uneven))


def test_data_larger_than_the_trainers_memory_is_streamed(cluster):
    samples, values = 2**17, 2**16
    with h5py.File(cluster.folder / "large.h5", "w") as file:
        # 32 GiB, of which nothing is stored.
        file.create_dataset("x", (samples, values), "f4", chunks=(1, values), fillvalue=0.5)
        file["y"] = np.arange(samples) % 2
    cluster.start_coordinator()
    [worker] = cluster.start_workers(1)
    job = job_on({"hdf5": {"path": "large.h5"}}, 10**6, 1e-4, checkpoint={"every_rounds": 40})
    job_id = cluster.submit(job | {"evaluation": {"every_rounds": 0}})
    assert cluster.reach(job_id, 80)["samples"] * values * 4 > 2**30
    cluster.until(job_id, lambda status: phases(status) == ["training"])
    assert status_field(worker.trainer(), "VmHWM") < 600 << 10
