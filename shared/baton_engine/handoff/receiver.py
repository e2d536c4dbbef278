"""A decode rank's side of the hand-off."""

import threading
from dataclasses import dataclass
from datetime import timedelta

from baton_engine.cache.storage import KVCache
from baton_engine.handoff.pairs import KVChunk, PairSpec, ReceivingEnd
from baton_engine.handoff.side import HandoffSide, RankPair
from baton_engine.scheduling.plan import LinkSpec, ReplicaPlan

INBOX_BYTES = 1 << 30
_ARRIVAL_SECONDS = 0.05  # that an otherwise idle step waits for pages on their way


class Inbox:
    """Chunks that have arrived, until a step takes them. While it is full, the senders wait."""

    def __init__(self) -> None:
        self.received_bytes = 0  # since the start
        self.held_bytes = 0
        self._chunks: list[KVChunk] = []
        self._changed = threading.Condition()

    def wait_for_room(self) -> None:
        with self._changed:
            self._changed.wait_for(lambda: self.held_bytes < INBOX_BYTES)

    def put(self, chunk: KVChunk) -> None:
        with self._changed:
            self._chunks.append(chunk)
            self.held_bytes += len(chunk.data)
            self.received_bytes += len(chunk.data)
            self._changed.notify_all()

    def take(self, last_transfer: int, seconds: float) -> list[KVChunk]:
        """The chunks of transfers up to that one. A later transfer's may precede its plan."""
        with self._changed:
            self._changed.wait_for(lambda: self._chunks, seconds)
            taken = [chunk for chunk in self._chunks if chunk.transfer <= last_transfer]
            self._chunks = [chunk for chunk in self._chunks if chunk.transfer > last_transfer]
            self.held_bytes -= sum(len(chunk.data) for chunk in taken)
            self._changed.notify_all()
        return taken


@dataclass(frozen=True, slots=True)
class _Transfer:
    pages: list[list[int]]  # for each cache group
    written_bytes: list[int]


class KVReceiver(HandoffSide[ReceivingEnd]):
    def __init__(self, cache: KVCache, rank: int, host: str, patience: timedelta) -> None:
        super().__init__(cache, rank, host, patience)
        self.inbox = Inbox()
        self._transfers: dict[int, _Transfer] = {}
        self._last_transfer = -1

    def move_pages(self, plan: ReplicaPlan, *, may_wait: bool) -> dict[int, int]:
        for recv in plan.recvs:
            self._transfers[recv.transfer] = _Transfer(recv.pages, [0] * len(recv.pages))
            self._last_transfer = recv.transfer
        for transfer in plan.ended_recvs:
            del self._transfers[transfer]
        seconds = _ARRIVAL_SECONDS if may_wait and self._transfers else 0
        for chunk in self.inbox.take(self._last_transfer, seconds):
            if chunk.transfer in self._transfers:  # or it has ended, and its pages are another's
                self._write(self._transfers[chunk.transfer], chunk)
        self.kv_bytes = self.inbox.received_bytes
        return {number: self._pages_in_place(each) for number, each in self._transfers.items()}

    def _write(self, transfer: _Transfer, chunk: KVChunk) -> None:
        pages = transfer.pages[chunk.group][chunk.offset : chunk.offset + chunk.pages]
        self._cache.write_pages(pages, chunk.shard, chunk.data)
        transfer.written_bytes[chunk.group] += len(chunk.data)

    def _pages_in_place(self, transfer: _Transfer) -> int:
        sizes = zip(transfer.written_bytes, self._cache.page_bytes, strict=True)
        return sum(written // page_bytes for written, page_bytes in sizes)

    def _candidates(self, link: LinkSpec) -> list[RankPair]:
        return [(source, self._rank) for source in range(link.sender.ranks)]

    def _new_end(self, spec: PairSpec) -> ReceivingEnd:
        return ReceivingEnd(spec, self.inbox.wait_for_room, self.inbox.put)
