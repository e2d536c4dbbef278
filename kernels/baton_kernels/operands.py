"""What ops take besides plain tensors."""

from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from baton_kernels.grouped import Grouped


@dataclass(frozen=True, slots=True)
class Matrix:
    """Weights of shape [out, in], or a stack [count, out, in], as `Ops.pack` arranged them.

    Only the back end that packed a matrix knows the layout of `data` and `scales`.
    """

    shape: tuple[int, ...]
    data: Tensor
    scales: Tensor | None = None  # for FP8
    grouped: Grouped | None = None  # from `pack_grouped`; its codes are `data`

    @property
    def nbytes(self) -> int:
        if self.grouped:
            return self.grouped.nbytes
        return self.data.nbytes + (0 if self.scales is None else self.scales.nbytes)


@dataclass(frozen=True, slots=True)
class PagedShape:
    """What one KV buffer holds for each token."""

    heads: int
    width: int
    dtype: torch.dtype


@dataclass(frozen=True, slots=True)
class Paged:
    """One layer's cache of one kind of vector, as `Ops.allocate_kv` laid it out.

    The shapes are the same on every back end, and the last axis is dense. The other strides are
    the back end's choice: `copy_pages` converts to and from contiguous bytes.
    Slots that no query can see hold anything, NaN included.
    """

    values: Tensor  # [pages, heads, page_size, width]
    scales: Tensor | None = None  # [pages, heads, page_size, ⌈width/128⌉] float32, for FP8 values

    @property
    def page_size(self) -> int:
        return self.values.shape[2]


@dataclass(frozen=True, slots=True)
class Norm:
    """RMS norm without a bias, and layer norm with one."""

    weight: Tensor  # [width] float32
    bias: Tensor | None  # [width] float32
    eps: float


@dataclass(frozen=True, slots=True)
class Rotation:
    """The arguments of `Ops.rotate_`."""

    positions: Tensor  # [tokens] int32
    table: Tensor  # [positions, R] float32
    interleaved: bool


@dataclass(frozen=True, slots=True)
class CacheWrite:
    """The arguments of `Ops.write_cache`, but for the slots."""

    cache: Paged
    x: Tensor
    norm: Norm | None = None
    rotation: Rotation | None = None


@dataclass(frozen=True, slots=True)
class ExpertShard:
    """Which of a layer's experts a stack of matrices holds."""

    first: int
    total: int  # experts in the layer
    pairs: int | None = None  # how many of the choices fall on the stack, if the host knows


@dataclass(frozen=True, slots=True)
class TokenMap:
    """Where each query token stands. It sees its own sequence up to and including its position.

    The tokens of a sequence are adjacent and ascending, but may skip positions. Padding tokens may
    share a sequence and repeat positions. The page table may have rows that no token names, and
    may be a slice of a wider table. Entries that no token sees may name pages that hold NaN.
    """

    positions: Tensor  # [tokens] int32
    sequences: Tensor  # [tokens] int32, rows of page_table, in any order
    page_table: Tensor  # [rows, pages] int32
    sequence_count: int | None = None  # no fewer than the runs of equal values in `sequences`
    # What a back end has derived from `sequences`. The layers of a pass share it, so that only the
    # first does that work. A map with other sequences needs its own.
    derived: dict[Hashable, Any] = field(default_factory=dict, compare=False)
    # Position p sees (p + 1) // tokens_per_entry entries, and entry e is in the page at column
    # e // page_size.
    tokens_per_entry: int = 1

    @property
    def max_sequences(self) -> int:
        """`sequence_count`, or else the rows of the page table."""
        return len(self.page_table) if self.sequence_count is None else self.sequence_count


@dataclass(frozen=True, slots=True)
class Entries:
    """Cached vectors of one head, each both a key and a value. Their two parts share pages."""

    plain: Paged  # the leading values, which alone may be FP8
    rotated: Paged  # the last R
    tokens: TokenMap


@dataclass(frozen=True, slots=True)
class Compression:
    """One compressor's part in `Ops.compress`. A token projects to P = width, or 2·width."""

    states: Paged  # float32, one head: each token's P values and then its P scores
    bias: Tensor  # [r, P] float32, on the scores, by position within a group
    norm: Norm  # RMS, [width]
    caches: tuple[Paged, ...]  # of one head, for an entry's consecutive parts; any may be FP8

    @property
    def overlaps(self) -> bool:
        return self.bias.shape[1] > len(self.norm.weight)


@dataclass(frozen=True, slots=True)
class HyperWeights:
    """What makes a sublayer's gates from n streams. All are float32.

    The rows are those of pre [n], and then either none or those of post [n] and comb [n²].
    """

    fn: Tensor  # [rows, n·hidden], contiguous
    scale: Tensor  # [rows]
    base: Tensor  # [rows]
    eps: float  # of the gates, not of the RMS norm
    iterations: int  # of Sinkhorn's normalisation


@dataclass(frozen=True, slots=True)
class SamplingRows:
    """How to draw from each row of logits. Every tensor is [rows]."""

    temperature: Tensor  # float32; 0 is greedy
    top_k: Tensor  # int32; 0 keeps every token
    top_p: Tensor  # float32
    min_p: Tensor  # float32
    noise_keys: Tensor  # int64, all 64 bits used; see `noise.gumbel`
