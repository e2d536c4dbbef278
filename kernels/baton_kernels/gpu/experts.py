"""Grouped products for routed experts.

A pair is one of a token's choices. Pairs are sorted by expert on the device, and the grid has as
many tiles as any routing could need, so the host never learns the routing. Nothing is atomic.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from baton_kernels.gpu.numerics import Pointer, Scalar, store
from baton_kernels.gpu.products import (
    Operand,
    product_constants,
    product_tile,
    program_tile,
    tile_product,
)
from baton_kernels.gpu.target import Target, cdiv, padded

_SORT_CHUNK = 2048


class Routing(NamedTuple):
    order: Tensor  # [pairs]: indices into the flattened `chosen`, by expert, without the −1s
    counts: Tensor  # [experts]


@triton.jit(do_not_specialize=["pairs"])
def sort_pairs_kernel(
    chosen: Pointer, order: Pointer, counts: Pointer, pairs: Scalar, CHUNK: tl.constexpr
) -> None:
    """A counting sort, with one program for each expert."""
    expert = tl.program_id(0)
    lanes = tl.arange(0, CHUNK)
    earlier = tl.zeros((CHUNK,), tl.int32)
    for first in range(0, pairs, CHUNK):
        choice = tl.load(chosen + first + lanes, first + lanes < pairs, -1)
        earlier += ((choice >= 0) & (choice < expert)).to(tl.int32)
    order += tl.sum(earlier)

    count = 0
    for first in range(0, pairs, CHUNK):
        own = tl.load(chosen + first + lanes, first + lanes < pairs, -1) == expert
        tl.store(order + count + tl.cumsum(own.to(tl.int32)) - 1, first + lanes, own)
        count += tl.sum(own.to(tl.int32))
    tl.store(counts + expert, count)


@triton.jit
def experts_kernel(
    x: Operand,
    weight: Operand,
    up: Operand,
    out: Pointer,  # [pairs, OUTPUTS]
    order: Pointer,
    counts: Pointer,
    PAIRS_PER_ROW: tl.constexpr,
    EXPERTS: tl.constexpr,
    PADDED_EXPERTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    DEPTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    STEP: tl.constexpr,
    STAGES: tl.constexpr,
    GATED: tl.constexpr,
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
    pairs = tl.load(order + tl.sum(tl.where(earlier, sizes, 0)) + ranks, routed, 0)

    rows = pairs // PAIRS_PER_ROW
    columns = column_tile * COLUMNS + tl.arange(0, COLUMNS)
    total = tile_product(
        x, 0, rows, weight, up, expert, columns % OUTPUTS, DEPTH, STEP, STAGES, GATED
    )
    places = pairs.to(tl.int64)[:, None] * OUTPUTS + columns[None, :]
    store(out + places, total, routed[:, None] & (columns < OUTPUTS)[None, :])


def sort_pairs(target: Target, chosen: Tensor, experts: int) -> Routing:
    pairs = chosen.numel()
    order = chosen.new_empty(pairs)
    counts = chosen.new_empty(experts)
    target.launch(sort_pairs_kernel, (experts,), chosen, order, counts, pairs, CHUNK=_SORT_CHUNK)
    return Routing(order, counts)


def expert_product(
    target: Target,
    x: Operand,
    routing: Routing,
    weight: Operand,
    up: Operand | None,
    dtype: torch.dtype,
) -> Tensor:
    """[pairs, outputs], from a row of x per token or per pair. Unrouted pairs stay unwritten."""
    pairs = len(routing.order)
    experts, outputs, _ = weight.data.shape
    tile = product_tile(
        target, cdiv(pairs, experts), x.data.dtype, quantised=weight.quantised, gated=up is not None
    )
    most_tiles = min(pairs, pairs // tile.rows + experts)
    out = routing.order.new_empty(pairs, outputs, dtype=dtype)
    target.launch(
        experts_kernel,
        (most_tiles * cdiv(outputs, tile.columns),),
        x,
        weight,
        up,
        out,
        routing.order,
        routing.counts,
        PAIRS_PER_ROW=pairs // max(x.data.shape[1], 1),
        EXPERTS=experts,
        PADDED_EXPERTS=padded(experts),
        **product_constants(weight, up, tile),
    )
    return out
