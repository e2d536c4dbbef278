"""A decode worker's links to prefill workers, each opened when a request first names the peer."""

import asyncio
import logging
import secrets
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict
from functools import partial
from typing import NoReturn

import grpc

from baton_core.access import Trust
from baton_core.layout import Layout
from baton_core.network import join_address
from baton_core.rpc import cause_of, open_channel
from baton_core.tasks import first_of
from baton_engine.distributed.process_groups import host_store
from baton_engine.scheduling.plan import LinkSpec
from baton_engine.worker.engine import Engine
from baton_proto.v1 import prefill_pb2, prefill_pb2_grpc
from baton_proto.v1.decode_pb2 import PrefillPeer

log = logging.getLogger(__name__)

# An open gloo group polls, and takes only milliseconds to open again. NCCL's are worth keeping.
_IDLE_SECONDS = 2


class HandoffError(Exception):
    """The prefill worker cannot supply the pages, for the reason given."""


class Link:
    """Lives as long as its `Pair` call, so each worker sees at once when the other is gone."""

    def __init__(
        self,
        engine: Engine,
        trust: Trust,
        address: str,
        rendezvous: str,
        on_open: Callable[[], None],
    ) -> None:
        self.id = secrets.token_hex(8)
        self.metadata = trust.metadata
        self.opened = asyncio.Event()
        self.pairs = 0
        self.begun = self.ended = 0  # transfers
        self.mismatch: str | None = None
        self._on_open = on_open
        self._key = trust.sign(self.id)
        self._channel = open_channel(address, trust.tls)
        self.stub = prefill_pb2_grpc.PrefillStub(self._channel)
        self._cause: asyncio.Future[str] = asyncio.get_running_loop().create_future()
        self.task = asyncio.create_task(self._run(engine, rendezvous))

    @property
    def is_down(self) -> bool:
        return self._cause.done()

    def close_if_idle(self, transfers: int) -> None:
        if self.begun == transfers:
            self.fail("it was idle")

    def fail(self, cause: str) -> None:
        """Take the link down, and every transfer on it."""
        if not self.is_down:
            self._cause.set_result(cause)

    async def raise_when_down(self) -> NoReturn:
        raise HandoffError(await asyncio.shield(self._cause))

    async def _run(self, engine: Engine, rendezvous: str) -> None:
        try:
            self.fail(await first_of(self._pair(engine, rendezvous), asyncio.shield(self._cause)))
        except grpc.aio.AioRpcError as error:
            if error.code() is grpc.StatusCode.FAILED_PRECONDITION:
                self.mismatch = error.details()
            self.fail(cause_of(error))
        finally:
            await self._channel.close()

    async def _pair(self, engine: Engine, rendezvous: str) -> str:
        request = prefill_pb2.PairRequest(
            link=self.id,
            rendezvous=rendezvous,
            layout=prefill_pb2.RankLayout(**asdict(engine.layout)),
            fingerprint=engine.fingerprint,
            weights_digest=engine.weights_digest,
        )
        call = self.stub.Pair(request, metadata=self.metadata)
        async for reply in call:
            sender = Layout(reply.layout.ranks, reply.layout.dp_size, reply.layout.cp_size)
            spec = LinkSpec(self.id, rendezvous, sender, engine.layout, self._key)
            self.pairs = engine.pairs_in(spec)
            self._on_open()
            with engine.linked(spec) as failure:
                self.opened.set()
                return await first_of(failure, call.details())
        return "the prefill worker closed the link"


class Links:
    def __init__(self, engine: Engine, trust: Trust) -> None:
        self.refused: dict[str, str] = {}  # peer id → how it differs, which cannot change
        self._engine, self._trust = engine, trust
        self._store = host_store(engine.settings.host)
        self._rendezvous = join_address(engine.settings.peer_host, self._store.port)
        self._links: dict[str, Link] = {}  # least recently used first
        self._resting_until: dict[str, float] = {}

    def may_use(self, peer: PrefillPeer) -> bool:
        resting = time.monotonic() < self._resting_until.get(peer.id, 0)
        return bool(peer.address) and peer.id not in self.refused and not resting

    def rest(self, peer: PrefillPeer, seconds: float) -> None:
        self._resting_until[peer.id] = time.monotonic() + seconds

    @contextmanager
    def to(self, peer: PrefillPeer) -> Iterator[Link]:
        if (link := self._links.pop(peer.id, None)) is None or link.is_down:
            link = Link(self._engine, self._trust, peer.address, self._rendezvous, self._make_room)
            link.task.add_done_callback(partial(self._forget, peer.id, link))
        self._links[peer.id] = link
        link.begun += 1
        try:
            yield link
        finally:
            link.ended += 1
            if not self._engine.on_gpu:
                asyncio.get_running_loop().call_later(_IDLE_SECONDS, link.close_if_idle, link.ended)

    async def close(self) -> None:
        links = list(self._links.values())
        for link in links:
            link.fail("the decode worker is stopping")
        await asyncio.gather(*(link.task for link in links))

    def _make_room(self) -> None:
        links, most = self._links, self._engine.settings.max_pairs
        while len(links) > 1 and sum(link.pairs for link in links.values()) > most:
            links.pop(next(iter(links))).fail("it made room for a newer link")

    def _forget(self, peer: str, link: Link, _: object) -> None:
        if self._links.get(peer) is link:
            del self._links[peer]
        for key in self._store.list_keys():  # a store keeps every key for ever
            if link.id in key:
                self._store.delete_key(key)
        if link.mismatch:
            self.refused[peer] = link.mismatch
            log.error("refusing to pair with %s: %s", peer, link.mismatch)
