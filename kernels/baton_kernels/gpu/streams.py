"""Hyper-connections, in two launches.

The gates are products with all of a token's streams, by a matrix of megabytes. So the first launch
splits the columns among programs, which update the streams and leave partial sums. The second has
a program for each token. The split depends only on the width, so a token's batch changes no bit.
"""

from dataclasses import replace

import torch
import triton
import triton.language as tl
from torch import Tensor

from baton_kernels.activations import Activations
from baton_kernels.gpu.numerics import (
    INFINITY,
    Block,
    Pointer,
    Scalar,
    dot,
    load_rows,
    rounded,
    store_rows,
)
from baton_kernels.gpu.target import Target, cdiv, padded
from baton_kernels.gpu.vectors import empty_quantised, program_rows, row_tiling, store_norm
from baton_kernels.operands import HyperWeights

_TOKENS = 16  # they share the matrix
_COLUMNS = 128  # of each stream, for one program
_STEP = 32  # a float32 product holds all of its depth in registers


@triton.jit(do_not_specialize=["count"])
def update_streams_kernel(
    streams: Pointer,
    update: Pointer,
    mixing: Pointer,
    fn: Pointer,
    updated: Pointer,
    partials: Pointer,  # [tokens, splits, LANES]: each gate's product, and then the squares
    count: Scalar,
    stream_strides: tl.tuple,
    update_stride: Scalar,
    N: tl.constexpr,
    HIDDEN: tl.constexpr,
    GATES: tl.constexpr,
    LANES: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    tokens, present = program_rows(count, ROWS)
    lanes = tl.arange(0, LANES)
    products = tl.zeros((ROWS, LANES), tl.float32)
    squares = tl.zeros((ROWS,), tl.float32)
    for step in range(N * COLUMNS // STEP):
        stream = step % N
        first = tl.program_id(1) * COLUMNS + step // N * STEP
        width = HIDDEN - first
        starts = streams + tokens * stream_strides[0] + first
        if update is None:
            x = load_rows(starts + stream * stream_strides[1], present, width, STEP).to(tl.float32)
        else:
            posts = mixing + tokens * (N + N * N) + stream
            y = load_rows(update + tokens * update_stride + first, present, width, STEP)
            x = tl.load(posts, present, 0.0)[:, None] * y.to(tl.float32)
            for i in tl.static_range(N):
                source = load_rows(starts + i * stream_strides[1], present, width, STEP)
                x += tl.load(posts + N + i * N, present, 0.0)[:, None] * source.to(tl.float32)
            x = rounded(x, updated.dtype.element_ty)
            store_rows(updated + (tokens * N + stream) * HIDDEN + first, x, present, width)
        weights = load_rows(fn + (lanes * N + stream) * HIDDEN + first, lanes < GATES, width, STEP)
        products = dot(x, tl.trans(weights), products)
        squares += tl.sum(x * x, 1)
    sums = tl.where(lanes[None, :] == GATES, squares[:, None], products)
    places = tokens * tl.num_programs(1) + tl.program_id(1)
    store_rows(partials + places * LANES, sums, present, LANES)


@triton.jit
def _pick(vector: Block, indices: Block) -> Block:
    """vector[indices], with 0 for an index that is outside it."""
    lanes = tl.arange(0, vector.shape[0])
    return tl.sum(tl.where(indices[:, None] == lanes[None, :], vector[None, :], 0.0), 1)


@triton.jit
def _sinkhorn(logits: Block, real: Block, eps: Scalar, ITERATIONS: tl.constexpr) -> Block:
    """Padding is 0 in the result. Its divisors are kept above 0, even if ε is not."""
    logits = tl.where(real, logits, -INFINITY)
    comb = tl.exp(logits - tl.max(logits, 1, keep_dims=True))
    comb = tl.where(real, comb / tl.sum(comb, 1, keep_dims=True) + eps, 0.0)
    eps = tl.where(real, eps, 1.0)
    comb /= tl.sum(comb, 0, keep_dims=True) + eps
    for _ in range(ITERATIONS - 1):
        comb /= tl.sum(comb, 1, keep_dims=True) + eps
        comb /= tl.sum(comb, 0, keep_dims=True) + eps
    return comb


@triton.jit
def merge_streams_kernel(
    streams: Pointer,
    partials: Pointer,
    gate_scales: Pointer,
    gate_bases: Pointer,
    weight: Pointer,
    mixing: Pointer,
    out: Pointer,
    quantised: Pointer,
    scales: Pointer,
    gate_eps: Scalar,
    eps: Scalar,
    stream_strides: tl.tuple,
    scale_stride: Scalar,
    N: tl.constexpr,
    PADDED_N: tl.constexpr,
    GATES: tl.constexpr,
    LANES: tl.constexpr,
    SPLITS: tl.constexpr,
    PADDED_SPLITS: tl.constexpr,
    ITERATIONS: tl.constexpr,
    WIDTH: tl.constexpr,
    PADDED: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64)
    splits = tl.arange(0, PADDED_SPLITS)
    lanes = tl.arange(0, LANES)
    starts = partials + (token * SPLITS + splits) * LANES
    sums = tl.sum(load_rows(starts, splits < SPLITS, LANES, LANES), 0)
    squares = tl.sum(tl.where(lanes == GATES, sums, 0.0))
    logits = sums * tl.rsqrt(squares / (N * WIDTH) + eps)
    logits *= tl.load(gate_scales + lanes, lanes < GATES, 0.0)
    logits += tl.load(gate_bases + lanes, lanes < GATES, 0.0)

    one_row = tl.zeros((1,), tl.int32)
    merged = tl.zeros((1, PADDED), tl.float32)
    for i in tl.static_range(N):
        pre = tl.sigmoid(_pick(logits, one_row + i)) + gate_eps
        start = streams + token * stream_strides[0] + i * stream_strides[1]
        merged += pre[:, None] * load_rows(start + one_row, None, WIDTH, PADDED).to(tl.float32)
    rows = token + one_row
    store_norm(merged, weight, eps, out, quantised, scales, scale_stride, rows, one_row == 0, WIDTH)

    if mixing is not None:
        mixing += token * (N + N * N)
        tl.store(mixing + lanes - N, 2 * tl.sigmoid(logits), (lanes >= N) & (lanes < 2 * N))
        own = tl.arange(0, PADDED_N)
        cells = own[:, None] * N + own[None, :]
        real = (own < N)[:, None] & (own < N)[None, :]
        comb = _pick(logits, 2 * N + tl.reshape(cells, (PADDED_N * PADDED_N,)))
        comb = _sinkhorn(tl.reshape(comb, cells.shape), real, gate_eps, ITERATIONS)
        tl.store(mixing + N + cells, comb, real)


def update_streams(
    target: Target, streams: Tensor, update: Tensor | None, mixing: Tensor | None, fn: Tensor
) -> tuple[Tensor, Tensor]:
    """The streams, and the partial sums that `merge_streams` takes."""
    count, n, hidden = streams.shape
    updated = streams if update is None else streams.new_empty(streams.shape)
    splits = cdiv(hidden, _COLUMNS)
    lanes = padded(len(fn) + 1, least=16)
    partials = streams.new_empty(count, splits, lanes, dtype=torch.float32)
    target.launch(
        update_streams_kernel,
        (cdiv(count, _TOKENS), splits),
        streams,
        update,
        None if update is None or mixing is None else mixing.contiguous(),
        fn,
        updated,
        partials,
        count,
        streams.stride()[:2],
        None if update is None else update.stride(0),
        N=n,
        HIDDEN=hidden,
        GATES=len(fn),
        LANES=lanes,
        ROWS=_TOKENS,
        COLUMNS=_COLUMNS,
        STEP=_STEP,
    )
    return updated, partials


def merge_streams(
    target: Target,
    streams: Tensor,
    partials: Tensor,
    hyper: HyperWeights,
    weight: Tensor,
    eps: float,
    *,
    quantises: bool,
) -> tuple[Tensor, Activations]:
    """The next sublayer's mixing, and its input."""
    count, n, hidden = streams.shape
    _, splits, lanes = partials.shape
    gates = len(hyper.fn)
    mixing = partials.new_empty(count, gates - n)
    out = streams.new_empty(count, hidden)
    quantised = empty_quantised(out, count, hidden) if quantises else None
    target.launch(
        merge_streams_kernel,
        (count,),
        streams,
        partials,
        hyper.scale,
        hyper.base,
        weight,
        mixing if gates > n else None,
        out,
        quantised.values if quantised is not None else None,
        quantised.scales if quantised is not None else None,
        hyper.eps,
        eps,
        streams.stride()[:2],
        quantised.scales.stride(1) if quantised is not None else None,
        N=n,
        PADDED_N=padded(n),
        GATES=gates,
        LANES=lanes,
        SPLITS=splits,
        PADDED_SPLITS=padded(splits),
        ITERATIONS=hyper.iterations,
        WIDTH=hidden,
        PADDED=padded(hidden),
        num_warps=row_tiling(count, hidden)[1]["num_warps"],
    )
    return mixing, out if quantised is None else replace(quantised, original=out)
