"""What a gateway knows of one worker, and its gRPC channel to it."""

import asyncio
from collections import deque
from collections.abc import Callable, Coroutine
from contextlib import suppress
from typing import Any, TypeVar

import grpc

from baton_core.access import Trust
from baton_core.prefixes import CacheIndex
from baton_core.rpc import open_channel
from baton_core.tasks import Background
from baton_proto.v1.worker_pb2 import CacheEvent, StatusRequest, WorkerStatus
from baton_proto.v1.worker_pb2_grpc import WorkerStub

T = TypeVar("T")

_STATUS_SECONDS = 1.0
_SNAPSHOT_SECONDS = 5.0
_OUT_OF_ORDER_EVENTS = 1024


class WorkerState:
    def __init__(self, status: WorkerStatus, trust: Trust) -> None:
        self.status = status
        self.cache = CacheIndex()
        self.missed_heartbeats = 0
        self.is_suspect = False  # a call has failed, and none has succeeded since
        self.channel = open_channel(status.address, trust.tls)
        self.metadata = trust.metadata
        self.background = Background()  # ends when the worker leaves
        self._stub = WorkerStub(self.channel)
        self._out_of_order: deque[CacheEvent] = deque(
            maxlen=_OUT_OF_ORDER_EVENTS
        )  # those beyond a gap
        self._resync: asyncio.Task[None] | None = None

    def apply_heartbeat(self, status: WorkerStatus) -> None:
        # An event that the previous heartbeat counted is no longer on its way, but lost.
        if self.cache.number < self.status.cache_events:
            self._resync_cache()
        self.status = status
        self.missed_heartbeats = 0
        if self.is_suspect:  # a heartbeat on NATS does not show that calls get through
            self.background.start(self._clear_suspicion())

    def apply_cache_event(self, event: CacheEvent) -> None:
        if event.number == self.cache.number + 1:
            self.cache.apply(event)
        elif event.number > self.cache.number:
            self._out_of_order.append(event)
            self._resync_cache()

    async def probe(self) -> WorkerStatus | None:
        """Its status now, if it answers."""
        return await self.unless_departed(self._fetch_status)

    async def unless_departed(self, call: Callable[[], Coroutine[Any, Any, T]]) -> T | None:
        """The call's result, or None if the worker leaves, which cancels its calls."""
        if self.background.is_closed:
            return None
        calling = self.background.start(call())
        await asyncio.wait([calling])
        return None if calling.cancelled() else calling.result()

    async def close(self) -> None:
        await self.background.close()
        await self.channel.close()

    async def _fetch_status(self) -> WorkerStatus | None:
        try:
            status: WorkerStatus = await self._stub.Status(
                StatusRequest(), timeout=_STATUS_SECONDS, metadata=self.metadata
            )
        except grpc.aio.AioRpcError as error:
            self.is_suspect |= error.code() is not grpc.StatusCode.DEADLINE_EXCEEDED
            return None
        return status if status.id == self.status.id else None  # another may have taken its port

    async def _clear_suspicion(self) -> None:
        if await self._fetch_status():
            self.is_suspect = False

    def _resync_cache(self) -> None:
        if self._resync is None or self._resync.done():
            self._resync = self.background.start(self._load_snapshot())

    async def _load_snapshot(self) -> None:
        with suppress(grpc.aio.AioRpcError):  # then a later heartbeat shows the gap again
            snapshot = await self._stub.SnapshotCache(
                StatusRequest(), timeout=_SNAPSHOT_SECONDS, metadata=self.metadata
            )
            if snapshot.number > self.cache.number:
                self.cache = CacheIndex()
                self.cache.apply(snapshot)
        while self._out_of_order:
            if (event := self._out_of_order.popleft()).number == self.cache.number + 1:
                self.cache.apply(event)
