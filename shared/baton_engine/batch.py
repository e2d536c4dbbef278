"""The input of a forward pass: a flat list of tokens, whatever mix of requests they came from."""

from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from torch import Tensor

from baton_engine.cache.description import Buffer
from baton_engine.cache.storage import Cache
from baton_engine.plan import Segment
from baton_engine.topology import Group
from baton_kernels import Norm, Paged, Rotation, TokenMap


@dataclass(frozen=True, slots=True)
class Rotary:
    """A layer's RoPE: its table of angles, and how it pairs up a vector's values."""

    table: Tensor
    interleaved: bool


@dataclass(frozen=True, slots=True)
class Batch:
    """Context-parallel ranks each compute a share of the tokens, and each cache them all."""

    cache: Cache
    context: Group
    own: TokenMap  # this rank's share
    positions: Tensor  # these two are for the tokens of every rank
    slots: Tensor
    longest: int  # the most positions that any token sees

    @classmethod
    def of(cls, segments: list[Segment], cache: Cache, context: Group) -> Self:
        lengths = [len(segment.tokens) for segment in segments]
        sequences = np.repeat(np.arange(len(segments), dtype=np.int32), lengths)
        positions = np.array([p for s in segments for p in range(s.start, s.end)], np.int32)
        width = max((len(segment.pages) for segment in segments), default=0)
        page_table = np.zeros((len(segments), width), np.int32)
        for row, segment in zip(page_table, segments, strict=True):
            row[: len(segment.pages)] = segment.pages
        page, offset = np.divmod(positions, cache.page_size)
        slots = page_table[sequences, page] * cache.page_size + offset

        at, of, table, where = (
            torch.from_numpy(array).to(cache.ops.device)
            for array in (positions, sequences, page_table, slots)
        )
        own = TokenMap(context.deal(at), context.deal(of), table)
        return cls(cache, context, own, at, where, max((s.end for s in segments), default=0))

    def rotate_(self, x: Tensor, rotary: Rotary) -> None:
        """x is [own tokens, heads, width]."""
        self.cache.ops.rotate_(x, self.own.positions, rotary.table, interleaved=rotary.interleaved)

    def store(
        self, buffer: Buffer, x: Tensor, *, norm: Norm | None = None, rotary: Rotary | None = None
    ) -> Paged:
        """Normalise, rotate and cache x and the other ranks' share of it. Returns the buffer."""
        paged = self.cache[buffer]
        rotation = rotary and Rotation(self.positions, rotary.table, rotary.interleaved)
        self.cache.ops.write_cache(paged, self.slots, self.collect(x), norm=norm, rotation=rotation)
        return paged

    def collect(self, x: Tensor) -> Tensor:
        """A row for every token, from a row for each of this rank's."""
        return self.context.collect(x, len(self.slots))
