"""Picks the workers for each sequence, and carries their tokens back."""

import asyncio
import logging
import random
from collections.abc import AsyncGenerator, Collection
from contextlib import aclosing, suppress
from dataclasses import asdict, dataclass

import grpc

from baton_core import wire
from baton_core.discovery import Discovery
from baton_core.errors import RequestError
from baton_core.generation import Delta, GenerationRequest
from baton_core.layout import Role
from baton_core.rpc import open_channel
from baton_core.sessions import SessionStore, StoreError
from baton_gateway.errors import UnavailableError
from baton_proto.v1.decode_pb2 import PrefillPeer
from baton_proto.v1.decode_pb2_grpc import DecodeStub
from baton_proto.v1.worker_pb2 import StatusRequest, WorkerStatus
from baton_proto.v1.worker_pb2_grpc import WorkerStub

log = logging.getLogger(__name__)

_STATUS_SECONDS = 1.0
_WORKER_GONE = (grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.CANCELLED)


@dataclass(slots=True)
class Placement:
    """The ids of the workers whose caches hold a prompt. Each generation updates it."""

    decode: str | None = None
    prefill: str | None = None


class _Peer:
    """This gateway's line to one worker."""

    def __init__(self, address: str) -> None:
        self.channel = open_channel(address)
        self.decode = DecodeStub(self.channel)
        self.worker = WorkerStub(self.channel)
        self.requests: set[str] = set()  # ours; a heartbeat is too old to spread a burst
        self.probes = 0


class Router:
    def __init__(
        self, model_name: str, discovery: Discovery, sessions: SessionStore, awaited: int = 0
    ) -> None:
        self._model_name = model_name
        self._awaited = awaited
        self._discovery = discovery
        self._sessions = sessions
        self._peers: dict[str, _Peer] = {}

    async def close(self) -> None:
        while self._peers:
            await self._peers.popitem()[1].channel.close()

    def workers(self, role: Role | None = None) -> list[WorkerStatus]:
        """As their last heartbeats describe them."""
        return [
            worker
            for worker in self._discovery.workers()
            if worker.model == self._model_name and role in (None, worker.role)
        ]

    async def probe(self, role: Role | None = None) -> list[WorkerStatus]:
        """As those that answer describe themselves now."""
        answers = await asyncio.gather(*map(self._probe, self.workers(role)))
        await self._close_departed()
        return [status for status in answers if status]

    async def check_health(self) -> None:
        """Raises unless a request would be served, by the whole mesh if it is just starting."""
        if not await self.probe("decode"):
            raise self.no_worker()
        if (seen := len(self.workers())) < self._awaited:
            raise UnavailableError(f"{seen} of {self._awaited} workers have started.")
        self._awaited = 0

    def context_length(self) -> int:
        """What every decode worker can hold."""
        if workers := self.workers("decode"):
            return min(worker.context_length for worker in workers)
        raise self.no_worker()

    async def recall(self, session: str | None) -> Placement:
        """Placement only saves work, so a store that is down costs no request."""
        record = None
        if session:
            with suppress(StoreError):
                record = await self._sessions.get("session", session)
        return Placement(record.get("decode"), record.get("prefill")) if record else Placement()

    async def remember(self, session: str, placement: Placement) -> None:
        try:
            await self._sessions.put("session", session, asdict(placement))
        except StoreError as error:
            log.warning("A session was not recorded: %s", error)

    async def generate(
        self, request: GenerationRequest, placement: Placement
    ) -> AsyncGenerator[Delta]:
        """Ends with a delta that has a finish reason. Closing it early stops the worker."""
        await self._close_departed()
        failed: set[str] = set()
        while decode := self._pick("decode", placement.decode, failed):
            prefill = self._pick("prefill", placement.prefill, decode.refused_peers)
            placement.decode, placement.prefill = decode.id, prefill.id if prefill else None
            has_produced = False
            try:
                async with aclosing(self._call(request, decode, prefill)) as deltas:
                    async for delta in deltas:
                        has_produced = True
                        yield delta
                return
            except grpc.aio.AioRpcError as error:
                if error.code() is grpc.StatusCode.INVALID_ARGUMENT:
                    raise RequestError(error.details() or "The worker refused it.") from None
                log.warning("Decode worker %s failed a request: %s", decode.id, error.details())
                is_gone = error.code() in _WORKER_GONE
                if is_gone:
                    self._discovery.forget(decode.id)
                if has_produced or not is_gone:
                    cause = "was lost" if is_gone else f"failed: {error.details()}"
                    raise UnavailableError(f"The decode worker {decode.id} {cause}.") from None
                failed.add(decode.id)
        raise self.no_worker()

    async def _call(
        self, request: GenerationRequest, decode: WorkerStatus, prefill: WorkerStatus | None
    ) -> AsyncGenerator[Delta]:
        named = PrefillPeer(id=prefill.id, address=prefill.address) if prefill else None
        decoder = self._peer(decode)
        prefilling = self._peer(prefill).requests if prefill else set()
        call = decoder.decode.Generate(wire.request_to_wire(request, named))
        decoder.requests.add(request.id)
        prefilling.add(request.id)
        try:
            async for message in call:
                prefilling.discard(request.id)
                yield wire.delta_from_wire(message)
                if message.finish_reason:
                    return
            raise UnavailableError(f"The decode worker {decode.id} broke off its reply.")
        finally:
            call.cancel()
            decoder.requests.discard(request.id)
            prefilling.discard(request.id)

    def _pick(
        self, role: Role, preferred: str | None, excluded: Collection[str]
    ) -> WorkerStatus | None:
        workers = [worker for worker in self.workers(role) if worker.id not in excluded]
        random.shuffle(workers)  # or every gateway would break a tie the same way
        return min(workers, key=lambda w: (w.id != preferred, self._load(w)), default=None)

    def _load(self, worker: WorkerStatus) -> float:
        ours = len(self._peers[worker.id].requests) if worker.id in self._peers else 0
        return (worker.running + worker.waiting + ours) / max(worker.dp_size, 1)

    async def _probe(self, worker: WorkerStatus) -> WorkerStatus | None:
        peer = self._peer(worker)
        peer.probes += 1
        try:
            status: WorkerStatus = await peer.worker.Status(
                StatusRequest(), timeout=_STATUS_SECONDS
            )
        except grpc.aio.AioRpcError as error:
            if error.code() in _WORKER_GONE:
                self._discovery.forget(worker.id)
            return None
        finally:
            peer.probes -= 1
        return status if status.id == worker.id else None  # another may have taken its port

    def _peer(self, worker: WorkerStatus) -> _Peer:
        if worker.id not in self._peers:
            self._peers[worker.id] = _Peer(worker.address)
        return self._peers[worker.id]

    async def _close_departed(self) -> None:
        for worker_id in self._peers.keys() - {worker.id for worker in self.workers()}:
            peer = self._peers.get(worker_id)
            if peer and not (peer.requests or peer.probes):
                await self._peers.pop(worker_id).channel.close()

    def no_worker(self) -> UnavailableError:
        others = sorted({worker.model for worker in self._discovery.workers()} - {self._model_name})
        hint = f" Other workers serve {', '.join(others)}." if others else ""
        return UnavailableError(f"No decode worker for {self._model_name} is up.{hint}")
