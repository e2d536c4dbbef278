"""Sampling without a sort.

Top-k and top-p each keep a prefix of the ranking, so together they reduce to one cutoff: the sort
key of the last survivor. One program per row finds it, then the whole GPU draws among survivors.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from baton_kernels.gpu.numerics import INFINITY, Block, Pointer, Scalar
from baton_kernels.gpu.ranking import (
    LAST_INDEX,
    index_of,
    kth_highest,
    ordinal,
    row_options,
    sort_key,
)
from baton_kernels.gpu.target import Target, cdiv, padded
from baton_kernels.operands import SamplingRows

_DRAW_CHUNK = 2048


@triton.jit
def _chunk(
    logits: Pointer, first: Scalar, vocab: Scalar, CHUNK: tl.constexpr
) -> tuple[Block, Block]:
    tokens = first + tl.arange(0, CHUNK)
    return tl.load(logits + tokens, tokens < vocab, -INFINITY), tokens


@triton.jit
def _cutoff(
    logits: Pointer, vocab: Scalar, threshold: Scalar, ties: Scalar, CHUNK: tl.constexpr
) -> Scalar:
    """The sort key of the `ties`-th token whose ordinal is `threshold`, or of the last such."""
    last = 0
    for first in range(0, vocab, CHUNK):
        values, tokens = _chunk(logits, first, vocab, CHUNK)
        level = (ordinal(values) == threshold).to(tl.int32)
        kept = (level == 1) & (tl.cumsum(level) <= ties)
        last = tl.maximum(last, tl.max(tl.where(kept, tokens, 0)))
        ties -= tl.sum(level)
    return threshold.to(tl.int64) << 31 | (last ^ LAST_INDEX)


@triton.jit
def _nucleus(
    logits: Pointer,
    vocab: Scalar,
    max_logit: Scalar,
    temperature: Scalar,
    top_p: Scalar,
    cutoff: Scalar,
    CHUNK: tl.constexpr,
) -> tuple[Scalar, Scalar]:
    """As `kth_highest`, for the token at which the survivors' probability reaches `top_p`.

    Each pass weighs the tokens at or above 4 evenly spaced ordinals, and so fixes two more bits.
    """
    threshold = tl.zeros((), tl.uint32)
    wanted = 0.0  # the mass to keep
    beyond = 0.0  # the mass above the threshold
    for step in range(16):
        probes = threshold | tl.arange(0, 4).to(tl.uint32) << tl.cast(30 - 2 * step, tl.uint32)
        sums = tl.zeros((4, CHUNK), tl.float32)
        for first in range(0, vocab, CHUNK):
            values, tokens = _chunk(logits, first, vocab, CHUNK)
            mass = tl.where(
                sort_key(values, tokens) >= cutoff, tl.exp((values - max_logit) / temperature), 0.0
            )
            sums += tl.where(ordinal(values)[None, :] >= probes[:, None], mass[None, :], 0.0)
        masses = tl.sum(sums, 1)
        if step == 0:  # the best token weighs 1, and always survives
            wanted = tl.maximum(top_p * tl.max(masses), 1.0)
        enough = masses >= wanted
        threshold = tl.max(tl.where(enough, probes, threshold))
        beyond = tl.maximum(beyond, tl.max(tl.where(enough, 0.0, masses)))
    bits = tl.where(threshold >> 31 == 1, threshold & 0x7FFFFFFF, -threshold)
    each = tl.exp((bits.to(tl.float32, bitcast=True) - max_logit) / temperature)
    return threshold, tl.minimum(tl.ceil((wanted - beyond) / each), vocab).to(tl.int32)


@triton.jit
def _highest(logits: Pointer, vocab: Scalar, CHUNK: tl.constexpr) -> Scalar:
    highest = tl.full((CHUNK,), -INFINITY, tl.float32)
    for first in range(0, vocab, CHUNK):
        values, _ = _chunk(logits, first, vocab, CHUNK)
        highest = tl.maximum(highest, values)
    return tl.max(highest)


# The rules may be rows of one tensor, whose addresses then depend on the size of the batch.
@triton.jit(do_not_specialize_on_alignment=["temperatures", "top_ks", "top_ps"])
def cutoff_kernel(
    logits: Pointer,
    temperatures: Pointer,
    top_ks: Pointer,
    top_ps: Pointer,
    max_logits: Pointer,
    cutoffs: Pointer,
    row_stride: Scalar,
    vocab: Scalar,
    CHUNK: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    logits += row * row_stride
    temperature = tl.load(temperatures + row)
    max_logit = 0.0  # a greedy row needs none
    if temperature > 0:
        max_logit = _highest(logits, vocab, CHUNK)
    tl.store(max_logits + row, max_logit)
    top_k = tl.load(top_ks + row)
    top_p = tl.load(top_ps + row)
    cutoff = tl.zeros((), tl.int64)
    if (temperature > 0) & (top_k > 0) & (top_k < vocab):
        threshold, ties = kth_highest(logits, vocab, top_k, CHUNK)
        cutoff = _cutoff(logits, vocab, threshold, ties, CHUNK)
    if (temperature > 0) & (top_p < 1):
        threshold, ties = _nucleus(logits, vocab, max_logit, temperature, top_p, cutoff, CHUNK)
        cutoff = tl.maximum(cutoff, _cutoff(logits, vocab, threshold, ties, CHUNK))
    tl.store(cutoffs + row, cutoff)


@triton.jit
def _scramble(word: Block) -> Block:
    word = (word ^ word >> 16) * 0x85EBCA6B
    word = (word ^ word >> 13) * 0xC2B2AE35
    return word ^ word >> 16


@triton.jit
def gumbel(key: Scalar, tokens: Block) -> Block:
    """`noise.gumbel`. In float64, 1 − u is exact, so no `log1p` is needed."""
    low = key.to(tl.uint32)
    high = (key >> 32).to(tl.uint32)
    bits = _scramble(_scramble(tokens.to(tl.uint32) ^ low) ^ high)
    return -tl.log(-tl.log(1 - (bits.to(tl.float64) + 0.5) * 2.0**-32)).to(tl.float32)


@triton.jit(do_not_specialize_on_alignment=["temperatures", "min_ps"])
def draw_kernel(
    logits: Pointer,
    temperatures: Pointer,
    min_ps: Pointer,
    noise_keys: Pointer,
    max_logits: Pointer,
    cutoffs: Pointer,
    winners: Pointer,  # [rows, chunks]: the sort key of each chunk's best draw
    row_stride: Scalar,
    vocab: Scalar,
    CHUNK: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    chunk = tl.program_id(1)
    values, tokens = _chunk(logits + row * row_stride, chunk * CHUNK, vocab, CHUNK)
    temperature = tl.load(temperatures + row)
    if temperature > 0:
        scaled = tl.div_rn(values - tl.load(max_logits + row), temperature)
        kept = sort_key(values, tokens) >= tl.load(cutoffs + row)
        kept &= tl.exp(scaled) >= tl.load(min_ps + row)
        values = tl.where(kept, scaled + gumbel(tl.load(noise_keys + row), tokens), -INFINITY)
    best = tl.max(tl.where(tokens < vocab, sort_key(values, tokens), 0))
    tl.store(winners + row * tl.num_programs(1) + chunk, best)


@triton.jit
def winner_kernel(
    winners: Pointer, out: Pointer, CHUNKS: tl.constexpr, PADDED: tl.constexpr
) -> None:
    row = tl.program_id(0).to(tl.int64)
    chunks = tl.arange(0, PADDED)
    best = tl.max(tl.load(winners + row * CHUNKS + chunks, chunks < CHUNKS, 0))
    tl.store(out + row, index_of(best))


def sample(target: Target, logits: Tensor, rows: SamplingRows) -> Tensor:
    count, vocab = logits.shape
    temperature = rows.temperature.contiguous()
    top_k = rows.top_k.contiguous()
    top_p = rows.top_p.contiguous()
    min_p = rows.min_p.contiguous()
    noise_keys = rows.noise_keys.contiguous()
    max_logits = logits.new_empty(count)
    cutoffs = logits.new_empty(count, dtype=torch.int64)
    target.launch(
        cutoff_kernel,
        (count,),
        logits,
        temperature,
        top_k,
        top_p,
        max_logits,
        cutoffs,
        logits.stride(0),
        vocab,
        **row_options(vocab),
    )
    winners = cutoffs.new_empty(count, cdiv(vocab, _DRAW_CHUNK))
    target.launch(
        draw_kernel,
        tuple(winners.shape),
        logits,
        temperature,
        min_p,
        noise_keys,
        max_logits,
        cutoffs,
        winners,
        logits.stride(0),
        vocab,
        CHUNK=_DRAW_CHUNK,
        num_warps=8,
    )
    out = logits.new_empty(count, dtype=torch.int32)
    chunks = winners.shape[1]
    target.launch(winner_kernel, (count,), winners, out, CHUNKS=chunks, PADDED=padded(chunks))
    return out
