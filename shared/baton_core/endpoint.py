"""What a worker shows the mesh: its gRPC port, its heartbeats and its cache events."""

import asyncio
import os
import secrets
from collections.abc import AsyncIterator, Callable
from contextlib import aclosing, suppress
from typing import Any, Protocol, Self

import grpc

from baton_core.access import Trust, warn_if_exposed
from baton_core.bus import HEARTBEAT_SECONDS, Bus, Topic
from baton_core.errors import StartupError
from baton_core.layout import Role
from baton_core.network import join_address, listen
from baton_core.prefixes import CacheJournal
from baton_core.process import Drain
from baton_core.rpc import Context, RpcServer
from baton_core.settings import Settings
from baton_core.tasks import first_of
from baton_core.tracing import Tracing
from baton_proto.v1 import worker_pb2_grpc
from baton_proto.v1.worker_pb2 import CacheEvent, StatusRequest, WorkerStatus

_COMMON_SERVICES = ("baton.v1.Worker", "baton.v1.Experts", "baton.v1.Control")


class RoleService(Protocol):
    """The gRPC service of a prefill or a decode worker."""

    name: str

    def status(self) -> WorkerStatus: ...

    def is_idle(self) -> bool: ...


class WorkerEndpoint(worker_pb2_grpc.WorkerServicer):
    """Takes its port and reaches NATS at once, so that neither fails after the weights load."""

    def __init__(self, settings: Settings, role: Role, drain: Drain) -> None:
        self.trust = trust = Trust.of(settings)
        self.rpc = RpcServer(settings.host, settings.port or 0, trust.secret, trust.tls)
        try:
            listen(settings.peer_host, 0).close()  # the hand-off will
        except StartupError as error:
            raise StartupError(
                f"{error}; give --advertise-host an address of this machine"
            ) from None
        warn_if_exposed(settings.host, trust.secret, "--mesh-secret")
        self.identity = WorkerStatus(
            id=f"{role}-{secrets.token_hex(4)}",
            role=role,
            address=join_address(settings.peer_host, self.rpc.port),
            model=settings.model_name,
            pid=os.getpid(),
        )
        self.tracing = Tracing(settings, role, self.identity.id)
        self.drain = drain
        self._bus = Bus(settings) if settings.nats_url else None
        self._service_status: Callable[[], WorkerStatus] = WorkerStatus
        self._journal = CacheJournal()
        self._heartbeat_due = asyncio.Event()

    async def __aenter__(self) -> Self:
        if self._bus:
            await self._bus.open()
            await self._bus.subscribe(lambda *_: self._send_heartbeat_now(), Topic.ROLL_CALL)
        return self

    async def __aexit__(self, *_: object) -> None:
        if self._bus:
            await self._bus.publish(Topic.GOODBYE, WorkerStatus(id=self.identity.id))
            await self._bus.close()
        await self.tracing.close()

    async def serve(self, service: RoleService, journal: CacheJournal) -> None:
        """Serve `Worker` and the role's service, which the caller has added, until drained."""
        self._service_status = service.status
        self._journal = journal
        worker_pb2_grpc.add_WorkerServicer_to_server(self, self.rpc.server)
        await self.rpc.start(*_COMMON_SERVICES, service.name)
        try:
            await first_of(
                self._publish(Topic.HEARTBEAT, self._heartbeats()),
                self._publish(Topic.CACHE, journal.events()),
                journal.run(self.identity.id),
                self._until_drained(service),
            )
        finally:
            await self.rpc.stop()

    async def refuse_if_draining(self, context: Context) -> None:
        if self.drain.has_begun:
            await context.abort(grpc.StatusCode.UNAVAILABLE, "it is draining")

    async def Status(self, request: StatusRequest, context: object) -> WorkerStatus:
        return self._status()

    async def Watch(self, request: StatusRequest, context: object) -> AsyncIterator[WorkerStatus]:
        async for status in self._heartbeats():
            yield status

    async def WatchCache(
        self, request: StatusRequest, context: object
    ) -> AsyncIterator[CacheEvent]:
        async with aclosing(self._journal.events()) as events:
            async for event in events:
                yield event

    async def SnapshotCache(self, request: StatusRequest, context: object) -> CacheEvent:
        return self._journal.published.snapshot()

    def _status(self) -> WorkerStatus:
        status = self._service_status()
        status.MergeFrom(self.identity)
        status.draining = self.drain.has_begun
        status.cache_events = self._journal.published.number
        return status

    async def _heartbeats(self) -> AsyncIterator[WorkerStatus]:
        while True:
            due = self._heartbeat_due
            yield self._status()
            with suppress(TimeoutError):
                async with asyncio.timeout(HEARTBEAT_SECONDS):
                    await due.wait()

    def _send_heartbeat_now(self) -> None:
        self._heartbeat_due.set()
        self._heartbeat_due = asyncio.Event()

    async def _publish(self, topic: Topic, messages: AsyncIterator[Any]) -> None:
        if self._bus is None:
            return await asyncio.Future()
        async for message in messages:
            await self._bus.publish(topic, message)
        return None

    async def _until_drained(self, service: RoleService) -> None:
        await self.drain.begun()
        self._send_heartbeat_now()
        await self.rpc.set_serving(False)
        await self.drain.finish(service.is_idle)
