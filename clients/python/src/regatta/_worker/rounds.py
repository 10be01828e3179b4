"""What a worker sends, and what it carries from round to round."""

import torch

from regatta._worker.codec import encode_bf16, encode_int8
from regatta._worker.learner import Learner
from regatta._worker.plan import sync_every
from regatta._worker.tensors import DTYPE_NAMES, Bundle, Tensors, copy_to_host
from regatta.v1.job_pb2 import JobSpec
from regatta.v1.tensor_pb2 import TENSOR_ROLE_BUFFER, TENSOR_ROLE_PARAMETER, TensorInfo


class Rounds:
    """Under local_sgd and diloco a worker carries its optimiser's state and what compression kept
    back, as of its last committed update: any other attempt leaves no trace. Under fedavg it
    carries nothing, so a shard's update is the same whoever trains it."""

    def __init__(self, job: JobSpec, learner: Learner) -> None:
        self._learner = learner
        self._compression = job.compression
        self._carries = sync_every(job) > 0
        # These two are as they were at `_kept_at` committed samples.
        self._inner: Tensors = {}
        self._unsent: Tensors = {}
        self._kept_at = 0
        # What `_unsent` becomes if the last attempt commits. None unless that one was finished.
        self._pending: Tensors | None = None

    def begin(self, committed_samples: int) -> None:
        """Sets the learner's inner state for a Train task."""
        pending, self._pending = self._pending, None
        if committed_samples < self._kept_at:  # The job was rolled back.
            self._inner, self._unsent = {}, {}
        elif committed_samples > self._kept_at and pending is not None:
            self._inner, self._unsent = copy_to_host(self._learner.inner_state()), pending
        self._kept_at = committed_samples
        self._learner.load_inner_state(self._inner)

    def finish(self, start: Tensors) -> Bundle:
        """What to submit, after training from `start`."""
        update = self._learner.model.travelling()
        unsent: Tensors = {}
        if self._compression != "none":
            update, unsent = self._compress(start, update)
        if self._carries:
            self._pending = unsent
        return update

    def _compress(self, start: Tensors, trained: Bundle) -> tuple[Bundle, Tensors]:
        layout, scales_layout = [], []
        values, unsent = dict(trained.values), {}
        for info in trained.layout:
            layout.append(sent := TensorInfo())
            sent.CopyFrom(info)
            if info.role != TENSOR_ROLE_PARAMETER:
                continue
            name = info.name
            wide = torch.promote_types(start[name].dtype, torch.float32)
            change = (start[name].to(wide) - values[name].cpu()).float()
            change += self._unsent.get(name, 0)
            if self._compression == "bf16":
                values[name] = encode_bf16(change)
            else:
                values[name], scales = encode_int8(change)
                values[f"scales/{name}"] = scales
                scales_layout.append(
                    TensorInfo(
                        name=f"scales/{name}",
                        dtype="F32",
                        shape=scales.shape,
                        role=TENSOR_ROLE_BUFFER,
                    )
                )
            sent.dtype = DTYPE_NAMES[values[name].dtype]
            unsent[name] = change
        return Bundle(layout + scales_layout, values), unsent
