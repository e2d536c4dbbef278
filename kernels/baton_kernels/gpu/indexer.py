"""The indexer: score every visible key, then keep the best.

Keys are the rows of the product, and a run of tokens times their heads the columns. The sum over
heads then stays within the four threads that hold a row, and needs no shared memory.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from baton_kernels import fp8
from baton_kernels.gpu.numerics import Pointer, Scalar, dot, load_rows, narrow, scale_for_fp8
from baton_kernels.gpu.paging import locate, runs_of, split_range, token_slices
from baton_kernels.gpu.ranking import top_k
from baton_kernels.gpu.target import Target, cdiv, padded
from baton_kernels.operands import Paged, TokenMap

SCORE_BYTES = 256 * 2**20  # tokens are scored in chunks that fit: 400 of them at 160k context
_WAVES = 4  # sequences differ in length, and smaller programs even that out


@triton.jit(do_not_specialize=["table_stride", "positions", "sequences"])
def index_scores_kernel(
    queries: Pointer,
    head_weights: Pointer,
    key_cache: Pointer,
    key_scales: Pointer,
    runs: Pointer,
    positions: Pointer,
    sequences: Pointer,
    page_table: Pointer,
    scores: Pointer,
    selected: Scalar,
    table_stride: Scalar,
    score_stride: Scalar,
    weight_stride: Scalar,
    query_strides: tl.tuple,
    PAGE: tl.constexpr,
    RATIO: tl.constexpr,
    HEADS: tl.constexpr,
    PADDED_HEADS: tl.constexpr,
    WIDTH: tl.constexpr,
    PADDED: tl.constexpr,
    TOKENS: tl.constexpr,
    KEYS: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    first_token = tl.load(runs + tl.program_id(0))
    end_token = tl.load(runs + tl.program_id(0) + 1)
    # Padding repeats positions, so a run's last token need not be its latest. These are scalar
    # loads because a reduction takes enough registers to halve the occupancy.
    count = tl.load(positions + end_token - 1) + 1
    for offset in tl.static_range(TOKENS - 1):
        token = tl.minimum(first_token + offset, end_token - 1)
        count = tl.maximum(count, tl.load(positions + token) + 1)
    count //= RATIO
    start, end = split_range(count, KEYS)
    if (first_token == end_token) | (count <= selected) | (start >= end):
        return

    columns = tl.arange(0, TOKENS * PADDED_HEADS)
    tokens = (first_token + columns // PADDED_HEADS).to(tl.int64)
    heads = columns % PADDED_HEADS
    real = (tokens < end_token) & (heads < HEADS)
    q = load_rows(
        queries + tokens * query_strides[0] + heads * query_strides[1], real, WIDTH, PADDED
    )
    weights = tl.load(head_weights + tokens * weight_stride + heads, real, 0.0)
    if key_scales is not None and q.dtype != tl.float32:
        # Scales are positive, so they pass through the ReLU: the query's join its weight.
        scaled, q_scales = scale_for_fp8(q.to(tl.float32))
        q = narrow(scaled, tl.float8e4nv)
        weights *= tl.reshape(q_scales, weights.shape)

    pages = page_table + tl.load(sequences + first_token) * table_stride
    rows = (first_token + tl.arange(0, TOKENS)).to(tl.int64)[None, :]
    for first in tl.range(start, end, KEYS, num_stages=STAGES):
        keys = first + tl.arange(0, KEYS)
        seen = keys < end
        places = locate(pages, keys, seen, stand_in=0, head=0, HEADS=1, PAGE=PAGE)
        k = load_rows(key_cache + places * WIDTH, None, WIDTH, PADDED).to(q.dtype)
        products = dot(k, tl.trans(q), tl.zeros((KEYS, TOKENS * PADDED_HEADS), tl.float32))
        terms = tl.maximum(products, 0.0) * weights[None, :]
        totals = tl.sum(tl.reshape(terms, (KEYS, TOKENS, PADDED_HEADS)), 2)
        if key_scales is not None:
            totals *= tl.load(key_scales + places)[:, None]
        # No causal mask: the selection reads each row only as far as its token's position.
        tl.store(
            scores + rows * score_stride + keys[:, None], totals, seen[:, None] & (rows < end_token)
        )


def select_keys(
    target: Target, queries: Tensor, head_weights: Tensor, keys: Paged, tokens: TokenMap, count: int
) -> Tensor:
    if keys.scales is not None and queries.shape[2] > fp8.BLOCK:
        raise ValueError(f"FP8 index keys may be {fp8.BLOCK} wide at most, not {queries.shape[2]}")
    out = queries.new_empty(len(queries), count, dtype=torch.int32)
    context = 16 * cdiv(tokens.page_table.shape[1] * keys.page_size, 16)  # aligns the rows
    for rows, part in token_slices(tokens, 4 * context, SCORE_BYTES):
        scores = queries.new_empty(len(part.positions), context, dtype=torch.float32)
        _score(target, queries[rows], head_weights[rows], keys, part, count, scores)
        top_k(target, scores, out[rows], part)
        del scores  # before the next slice's are allocated
    return out


def _score(
    target: Target,
    queries: Tensor,
    head_weights: Tensor,
    keys: Paged,
    tokens: TokenMap,
    selected: int,
    scores: Tensor,
) -> None:
    """Leaves out the runs that see no more than `selected` keys, since they keep them all."""
    count, heads, width = queries.shape
    tile = target.tile("indexer", queries.dtype)
    padded_heads = padded(heads, least=16)
    # The tile's shape decides the order of the sum over heads.
    shares_keys = count > tokens.max_sequences or target.deterministic
    longest = cdiv(tile.rows, padded_heads) if shares_keys else 1
    bounds = runs_of(target, tokens, longest)
    runs = len(bounds) - 1
    splits = target.splits(cdiv(runs, _WAVES), most=cdiv(scores.shape[1], 4 * tile.columns))
    target.launch(
        index_scores_kernel,
        (runs, splits),
        queries,
        head_weights,
        keys.values,
        keys.scales,
        bounds,
        tokens.positions,
        tokens.sequences,
        tokens.page_table,
        scores,
        selected,
        tokens.page_table.stride(0),
        scores.stride(0),
        head_weights.stride(0),
        queries.stride()[:2],
        PAGE=keys.page_size,
        RATIO=tokens.tokens_per_entry,
        HEADS=heads,
        PADDED_HEADS=padded_heads,
        WIDTH=width,
        PADDED=padded(width, least=32),
        TOKENS=longest,
        KEYS=tile.columns,
        **tile.options,
    )
