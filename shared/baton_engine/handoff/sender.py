"""A prefill rank's side of the hand-off."""

from dataclasses import dataclass
from datetime import timedelta
from weakref import WeakKeyDictionary

from baton_engine.cache.description import KVShard, page_bytes
from baton_engine.cache.storage import KVCache
from baton_engine.distributed.devices import Marker, download
from baton_engine.handoff.chunks import ChunkHeader, KVChunk
from baton_engine.handoff.communicators import CommunicatorSpec
from baton_engine.handoff.limits import CHUNK_BYTES
from baton_engine.handoff.links import SendingLink
from baton_engine.handoff.pairs import PairSpec, SendingEnd
from baton_engine.handoff.side import HandoffSide, RankPair
from baton_engine.scheduling.plan import KVSend, LinkSpec, ReplicaPlan

EARLY_BYTES = CHUNK_BYTES // 2  # finished layers leave during the step once they hold this much


@dataclass
class _Copy:
    """One shard of a `KVSend`, and how far this step has come through its buffers."""

    send: KVSend
    shard: KVShard
    ends: list[SendingEnd]
    is_direct: bool
    copied: int = 0
    written: int = 0
    uncopied_page_bytes: int = 0  # of the buffers between those two

    def __post_init__(self) -> None:
        self._buffers = list(self.shard)

    def note_layer(self, prefix: str, page_size: int) -> None:
        while self.written < len(self._buffers):
            buffer = self._buffers[self.written]
            if not buffer.layer.startswith(prefix):
                return
            self.uncopied_page_bytes += page_bytes({buffer: self.shard[buffer]}, page_size)
            self.written += 1


class KVSender(HandoffSide[SendingLink]):
    def __init__(self, cache: KVCache, rank: int, host: str, patience: timedelta) -> None:
        super().__init__(cache, rank, host, patience)
        self._copies: list[_Copy] = []
        # Each chunk's link. A chunk drops out when the last of its ends has sent it.
        self._unsent: WeakKeyDictionary[KVChunk, str] = WeakKeyDictionary()

    def begin_step(self, plan: ReplicaPlan) -> None:
        sends = (send for send in plan.sends if send.link in self.links)  # or its peer has gone
        self._copies = [copy for send in sends for copy in self._copies_of(send)]

    def on_layer_written(self, prefix: str) -> None:
        for copy in self._copies:
            if copy.is_direct:  # the host route's headers cannot name layers
                copy.note_layer(prefix, self._cache.page_size)
                if copy.uncopied_page_bytes * len(copy.send.pages) >= EARLY_BYTES:
                    self._copy_until(copy, copy.written)
        self.poll()

    def _take_on(self, plan: ReplicaPlan) -> None:
        for copy in self._copies:
            if copy.copied < len(copy.shard):
                self._copy_until(copy, len(copy.shard))
        self._copies = []

    def _copies_of(self, send: KVSend) -> list[_Copy]:
        """Targets that want the same heads share one copy of them."""
        link = self.links[send.link]
        copies: dict[object, _Copy] = {}
        for end in link.ends:
            shard = end.spec.shards[send.group]
            if shard and link.spec.receiver.replica_of(end.spec.target) == send.dp_rank:
                fresh = _Copy(send, shard, [], link.spec.is_direct)
                copies.setdefault(tuple(shard.items()), fresh).ends.append(end)
        return list(copies.values())

    def _copy_until(self, copy: _Copy, end_buffer: int) -> None:
        send = copy.send
        buffers = range(copy.copied, end_buffer)
        copy.copied = end_buffer
        copy.uncopied_page_bytes = 0
        whole = ChunkHeader(send.transfer, send.group, send.offset, len(send.pages), buffers)
        shard = whole.part_of(copy.shard)
        most = max(CHUNK_BYTES // page_bytes(shard, self._cache.page_size), 1)
        for first in range(0, len(send.pages), most):
            pages = send.pages[first : first + most]
            data = self._cache.read_pages(pages, shard)
            if not copy.is_direct:
                data = download(data)
            header = whole._replace(offset=send.offset + first, pages=len(pages))
            chunk = KVChunk(header, shard, data, Marker(self._device))
            self._unsent[chunk] = send.link
            for end in copy.ends:
                end.send(chunk)
                self.kv_bytes += len(data)

    def _has_pages_to_move(self) -> bool:
        return bool(self._unsent)

    def _unsent_bytes(self, link_id: str) -> int:
        return sum(len(chunk.data) for chunk, link in self._unsent.items() if link == link_id)

    def _candidates(self, link: LinkSpec) -> list[RankPair]:
        return [(self._rank, target) for target in range(link.receiver.ranks)]

    def _rank_in(self, link: LinkSpec) -> int:
        return self._rank

    def _new_link(self, spec: CommunicatorSpec, pairs: list[PairSpec]) -> SendingLink:
        return SendingLink(spec, [SendingEnd(pair) for pair in pairs])
