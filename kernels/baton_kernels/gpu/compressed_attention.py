"""DeepSeek-V4's attention, over a window of recent entries, the compressed ones, and a sink.

As in latent attention, a token's heads are the rows of the product, and an entry is loaded once as
both key and value. The queries are prepared, and the result is rotated back, by launches of their
own, since this kernel has no register to spare.
"""

from typing import Any, NamedTuple, Self

import triton
import triton.language as tl
from torch import Tensor

from baton_kernels.gpu.numerics import (
    FP8_BLOCK,
    INFINITY,
    Block,
    Pointer,
    Scalar,
    dequantise,
    dot,
    load_rows,
    store_rows,
)
from baton_kernels.gpu.paging import interleaved_tiles, locate
from baton_kernels.gpu.softmax import (
    LOG2_E,
    key_splits,
    softmax_init,
    softmax_store,
    softmax_update,
    split_results,
)
from baton_kernels.gpu.target import Target, cdiv, padded
from baton_kernels.gpu.tiles import Tile
from baton_kernels.gpu.vectors import normalised, program_rows, rotate_, rotated, row_tiling
from baton_kernels.operands import Entries, Rotation

_LOG2_E = tl.constexpr(LOG2_E)


class _Source(NamedTuple):
    """`Entries` as one argument of a kernel."""

    plain: Any
    scales: Any  # of the plain part, if it is FP8
    rotated: Any
    page_size: Any

    @classmethod
    def of(cls, entries: Entries) -> Self:
        plain = entries.plain
        return cls(
            plain.values, plain.scales, entries.rotated.values, tl.constexpr(plain.page_size)
        )


