"""Latent attention in its unabsorbed form, for prompts that see few keys beyond their own.

Each visible latent is first expanded to a key and a value for every head. For V3.2 a score and its
use then cost 320 multiplications, where the absorbed form needs 1,088.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from baton_kernels.gpu.numerics import (
    FP8_BLOCK,
    INFINITY,
    Pointer,
    Scalar,
    dequantise,
    dot,
    load_rows,
    store_rows,
)
from baton_kernels.gpu.paging import find_runs, locate
from baton_kernels.gpu.softmax import LOG2_E, softmax_init, softmax_store, softmax_update
from baton_kernels.gpu.target import Target, padded
from baton_kernels.gpu.vectors import program_rows, row_tiling
from baton_kernels.operands import Paged, TokenMap


class _Keys(NamedTuple):
    """The keys that a batch sees, listed one sequence after another."""

    sequences: Tensor  # [keys]
    positions: Tensor  # [keys]
    starts: Tensor  # [rows of the page table], where each sequence's keys begin


@triton.jit(do_not_specialize=["count", "table_stride"])
def read_latents_kernel(
    latents: Pointer,
    latent_scales: Pointer,
    rope_keys: Pointer,
    sequences: Pointer,
    positions: Pointer,
    page_table: Pointer,
    out_latents: Pointer,
    out_rope_keys: Pointer,
    count: Scalar,
    table_stride: Scalar,
    PAGE: tl.constexpr,
    ROPE: tl.constexpr,
    PADDED_ROPE: tl.constexpr,
    WIDTH: tl.constexpr,
    PADDED: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    rows, present = program_rows(count, ROWS)
    keys = tl.minimum(rows, count - 1)
    pages = page_table + tl.load(sequences + keys) * table_stride
    places = locate(pages, tl.load(positions + keys), True, stand_in=0, head=0, HEADS=1, PAGE=PAGE)
    c = load_rows(latents + places * WIDTH, None, WIDTH, PADDED)
    if latent_scales is not None:
        BLOCKS: tl.constexpr = (WIDTH + FP8_BLOCK - 1) // FP8_BLOCK
        PADDED_BLOCKS: tl.constexpr = (PADDED + FP8_BLOCK - 1) // FP8_BLOCK
        scales = load_rows(latent_scales + places * BLOCKS, None, BLOCKS, PADDED_BLOCKS)
        c = dequantise(c, scales, tl.float32)
    store_rows(out_latents + rows * WIDTH, c.to(tl.float32), present, WIDTH)
    k_rope = load_rows(rope_keys + places * ROPE, None, ROPE, PADDED_ROPE)
    store_rows(out_rope_keys + rows * ROPE, k_rope.to(tl.float32), present, ROPE)


@triton.jit
def expanded_attention_kernel(
    queries: Pointer,  # [tokens, HEADS, NOPE + ROPE]
    keys: Pointer,  # [keys, HEADS, NOPE]
    rope_keys: Pointer,  # [keys, ROPE]
    values: Pointer,  # [keys, HEADS, VALUE]
    runs: Pointer,
    positions: Pointer,
    sequences: Pointer,
    starts: Pointer,
    out: Pointer,
    scale: Scalar,
    HEADS: tl.constexpr,
    NOPE: tl.constexpr,
    PADDED_NOPE: tl.constexpr,
    ROPE: tl.constexpr,
    PADDED_ROPE: tl.constexpr,
    VALUE: tl.constexpr,
    PADDED_VALUE: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    run = tl.num_programs(0) - 1 - tl.program_id(0)  # the latest tokens take longest, so go first
    first_token = tl.load(runs + run)
    end_token = tl.load(runs + run + 1)
    if first_token == end_token:
        return
    head = tl.program_id(2)
    tokens = first_token + tl.arange(0, ROWS)
    real = tokens < end_token
    rows = tokens.to(tl.int64) * HEADS + head
    q_nope = load_rows(queries + rows * (NOPE + ROPE), real, NOPE, PADDED_NOPE)
    q_rope = load_rows(queries + rows * (NOPE + ROPE) + NOPE, real, ROPE, PADDED_ROPE)
    query_positions = tl.load(positions + tokens, real, 0)
    latest = tl.max(query_positions)

    start = tl.load(starts + tl.load(sequences + first_token)).to(tl.int64)
    keys += (start * HEADS + head) * NOPE
    rope_keys += start * ROPE
    values += (start * HEADS + head) * VALUE
    row_max, total, acc = softmax_init(ROWS, PADDED_VALUE)
    for first in tl.range(0, latest + 1, KEYS, num_stages=STAGES):
        key_positions = first + tl.arange(0, KEYS)
        seen = tl.minimum(key_positions, latest)
        k_nope = load_rows(keys + seen * (HEADS * NOPE), None, NOPE, PADDED_NOPE)
        k_rope = load_rows(rope_keys + seen * ROPE, None, ROPE, PADDED_ROPE)
        v = load_rows(values + seen * (HEADS * VALUE), None, VALUE, PADDED_VALUE)
        scores = dot(q_rope, tl.trans(k_rope), tl.zeros((ROWS, KEYS), tl.float32))
        scores = dot(q_nope, tl.trans(k_nope), scores)
        visible = key_positions[None, :] <= query_positions[:, None]
        scores = tl.where(visible, scores * scale, -INFINITY)
        row_max, total, acc = softmax_update(row_max, total, acc, scores, v)
    softmax_store(row_max, total, acc, out, None, rows, real, VALUE)


def read_latents(
    target: Target, latents: Paged, rope_keys: Paged, tokens: TokenMap, key_count: int
) -> tuple[Tensor, Tensor]:
    """The latents and the rotated keys that the tokens see: `key_count` rows of each."""
    keys = _list_keys(tokens, key_count)
    width = latents.values.shape[3]
    rope = rope_keys.values.shape[3]
    out = rope_keys.values.new_empty(key_count, width), rope_keys.values.new_empty(key_count, rope)
    grid, tiling = row_tiling(key_count, width)
    target.launch(
        read_latents_kernel,
        grid,
        latents.values,
        latents.scales,
        rope_keys.values,
        keys.sequences,
        keys.positions,
        tokens.page_table,
        *out,
        key_count,
        tokens.page_table.stride(0),
        PAGE=latents.page_size,
        ROPE=rope,
        PADDED_ROPE=padded(rope),
        **tiling,
    )
    return out


def expanded_attention(
    target: Target,
    queries: Tensor,
    keys: Tensor,
    rope_keys: Tensor,
    values: Tensor,
    tokens: TokenMap,
    scale: float,
) -> Tensor:
    """All are contiguous, and keys and values have the rows that `read_latents` gave."""
    count, heads, _ = queries.shape
    widths = {"NOPE": keys.shape[2], "ROPE": rope_keys.shape[1], "VALUE": values.shape[2]}
    tile = target.tile("attention", queries.dtype)
    bounds = find_runs(target, tokens.sequences, tokens.max_sequences, tile.rows)
    out = queries.new_empty(count, heads, values.shape[2])
    target.launch(
        expanded_attention_kernel,
        (len(bounds) - 1, 1, heads),
        queries,
        keys,
        rope_keys,
        values,
        bounds,
        tokens.positions,
        tokens.sequences,
        _list_keys(tokens, len(keys)).starts,
        out,
        scale * LOG2_E,
        HEADS=heads,
        **widths,
        **{f"PADDED_{name}": padded(width, least=16) for name, width in widths.items()},
        ROWS=tile.rows,
        KEYS=tile.columns,
        **tile.options,
    )
    return out


def _list_keys(tokens: TokenMap, count: int) -> _Keys:
    """Once for all the layers of a pass. If there are fewer than `count`, the last repeats."""
    if "keys" not in tokens.derived:
        lengths = tokens.positions.new_zeros(len(tokens.page_table))
        lengths.scatter_reduce_(0, tokens.sequences.long(), tokens.positions + 1, "amax")
        ends = lengths.cumsum(0)
        starts = ends - lengths
        indices = torch.arange(count, device=ends.device).minimum(ends[-1] - 1)
        sequences = torch.searchsorted(ends, indices, right=True)
        tokens.derived["keys"] = _Keys(sequences, indices - starts[sequences], starts)
    keys: _Keys = tokens.derived["keys"]
    return keys
