"""One launch normalises, rotates, quantises and stores all the KV of a layer."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import triton
import triton.language as tl
from torch import Tensor

from baton_kernels.gpu.numerics import (
    FP8_BLOCK,
    Block,
    Pointer,
    Scalar,
    load_rows,
    scale_for_fp8,
    store_rows,
)
from baton_kernels.gpu.target import Target, padded
from baton_kernels.gpu.vectors import normalised, program_rows, rotated, row_tiling
from baton_kernels.operands import CacheWrite


class _Write(NamedTuple):
    """A `CacheWrite` as one argument of a kernel. What it lacks is None."""

    x: Any
    token_stride: Any
    head_stride: Any
    cache: Any
    scales: Any
    weight: Any
    bias: Any
    eps: Any
    positions: Any
    table: Any

    @classmethod
    def of(cls, write: CacheWrite) -> Self:
        norm = write.norm
        rotation = write.rotation
        return cls(
            write.x,
            write.x.stride(0),
            write.x.stride(1),
            write.cache.values,
            write.cache.scales,
            weight=norm.weight if norm else None,
            bias=norm.bias if norm else None,
            eps=norm.eps if norm else None,
            positions=rotation.positions.contiguous() if rotation else None,
            table=rotation.table if rotation else None,
        )


@triton.jit
def store_vectors(
    cache: Pointer, scales: Pointer, places: Block, x: Block, present: Block, WIDTH: tl.constexpr
) -> None:
    """In FP8 if the cache has scales."""
    if scales is not None:
        BLOCKS: tl.constexpr = (WIDTH + FP8_BLOCK - 1) // FP8_BLOCK
        x, block_scales = scale_for_fp8(x)
        store_rows(scales + places * BLOCKS, block_scales, present, BLOCKS)
    store_rows(cache + places * WIDTH, x, present, WIDTH)


@triton.jit
def _write(
    write: _Write,
    tokens: Block,
    heads: Block,
    places: Block,
    present: Block,
    WIDTH: tl.constexpr,
    PADDED: tl.constexpr,
    ROTARY: tl.constexpr,
    INTERLEAVED: tl.constexpr,
) -> None:
    starts = write.x + tokens * write.token_stride + heads * write.head_stride
    values = load_rows(starts, present, WIDTH, PADDED).to(tl.float32)
    if write.weight is not None:
        values = normalised(values, write.weight, write.bias, write.eps, WIDTH)
    if write.table is not None:
        positions = tl.load(write.positions + tokens, present, 0)
        values = rotated(values, write.table, positions, ROTARY, INTERLEAVED)
    store_vectors(write.cache, write.scales, places, values, present, WIDTH)


@triton.jit(do_not_specialize=["count"])
def write_cache_kernel(
    writes: tl.tuple,
    slots: Pointer,
    count: Scalar,
    HEADS: tl.constexpr,
    PAGE: tl.constexpr,
    ROWS: tl.constexpr,
    # For each write.
    WIDTH: tl.constexpr,
    PADDED: tl.constexpr,
    ROTARY: tl.constexpr,
    INTERLEAVED: tl.constexpr,
) -> None:
    rows, present = program_rows(count, ROWS)
    tokens = rows // HEADS
    heads = rows % HEADS
    slot = tl.load(slots + tokens, present, 0)
    places = ((slot // PAGE).to(tl.int64) * HEADS + heads) * PAGE + slot % PAGE
    for i in tl.static_range(len(WIDTH)):  # Triton 3.6 fails on `len` of a tuple that holds None
        _write(
            writes[i],
            tokens,
            heads,
            places,
            present,
            WIDTH[i],
            PADDED[i],
            ROTARY[i],
            INTERLEAVED[i],
        )


def write_caches(target: Target, slots: Tensor, writes: Sequence[CacheWrite]) -> None:
    tokens, heads, _ = writes[0].x.shape
    widths = tuple(write.x.shape[2] for write in writes)
    rotations = [write.rotation for write in writes]
    grid, tiling = row_tiling(tokens * heads, max(widths))
    target.launch(
        write_cache_kernel,
        grid,
        tuple(map(_Write.of, writes)),
        slots.contiguous(),
        tokens * heads,
        HEADS=heads,
        PAGE=writes[0].cache.page_size,
        ROWS=tiling["ROWS"],
        WIDTH=widths,
        PADDED=tuple(map(padded, widths)),
        ROTARY=tuple(each.table.shape[1] if each else 0 for each in rotations),
        INTERLEAVED=tuple(bool(each and each.interleaved) for each in rotations),
        num_warps=tiling["num_warps"],
    )