@triton.jit(do_not_specialize=["count"])
def prepare_queries_kernel(
    queries: Pointer,
    positions: Pointer,
    table: Pointer,
    eps: Scalar,
    count: Scalar,
    HEADS: tl.constexpr,
    ROTARY: tl.constexpr,
    WIDTH: tl.constexpr,
    PADDED: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    rows, present = program_rows(count, ROWS)
    starts = queries + rows * WIDTH
    q = normalised(load_rows(starts, present, WIDTH, PADDED).to(tl.float32), None, None, eps, WIDTH)
    own_positions = tl.load(positions + rows // HEADS, present, 0)
    q = rotated(q, table, own_positions, ROTARY, True, FIRST=WIDTH - ROTARY)
    store_rows(starts, q, present, WIDTH)


@triton.jit
def _load_entries(
    source: _Source, places: Block, WIDTH: tl.constexpr, PADDED: tl.constexpr, ROTARY: tl.constexpr
) -> Block:
    """[keys, PADDED], with the two parts side by side."""
    PLAIN: tl.constexpr = WIDTH - ROTARY
    columns = tl.arange(0, PADDED)[None, :]
    is_plain = columns < PLAIN
    plain = source.plain + places[:, None] * PLAIN + columns
    ends = source.rotated + places[:, None] * ROTARY + (columns - PLAIN)
    if source.scales is None:
        entries = tl.load(tl.where(is_plain, plain, ends), columns < WIDTH, 0.0)
    else:
        BLOCKS: tl.constexpr = (PLAIN + FP8_BLOCK - 1) // FP8_BLOCK
        PADDED_BLOCKS: tl.constexpr = (PADDED + FP8_BLOCK - 1) // FP8_BLOCK
        scales = load_rows(source.scales + places * BLOCKS, None, BLOCKS, PADDED_BLOCKS)
        last = tl.load(ends, ~is_plain & (columns < WIDTH), 0.0)
        entries = tl.where(
            is_plain, dequantise(tl.load(plain, is_plain, 0.0), scales, last.dtype), last
        )
    return entries


@triton.jit
def _attend(
    row_max: Block,
    total: Block,
    acc: Block,
    q: Block,
    source: _Source,
    pages: Pointer,
    selected: Pointer,
    begin: Scalar,
    end: Scalar,
    scale: Scalar,
    WIDTH: tl.constexpr,
    ROTARY: tl.constexpr,
    KEYS: tl.constexpr,
    STAGES: tl.constexpr,
) -> tuple[Block, Block, Block]:
    """Take in this program's share of the entries [begin, end), or of those of `selected`."""
    start, step = interleaved_tiles(begin, KEYS)
    for first in tl.range(start, end, step, num_stages=STAGES, disable_licm=True):
        keys = first + tl.arange(0, KEYS)
        seen = (keys >= begin) & (keys < end)
        if selected is not None:
            keys = tl.load(selected + keys, seen)
        places = locate(pages, keys, seen, stand_in=begin, head=0, HEADS=1, PAGE=source.page_size)
        entries = _load_entries(source, places, WIDTH, q.shape[1], ROTARY)
        scores = scale * dot(q, tl.trans(entries), tl.zeros((q.shape[0], KEYS), tl.float32))
        if (first < begin) | (first + KEYS > end):  # a branch, for latent attention's reason
            scores = tl.where(seen[None, :], scores, -INFINITY)
        row_max, total, acc = softmax_update(row_max, total, acc, scores, entries)
    return row_max, total, acc


@triton.jit(do_not_specialize=["recent_stride", "compressed_stride", "positions", "sequences"])
def compressed_attention_kernel(
    queries: Pointer,
    sinks: Pointer,
    recent: _Source,
    compressed: _Source,
    positions: Pointer,
    sequences: Pointer,
    recent_table: Pointer,
    compressed_table: Pointer,
    selected: Pointer,
    out: Pointer,
    log_totals: Pointer,
    scale: Scalar,
    recent_stride: Scalar,
    compressed_stride: Scalar,
    WINDOW: tl.constexpr,
    RATIO: tl.constexpr,
    SELECTED: tl.constexpr,
    HEADS: tl.constexpr,
    WIDTH: tl.constexpr,
    PADDED: tl.constexpr,
    ROTARY: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    HEAD_TILES: tl.constexpr = (HEADS + ROWS - 1) // ROWS
    token = (tl.program_id(0) // HEAD_TILES).to(tl.int64)
    heads = tl.program_id(0) % HEAD_TILES * ROWS + tl.arange(0, ROWS)
    real = heads < HEADS
    rows = token * HEADS + heads
    q = load_rows(queries + rows * WIDTH, real, WIDTH, PADDED)
    sequence = tl.load(sequences + token)
    end = tl.load(positions + token) + 1

    row_max, total, acc = softmax_init(ROWS, PADDED)
    if tl.program_id(1) == 0:  # only one split counts the sink
        row_max = tl.load(sinks + heads, real, 0.0) * _LOG2_E
        total += 1
    pages = recent_table + sequence * recent_stride
    begin = tl.maximum(end - WINDOW, 0)
    row_max, total, acc = _attend(
        row_max, total, acc, q, recent, pages, None, begin, end, scale, WIDTH, ROTARY, KEYS, STAGES
    )
    if compressed_table is not None:
        pages = compressed_table + sequence * compressed_stride
        count = end // RATIO
        if selected is not None:
            selected += token * SELECTED
            count = tl.minimum(count, SELECTED)
        row_max, total, acc = _attend(
            row_max, total, acc, q, compressed, pages, selected, 0, count, scale,
            WIDTH, ROTARY, KEYS, STAGES,
        )  # fmt: skip
    softmax_store(row_max, total, acc, out, log_totals, rows, real, WIDTH)


def prepare_queries(target: Target, queries: Tensor, rotation: Rotation, eps: float) -> Tensor:
    """Normalised and rotated, in place if they are contiguous."""
    queries = queries.contiguous()
    tokens, heads, width = queries.shape
    grid, tiling = row_tiling(tokens * heads, width)
    target.launch(
        prepare_queries_kernel,
        grid,
        queries,
        rotation.positions,
        rotation.table,
        eps,
        tokens * heads,
        HEADS=heads,
        ROTARY=rotation.table.shape[1],
        **tiling,
    )
    return queries


def compressed_attention(
    target: Target,
    queries: Tensor,
    recent: Entries,
    window: int,
    compressed: Entries | None,
    selected: Tensor | None,
    sinks: Tensor,
    table: Tensor,
    eps: float,
    scale: float,
) -> Tensor:
    count, heads, width = queries.shape
    rotary = table.shape[1]
    rotation = Rotation(recent.tokens.positions, table, interleaved=True)
    queries = prepare_queries(target, queries, rotation, eps)
    tile = _tile(target, queries, recent)
    head_tiles = cdiv(heads, tile.rows)
    key_tiles = cdiv(max(window, _most_keys(compressed, selected)), tile.columns)
    splits = key_splits(target, count * head_tiles, key_tiles)
    out = queries.new_empty(queries.shape)
    for rows, part, partials, log_totals in split_results(target, recent.tokens, out, splits):
        target.launch(
            compressed_attention_kernel,
            (len(part.positions) * head_tiles, splits),
            queries[rows],
            sinks,
            _Source.of(recent),
            _Source.of(compressed) if compressed else None,
            part.positions,
            part.sequences,
            recent.tokens.page_table,
            compressed.tokens.page_table if compressed else None,
            None if selected is None else selected[rows],
            partials,
            log_totals,
            scale * LOG2_E,
            recent.tokens.page_table.stride(0),
            compressed.tokens.page_table.stride(0) if compressed else None,
            WINDOW=window,
            RATIO=compressed.tokens.tokens_per_entry if compressed else None,
            SELECTED=None if selected is None else selected.shape[1],
            HEADS=heads,
            WIDTH=width,
            PADDED=padded(width, least=16),
            ROTARY=rotary,
            ROWS=tile.rows,
            KEYS=tile.columns,
            **tile.options,
        )
    rotate_(target, out[:, :, -rotary:], rotation, backwards=True)
    return out


def _most_keys(compressed: Entries | None, selected: Tensor | None) -> int:
    if selected is not None:
        return selected.shape[1]
    return compressed.tokens.page_table.shape[1] * compressed.plain.page_size if compressed else 0


def _tile(target: Target, queries: Tensor, entries: Entries) -> Tile:
    if entries.plain.scales is not None:
        return target.tile("latent attention, few heads, FP8", queries.dtype)
    if queries.shape[1] > 32:
        return target.tile("latent attention", queries.dtype)
    return target.tile("latent attention, few heads", queries.dtype)
