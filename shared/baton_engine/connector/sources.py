"""Where the pages that a sequence lacks can come from."""

import asyncio
import time
from dataclasses import dataclass
from typing import Protocol

from baton_engine.scheduling.sequence import Sequence


class KVTransferError(Exception):
    """A source cannot supply the pages, for the reason given."""


class KVStalledError(KVTransferError):
    """Pages were announced, but have not arrived."""


class RecvState:
    """One attempt to fill a sequence's pages from a source."""

    def __init__(self, transfer: int, load: "KVLoad", first_page: int, pages: int) -> None:
        self.transfer = transfer  # new for each attempt, and rising
        self.load = load
        self.first_page = first_page  # the sequence already has those before it
        self.pages = pages  # in all cache groups together, like the next two
        self.announced = 0
        self.received = 0
        self.progress_at = time.monotonic()
        self.is_stalled = False
        self.has_ended = asyncio.Event()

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
    def loadable_tokens(self, sequence: Sequence, cached: int) -> int:
        """How far it can fill the KV cache beyond the first `cached` tokens. It must not block."""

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
