"""A worker that speaks the public protocol and does exactly what a test tells it to."""

import os
import threading
import zlib
from contextlib import suppress

import grpc
import torch

from regatta._rpc import hang_up
from tools.processes import until

DTYPES = {torch.float32: "F32", torch.bfloat16: "BF16", torch.float16: "F16", torch.int64: "I64"}
CHUNK = 1 << 20


def raw(tensor):
    return memoryview(tensor.reshape(-1).view(torch.uint8).numpy())


class Puppet:
    def __init__(self, api, address, name, channel=None, **info):
        self.api = api
        self.channel = channel or grpc.insecure_channel(address, [("grpc.enable_http_proxy", 0)])
        self.hub = api.HubServiceStub(self.channel)
        self.assignment = api.Assignment()
        self.seen = None
        self.closed = threading.Event()
        capabilities = ["model:mlp", "data:synthetic", "partition:strided", "strategy:fedavg"]
        info.setdefault("capabilities", capabilities)
        self.info = api.WorkerInfo(id=name, incarnation=int.from_bytes(os.urandom(7)) + 1, **info)
        self.threads = [threading.Thread(target=run) for run in (self._attend, self._beat)]
        for thread in self.threads:
            thread.start()

    def close(self):
        self.closed.set()
        hang_up(self.channel)
        for thread in self.threads:
            thread.join()

    def _attend(self):
        with suppress(grpc.RpcError):
            for response in self.hub.Attend(self.api.AttendRequest(worker=self.info)):
                if response.HasField("assignment"):
                    self.assignment = response.assignment

    def _beat(self):
        def beats():
            while not self.closed.wait(0.05):
                now = self.assignment
                claim = {
                    "job_id": now.job_id,
                    "generation": now.generation,
                    "key": now.quorum_key,
                    "generation_id": now.generation_ids[-1] if now.generation_ids else 0,
                    "min_members": now.job.workers.min,
                }
                member = {"id": self.info.id, "incarnation": self.info.incarnation, "claim": claim}
                yield self.api.HeartbeatRequest(member=member)

        with suppress(grpc.RpcError):
            for _ in self.api.LighthouseServiceStub(self.channel).Heartbeat(beats()):
                pass

    def task(self, kind):
        """Waits for its next task, which must be of this kind."""

        def fresh():
            task = self.assignment.task
            return task if task.ref.number and task.ref != self.seen else None

        task = until(fresh, f"a {kind} task")
        assert task.WhichOneof("kind") == kind
        self.seen = task.ref
        return task

    def describe(self):
        data = {"shape": [1], "classes": 2, "train_samples": 100}
        self.send([self.api.SubmitRequest(result={"ref": self.task("describe").ref, "data": data})])

    def requests(self, task, state, samples=10, buffers=(), aliases=None):
        """What `send` needs to submit the state dict."""
        tensors = [
            {
                "name": name,
                "dtype": DTYPES[tensor.dtype],
                "shape": tensor.shape,
                "role": "TENSOR_ROLE_BUFFER" if name in buffers else "TENSOR_ROLE_PARAMETER",
                "aliases": (aliases or {}).get(name, []),
            }
            for name, tensor in state.items()
        ]
        yield self.api.SubmitRequest(
            result={"ref": task.ref, "samples": samples}, layout={"tensors": tensors}
        )
        for index, tensor in enumerate(state.values()):
            for offset in range(0, tensor.nbytes, CHUNK):
                data = bytes(raw(tensor)[offset : offset + CHUNK])
                chunk = {"tensor": index, "offset": offset, "data": data, "crc32": zlib.crc32(data)}
                yield self.api.SubmitRequest(chunk=chunk)

    def send(self, requests):
        """The status code's name, and its message."""
        try:
            self.hub.Submit(iter(requests), timeout=600)
        except grpc.RpcError as error:
            return error.code().name, error.details()
        return "OK", ""

    def submit(self, task, state, **arguments):
        return self.send(self.requests(task, state, **arguments))[0]

    def fetch(self, task):
        """The bytes of each chunk."""
        for response in self.hub.Fetch(self.api.FetchRequest(ref=task.ref), timeout=600):
            if response.HasField("chunk"):
                yield response.chunk.data
