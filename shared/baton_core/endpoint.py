"""What a worker shows the mesh: its gRPC port, its status, and its heartbeats."""

import asyncio
import os
import secrets
from collections.abc import AsyncIterator, Callable

from baton_core.discovery import NatsDiscovery, announce
from baton_core.errors import StartupError
from baton_core.layout import Role
from baton_core.network import join_address, listen
from baton_core.rpc import RpcServer
from baton_core.settings import Settings
from baton_proto.v1 import worker_pb2_grpc
from baton_proto.v1.worker_pb2 import StatusRequest, WorkerStatus

_HEARTBEAT_SECONDS = 1


class WorkerEndpoint(worker_pb2_grpc.WorkerServicer):
    """Takes its port at once, so that a port in use is found before the weights load."""

    def __init__(self, settings: Settings, role: Role) -> None:
        self.rpc = RpcServer(settings.host, settings.port or 0)
        try:
            listen(settings.peer_host, 0).close()  # the hand-off will
        except StartupError as error:
            raise StartupError(
                f"{error}; give --advertise-host an address of this machine"
            ) from None
        self.identity = WorkerStatus(
            id=f"{role}-{secrets.token_hex(4)}",
            role=role,
            address=join_address(settings.peer_host, self.rpc.port),
            model=settings.model_name,
            pid=os.getpid(),
        )
        self._nats_url = settings.nats_url
        self._measure: Callable[[], WorkerStatus] = WorkerStatus

    async def check_nats(self) -> None:
        """Fail now, and not once the weights have loaded."""
        if self._nats_url:
            discovery = NatsDiscovery(self._nats_url)
            await discovery.start()
            await discovery.close()

    async def serve(self, service: str, measure: Callable[[], WorkerStatus]) -> None:
        """Serve, until cancelled, `Worker` and the role's `service`, which the caller has added."""
        self._measure = measure
        worker_pb2_grpc.add_WorkerServicer_to_server(self, self.rpc.server)
        await self.rpc.start("baton.v1.Worker", service)
        try:
            if self._nats_url:
                await announce(self._nats_url, self._heartbeats())
            await asyncio.Future()
        finally:
            await self.rpc.stop()

    async def Status(self, request: StatusRequest, context: object) -> WorkerStatus:
        return self._status()

    async def Watch(self, request: StatusRequest, context: object) -> AsyncIterator[WorkerStatus]:
        async for status in self._heartbeats():
            yield status

    def _status(self) -> WorkerStatus:
        status = self._measure()
        status.MergeFrom(self.identity)
        return status

    async def _heartbeats(self) -> AsyncIterator[WorkerStatus]:
        while True:
            yield self._status()
            await asyncio.sleep(_HEARTBEAT_SECONDS)
