"""The reference jobs on real MNIST, which is not part of the repository."""

import functools
import http.server
import json
import threading

import pytest
import torch
from safetensors.torch import load_file

from tools.cluster import Results
from tools.reference import MNIST, Cnn, Mlp, as_input, read_idx

DATA = MNIST.parent
JOB = DATA.parent / "jobs/mnist_fedavg.json"

pytestmark = [
    pytest.mark.long,
    pytest.mark.skipif(not MNIST.exists(), reason="../shared/data/mnist is absent"),
    pytest.mark.trainer_only,
]


def test_run_and_submit_give_the_same_accurate_model_that_pytorch_loads(cluster):
    out = cluster.folder / "run"
    cluster.cli("run", JOB, "--data-dir", DATA, "--out", out, "--threads=1")
    ran = Results(out)
    assert ran.summary["eval"]["accuracy"] >= 0.982
    ran.check_ledger(60000)

    cluster.start_lighthouse()
    cluster.start_coordinator()
    cluster.start_workers(4, data=DATA)
    submitted = cluster.download(cluster.cli("submit", JOB, "--wait").stdout.strip())
    assert submitted.summary["eval"] == ran.summary["eval"]
    for name in ("model.safetensors", "model.pt"):
        assert (submitted.folder / name).read_bytes() == (out / name).read_bytes()

    preprocess = json.loads((out / "preprocess.json").read_text())
    images, labels = read_idx(MNIST, "t10k")
    inputs = as_input(images, preprocess["mean"][0], preprocess["std"][0])
    for weights in (
        torch.load(out / "model.pt", weights_only=True),
        load_file(out / "model.safetensors"),
    ):
        model = Cnn().eval()
        model.load_state_dict(weights, strict=True)
        with torch.no_grad():
            predicted = torch.cat([model(batch).argmax(1) for batch in inputs.split(500)])
        assert (predicted == labels).sum().item() / len(labels) == ran.summary["eval"]["accuracy"]


def run(cluster, name, *settings):
    out = cluster.fresh_path("run")
    flags = ["--data-dir", DATA, "--out", out, "--threads=1", *(f"--set={s}" for s in settings)]
    cluster.cli("run", JOB.with_name(name), *flags)
    return Results(out)


@pytest.mark.parametrize("transport", ["mesh", "hub"])
def test_diloco_is_as_accurate_with_int8(cluster, transport):
    exact, coded = (
        run(cluster, "mnist_diloco.json", f"strategy.diloco.transport={transport}", compression)
        for compression in ("compression=none", "compression=int8")
    )
    assert exact.summary["eval"]["accuracy"] >= 0.974
    assert abs(coded.summary["eval"]["accuracy"] - exact.summary["eval"]["accuracy"]) <= 0.003
    assert coded.summary["bytes_sent"] < exact.summary["bytes_sent"] / 3.9
    assert coded.check_stream() == exact.check_stream()


def test_ddp_gives_an_accurate_model_that_pytorch_loads(cluster):
    results = run(cluster, "mnist_ddp.json")
    assert results.summary["eval"]["accuracy"] >= 0.905
    assert results.check_stream() == 5 * 60000
    model = Mlp().eval()
    model.load_state_dict(torch.load(results.folder / "model.pt", weights_only=True), strict=True)
    images, labels = read_idx(MNIST, "t10k")
    correct = (model(as_input(images, 0.1307, 0.3081)).argmax(1) == labels).sum().item()
    assert correct / len(labels) == pytest.approx(results.summary["eval"]["accuracy"], abs=2e-4)


def test_four_workers_download_builtin_data_once_from_a_mirror(cluster):
    requests = []

    class Mirror(http.server.SimpleHTTPRequestHandler):
        def log_message(self, *_):
            requests.append(self.path)

    server = http.server.ThreadingHTTPServer(
        ("127.0.0.1", 0), functools.partial(Mirror, directory=DATA)
    )
    threading.Thread(target=server.serve_forever, daemon=True).start()
    cluster.env |= {
        "REGATTA_DATA_MIRROR": f"http://127.0.0.1:{server.server_port}",
        "no_proxy": "*",
    }
    job = DATA.parent / "jobs/mnist_mixed_gpus.json"
    try:
        done = cluster.cli("run", job, "--out", cluster.folder / "out", "--set=data.limit=1000")
    finally:
        server.shutdown()
    assert sorted(requests) == sorted(f"/mnist/{path.name}" for path in MNIST.iterdir())
    assert "cannot meet workers.devices" in done.stderr
    Results(cluster.folder / "out").check_ledger(1000)
