"""Ops on one vector at a time: norms, RoPE, FP8 quantisation, and the cache write that fuses them.

Each reads its input once and writes its output once. A program takes as many rows as fill a tile.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from baton_kernels import fp8
from baton_kernels.gpu.numerics import (
    FP8_BLOCK,
    Block,
    Pointer,
    Scalar,
    load_rows,
    scale_for_fp8,
    store_rows,
)
from baton_kernels.gpu.target import Target, cdiv, padded
from baton_kernels.operands import Norm, Paged, Rotation

_TILE_VALUES = 2048


@triton.jit
def _normalised(
    x: Block, weight: Pointer, bias: Pointer, eps: Scalar, WIDTH: tl.constexpr
) -> Block:
    columns = tl.arange(0, x.shape[1])[None, :]
    real = columns < WIDTH
    if bias is not None:
        x = tl.where(real, x - tl.sum(x, 1)[:, None] / WIDTH, 0.0)
    x *= tl.rsqrt(tl.sum(x * x, 1) / WIDTH + eps)[:, None] * tl.load(weight + columns, real, 0.0)
    if bias is not None:
        x += tl.load(bias + columns, real, 0.0)
    return x


@triton.jit
def _rotated(
    x: Block, table: Pointer, positions: Block, ROTARY: tl.constexpr, INTERLEAVED: tl.constexpr
) -> Block:
    HALF: tl.constexpr = ROTARY // 2
    columns = tl.arange(0, x.shape[1])[None, :]
    turns = columns < ROTARY
    if INTERLEAVED:
        pair = columns // 2
        leads = columns % 2 == 0
        partner = columns ^ 1
    else:
        pair = columns % HALF
        leads = columns < HALF
        partner = (columns + HALF) % ROTARY
    angles = table + positions[:, None] * ROTARY + pair
    cos = tl.load(angles, turns, 1.0)
    sin = tl.load(angles + HALF, turns, 0.0)
    return x * cos + tl.gather(x, tl.broadcast_to(partner, x.shape), 1) * tl.where(leads, -sin, sin)


@triton.jit
def _program_rows(count: Scalar, ROWS: tl.constexpr) -> tuple[Block, Block]:
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    return rows, rows < count


@triton.jit(do_not_specialize=["count"])
def norm_kernel(
    x: Pointer,
    out: Pointer,
    weight: Pointer,
    eps: Scalar,
    count: Scalar,
    row_stride: Scalar,
    WIDTH: tl.constexpr,
    PADDED: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    rows, present = _program_rows(count, ROWS)
    values = load_rows(x + rows * row_stride, present, WIDTH, PADDED).to(tl.float32)
    store_rows(out + rows * WIDTH, _normalised(values, weight, None, eps, WIDTH), present, WIDTH)


@triton.jit(do_not_specialize=["count"])
def rope_kernel(
    x: Pointer,
    positions: Pointer,
    table: Pointer,
    count: Scalar,
    token_stride: Scalar,
    head_stride: Scalar,
    HEADS: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    WIDTH: tl.constexpr,
    PADDED: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    rows, present = _program_rows(count, ROWS)
    tokens = rows // HEADS
    starts = x + tokens * token_stride + rows % HEADS * head_stride
    values = load_rows(starts, present, WIDTH, PADDED).to(tl.float32)
    values = _rotated(values, table, tl.load(positions + tokens, present, 0), WIDTH, INTERLEAVED)
    store_rows(starts, values, present, WIDTH)


@triton.jit(do_not_specialize=["count"])
def write_cache_kernel(
    x: Pointer,
    cache: Pointer,
    cache_scales: Pointer,
    slots: Pointer,
    weight: Pointer,
    bias: Pointer,
    eps: Scalar,
    positions: Pointer,
    table: Pointer,
    count: Scalar,
    token_stride: Scalar,
    head_stride: Scalar,
    HEADS: tl.constexpr,
    PAGE: tl.constexpr,
    ROTARY: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    WIDTH: tl.constexpr,
    PADDED: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    rows, present = _program_rows(count, ROWS)
    tokens = rows // HEADS
    heads = rows % HEADS
    values = load_rows(x + tokens * token_stride + heads * head_stride, present, WIDTH, PADDED)
    values = values.to(tl.float32)
    if weight is not None:
        values = _normalised(values, weight, bias, eps, WIDTH)
    if table is not None:
        position = tl.load(positions + tokens, present, 0)
        values = _rotated(values, table, position, ROTARY, INTERLEAVED)

    slot = tl.load(slots + tokens, present, 0)
    places = ((slot // PAGE).to(tl.int64) * HEADS + heads) * PAGE + slot % PAGE
    if cache_scales is not None:
        BLOCKS: tl.constexpr = (WIDTH + FP8_BLOCK - 1) // FP8_BLOCK
        values, scales = scale_for_fp8(values)
        store_rows(cache_scales + places * BLOCKS, scales, present, BLOCKS)
    store_rows(cache + places * WIDTH, values, present, WIDTH)


@triton.jit(do_not_specialize=["count"])
def quantise_kernel(
    x: Pointer,
    out: Pointer,
    out_scales: Pointer,
    count: Scalar,
    row_stride: Scalar,
    scale_stride: Scalar,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    rows, present = _program_rows(count, ROWS)
    block = tl.program_id(1)
    first = block * FP8_BLOCK
    values = load_rows(x + rows * row_stride + first, present, WIDTH - first, FP8_BLOCK)
    values, scales = scale_for_fp8(values.to(tl.float32))
    store_rows(out + rows * WIDTH + first, values, present, WIDTH - first)
    store_rows(out_scales + block * scale_stride + rows, scales, present, 1)


def rms_norm(target: Target, x: Tensor, weight: Tensor, eps: float) -> Tensor:
    out = x.new_empty(x.shape)
    grid, tiling = _tiling(*x.shape)
    target.launch(norm_kernel, grid, x, out, weight, eps, len(x), x.stride(0), **tiling)
    return out


def rotate_(target: Target, x: Tensor, rotation: Rotation) -> None:
    tokens, heads, _ = x.shape
    grid, tiling = _tiling(tokens * heads, rotation.table.shape[1])
    target.launch(
        rope_kernel,
        grid,
        x,
        rotation.positions.contiguous(),
        rotation.table,
        tokens * heads,
        x.stride(0),
        x.stride(1),
        HEADS=heads,
        INTERLEAVED=rotation.interleaved,
        **tiling,
    )


def write_cache(
    target: Target,
    cache: Paged,
    slots: Tensor,
    x: Tensor,
    norm: Norm | None,
    rotation: Rotation | None,
) -> None:
    tokens, heads, width = x.shape
    grid, tiling = _tiling(tokens * heads, width)
    target.launch(
        write_cache_kernel,
        grid,
        x,
        cache.values,
        cache.scales,
        slots.contiguous(),
        norm.weight if norm else None,
        norm.bias if norm else None,
        norm.eps if norm else None,
        rotation.positions.contiguous() if rotation else None,
        rotation.table if rotation else None,
        tokens * heads,
        x.stride(0),
        x.stride(1),
        HEADS=heads,
        PAGE=cache.page_size,
        ROTARY=rotation and rotation.table.shape[1],
        INTERLEAVED=rotation and rotation.interleaved,
        **tiling,
    )


def quantise(target: Target, x: Tensor) -> tuple[Tensor, Tensor]:
    """`fp8.quantise` of x [rows, width]. The scales of one block are adjacent in memory."""
    count, width = x.shape
    rows = _TILE_VALUES // fp8.BLOCK
    blocks = fp8.blocks(width)
    values = x.new_empty(x.shape, dtype=fp8.DTYPE)
    scales = x.new_empty(blocks, cdiv(count, rows) * rows, dtype=torch.float32)
    target.launch(
        quantise_kernel,
        (cdiv(count, rows), blocks),
        x,
        values,
        scales,
        count,
        x.stride(0),
        scales.stride(0),
        WIDTH=width,
        ROWS=rows,
    )
    return values, scales.T[:count]


def _tiling(count: int, width: int) -> tuple[tuple[int], dict[str, Any]]:
    columns = padded(width)
    rows = cdiv(_TILE_VALUES, columns)
    warps = min(rows * columns // 512, 16)  # 16 values a thread: two 16-byte loads of bf16
    constants = {"WIDTH": width, "PADDED": columns, "ROWS": rows, "num_warps": warps}
    return (cdiv(count, rows),), constants
