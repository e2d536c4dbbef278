"""This gateway's calls to one worker, and the feed on which their tokens come back."""

import asyncio
import logging
import secrets
from collections import Counter
from collections.abc import Callable
from typing import Protocol

import grpc

from baton_core import wire
from baton_core.access import Metadata
from baton_core.generation import Delta
from baton_core.rpc import cause_of
from baton_gateway.routing.worker_state import WorkerState
from baton_proto.v1.decode_pb2 import DecodeRequest, DecodeResponse, FeedRequest
from baton_proto.v1.decode_pb2_grpc import DecodeStub

log = logging.getLogger(__name__)


class AttemptError(Exception):
    def __init__(self, code: grpc.StatusCode, cause: str) -> None:
        super().__init__(cause)
        self.code = code


class AttemptListener(Protocol):
    """Is notified of an attempt's progress as it arrives, however far behind its reader is."""

    def accepted(self) -> None: ...
    def prefilled(self) -> None: ...
    def finished(self) -> None: ...


class Attempt:
    """One try at a sequence on one worker. What is not yet read merges into a single delta."""

    def __init__(self, listener: AttemptListener, on_end: Callable[[], None]) -> None:
        self.is_accepted = False
        self._listener = listener
        self._on_end = on_end
        self._unread: Delta | None = None
        self._error: AttemptError | None = None
        self._is_ready = asyncio.Event()
        self._is_prefilled = False
        self._has_ended = False

    async def read(self) -> Delta:
        """Always with tokens, so the prompt's log-probabilities come whole or not at all."""
        while not (self._unread and self._unread.tokens):
            if self._error:
                raise self._error
            self._is_ready.clear()
            await self._is_ready.wait()
        delta = self._unread
        self._unread = None
        return delta

    def accept(self) -> None:
        if not self.is_accepted:
            self.is_accepted = True
            self._listener.accepted()

    def deliver(self, response: DecodeResponse) -> None:
        if self._unread:
            self._unread.extend(wire.delta_from_wire(response))
        else:
            self._unread = wire.delta_from_wire(response)
        self._is_ready.set()
        if not self._is_prefilled:
            self._is_prefilled = True
            self.accept()
            self._listener.prefilled()
        if response.finish_reason:
            self._listener.finished()
            self.end()

    def end(
        self, code: grpc.StatusCode = grpc.StatusCode.CANCELLED, cause: str = "it has ended"
    ) -> None:
        """Stops the worker. The reader gets the tokens that have come, and then the error."""
        if not self._has_ended:
            self._has_ended = True
            self._error = AttemptError(code, cause)
            self._is_ready.set()
            self._on_end()


class WorkerClient:
    def __init__(self, state: WorkerState) -> None:
        self.state = state
        self.own_load = Counter[int]()  # by replica; a heartbeat is too old to spread a burst
        self._reported_load = Counter[int]()  # the part of it that the last heartbeat counted
        self._stub = DecodeStub(state.channel)
        self._attempts: dict[str, Attempt] = {}
        self._feed_id = ""  # empty unless the feed is open
        self._feed_reader: asyncio.Task[None] | None = None
        self._last_logged_cause = ""

    def handle_heartbeat(self) -> None:
        self._reported_load = self.own_load.copy()
        has_feed = self._feed_reader is not None and not self._feed_reader.done()
        if self.state.status.role == "decode" and not has_feed:
            self._feed_reader = self.state.background.start(self._read_feed())

    def loads(self) -> list[int]:
        """Requests on each replica: other gateways' as last reported, and ours as of now."""
        return [
            max(load - self._reported_load[dp_rank], 0) + self.own_load[dp_rank]
            for dp_rank, load in enumerate(self.state.status.replica_loads)
        ]

    def attempt(
        self, request: DecodeRequest, metadata: Metadata, listener: AttemptListener
    ) -> Attempt:
        def remove() -> None:
            del self._attempts[request.id]
            self.own_load[request.dp_rank] -= 1
            calling.cancel()

        request.feed = self._feed_id
        attempt = Attempt(listener, remove)
        self._attempts[request.id] = attempt
        self.own_load[request.dp_rank] += 1
        calling = self.state.background.start(self._call(request, metadata, attempt))
        return attempt

    def fail_attempts(self, cause: str) -> None:
        self.state.is_suspect = True
        for attempt in list(self._attempts.values()):
            attempt.end(grpc.StatusCode.UNAVAILABLE, cause)

    async def _call(self, request: DecodeRequest, metadata: Metadata, attempt: Attempt) -> None:
        call = self._stub.Generate(request, metadata=self.state.metadata + metadata)
        try:
            if (await call.initial_metadata()).get(wire.ACCEPTED):
                attempt.accept()
            async for response in call:
                attempt.deliver(response)
            attempt.end(grpc.StatusCode.INTERNAL, "it broke off its reply")
        except grpc.aio.AioRpcError as error:
            self.state.is_suspect |= error.code() is grpc.StatusCode.UNAVAILABLE
            attempt.end(error.code(), cause_of(error))
        finally:
            call.cancel()

    async def _read_feed(self) -> None:
        feed = secrets.token_hex(8)
        try:
            async for step in self._stub.Feed(FeedRequest(feed=feed), metadata=self.state.metadata):
                self._feed_id = feed
                for response in step.responses:
                    if attempt := self._attempts.get(response.id):
                        attempt.deliver(response)
        except grpc.aio.AioRpcError as error:
            self._log_feed_failure(cause_of(error))
        self._feed_id = ""
        self.fail_attempts("its connection broke")

    def _log_feed_failure(self, cause: str) -> None:
        if cause != self._last_logged_cause and not self.state.status.draining:
            log.warning("the token stream from %s failed: %s", self.state.status.id, cause)
        self._last_logged_cause = cause
