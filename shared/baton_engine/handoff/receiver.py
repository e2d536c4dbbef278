"""A decode rank's side of the hand-off."""

from dataclasses import dataclass
from datetime import timedelta

from baton_engine.cache.storage import KVCache
from baton_engine.distributed.devices import CPU, upload
from baton_engine.handoff.chunks import KVChunk
from baton_engine.handoff.communicators import CommunicatorSpec
from baton_engine.handoff.inbox import Inbox
from baton_engine.handoff.limits import CHUNK_BYTES
from baton_engine.handoff.limits import INBOX_BYTES as INBOX_BYTES
from baton_engine.handoff.links import ReceivingLink
from baton_engine.handoff.pairs import PairSpec, ReceivingEnd
from baton_engine.handoff.side import HandoffSide, RankPair
from baton_engine.scheduling.plan import LinkSpec, ReplicaPlan


@dataclass(frozen=True, slots=True)
class _Transfer:
    pages: list[list[int]]  # for each cache group
    written_bytes: list[int]


class KVReceiver(HandoffSide[ReceivingLink]):
    def __init__(self, cache: KVCache, rank: int, host: str, patience: timedelta) -> None:
        super().__init__(cache, rank, host, patience)
        # The rest is for a chunk of the host route, while it is on the device.
        self.inbox = Inbox(max(INBOX_BYTES - CHUNK_BYTES, 1), self._device)
        self._transfers: dict[int, _Transfer] = {}
        self._last_transfer = -1

    def begin_step(self, plan: ReplicaPlan) -> None:
        """This step may already use the pages of a transfer that has ended."""
        for transfer in plan.ended_recvs:
            self._transfers.pop(transfer, None)  # it may have been from a tier

    def pages_in_place(self) -> dict[int, int]:
        """Layers arrive apart, so short of the whole this is only a measure of progress."""
        return {number: self._pages_in_place(each) for number, each in self._transfers.items()}

    def poll(self) -> None:
        self._write_arrivals()  # which may make room
        super().poll()
        self._write_arrivals()
        self.kv_bytes = self.inbox.received_bytes

    def _take_on(self, plan: ReplicaPlan) -> None:
        for recv in plan.recvs:
            self._transfers[recv.transfer] = _Transfer(recv.pages, [0] * len(recv.pages))
            self._last_transfer = recv.transfer

    def _write_arrivals(self) -> None:
        chunks = self.inbox.take(self._last_transfer)
        for chunk in chunks:
            # If its transfer has ended, its pages are another request's.
            if transfer := self._transfers.get(chunk.header.transfer):
                self._write(transfer, chunk)
        self.inbox.release(chunks)

    def _write(self, transfer: _Transfer, chunk: KVChunk) -> None:
        header = chunk.header
        pages = transfer.pages[header.group][header.offset : header.offset + header.pages]
        data = upload(chunk.data, self._device) if chunk.data.device == CPU else chunk.data
        self._cache.write_pages(pages, chunk.shard, data)
        transfer.written_bytes[header.group] += len(data)

    def _pages_in_place(self, transfer: _Transfer) -> int:
        sizes = zip(transfer.written_bytes, self._cache.page_bytes, strict=True)
        return sum(written // page_bytes for written, page_bytes in sizes)

    def _has_pages_to_move(self) -> bool:
        return any(
            self._pages_in_place(transfer) < sum(map(len, transfer.pages))
            for transfer in self._transfers.values()
        )

    def _candidates(self, link: LinkSpec) -> list[RankPair]:
        return [(source, self._rank) for source in range(link.sender.ranks)]

    def _rank_in(self, link: LinkSpec) -> int:
        return link.sender.ranks + self._rank

    def _new_link(self, spec: CommunicatorSpec, pairs: list[PairSpec]) -> ReceivingLink:
        ends = [ReceivingEnd(pair, self.inbox.wait_for_room, self.inbox.put) for pair in pairs]
        return ReceivingLink(spec, ends, self.inbox)
