"""The names of cached pages, and how a worker's gateways learn which of them it holds."""

import asyncio
from array import array
from collections import defaultdict
from collections.abc import AsyncGenerator, Iterable, Iterator
from contextlib import suppress
from hashlib import blake2b
from itertools import islice, takewhile
from typing import NoReturn

from baton_core.generation import Tier
from baton_proto.v1.worker_pb2 import CacheChange, CacheEvent

_EVENT_PAGES = 1 << 15  # 256 KiB; NATS takes 1 MiB
_EVENT_SECONDS = 0.02  # between events
_UNREAD_EVENTS = 256


def page_keys(
    tokens: list[int], page_size: int, lookahead: int, first: int = 0, parent: bytes = b""
) -> Iterator[bytes]:
    """A key for each page that ends before the last token, which must be run.

    A draft layer's row depends on the next token, so its pages need a `lookahead` of 1. The
    first page's `parent` is the `root_key`.
    """
    for start in range(first * page_size, len(tokens) - page_size, page_size):
        content = array("i", tokens[start : start + page_size + lookahead])
        parent = blake2b(parent + content.tobytes(), digest_size=16).digest()
        yield parent


def root_key(cache_salt: bytes) -> bytes:
    """It is hashed apart from pages, so that no salt can pass for the key of another's page."""
    return cache_salt and blake2b(cache_salt, digest_size=16, person=b"cache salt").digest()


def short_key(key: bytes) -> int:
    """Enough for routing, where a collision costs only a cache miss."""
    return int.from_bytes(key[:8], "little")


class CacheIndex:
    """The pages that one worker's replicas held as of event `number`."""

    def __init__(self) -> None:
        self.number = 0
        self._pages: defaultdict[tuple[str, int], set[int]] = defaultdict(set)

    def apply(self, event: CacheEvent) -> None:
        self.number = event.number
        for change in (*event.changes, *event.tier_changes):
            pages = self._pages[change.tier or "device", change.dp_rank]
            pages.update(change.stored)
            pages.difference_update(change.evicted)

    def snapshot(self) -> CacheEvent:
        event = CacheEvent(number=self.number)
        for (tier, replica), pages in self._pages.items():
            _add_change(event, tier, replica).stored.extend(pages)
        return event

    def leading(self, replica: int, keys: Iterable[int], tier: Tier = "device") -> int:
        """How many of the keys that tier holds, from the first on."""
        return sum(1 for _ in takewhile(self._pages[tier, replica].__contains__, keys))


class CacheJournal:
    """Gathers the changes to a worker's caches into numbered events."""

    def __init__(self) -> None:
        self.published = CacheIndex()
        self._unpublished: dict[tuple[tuple[Tier, int], bytes], bool] = {}
        self._has_changes = asyncio.Event()
        self._readers: set[asyncio.Queue[CacheEvent]] = set()

    @property
    def has_unpublished(self) -> bool:
        return bool(self._unpublished)

    def record(self, replica: int, key: bytes, is_cached: bool, tier: Tier = "device") -> None:
        self._unpublished[(tier, replica), key] = is_cached
        self._has_changes.set()

    async def events(self) -> AsyncGenerator[CacheEvent]:
        """From now on. A reader that falls far behind misses some."""
        queue = asyncio.Queue[CacheEvent](_UNREAD_EVENTS)
        self._readers.add(queue)
        try:
            while True:
                yield await queue.get()
        finally:
            self._readers.remove(queue)

    async def run(self, worker: str) -> NoReturn:
        while True:
            await self._has_changes.wait()
            event = self._next_event(worker)
            self.published.apply(event)
            for queue in self._readers:
                with suppress(asyncio.QueueFull):
                    queue.put_nowait(event)
            await asyncio.sleep(_EVENT_SECONDS)

    def _next_event(self, worker: str) -> CacheEvent:
        event = CacheEvent(worker=worker, number=self.published.number + 1)
        pages = list(islice(self._unpublished, _EVENT_PAGES))
        changes = {place: _add_change(event, *place) for place in dict(pages)}
        for place, key in pages:
            is_cached = self._unpublished.pop((place, key))
            change = changes[place]
            keys = change.stored if is_cached else change.evicted
            keys.append(short_key(key))
        if not self.has_unpublished:
            self._has_changes.clear()
        return event


def _add_change(event: CacheEvent, tier: str, replica: int) -> CacheChange:
    if tier == "device":
        return event.changes.add(dp_rank=replica)
    return event.tier_changes.add(dp_rank=replica, tier=tier)
