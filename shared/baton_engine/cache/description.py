"""The one description of a KV cache. Allocation, the hand-off and memory planning all walk it."""

from dataclasses import dataclass

import torch

from baton_engine.cache.groups import FULL, CacheGroup
from baton_kernels import fp8


@dataclass(frozen=True, slots=True)
class Buffer:
    """One vector per entry and head, kept by one layer.

    Ranks split it by head as `Layout.heads_of` says, so a buffer with one head is replicated.
    """

    layer: str
    kind: str
    heads: int
    width: int
    dtype: torch.dtype
    group: CacheGroup = FULL

    @property
    def name(self) -> str:
        return self.layer + self.kind

    @property
    def vector_bytes(self) -> int:
        """As it is transferred: the values and, for FP8, their float32 scales."""
        scales = fp8.blocks(self.width) if self.dtype == fp8.DTYPE else 0
        return self.width * self.dtype.itemsize + scales * torch.float32.itemsize


# Some heads of some buffers: what a rank holds, or what it sends to one peer.
KVShard = dict[Buffer, range]


def split_by_group(shard: KVShard) -> dict[CacheGroup, KVShard]:
    """Groups are numbered in this order, which is that of their first layers."""
    groups: dict[CacheGroup, KVShard] = {}
    for buffer, heads in shard.items():
        groups.setdefault(buffer.group, {})[buffer] = heads
    return groups


def page_bytes(shard: KVShard, page_size: int) -> int:
    return sum(
        len(heads) * buffer.vector_bytes * buffer.group.page_entries(page_size)
        for buffer, heads in shard.items()
    )


def token_bytes(shard: KVShard) -> int:
    """What each further token of a long request takes. Windows count only if that is all."""
    growing = {buffer: heads for buffer, heads in shard.items() if buffer.group.window is None}
    sizes = (
        len(heads) * buffer.vector_bytes / buffer.group.tokens_per_entry
        for buffer, heads in (growing or shard).items()
    )
    return round(sum(sizes))
