"""Tells a lighthouse that the worker is alive."""

import queue
import threading
from typing import Any

from regatta._credentials import Credentials
from regatta._handshake import Outage
from regatta._log import log
from regatta._rpc import CALL_ERRORS, STANDING_PAUSE, Backoff, Canceller, connection, outcome
from regatta.v1.lighthouse_pb2 import HeartbeatRequest, Member
from regatta.v1.lighthouse_pb2_grpc import LighthouseServiceStub


class Heartbeat:
    """Beats from a thread and a connection of its own until closed, and reconnects by itself."""

    def __init__(self, address: str, credentials: Credentials, member: Member) -> None:
        self.address = address
        # The status of the beats: OK while they are accepted, and ALREADY_EXISTS while another
        # worker has our id.
        self.standing = ("UNKNOWN", "not yet known to the lighthouse")
        self._credentials = credentials
        self._outage = Outage(address, credentials)
        self._member = member
        self._hurry = threading.Event()
        self._backoff = Backoff(STANDING_PAUSE)
        self._canceller = Canceller()
        self._thread = threading.Thread(target=self._run, name="regatta-heartbeat", daemon=True)
        self._thread.start()

    def update(self, member: Member) -> None:
        """A new claim goes out at once; anything else with the next beat."""
        before, self._member = self._member, member
        if member.claim != before.claim:
            self._hurry.set()

    def close(self) -> None:
        self._canceller.cancel()
        self._hurry.set()
        self._thread.join()

    def _run(self) -> None:
        with connection(self.address, self._credentials) as channel:
            while True:
                try:
                    self._beat(LighthouseServiceStub(channel))
                    self._stand("UNAVAILABLE", "it closed the stream")
                except CALL_ERRORS as error:
                    self._stand(*outcome(error))
                if not self._canceller.pause(self._backoff.next()):
                    return

    def _beat(self, stub: Any) -> None:
        requests: queue.SimpleQueue[HeartbeatRequest | None] = queue.SimpleQueue()
        requests.put(HeartbeatRequest(member=self._member))
        try:
            with self._canceller.guard(stub.Heartbeat(iter(requests.get, None))) as responses:
                for response in responses:
                    self._stand("OK", "alive")
                    self._backoff.reset()
                    self._hurry.wait(response.period.ToTimedelta().total_seconds())
                    self._hurry.clear()
                    requests.put(HeartbeatRequest(member=self._member))
        finally:
            requests.put(None)  # Ends the thread that gRPC reads the queue with.

    def _stand(self, code: str, message: str) -> None:
        before, self.standing = self.standing[0], (code, message)
        if self._canceller.cancelled:
            return
        if code != "OK":
            if news := self._outage.news(code, message):
                log.warning("lighthouse %s: %s", self.address, news)
        elif before != "OK":
            self._outage.end()
            log.info("lighthouse %s: %s", self.address, message)
