"""Causal grouped-query attention over pages.

The rows of a tile are a run of tokens times the query heads of one key head, so a prompt fills
the tile with tokens, and a decode step still reads each key once.
"""

import triton
import triton.language as tl
from torch import Tensor

from baton_kernels.gpu.numerics import INFINITY, Pointer, Scalar, dot, load_rows
from baton_kernels.gpu.paging import interleaved_tiles, locate, most_runs, runs_of
from baton_kernels.gpu.softmax import (
    LOG2_E,
    key_splits,
    softmax_init,
    softmax_store,
    softmax_update,
    split_results,
)
from baton_kernels.gpu.target import Target, cdiv, padded
from baton_kernels.operands import Paged, TokenMap


@triton.jit(do_not_specialize=["table_stride", "positions", "sequences"])
def attention_kernel(
    queries: Pointer,
    key_cache: Pointer,
    value_cache: Pointer,
    runs: Pointer,
    positions: Pointer,
    sequences: Pointer,
    page_table: Pointer,
    out: Pointer,
    log_totals: Pointer,
    scale: Scalar,
    table_stride: Scalar,
    query_strides: tl.tuple,
    WINDOW: tl.constexpr,
    PAGE: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    WIDTH: tl.constexpr,
    PADDED: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    run = tl.num_programs(0) - 1 - tl.program_id(0)  # the latest tokens take longest, so go first
    first_token = tl.load(runs + run)
    end_token = tl.load(runs + run + 1)
    if first_token == end_token:
        return
    key_head = tl.program_id(2)
    rows = tl.arange(0, ROWS)
    tokens = (first_token + rows // GROUP).to(tl.int64)
    heads = key_head * GROUP + rows % GROUP
    real = tokens < end_token
    q = load_rows(
        queries + tokens * query_strides[0] + heads * query_strides[1], real, WIDTH, PADDED
    )
    query_positions = tl.load(positions + tokens, real, 0)
    pages = page_table + tl.load(sequences + first_token) * table_stride
    latest = tl.max(query_positions)
    if WINDOW is None:
        first_visible = 0
    else:
        earliest = tl.min(tl.where(real, query_positions, latest))
        first_visible = tl.maximum(earliest + 1 - WINDOW, 0)
    start, step = interleaved_tiles(first_visible, KEYS)

    row_max, total, acc = softmax_init(ROWS, PADDED)
    for first in tl.range(start, latest + 1, step, num_stages=STAGES):
        keys = first + tl.arange(0, KEYS)
        seen = (keys >= first_visible) & (keys <= latest)
        places = locate(pages, keys, seen, first_visible, key_head, KEY_HEADS, PAGE) * WIDTH
        k = load_rows(key_cache + places, None, WIDTH, PADDED)
        v = load_rows(value_cache + places, None, WIDTH, PADDED)
        scores = dot(q, tl.trans(k), tl.zeros((ROWS, KEYS), tl.float32))
        visible = keys[None, :] <= query_positions[:, None]
        if WINDOW is not None:
            visible &= keys[None, :] > query_positions[:, None] - WINDOW
        scores = tl.where(visible, scores * scale, -INFINITY)
        row_max, total, acc = softmax_update(row_max, total, acc, scores, v)
    softmax_store(
        row_max, total, acc, out, log_totals, tokens * KEY_HEADS * GROUP + heads, real, WIDTH
    )


def attention(
    target: Target,
    queries: Tensor,
    keys: Paged,
    values: Paged,
    tokens: TokenMap,
    scale: float,
    window: int | None,
) -> Tensor:
    if window is not None and window < 1:
        raise ValueError(f"window must be positive, not {window}")
    count, heads, width = queries.shape
    sequences = tokens.max_sequences
    key_heads = keys.values.shape[1]
    group = heads // key_heads
    # The two tiles sum a row's weights in different orders.
    few = count * group <= 16 * sequences and not target.deterministic
    tile = target.tile("attention, few rows" if few else "attention", queries.dtype)
    rows = padded(group, least=tile.rows)
    longest = rows // group
    context = tokens.page_table.shape[1] * keys.page_size
    key_tiles = cdiv(context if window is None else min(context, window), tile.columns)
    splits = key_splits(target, most_runs(count, sequences, longest) * key_heads, key_tiles)
    out = queries.new_empty(queries.shape)
    for own, part, partials, log_totals in split_results(target, tokens, out, splits):
        bounds = runs_of(target, part, longest)
        target.launch(
            attention_kernel,
            (len(bounds) - 1, splits, key_heads),
            queries[own],
            keys.values,
            values.values,
            bounds,
            part.positions,
            part.sequences,
            tokens.page_table,
            partials,
            log_totals,
            scale * LOG2_E,
            tokens.page_table.stride(0),
            queries.stride()[:2],
            WINDOW=window,
            PAGE=keys.page_size,
            KEY_HEADS=key_heads,
            GROUP=group,
            WIDTH=width,
            PADDED=padded(width, least=16),
            ROWS=rows,
            KEYS=tile.columns,
            **tile.options,
        )
    return out
