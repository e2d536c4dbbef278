"""The input of a forward pass: a flat list of tokens, whatever mix of requests they came from."""

from dataclasses import dataclass
from typing import Self

from torch import Tensor

from baton_engine.cache.description import Buffer
from baton_engine.cache.storage import KVCache
from baton_engine.distributed.topology import Group, Topology
from baton_kernels import Norm, Paged, Rotation, TokenMap


@dataclass(frozen=True, slots=True)
class Rotary:
    """A layer's RoPE: its table of angles, and how it pairs up a vector's values."""

    table: Tensor
    interleaved: bool


@dataclass(frozen=True, slots=True)
class Batch:
    """Context-parallel ranks each compute a share of the tokens, and each cache them all."""

    cache: KVCache
    context: Group
    own: TokenMap  # this rank's share
    positions: Tensor  # these two are for all the tokens of the replica
    slots: Tensor
    # The host knows these two from the plan, so that no layer has to read a tensor.
    longest: int  # no token sees more positions than this
    routed: list[int]  # how many tokens each rank of the worker takes to the experts

    @classmethod
    def of(
        cls, tokens: TokenMap, cache: KVCache, topology: Topology, longest: int, counts: list[int]
    ) -> Self:
        """`counts` is the number of tokens in each replica."""
        context, positions, size = topology.context, tokens.positions, cache.page_size
        slots = tokens.page_table[tokens.sequences, positions // size] * size + positions % size
        own = TokenMap(context.deal(positions), context.deal(tokens.sequences), tokens.page_table)
        return cls(cache, context, own, positions, slots, longest, topology.layout.dealt(counts))

    def rotate_(self, x: Tensor, rotary: Rotary) -> None:
        """x is [own tokens, heads, width]."""
        self.cache.ops.rotate_(x, self.own.positions, rotary.table, interleaved=rotary.interleaved)

    def store(
        self, buffer: Buffer, x: Tensor, *, norm: Norm | None = None, rotary: Rotary | None = None
    ) -> Paged:
        """Normalise, rotate and cache x and the other ranks' share of it. Returns the buffer."""
        paged = self.cache[buffer]
        rotation = Rotation(self.positions, rotary.table, rotary.interleaved) if rotary else None
        self.cache.ops.write_cache(paged, self.slots, self.collect(x), norm=norm, rotation=rotation)
        return paged

    def collect(self, x: Tensor) -> Tensor:
        """A row for every token, from a row for each of this rank's."""
        return self.context.collect(x, len(self.slots))
