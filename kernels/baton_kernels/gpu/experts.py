"""Grouped products for routed experts.

A pair is one of a token's choices. Pairs are sorted by expert on the device, and the grid has as
many tiles as any routing could need, so the host never learns the routing. Nothing is atomic.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from baton_kernels.activations import Activations
from baton_kernels.gpu.matrices import Operand
from baton_kernels.gpu.numerics import Block, Pointer, Scalar
from baton_kernels.gpu.products import (
    Output,
    product_constants,
    program_tile,
    store_tile,
    tile_product,
)
from baton_kernels.gpu.target import Target, cdiv, padded
from baton_kernels.gpu.tiles import Tile

_SORT_CHUNK = 2048


class SortedPairs(NamedTuple):
    """The pairs that fall on this rank's experts, by expert."""

    tokens: Tensor  # [at least as many as those]: the token of each
    places: Tensor  # [T, count]: where each choice stands in that order, or −1
    counts: Tensor  # [experts]


@triton.jit
def _load_choices(
    chosen: Pointer, pairs: Block, count: Scalar, stride: Scalar, CHOICES: tl.constexpr
) -> Block:
    return tl.load(chosen + pairs // CHOICES * stride + pairs % CHOICES, pairs < count, -1)


@triton.jit(do_not_specialize=["count", "stride", "first_expert"])
def sort_pairs_kernel(
    chosen: Pointer,
    tokens: Pointer,
    places: Pointer,
    counts: Pointer,
    count: Scalar,
    stride: Scalar,
    first_expert: Scalar,
    CHOICES: tl.constexpr,
    CHUNK: tl.constexpr,
) -> None:
    """A counting sort, with one program for each expert."""
    expert = tl.program_id(0)
    lanes = tl.arange(0, CHUNK)
    earlier = tl.zeros((CHUNK,), tl.int32)
    for first in range(0, count, CHUNK):
        pairs = first + lanes
        choice = _load_choices(chosen, pairs, count, stride, CHOICES) - first_expert
        earlier += ((choice >= 0) & (choice < expert)).to(tl.int32)
        is_foreign = (choice < 0) | (choice >= tl.num_programs(0))
        tl.store(places + pairs, -1, is_foreign & (pairs < count) & (expert == 0))
    start = tl.sum(earlier)

    end = start
    for first in range(0, count, CHUNK):
        pairs = first + lanes
        own = _load_choices(chosen, pairs, count, stride, CHOICES) == first_expert + expert
        place = end + tl.cumsum(own.to(tl.int32)) - 1
        tl.store(tokens + place, pairs // CHOICES, own)
        tl.store(places + pairs, place, own)
        end += tl.sum(own.to(tl.int32))
    tl.store(counts + expert, end - start)


@triton.jit
def experts_kernel(
    x: Operand,
    weight: Operand,
    up: Operand,
    out: Output,  # [pairs, OUTPUTS]
    tokens: Pointer,  # or None if x has a row for each pair
    counts: Pointer,
    EXPERTS: tl.constexpr,
    PADDED_EXPERTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    DEPTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    STEP: tl.constexpr,
    STAGES: tl.constexpr,
    GATED: tl.constexpr,
    LIMIT: tl.constexpr,
) -> None:
    row_tile, column_tile = program_tile((OUTPUTS + COLUMNS - 1) // COLUMNS)
    # Each expert's pairs fill whole tiles. Find whose tile this is.
    experts = tl.arange(0, PADDED_EXPERTS)
    sizes = tl.load(counts + experts, experts < EXPERTS, 0)
    tiles = tl.cdiv(sizes, ROWS)
    earlier = tl.cumsum(tiles) <= row_tile
    expert = tl.sum(earlier.to(tl.int64))
    if expert >= EXPERTS:
        return
    ranks = (row_tile - tl.sum(tl.where(earlier, tiles, 0))) * ROWS + tl.arange(0, ROWS)
    routed = ranks < tl.load(counts + expert)
    pairs = tl.sum(tl.where(earlier, sizes, 0)) + ranks

    rows = tl.where(routed, pairs, 0) if tokens is None else tl.load(tokens + pairs, routed, 0)
    columns = column_tile * COLUMNS + tl.arange(0, COLUMNS)
    total = tile_product(
        x, 0, rows, weight, up, expert, columns % OUTPUTS, DEPTH, STEP, STAGES, GATED, LIMIT
    )
    store_tile(out, pairs, routed, 0, 1, column_tile, total, OUTPUTS)


def sort_pairs(target: Target, chosen: Tensor, experts: range, most_pairs: int) -> SortedPairs:
    pairs = SortedPairs(
        chosen.new_empty(most_pairs), chosen.new_empty(chosen.shape), chosen.new_empty(len(experts))
    )
    target.launch(
        sort_pairs_kernel,
        (len(experts),),
        chosen,
        *pairs,
        chosen.numel(),
        chosen.stride(0),
        experts.start,
        CHOICES=chosen.shape[1],
        CHUNK=_SORT_CHUNK,
    )
    return pairs


def expert_product(
    target: Target,
    x: Operand,
    pairs: SortedPairs,
    weight: Operand,
    up: Operand | None,
    out: Activations,
    tile: Tile,
    limit: float,
) -> None:
    """Writes a row for each pair. A gated product reads x by token, and any other by pair."""
    most_pairs = len(pairs.tokens)
    experts, outputs, _ = weight.data.shape
    most_tiles = min(most_pairs, most_pairs // tile.rows + experts)
    target.launch(
        experts_kernel,
        (most_tiles * cdiv(outputs, tile.columns),),
        x,
        weight,
        up,
        Output.of(out),
        None if up is None else pairs.tokens,
        pairs.counts,
        EXPERTS=experts,
        PADDED_EXPERTS=padded(experts),
        **product_constants(x, weight, up, tile, limit),
    )
