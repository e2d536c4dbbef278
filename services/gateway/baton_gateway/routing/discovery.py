"""How gateways learn which workers are alive: from NATS, or from a fixed list of addresses."""

import asyncio
import logging
from collections.abc import AsyncIterable, Callable, Iterable
from contextlib import suppress
from typing import NoReturn, TypeVar

import grpc
from google.protobuf.message import DecodeError

from baton_core.access import Trust
from baton_core.bus import HEARTBEAT_SECONDS, Bus, Topic
from baton_core.errors import StartupError
from baton_core.network import split_address
from baton_core.rpc import open_channel
from baton_core.settings import Settings
from baton_core.tasks import Background, first_of
from baton_gateway.routing.worker_state import WorkerState
from baton_proto.v1.worker_pb2 import CacheEvent, StatusRequest, WorkerStatus
from baton_proto.v1.worker_pb2_grpc import WorkerStub

log = logging.getLogger(__name__)

T = TypeVar("T")

# Missed heartbeats are counted on this process's own timer, so a stalled gateway drops no worker.
_MISSED_TO_WATCH = 2
_MISSED_TO_DROP = 5
_RETRY_SECONDS = 0.25


class Discovery:
    """The workers with a recent heartbeat. By itself it watches `addresses` over gRPC."""

    def __init__(self, trust: Trust, addresses: Iterable[str] = ()) -> None:
        self.workers: dict[str, WorkerState] = {}
        self.on_heartbeat: Callable[[WorkerState], None] = lambda worker: None
        self.on_departure: Callable[[WorkerState], None] = lambda worker: None
        self._trust = trust
        self._addresses = list(addresses)
        self._background = Background()

    async def start(self) -> None:
        self._background.start(self._run_liveness_checks())
        for address in self._addresses:
            self._background.start(self._watch(address))

    async def close(self) -> None:
        await self._background.close()
        await asyncio.gather(*(worker.close() for worker in self.workers.values()))

    def _handle_heartbeat(self, status: WorkerStatus) -> None:
        if status.id not in self.workers:
            for predecessor in self._workers_at(status.address):
                self._drop(predecessor.status.id)
            self.workers[status.id] = WorkerState(status, self._trust)
        self.workers[status.id].apply_heartbeat(status)
        self.on_heartbeat(self.workers[status.id])

    def _handle_cache_event(self, event: CacheEvent) -> None:
        if worker := self.workers.get(event.worker):
            worker.apply_cache_event(event)

    def _drop(self, worker_id: str) -> None:
        if worker := self.workers.pop(worker_id, None):
            self.on_departure(worker)
            self._background.start(worker.close())

    def _workers_at(self, address: str) -> list[WorkerState]:
        return [worker for worker in self.workers.values() if worker.status.address == address]

    async def _run_liveness_checks(self) -> NoReturn:
        while True:
            await asyncio.sleep(HEARTBEAT_SECONDS)
            self._check_liveness()

    def _check_liveness(self) -> None:
        for worker_id, worker in list(self.workers.items()):
            worker.missed_heartbeats += 1
            if worker.missed_heartbeats > _MISSED_TO_DROP:
                log.warning("%s has stopped sending heartbeats", worker_id)
                self._drop(worker_id)

    async def _watch(self, address: str) -> NoReturn:
        """Follow whichever worker listens at the address."""
        metadata = self._trust.metadata

        async def follow(
            method: Callable[..., AsyncIterable[T]], handle: Callable[[T], None]
        ) -> NoReturn:
            has_warned = False
            while True:
                try:
                    async for message in method(StatusRequest(), metadata=metadata):
                        handle(message)
                except grpc.aio.AioRpcError as error:
                    if error.code() is grpc.StatusCode.UNAUTHENTICATED and not has_warned:
                        log.error("the worker at %s has another --mesh-secret", address)
                        has_warned = True
                await asyncio.sleep(_RETRY_SECONDS)

        async with open_channel(address, self._trust.tls) as channel:
            stub = WorkerStub(channel)
            await first_of(
                follow(stub.Watch, self._handle_heartbeat),
                follow(stub.WatchCache, self._handle_cache_event),
            )


class NatsDiscovery(Discovery):
    """Finds the workers that announce themselves. One that falls silent on NATS is watched
    directly, so an outage of NATS hides neither a live worker nor a dead one."""

    def __init__(self, trust: Trust, bus: Bus) -> None:
        super().__init__(trust)
        self._bus = bus
        self._watchers: dict[str, asyncio.Task[NoReturn]] = {}  # by address

    async def start(self) -> None:
        await self._bus.open()
        await self._bus.subscribe(self._receive)
        await self._bus.publish(Topic.ROLL_CALL, StatusRequest())
        await super().start()

    async def close(self) -> None:
        await self._bus.close()
        await super().close()

    def _receive(self, topic: str, payload: bytes) -> None:
        with suppress(DecodeError):  # somebody else's use of the subject
            if topic == Topic.CACHE:
                self._handle_cache_event(CacheEvent.FromString(payload))
            elif topic == Topic.GOODBYE:
                self._drop(WorkerStatus.FromString(payload).id)
            elif topic == Topic.HEARTBEAT:
                status = WorkerStatus.FromString(payload)
                self._handle_heartbeat(status)
                self._stop_watching(status.address)

    def _check_liveness(self) -> None:
        super()._check_liveness()
        for worker in self.workers.values():
            address = worker.status.address
            if worker.missed_heartbeats > _MISSED_TO_WATCH and address not in self._watchers:
                self._watchers[address] = self._background.start(self._watch(address))
        if self._bus.is_connected:
            for address in [each for each in self._watchers if not self._workers_at(each)]:
                self._stop_watching(address)

    def _stop_watching(self, address: str) -> None:
        if watcher := self._watchers.pop(address, None):
            watcher.cancel()


def discover(settings: Settings, trust: Trust) -> Discovery:
    if settings.nats_url:
        return NatsDiscovery(trust, Bus(settings))
    addresses = (settings.worker_addresses or "").replace(",", " ").split()
    if not addresses:
        raise StartupError("a gateway needs --nats-url or --worker-addresses to find its workers")
    for address in addresses:
        try:
            split_address(address)
        except ValueError as error:
            raise StartupError(f"--worker-addresses: {error}") from None
    return Discovery(trust, addresses)
