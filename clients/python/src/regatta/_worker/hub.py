"""One task's calls to the coordinator."""

import time
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from regatta._chunks import DamagedStream
from regatta._rpc import (
    CALL_ERRORS,
    CALL_TIMEOUT,
    TRANSFER_TIMEOUT,
    Backoff,
    Canceller,
    is_connection_error,
    outcome,
)
from regatta._worker import tensors
from regatta._worker.errors import CutOff, Rejected, TakenBack
from regatta.v1 import hub_pb2 as pb
from regatta.v1.tensor_pb2 import TensorChunk

_T = TypeVar("_T")
_MAX_DAMAGED_TRANSFERS = 3


class Hub:
    """Repeats a call that was lost, or whose token has run out, for `patience` seconds, and one
    that was damaged twice. Raises TakenBack, Rejected or CutOff. `tick` hears of signs of life."""

    def __init__(
        self,
        stub: Any,
        task: pb.TaskRef,
        canceller: Canceller,
        patience: float,
        tick: Callable[[], None],
    ) -> None:
        self._stub = stub
        self._task = task
        self._canceller = canceller
        self._patience = patience
        self._tick = tick

    def fetch(self) -> tensors.Bundle:
        def chunks(responses: Iterator[pb.FetchResponse]) -> Iterator[TensorChunk]:
            for response in responses:
                self._tick()
                yield response.chunk

        def attempt() -> tensors.Bundle:
            call = self._stub.Fetch(pb.FetchRequest(ref=self._task), TRANSFER_TIMEOUT)
            with self._canceller.guard(call) as responses:
                first = next(responses, None)
                if first is None or not first.HasField("layout"):
                    raise DamagedStream("the model came without its layout.")
                return tensors.receive(first.layout.tensors, chunks(responses))

        return self._retry(attempt)

    def lease(self, sequence: int) -> pb.LeaseResponse:
        request = pb.LeaseRequest(ref=self._task, sequence=sequence)
        response: pb.LeaseResponse = self._retry(
            lambda: self._await(self._stub.Lease.future(request, CALL_TIMEOUT))
        )
        return response

    def submit(self, result: pb.TaskResult, bundle: tensors.Bundle | None = None) -> None:
        first = pb.SubmitRequest(result=result)
        first.result.ref.CopyFrom(self._task)
        if bundle:
            first.layout.tensors.extend(bundle.layout)

        def requests() -> Iterator[pb.SubmitRequest]:
            yield first
            for chunk in tensors.send(bundle) if bundle else ():
                self._tick()
                yield pb.SubmitRequest(chunk=chunk)

        self._retry(lambda: self._await(self._stub.Submit.future(requests(), TRANSFER_TIMEOUT)))

    def _await(self, future: Any) -> Any:
        with self._canceller.guard(future):
            return future.result()

    def _retry(self, attempt: Callable[[], _T]) -> _T:
        give_up = None
        damaged, backoff = 0, Backoff()
        while True:
            self._tick()
            try:
                return attempt()
            except DamagedStream as error:
                code, message = "DATA_LOSS", str(error)
            except CALL_ERRORS as error:
                code, message = outcome(error)
            if code == "ABORTED":
                raise TakenBack
            if code == "DATA_LOSS":
                damaged += 1
                if damaged == _MAX_DAMAGED_TRANSFERS:
                    raise CutOff(f"{damaged} transfers were damaged: {message}")
            elif not is_connection_error(code) and code != "UNAUTHENTICATED":
                raise Rejected(message)
            if not self._canceller.pause(backoff.next()):
                raise TakenBack
            give_up = give_up or time.monotonic() + self._patience
            if time.monotonic() > give_up:
                raise CutOff(f"the worker cannot reach the coordinator: {message}")
