"""Where the pages that a sequence lacks can come from."""

import asyncio
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

from baton_engine.scheduling.plan import ReplicaPlan
from baton_engine.scheduling.sequence import Sequence


class KVTransferError(Exception):
    """A source cannot supply the pages, for the reason given."""


class KVStalledError(KVTransferError):
    """Pages were announced, but have not arrived."""


class RecvState:
    """One attempt to fill a sequence's pages from a source."""

    def __init__(
        self, transfer: int, load: "KVLoad", first_page: int, tables: list[list[int]]
    ) -> None:
        self.transfer = transfer  # new for each attempt, and rising
        self.load = load
        self.first_page = first_page  # the sequence already has those before it
        self.tables = tables  # the pages to fill, in each cache group
        self.announced = 0
        self.received = 0
        self.progress_at = time.monotonic()
        self.is_stalled = False
        self.has_ended = asyncio.Event()
        self.on_end: Callable[[], None] = lambda: None  # whether it is complete or not

    @property
    def pages(self) -> int:
        """In all cache groups together, as `announced` and `received` are."""
        return sum(map(len, self.tables))

    @property
    def is_owed_pages(self) -> bool:
        return self.received < self.announced

    @property
    def is_complete(self) -> bool:
        return self.received == self.pages

    async def until_received(self) -> None:
        await self.has_ended.wait()
        if self.is_stalled:
            raise KVStalledError("pages were announced, but never arrived")


class Announce(Protocol):
    def __call__(self, pages: int) -> None:
        """That many of the transfer's pages, in all, are on their way to the ranks."""


class KVSource(Protocol):
    computes: bool  # whether its pages are computed for the sequence, and so are no cache hit

    def loadable_tokens(self, sequence: Sequence, cached: int, *, roughly: bool = False) -> int:
        """How far it can fill the KV cache beyond the first `cached` tokens. It must not block.

        `roughly` asks for an answer whose cost does not grow with the sequence.
        """

    def begin(self, recv: RecvState, plan: ReplicaPlan) -> None:
        """Tell the ranks which pages to fill. It may leave out those that hold nothing yet."""

    async def fetch(self, recv: RecvState, announce: Announce) -> None:
        """Have the pages sent to the ranks, and return after `recv.until_received`.

        If it raises, the sequence goes on without this source. It is cancelled with the sequence.
        """


@dataclass(frozen=True, slots=True)
class KVLoad:
    """The KV of a sequence's first `tokens` is to be completed from `source`."""

    sequence: Sequence
    source: KVSource
    tokens: int


def find_load(sequence: Sequence, cached: int) -> KVLoad | None:
    for source in sequence.kv_sources:
        tokens = source.loadable_tokens(sequence, cached)
        if tokens > cached:
            return KVLoad(sequence, source, tokens)
    return None


def estimate_loads(sequence: Sequence, cached: int) -> int:
    """How many tokens the KV cache will have, once each source in turn has added its own."""
    for source in sequence.kv_sources:
        cached = max(cached, source.loadable_tokens(sequence, cached, roughly=True))
    return cached
