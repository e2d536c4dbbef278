"""DeepSeek-V4's compressors. A token that ends a group pools the group's states into one entry."""

from itertools import accumulate

import triton
import triton.language as tl
from torch import Tensor

from baton_kernels.gpu.cache_writes import store_vectors
from baton_kernels.gpu.numerics import INFINITY, Block, Pointer, Scalar, load_rows
from baton_kernels.gpu.paging import locate
from baton_kernels.gpu.target import Target, padded
from baton_kernels.gpu.vectors import normalised, rotated
from baton_kernels.operands import Compression, TokenMap

_POOLED_ROWS = 8  # at a time


@triton.jit
def _pool(
    states: Pointer,
    bias: Pointer,
    pages: Pointer,
    end: Scalar,
    PAGE: tl.constexpr,
    RATIO: tl.constexpr,
    GROUPS: tl.constexpr,
    WIDTH: tl.constexpr,
    PADDED: tl.constexpr,
    ROWS: tl.constexpr,
) -> Block:
    """[1, PADDED]: an online softmax over the tokens before `end`, for each channel alone."""
    PROJECTED: tl.constexpr = GROUPS * WIDTH
    highest = tl.full((1, PADDED), -1e30, tl.float32)
    total = tl.zeros((1, PADDED), tl.float32)
    acc = tl.zeros((1, PADDED), tl.float32)
    for first in range(0, GROUPS * RATIO, ROWS):
        offsets = first + tl.arange(0, ROWS)
        positions = end - GROUPS * RATIO + offsets
        seen = (positions >= 0) & (positions < end)
        places = locate(pages, positions, seen, stand_in=end - 1, head=0, HEADS=1, PAGE=PAGE)
        half = offsets // RATIO * WIDTH  # the earlier of two groups gives its first halves
        starts = states + places * (2 * PROJECTED) + half
        values = load_rows(starts, seen, WIDTH, PADDED)
        scores = load_rows(starts + PROJECTED, seen, WIDTH, PADDED)
        scores += load_rows(bias + offsets % RATIO * PROJECTED + half, seen, WIDTH, PADDED)
        scores = tl.where(seen[:, None], scores, -INFINITY)

        new_highest = tl.maximum(highest, tl.max(scores, 0, keep_dims=True))
        decay = tl.exp(highest - new_highest)
        weights = tl.exp(scores - new_highest)
        total = total * decay + tl.sum(weights, 0, keep_dims=True)
        acc = acc * decay + tl.sum(weights * values, 0, keep_dims=True)
        highest = new_highest
    return acc / total


@triton.jit
def _columns_of(x: Block, FIRST: tl.constexpr, WIDTH: tl.constexpr, PADDED: tl.constexpr) -> Block:
    """x[:, FIRST:][:, :WIDTH], padded with 0."""
    columns = tl.arange(0, PADDED)[None, :]
    real = columns < WIDTH
    return tl.where(real, tl.gather(x, tl.where(real, FIRST + columns, 0), 1), 0.0)


@triton.jit(do_not_specialize=["table_stride", "positions", "sequences", "slots"])
def compress_kernel(
    states: Pointer,
    bias: Pointer,
    weight: Pointer,
    table: Pointer,
    positions: Pointer,
    sequences: Pointer,
    page_table: Pointer,
    slots: Pointer,
    caches: tl.tuple,
    cache_scales: tl.tuple,
    eps: Scalar,
    table_stride: Scalar,
    PAGE: tl.constexpr,
    RATIO: tl.constexpr,
    GROUPS: tl.constexpr,
    WIDTH: tl.constexpr,
    PADDED: tl.constexpr,
    ROTARY: tl.constexpr,
    ROWS: tl.constexpr,
    # For each cache.
    PART_FIRST: tl.constexpr,
    PART_WIDTH: tl.constexpr,
    PART_PADDED: tl.constexpr,
) -> None:
    token = tl.program_id(0)
    end = tl.load(positions + token) + 1
    if end % RATIO != 0:
        return
    pages = page_table + tl.load(sequences + token) * table_stride
    entry = _pool(states, bias, pages, end, PAGE, RATIO, GROUPS, WIDTH, PADDED, ROWS)
    entry = normalised(entry, weight, None, eps, WIDTH)
    one_row = tl.zeros((1,), tl.int64)
    entry = rotated(entry, table, one_row + end - RATIO, ROTARY, True, FIRST=WIDTH - ROTARY)
    place = one_row + tl.load(slots + token)
    for i in tl.static_range(len(caches)):
        part = _columns_of(entry, PART_FIRST[i], PART_WIDTH[i], PART_PADDED[i])
        store_vectors(caches[i], cache_scales[i], place, part, one_row == 0, PART_WIDTH[i])


def compress(
    target: Target, compression: Compression, tokens: TokenMap, slots: Tensor, table: Tensor
) -> None:
    widths = tuple(cache.values.shape[3] for cache in compression.caches)
    target.launch(
        compress_kernel,
        (len(slots),),
        compression.states.values,
        compression.bias,
        compression.norm.weight,
        table,
        tokens.positions,
        tokens.sequences,
        tokens.page_table,
        slots.contiguous(),
        tuple(cache.values for cache in compression.caches),
        tuple(cache.scales for cache in compression.caches),
        compression.norm.eps,
        tokens.page_table.stride(0),
        PAGE=compression.states.page_size,
        RATIO=len(compression.bias),
        GROUPS=2 if compression.overlaps else 1,
        WIDTH=sum(widths),
        PADDED=padded(sum(widths)),
        ROTARY=table.shape[1],
        ROWS=_POOLED_ROWS,
        PART_FIRST=tuple(accumulate(widths[:-1], initial=0)),
        PART_WIDTH=widths,
        PART_PADDED=tuple(map(padded, widths)),
    )
