"""The messages of a KV transfer."""

from dataclasses import dataclass
from itertools import islice
from typing import NamedTuple

from torch import Tensor

from baton_engine.cache.description import KVShard
from baton_engine.distributed.devices import Marker


class ChunkHeader(NamedTuple):
    transfer: int
    group: int
    offset: int  # in pages, from the start of the group's part of the transfer
    pages: int
    buffers: range  # among those that the pair carries of that group

    def part_of(self, shard: KVShard) -> KVShard:
        return dict(islice(shard.items(), self.buffers.start, self.buffers.stop))


@dataclass(frozen=True, eq=False)
class KVChunk:
    """A copy of some buffers of consecutive pages."""

    header: ChunkHeader
    shard: KVShard
    data: Tensor
    filled: Marker | None = None  # on the sender, the copy is valid once this is reached
