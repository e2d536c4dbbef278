"""The input of a forward pass: a flat list of tokens, whatever mix of requests they came from."""

from collections.abc import Hashable
from dataclasses import dataclass, field, replace
from typing import Any, Self

import torch
from torch import Tensor

from baton_engine.cache.description import Buffer
from baton_engine.cache.groups import CacheGroup
from baton_engine.cache.storage import KVCache
from baton_engine.distributed.topology import Group, Topology
from baton_kernels import CacheWrite, Norm, Rotation, TokenMap


@dataclass(frozen=True, slots=True)
class Rotary:
    """A layer's RoPE: its table of angles, and how it pairs up a vector's values."""

    table: Tensor
    interleaved: bool


@dataclass(frozen=True, slots=True)
class KVWrite:
    """What goes into a buffer: x [own tokens, heads, width], normalised and then rotated."""

    buffer: Buffer
    x: Tensor
    norm: Norm | None = None
    rotary: Rotary | None = None


@dataclass(frozen=True, slots=True)
class BatchSize:
    """What the host knows of a batch from the plan, so that no layer has to read a tensor."""

    tokens: list[int]  # in each replica
    segments: int  # in this replica
    longest: int  # no token sees more positions than this
    is_padded: bool = False  # if so, a CUDA graph may capture it, so no value may decide a shape
    keys: int | None = None  # the positions that all the segments see, at most


@dataclass(frozen=True, slots=True)
class Batch:
    """Context-parallel ranks each compute a shard of the tokens, and each cache them all."""

    cache: KVCache
    context: Group
    size: BatchSize
    routed: list[int]  # how many tokens each rank of the worker takes to the experts
    page_tables: dict[CacheGroup, Tensor]  # a row for each request
    # For all the tokens of the replica.
    positions: Tensor
    requests: Tensor
    slots: dict[CacheGroup, Tensor]
    # For this rank's shard of them.
    own_positions: Tensor
    own_requests: Tensor
    # `TokenMap.derived`, for all layers. A copy made by `replace` starts without it.
    derived: dict[Hashable, Any] = field(default_factory=dict, init=False)
    # What a layer leaves for later ones, with a row for each of this rank's tokens.
    shared: dict[str, Tensor] = field(default_factory=dict, init=False)

    @classmethod
    def of(
        cls,
        positions: Tensor,
        requests: Tensor,
        size: BatchSize,
        page_tables: dict[CacheGroup, Tensor],
        cache: KVCache,
        topology: Topology,
    ) -> Self:
        slots = {}
        for group, table in page_tables.items():
            columns = positions // group.page_tokens(cache.page_size)
            slots[group] = cache.slots(group, table[requests, columns], positions)
        return cls(
            cache=cache,
            context=topology.context,
            size=size,
            routed=topology.layout.shard_sizes(size.tokens),
            page_tables=page_tables,
            positions=positions,
            requests=requests,
            slots=slots,
            own_positions=topology.context.shard_rows(positions),
            own_requests=topology.context.shard_rows(requests),
        )

    def token_map(self, buffer: Buffer) -> TokenMap:
        """Where this rank's tokens find that buffer's entries."""
        group = buffer.group
        width = group.pages_for(self.size.longest, self.cache.page_size)
        return TokenMap(
            self.own_positions,
            self.own_requests,
            self.page_tables[group][:, :width],
            self.size.segments,
            self.derived,
            group.tokens_per_entry,
        )

    def replica_token_map(self, buffer: Buffer) -> TokenMap:
        """`token_map` for all the tokens, as `slots` are."""
        own = self.token_map(buffer)
        derived = self.derived.setdefault("replica", {})
        return replace(own, positions=self.positions, sequences=self.requests, derived=derived)

    def rotate_(self, x: Tensor, rotary: Rotary) -> None:
        """x is [own tokens, heads, width]."""
        self.cache.ops.rotate_(x, self.own_positions, rotary.table, interleaved=rotary.interleaved)

    def own_padding(self) -> Tensor:
        """Which of this rank's tokens only pad the batch, and so write to the spare page."""
        group, slots = next(iter(self.slots.items()))
        return self.shard(slots >= self.cache.spare_slot(group))

    def write_kv(self, *writes: KVWrite) -> None:
        """Cache these tokens, and the other ranks' shards. The buffers share a group and heads."""
        inputs = [write.x for write in writes]
        if self.context.size > 1:  # side by side, so that one collective carries them all
            widths = [x.shape[2] for x in inputs]
            inputs = list(self.gather(torch.cat(inputs, dim=2)).split_with_sizes(widths, dim=2))
        cache_writes = [
            CacheWrite(self.cache[write.buffer], x, write.norm, self._rotation(write.rotary))
            for write, x in zip(writes, inputs, strict=True)
        ]
        self.cache.ops.write_caches(self.slots[writes[0].buffer.group], cache_writes)

    def shard(self, x: Tensor) -> Tensor:
        """A row for each of this rank's tokens, from a row for every token."""
        return self.context.shard_rows(x)

    def gather(self, x: Tensor) -> Tensor:
        """The inverse of `shard`."""
        return self.context.gather_rows(x, len(self.positions))

    def shared_rows(self, rows: Tensor) -> dict[str, Tensor]:
        """This rank's `shared` in a batch that has only those rows of this one."""
        return {name: self.shard(self.gather(x)[rows]) for name, x in self.shared.items()}

    def _rotation(self, rotary: Rotary | None) -> Rotation | None:
        return Rotation(self.positions, rotary.table, rotary.interleaved) if rotary else None
