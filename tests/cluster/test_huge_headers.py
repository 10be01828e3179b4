"""A header that claims a huge size is refused, by processes that could not hold it."""

import json
import struct

import grpc
import pytest

from tests.cluster.jobs import make_images, small_job
from tools.processes import BIN, status_field

# A sanitizer's own address space would not fit under the cap.
pytestmark = pytest.mark.trainer_only

CAP = ["prlimit", f"--data={1 << 30}"]


def safetensors(header):
    text = json.dumps(header).encode()
    return struct.pack("<Q", len(text)) + text + bytes(16)


@pytest.mark.parametrize(
    "contents",
    [
        struct.pack("<Q", 1 << 62) + b"{}",
        struct.pack("<Q", 30 << 20) + b"{}",
        safetensors({"w": {"dtype": "F32", "shape": [1 << 36], "data_offsets": [0, 1 << 38]}}),
        safetensors({"w": {"dtype": "F32", "shape": [1 << 62, 4], "data_offsets": [0, 0]}}),
    ],
    ids=["header", "truncated header", "tensor", "wrapping size"],
)
def test_in_a_safetensors_file(cluster, contents):
    (cluster.folder / "huge.safetensors").write_bytes(contents)
    job = cluster.write(small_job(model={"mlp": {}, "init_from": "huge.safetensors"}))
    command = cluster.start("validate", *CAP, BIN / "coordinator", "validate", job)
    assert command.wait(10) == 2
    assert "is not a valid safetensors file" in command.output()


@pytest.mark.parametrize(
    ("shape", "cause"), [((60, 1 << 15, 1 << 15), "is truncated"), (((1 << 32) - 1,) * 3, "limit")]
)
def test_in_an_idx_file(cluster, shape, cause):
    folder = make_images(cluster.folder / "images", 8)
    next(folder.glob("train-images*")).write_bytes(struct.pack(">4I", 0x803, *shape) + bytes(99))
    cluster.start_coordinator()
    cluster.start("w", *CAP, BIN / "worker", "--threads=1", f"--data-dir={cluster.folder}")
    job = cluster.submit(small_job(count=1, data={"idx": {"path": "images"}}))
    assert cause in cluster.until(job, lambda status: status["state"] == "failed", 30)["reason"]


def test_in_a_tensor_stream(cluster, api):
    coordinator = cluster.start_coordinator()
    request = api.SubmitJobRequest()
    request.job.model.mlp.SetInParent()
    request.job.model.init_from = "huge"
    request.job.data.synthetic.SetInParent()
    request.job.strategy.single.SetInParent()
    with grpc.insecure_channel(cluster.address) as channel:
        for shape, cause in (([1 << 62, 4], "limit of 1 TiB"), ([1 << 28], "ends after 0 of")):
            del request.init_layout.tensors[:]
            request.init_layout.tensors.add(name="w", dtype="F32", shape=shape, role=1)
            with pytest.raises(grpc.RpcError, match=cause):
                api.CoordinatorServiceStub(channel).SubmitJob(iter([request]), timeout=10)
    assert status_field(coordinator.pid, "VmHWM") < 200 << 10
