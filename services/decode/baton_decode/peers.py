"""The prefill workers that a decode worker knows: its links to them, and those that it avoids.

Once its link has failed a peer is avoided, and probed in the background until it connects again.
The worker's status lists it meanwhile, so that routers choose another.
"""

import asyncio
import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial

from baton_core.access import Trust
from baton_core.network import join_address
from baton_core.tasks import Background, first_of
from baton_decode.links import Ending, Link
from baton_engine.connector.sources import KVTransferError
from baton_engine.distributed.process_groups import host_store
from baton_engine.worker.engine import Engine
from baton_proto.v1.decode_pb2 import PrefillPeer

log = logging.getLogger(__name__)

# An open gloo group polls, and takes only milliseconds to open again. NCCL's are worth keeping.
IDLE_SECONDS = 2.0
FIRST_PROBE_SECONDS = 0.5  # doubles with each failure, until a transfer succeeds
LAST_PROBE_SECONDS = 30.0
STALLED_SECONDS = 300.0  # before a probe, which cannot tell whether pages would stall again
FORGET_SECONDS = 3600.0  # a peer that has not answered for so long has most likely gone


class PrefillPeers:
    def __init__(self, engine: Engine, trust: Trust) -> None:
        settings = engine.settings
        self.refused: dict[str, str] = {}  # peer id → why no request uses it
        self._engine = engine
        self._trust = trust
        self._store = host_store(settings.host, settings.disaggregation_bootstrap_port)
        self._rendezvous = join_address(settings.peer_host, self._store.port)
        self._links: dict[str, Link] = {}  # by peer id, least recently used first
        self._idle_timers: dict[Link, asyncio.TimerHandle] = {}
        self._probe_seconds: dict[str, float] = {}  # before each peer's next probe
        self._probes = Background()

    @contextmanager
    def connect(self, peer: PrefillPeer) -> Iterator[Link]:
        """The link to the peer, which is opened if there is none. It stays open for the block."""
        link = self._links.pop(peer.id, None)
        if link is None or link.ended.done():
            link = Link(self._engine, self._trust, peer.address, self._rendezvous, self._make_room)
            link.ended.add_done_callback(partial(self._on_link_end, peer, link))
        self._links[peer.id] = link
        if timer := self._idle_timers.pop(link, None):
            timer.cancel()
        link.users += 1
        try:
            yield link
        finally:
            link.users -= 1
            if not (link.users or link.ended.done() or self._engine.on_gpu):
                loop = asyncio.get_running_loop()
                timer = loop.call_later(IDLE_SECONDS, link.end, Ending.CLOSED, "it was idle")
                self._idle_timers[link] = timer

    def note_success(self, peer: PrefillPeer) -> None:
        self._probe_seconds.pop(peer.id, None)

    async def close(self) -> None:
        await self._probes.close()
        links = list(self._links.values())
        for link in links:
            link.end(Ending.CLOSED, "the decode worker is stopping")
        await asyncio.gather(*(link.task for link in links))

    def _make_room(self) -> None:
        most = self._engine.settings.max_pairs
        while len(self._links) > 1 and sum(link.pairs for link in self._links.values()) > most:
            *older, _ = self._links
            unused = [peer for peer in older if not self._links[peer].users]
            oldest = self._links.pop((unused or older)[0])
            oldest.end(Ending.CLOSED, "it made room for a newer link (--max-pairs)")

    def _on_link_end(self, peer: PrefillPeer, link: Link, _: object) -> None:
        if self._links.get(peer.id) is link:
            del self._links[peer.id]
        self._idle_timers.pop(link, None)
        self._delete_stale_keys()
        end = link.ended.result()
        if end.kind is Ending.CLOSED:
            return
        is_being_probed = peer.id in self.refused
        self.refused[peer.id] = end.cause
        if end.kind is Ending.MISMATCHED:
            log.error("refusing to pair with %s: %s", peer.id, end.cause)
        elif not is_being_probed:
            log.warning("avoiding %s until a probe reaches it: %s", peer.id, end.cause)
            pause = STALLED_SECONDS if end.kind is Ending.STALLED else 0
            self._probes.start(self._probe(peer, pause))

    def _delete_stale_keys(self) -> None:
        """A store keeps every key for ever."""
        for key in self._store.list_keys():
            if not any(link.id in key for link in self._links.values()):
                self._store.delete_key(key)

    async def _probe(self, peer: PrefillPeer, pause: float) -> None:
        await asyncio.sleep(pause)
        forget_at = time.monotonic() + FORGET_SECONDS
        while time.monotonic() < forget_at:
            seconds = self._probe_seconds.get(peer.id, FIRST_PROBE_SECONDS)
            self._probe_seconds[peer.id] = min(2 * seconds, LAST_PROBE_SECONDS)
            await asyncio.sleep(seconds)
            with self.connect(peer) as link, suppress(KVTransferError):
                await first_of(link.raise_when_ended(), link.is_connected.wait())
                log.info("%s answers again", peer.id)
                break
            if link.ended.result().kind is Ending.MISMATCHED:
                return
        else:
            self._probe_seconds.pop(peer.id, None)
        del self.refused[peer.id]
