"""What a gateway knows of one worker, and its line to it."""

import asyncio
from collections import deque
from contextlib import suppress

import grpc

from baton_core.access import Trust
from baton_core.prefixes import CacheIndex
from baton_core.rpc import open_channel
from baton_core.tasks import Background
from baton_proto.v1.worker_pb2 import CacheEvent, StatusRequest, WorkerStatus
from baton_proto.v1.worker_pb2_grpc import WorkerStub

_STATUS_SECONDS = 1.0
_SNAPSHOT_SECONDS = 5.0
_EARLY_EVENTS = 1024


class Member:
    def __init__(self, status: WorkerStatus, trust: Trust) -> None:
        self.status = status
        self.cache = CacheIndex()
        self.missed_beats = 0
        self.is_suspect = False  # a call has failed, and none has succeeded since
        self.channel = open_channel(status.address, trust.tls)
        self.metadata = trust.metadata
        self.background = Background()  # ends when the worker leaves
        self._stub = WorkerStub(self.channel)
        self._early: deque[CacheEvent] = deque(maxlen=_EARLY_EVENTS)  # those beyond a gap
        self._recovery: asyncio.Task[None] | None = None

    def hear(self, status: WorkerStatus) -> None:
        # An event that the previous heartbeat counted is no longer on its way, but lost.
        if self.cache.number < self.status.cache_events:
            self._recover()
        self.status = status
        self.missed_beats = 0
        if self.is_suspect:  # a heartbeat on NATS does not show that calls get through
            self.background.start(self._clear_suspicion())

    def hear_event(self, event: CacheEvent) -> None:
        if event.number == self.cache.number + 1:
            self.cache.apply(event)
        elif event.number > self.cache.number:
            self._early.append(event)
            self._recover()

    async def probe(self) -> WorkerStatus | None:
        """Its status now, if it answers."""
        if self.background.is_closed:
            return None
        asking = self.background.start(self._ask_status())
        await asyncio.wait([asking])
        return None if asking.cancelled() else asking.result()

    async def close(self) -> None:
        await self.background.close()
        await self.channel.close()

    async def _ask_status(self) -> WorkerStatus | None:
        try:
            status: WorkerStatus = await self._stub.Status(
                StatusRequest(), timeout=_STATUS_SECONDS, metadata=self.metadata
            )
        except grpc.aio.AioRpcError as error:
            self.is_suspect |= error.code() is not grpc.StatusCode.DEADLINE_EXCEEDED
            return None
        return status if status.id == self.status.id else None  # another may have taken its port

    async def _clear_suspicion(self) -> None:
        if await self._ask_status():
            self.is_suspect = False

    def _recover(self) -> None:
        if self._recovery is None or self._recovery.done():
            self._recovery = self.background.start(self._load_snapshot())

    async def _load_snapshot(self) -> None:
        with suppress(grpc.aio.AioRpcError):  # then a later heartbeat shows the gap again
            snapshot = await self._stub.SnapshotCache(
                StatusRequest(), timeout=_SNAPSHOT_SECONDS, metadata=self.metadata
            )
            if snapshot.number > self.cache.number:
                self.cache = CacheIndex()
                self.cache.apply(snapshot)
        while self._early:
            if (event := self._early.popleft()).number == self.cache.number + 1:
                self.cache.apply(event)
