"""Which ranks share a host tier, and how a page lies in it."""

from dataclasses import dataclass
from typing import Self

from baton_core.errors import StartupError
from baton_core.layout import Layout
from baton_engine.cache.description import KVShard, page_bytes, split_by_group
from baton_engine.cache.groups import CacheGroup


@dataclass(frozen=True, slots=True)
class PageShape:
    """A page of one cache group has a section for each head, with that head of every buffer."""

    heads: int
    section_bytes: int
    held: range  # the heads that a node has

    @property
    def held_bytes(self) -> int:
        return len(self.held) * self.section_bytes


@dataclass(frozen=True, slots=True)
class TierLayout:
    """The replicas on a node share one host tier. A replica that spans nodes has its own, of which
    each node keeps the heads that its ranks hold."""

    layout: Layout
    node_size: int

    @classmethod
    def of(cls, layout: Layout, nnodes: int) -> Self:
        return cls(layout, max(layout.ranks // nnodes, 1))

    @property
    def replicas_per_tier(self) -> int:
        replicas, rest = divmod(self.node_size, self.layout.replica_size)
        return 1 if rest else replicas

    def first_replica(self, replica: int) -> int:
        """Of those that share this one's tier."""
        return replica - replica % self.replicas_per_tier

    def tier_ranks(self, replica: int) -> range:
        size = self.layout.replica_size
        first = self.first_replica(replica)
        return range(first * size, (first + self.replicas_per_tier) * size)

    def sharers(self, rank: int) -> range:
        """The ranks that map the same memory. The first makes it, and does their disk I/O."""
        tier = self.tier_ranks(self.layout.replica_of(rank))
        node_start = rank - rank % self.node_size
        return range(max(tier.start, node_start), min(tier.stop, node_start + self.node_size))

    def disk_ranks(self, replica: int) -> list[int]:
        return sorted({self.sharers(rank).start for rank in self.tier_ranks(replica)})

    def twins(self, rank: int, heads: int) -> list[int]:
        """The sharers that hold the same bytes as this rank, and so divide the saving of them."""
        layout = self.layout
        return [
            other
            for other in self.sharers(rank)
            if layout.replica_of(other) == layout.replica_of(rank)
            and layout.heads_of(other, heads) == layout.heads_of(rank, heads)
        ]

    def page_shapes(self, shard: KVShard, page_size: int, rank: int) -> dict[CacheGroup, PageShape]:
        return {
            group: self._page_shape(own, page_size, rank)
            for group, own in split_by_group(shard).items()
        }

    def _page_shape(self, shard: KVShard, page_size: int, rank: int) -> PageShape:
        heads, *others = {buffer.heads for buffer in shard}
        if others:
            raise StartupError("cache tiers need the buffers of a cache group to have equal heads")
        section_bytes = page_bytes(dict.fromkeys(shard, range(1)), page_size)
        held = [head for each in self.sharers(rank) for head in self.layout.heads_of(each, heads)]
        return PageShape(heads, section_bytes, range(min(held), max(held) + 1))
