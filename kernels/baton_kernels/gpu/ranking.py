"""Top-k without sorting. Floats are compared as integers, and ties go to the lowest index."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from baton_kernels.gpu.numerics import Block, Pointer, Scalar
from baton_kernels.gpu.target import Target
from baton_kernels.operands import TokenMap

LAST_INDEX = tl.constexpr(2**31 - 1)
_CHUNK = 4096
_SHORT_ROW = 512


@triton.jit
def ordinal(x: Block) -> Block:
    """A uint32 that orders as the float32 does, with −0 equal to 0."""
    bits = x.to(tl.uint32, bitcast=True)
    return tl.where(bits >> 31 == 0, bits | 0x80000000, -bits)


@triton.jit
def sort_key(x: Block, indices: Block) -> Block:
    """A non-negative int64 that is higher for a higher x, and then for a lower index."""
    return ordinal(x).to(tl.int64) << 31 | (indices ^ LAST_INDEX)


@triton.jit
def index_of(sort_keys: Block) -> Block:
    return (~sort_keys & LAST_INDEX).to(tl.int32)


@triton.jit
def kth_highest(
    row: Pointer, length: Scalar, k: Scalar, CHUNK: tl.constexpr
) -> tuple[Scalar, Scalar]:
    """The ordinal of a row's k-th highest value, and how many of the top k have that value.

    A radix select: each of four passes counts one byte of the values that are still candidates.
    """
    digits = tl.arange(0, 256)
    prefix = tl.zeros((), tl.uint32)
    for byte in range(4):
        counts = tl.zeros((256,), tl.int32)
        for first in range(0, length, CHUNK):
            indices = first + tl.arange(0, CHUNK)
            leading = ordinal(tl.load(row + indices, indices < length))
            leading >>= tl.cast(24 - 8 * byte, tl.uint32)
            candidates = (indices < length) & (leading >> 8 == prefix)
            counts += tl.histogram((leading & 255).to(tl.int32), 256, candidates)
        digit = tl.max(tl.where(tl.cumsum(counts, reverse=True) >= k, digits, 0))
        k -= tl.sum(tl.where(digits > digit, counts, 0))
        prefix = prefix << 8 | digit.to(tl.uint32)
    return prefix, k


@triton.jit(do_not_specialize=["positions", "width", "count"])
def top_k_kernel(
    scores: Pointer,
    positions: Pointer,
    out: Pointer,
    row_stride: Scalar,
    width: Scalar,
    count: Scalar,
    RATIO: tl.constexpr,
    CHUNK: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    lanes = tl.arange(0, CHUNK)
    scores += row * row_stride
    out += row * count
    length = width if positions is None else (tl.load(positions + row) + 1) // RATIO
    if length <= count:
        for first in range(0, count, CHUNK):
            indices = first + lanes
            tl.store(out + indices, tl.where(indices < length, indices, -1), indices < count)
        return

    threshold, ties = kth_highest(scores, length, count, CHUNK)
    above = 0  # how many values so far were over the threshold
    level = 0  # and how many at it
    for first in range(0, length, CHUNK):
        indices = first + lanes
        values = ordinal(tl.load(scores + indices, indices < length))
        is_above = (indices < length) & (values > threshold)
        is_level = (indices < length) & (values == threshold)
        flags = is_above.to(tl.int32) << 16 | is_level.to(tl.int32)  # two counts in one scan
        seen = tl.cumsum(flags)
        totals = tl.sum(flags)
        tie = level + (seen & 0xFFFF)
        places = above + (seen >> 16) + tl.minimum(tie, ties) - 1
        tl.store(out + places, indices, is_above | is_level & (tie <= ties))
        above += totals >> 16
        level += totals & 0xFFFF


def top_k(target: Target, scores: Tensor, out: Tensor, tokens: TokenMap | None = None) -> None:
    """Fill int32 `out` [rows, k] with the columns of the best scores: ascending, then −1.

    A row ends with what its token sees. If it has no more than k scores, none is read.
    """
    assert scores.dtype == torch.float32
    target.launch(
        top_k_kernel,
        (len(scores),),
        scores,
        tokens.positions if tokens else None,
        out,
        scores.stride(0),
        scores.shape[1],
        out.shape[1],
        RATIO=tokens.tokens_per_entry if tokens else None,
        **row_options(scores.shape[1]),
    )


def row_options(width: int) -> dict[str, int]:
    """For a program that sweeps a whole row: two sizes, so that growing rows seldom recompile."""
    if width <= _SHORT_ROW:
        return {"CHUNK": _SHORT_ROW}
    # Left to choose, the assembler would rather spill than have one program to a multiprocessor.
    return {"CHUNK": _CHUNK, "num_warps": 16, "maxnreg": 128}
