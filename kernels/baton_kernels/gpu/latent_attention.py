"""Latent attention, sparse or dense, for prefill and decode alike.

Every token has its own selection, so tokens cannot share a tile of keys. Heads can: they all read
the same latents, and make up the rows of the product. A latent is loaded once and used twice, as
key and as value. Draft tokens are simply more tokens, and small batches split their keys.
"""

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
from baton_kernels.operands import Paged, TokenMap


@triton.jit(do_not_specialize=["table_stride", "positions", "sequences"])
def latent_attention_kernel(
    latent_queries: Pointer,
    rope_queries: Pointer,
    latents: Pointer,
    latent_scales: Pointer,
    rope_keys: Pointer,
    positions: Pointer,
    sequences: Pointer,
    page_table: Pointer,
    selected: Pointer,
    out: Pointer,
    log_totals: Pointer,
    scale: Scalar,
    table_stride: Scalar,
    latent_strides: tl.tuple,
    rope_strides: tl.tuple,
    SELECTED: tl.constexpr,
    PADDED_SELECTED: tl.constexpr,
    PAGE: tl.constexpr,
    HEADS: tl.constexpr,
    LATENT: tl.constexpr,
    PADDED_LATENT: tl.constexpr,
    ROPE: tl.constexpr,
    PADDED_ROPE: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    # A token's head tiles are neighbours in the grid, so all but one find its keys in L2.
    HEAD_TILES: tl.constexpr = (HEADS + ROWS - 1) // ROWS
    token = (tl.program_id(0) // HEAD_TILES).to(tl.int64)
    heads = (tl.program_id(0) % HEAD_TILES * ROWS + tl.arange(0, ROWS)).to(tl.int64)
    real = heads < HEADS
    latent_queries += token * latent_strides[0] + heads * latent_strides[1]
    rope_queries += token * rope_strides[0] + heads * rope_strides[1]
    q_latent = load_rows(latent_queries, real, LATENT, PADDED_LATENT)
    q_rope = load_rows(rope_queries, real, ROPE, PADDED_ROPE)

    pages = page_table + tl.load(sequences + token) * table_stride
    if selected is None:
        count = tl.load(positions + token) + 1
    else:
        selected += token * SELECTED
        entries = tl.arange(0, PADDED_SELECTED)
        count = tl.sum((tl.load(selected + entries, entries < SELECTED, -1) >= 0).to(tl.int32))
    start, step = interleaved_tiles(0, KEYS)

    row_max, total, acc = softmax_init(ROWS, PADDED_LATENT)
    # The accumulator takes half the registers. Addresses hoisted out of the loop would spill.
    for first in tl.range(start, count, step, num_stages=STAGES, disable_licm=True):
        keys = first + tl.arange(0, KEYS)
        seen = keys < count
        if selected is not None:
            keys = tl.load(selected + keys, seen)
        places = locate(pages, keys, seen, stand_in=0, head=0, HEADS=1, PAGE=PAGE)
        c = load_rows(latents + places * LATENT, None, LATENT, PADDED_LATENT)
        k_rope = load_rows(rope_keys + places * ROPE, None, ROPE, PADDED_ROPE)
        if latent_scales is not None:
            BLOCKS: tl.constexpr = (LATENT + FP8_BLOCK - 1) // FP8_BLOCK
            PADDED_BLOCKS: tl.constexpr = (PADDED_LATENT + FP8_BLOCK - 1) // FP8_BLOCK
            scales = load_rows(latent_scales + places * BLOCKS, None, BLOCKS, PADDED_BLOCKS)
            c = dequantise(c, scales, q_latent.dtype)

        # Triton gives a product that feeds another to its warps by rows alone, and with 64 rows
        # both warpgroups would compute all of it. Scaling the two apart, and masking in a branch,
        # hides that they do. Each warpgroup then scores half of the keys.
        zero = tl.zeros((ROWS, KEYS), tl.float32)
        scores = scale * dot(q_rope, tl.trans(k_rope), zero)
        scores += scale * dot(q_latent, tl.trans(c), zero)
        if first + KEYS > count:
            scores = tl.where(seen[None, :], scores, -INFINITY)
        row_max, total, acc = softmax_update(row_max, total, acc, scores, c)
    softmax_store(row_max, total, acc, out, log_totals, token * HEADS + heads, real, LATENT)


def latent_attention(
    target: Target,
    latent_queries: Tensor,
    rope_queries: Tensor,
    latents: Paged,
    rope_keys: Paged,
    tokens: TokenMap,
    selected: Tensor | None,
    scale: float,
) -> Tensor:
    count, heads, latent = latent_queries.shape
    rope = rope_queries.shape[2]
    tile = _tile(target, latent_queries, latents)
    head_tiles = cdiv(heads, tile.rows)
    keys = tokens.page_table.shape[1] * latents.page_size if selected is None else selected.shape[1]
    splits = key_splits(target, count * head_tiles, cdiv(keys, tile.columns))
    out = latent_queries.new_empty(latent_queries.shape)
    for rows, part, partials, log_totals in split_results(target, tokens, out, splits):
        target.launch(
            latent_attention_kernel,
            (len(part.positions) * head_tiles, splits),
            latent_queries[rows],
            rope_queries[rows],
            latents.values,
            latents.scales,
            rope_keys.values,
            part.positions,
            part.sequences,
            tokens.page_table,
            None if selected is None else selected[rows],
            partials,
            log_totals,
            scale * LOG2_E,
            tokens.page_table.stride(0),
            latent_queries.stride()[:2],
            rope_queries.stride()[:2],
            SELECTED=None if selected is None else keys,
            PADDED_SELECTED=None if selected is None else padded(keys),
            PAGE=latents.page_size,
            HEADS=heads,
            LATENT=latent,
            PADDED_LATENT=padded(latent, least=16),
            ROPE=rope,
            PADDED_ROPE=padded(rope, least=16),
            ROWS=tile.rows,
            KEYS=tile.columns,
            **tile.options,
        )
    return out


def _tile(target: Target, queries: Tensor, latents: Paged) -> Tile:
    if queries.shape[1] > 32:
        return target.tile("latent attention", queries.dtype)
    if latents.scales is None:
        return target.tile("latent attention, few heads", queries.dtype)
    return target.tile("latent attention, few heads, FP8", queries.dtype)
