"""A prefill rank's side of the hand-off."""

from datetime import timedelta
from weakref import WeakKeyDictionary

from baton_engine.cache.description import KVShard, page_bytes
from baton_engine.cache.storage import KVCache
from baton_engine.handoff.pairs import KVChunk, PairSpec, SendingEnd
from baton_engine.handoff.side import HandoffSide, RankPair
from baton_engine.scheduling.plan import KVSend, LinkSpec, ReplicaPlan

_CHUNK_BYTES = 128 << 20


class KVSender(HandoffSide[SendingEnd]):
    def __init__(self, cache: KVCache, rank: int, host: str, patience: timedelta) -> None:
        super().__init__(cache, rank, host, patience)
        # Each chunk's link. A chunk drops out when the last of its ends has sent it.
        self._unsent: WeakKeyDictionary[KVChunk, str] = WeakKeyDictionary()

    def move_pages(self, plan: ReplicaPlan, *, may_wait: bool) -> dict[int, int]:
        for send in plan.sends:
            if send.link in self.links:  # or its decode worker has gone
                for shard, ends in self._ends_by_shard(send):
                    self._send(send, shard, ends)
        return {}

    def _ends_by_shard(self, send: KVSend) -> list[tuple[KVShard, list[SendingEnd]]]:
        """Targets that want the same heads share one copy of them."""
        link = self.links[send.link]
        ends: dict[object, list[SendingEnd]] = {}
        for (_, target), end in link.ends.items():
            shard = end.spec.shards[send.group]
            if shard and link.spec.receiver.replica_of(target) == send.dp_rank:
                ends.setdefault(tuple(shard.items()), []).append(end)
        return [(alike[0].spec.shards[send.group], alike) for alike in ends.values()]

    def _send(self, send: KVSend, shard: KVShard, ends: list[SendingEnd]) -> None:
        most = max(_CHUNK_BYTES // page_bytes(shard, self._cache.page_size), 1)
        for first in range(0, len(send.pages), most):
            pages = send.pages[first : first + most]
            data = self._cache.read_pages(pages, shard)
            chunk = KVChunk(send.transfer, send.group, send.offset + first, len(pages), shard, data)
            self._unsent[chunk] = send.link
            for end in ends:
                end.send(chunk)
                self.kv_bytes += len(data)

    def _unsent_bytes(self, link_id: str) -> int:
        return sum(len(chunk.data) for chunk, link in self._unsent.items() if link == link_id)

    def _candidates(self, link: LinkSpec) -> list[RankPair]:
        return [(self._rank, target) for target in range(link.receiver.ranks)]

    def _new_end(self, spec: PairSpec) -> SendingEnd:
        return SendingEnd(spec)
