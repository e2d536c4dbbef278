"""How gateways learn which workers are alive: from NATS, or from a fixed list of addresses."""

import asyncio
import logging
import time
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Iterable
from contextlib import suppress

import grpc
import nats.errors
from google.protobuf.message import DecodeError
from nats.aio.client import Client
from nats.aio.msg import Msg

from baton_core.errors import StartupError
from baton_core.rpc import open_channel
from baton_core.tasks import cancel
from baton_proto.v1.worker_pb2 import StatusRequest, WorkerStatus
from baton_proto.v1.worker_pb2_grpc import WorkerStub

log = logging.getLogger(__name__)

EXPIRY_SECONDS = 5.0
_CONNECT_SECONDS = 3.0
_RETRY_SECONDS = 0.25

_WORKERS = "baton.default.workers"
_HEARTBEAT = f"{_WORKERS}.heartbeat"
_GOODBYE = f"{_WORKERS}.goodbye"


class Discovery(ABC):
    """The latest heartbeat of each worker that was heard lately."""

    def __init__(self) -> None:
        self._heard: dict[str, tuple[float, WorkerStatus]] = {}

    @abstractmethod
    async def start(self) -> None: ...

    @abstractmethod
    async def close(self) -> None: ...

    def workers(self) -> list[WorkerStatus]:
        oldest = time.monotonic() - EXPIRY_SECONDS
        for worker_id in [key for key, (heard, _) in self._heard.items() if heard < oldest]:
            self.forget(worker_id)
        return [status for _, status in self._heard.values()]

    def forget(self, worker_id: str) -> None:
        """Drop a worker until its next heartbeat."""
        self._heard.pop(worker_id, None)

    def _hear(self, status: WorkerStatus) -> None:
        self._heard[status.id] = (time.monotonic(), status)


class NatsDiscovery(Discovery):
    """Hears the workers that `announce` themselves."""

    def __init__(self, url: str) -> None:
        super().__init__()
        self._connection = _NatsConnection(url)

    async def start(self) -> None:
        client = await self._connection.open()
        # One subscription keeps a worker's goodbye behind its last heartbeat.
        await client.subscribe(f"{_WORKERS}.*", cb=self._receive)

    async def close(self) -> None:
        await self._connection.close()

    async def _receive(self, message: Msg) -> None:
        try:
            status = WorkerStatus.FromString(message.data)
        except DecodeError:
            log.warning("Ignoring a message on %s that is no worker status", message.subject)
            return
        if message.subject == _HEARTBEAT:
            self._hear(status)
        elif message.subject == _GOODBYE:
            self.forget(status.id)


class StaticDiscovery(Discovery):
    """Watches each address over gRPC, for whichever worker listens there."""

    def __init__(self, addresses: Iterable[str]) -> None:
        super().__init__()
        self._addresses = list(addresses)
        self._watchers: list[asyncio.Task[None]] = []

    async def start(self) -> None:
        self._watchers = [asyncio.create_task(self._watch(each)) for each in self._addresses]

    async def close(self) -> None:
        await cancel(self._watchers)

    async def _watch(self, address: str) -> None:
        async with open_channel(address) as channel:
            while True:
                status = WorkerStatus()
                with suppress(grpc.aio.AioRpcError):
                    stub = WorkerStub(channel)
                    async for status in stub.Watch(StatusRequest(), wait_for_ready=True):
                        self._hear(status)
                self.forget(status.id)
                await asyncio.sleep(_RETRY_SECONDS)


async def announce(nats_url: str, heartbeats: AsyncIterator[WorkerStatus]) -> None:
    """Publish each heartbeat until cancelled, then say goodbye."""
    connection = _NatsConnection(nats_url)
    await connection.open()
    status = None
    try:
        async for status in heartbeats:
            await connection.publish(_HEARTBEAT, status.SerializeToString())
    finally:
        if status is not None:
            await connection.publish(_GOODBYE, WorkerStatus(id=status.id).SerializeToString())
        await connection.close()


class _NatsConnection:
    """A client that must reach its server at first, and from then on reconnects for ever."""

    def __init__(self, url: str) -> None:
        self._url = url
        self._client = Client()
        self._last_error: Exception | None = None

    async def open(self) -> Client:
        try:
            async with asyncio.timeout(_CONNECT_SECONDS):
                await self._client.connect(
                    self._url,
                    max_reconnect_attempts=-1,
                    reconnect_time_wait=1,
                    ping_interval=5,
                    error_cb=self._note_error,
                    reconnected_cb=self._note_recovery,
                )
        except (OSError, ValueError, nats.errors.Error) as error:
            cause = str(self._last_error or error) or "no answer"
            server = self._url.rpartition("@")[2]  # without credentials
            raise StartupError(f"--nats-url: cannot reach NATS at {server}: {cause}") from None
        self._last_error = None
        return self._client

    async def publish(self, subject: str, payload: bytes) -> None:
        # During an outage the client would queue these, and deliver old news afterwards.
        if self._client.is_connected:
            await self._client.publish(subject, payload)

    async def close(self) -> None:
        with suppress(OSError, nats.errors.Error):
            async with asyncio.timeout(1):
                await self._client.close()  # sends what is still buffered

    async def _note_error(self, error: Exception) -> None:
        if self._last_error is None and not self._client.is_connecting:
            log.warning("NATS: %s", error)
        self._last_error = error

    async def _note_recovery(self) -> None:
        self._last_error = None
        log.info("Reconnected to NATS")
