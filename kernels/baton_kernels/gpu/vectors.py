"""Ops on one vector at a time: the residual sum, norms, RoPE and FP8 quantisation.

Each reads its input once and writes its output once. A program takes as many rows as fill a tile.
"""

from dataclasses import replace
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from baton_kernels import fp8
from baton_kernels.activations import Activations, Quantised
from baton_kernels.gpu.numerics import (
    FP8_BLOCK,
    Block,
    Pointer,
    Scalar,
    load_rows,
    rounded,
    scale_for_fp8,
    store_rows,
)
from baton_kernels.gpu.target import Target, cdiv, padded
from baton_kernels.operands import Rotation

_TILE_VALUES = 2048
_SCALE_ALIGNMENT = 16  # Triton would compile a second variant for other strides


@triton.jit
def normalised(x: Block, weight: Pointer, bias: Pointer, eps: Scalar, WIDTH: tl.constexpr) -> Block:
    columns = tl.arange(0, x.shape[1])[None, :]
    real = columns < WIDTH
    if bias is not None:
        x = tl.where(real, x - tl.sum(x, 1)[:, None] / WIDTH, 0.0)
    factors = tl.rsqrt(tl.sum(x * x, 1) / WIDTH + eps)[:, None]
    if weight is not None:
        factors *= tl.load(weight + columns, real, 0.0)
    x *= factors
    if bias is not None:
        x += tl.load(bias + columns, real, 0.0)
    return x


@triton.jit
def rotated(
    x: Block,
    table: Pointer,
    positions: Block,
    ROTARY: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    FIRST: tl.constexpr = 0,
    BACKWARDS: tl.constexpr = False,
) -> Block:
    """Only the ROTARY columns from FIRST on turn."""
    HALF: tl.constexpr = ROTARY // 2
    columns = tl.arange(0, x.shape[1])[None, :] - FIRST
    turns = (columns >= 0) & (columns < ROTARY)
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
    partners = tl.gather(x, tl.broadcast_to(FIRST + tl.where(turns, partner, columns), x.shape), 1)
    return x * cos + partners * tl.where(leads != BACKWARDS, -sin, sin)


@triton.jit
def program_rows(count: Scalar, ROWS: tl.constexpr) -> tuple[Block, Block]:
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    return rows, rows < count


@triton.jit
def store_norm(
    values: Block,
    weight: Pointer,
    eps: Scalar,
    out: Pointer,
    quantised: Pointer,
    scales: Pointer,
    scale_stride: Scalar,
    rows: Block,
    present: Block,
    WIDTH: tl.constexpr,
) -> None:
    """The RMS norm of the rows, and its FP8 form too unless `quantised` is None."""
    values = rounded(normalised(values, weight, None, eps, WIDTH), out.dtype.element_ty)
    store_rows(out + rows * WIDTH, values, present, WIDTH)
    if quantised is not None:
        values, block_scales = scale_for_fp8(values)
        store_rows(quantised + rows * WIDTH, values, present, WIDTH)
        blocks = tl.arange(0, block_scales.shape[1])[None, :]
        real = present[:, None] & (blocks * FP8_BLOCK < WIDTH)
        tl.store(scales + blocks * scale_stride + rows[:, None], block_scales, real)


@triton.jit(do_not_specialize=["count"])
def norm_kernel(
    x: Pointer,
    update: Pointer,
    total: Pointer,
    out: Pointer,
    quantised: Pointer,
    scales: Pointer,
    weight: Pointer,
    factor: Scalar,
    eps: Scalar,
    count: Scalar,
    row_stride: Scalar,
    update_stride: Scalar,
    scale_stride: Scalar,
    WIDTH: tl.constexpr,
    PADDED: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    rows, present = program_rows(count, ROWS)
    values = load_rows(x + rows * row_stride, present, WIDTH, PADDED).to(tl.float32)
    if update is not None:
        addends = load_rows(update + rows * update_stride, present, WIDTH, PADDED).to(tl.float32)
        values = rounded(values + factor * addends, out.dtype.element_ty)
        store_rows(total + rows * WIDTH, values, present, WIDTH)
    store_norm(values, weight, eps, out, quantised, scales, scale_stride, rows, present, WIDTH)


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
    BACKWARDS: tl.constexpr,
    WIDTH: tl.constexpr,
    PADDED: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    rows, present = program_rows(count, ROWS)
    tokens = rows // HEADS
    starts = x + tokens * token_stride + rows % HEADS * head_stride
    values = load_rows(starts, present, WIDTH, PADDED).to(tl.float32)
    own_positions = tl.load(positions + tokens, present, 0)
    values = rotated(values, table, own_positions, WIDTH, INTERLEAVED, BACKWARDS=BACKWARDS)
    store_rows(starts, values, present, WIDTH)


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
    rows, present = program_rows(count, ROWS)
    block = tl.program_id(1)
    first = block * FP8_BLOCK
    values = load_rows(x + rows * row_stride + first, present, WIDTH - first, FP8_BLOCK)
    values, scales = scale_for_fp8(values.to(tl.float32))
    store_rows(out + rows * WIDTH + first, values, present, WIDTH - first)
    store_rows(out_scales + block * scale_stride + rows, scales, present, 1)


def add_norm(
    target: Target,
    x: Tensor,
    update: Tensor | None,
    factor: float,
    weight: Tensor,
    eps: float,
    *,
    quantises: bool,
) -> tuple[Tensor, Activations]:
    """Each result is rounded before the next is made from it, as if by separate launches."""
    total = x if update is None else x.new_empty(x.shape)
    out = x.new_empty(x.shape)
    quantised = empty_quantised(out, *out.shape) if quantises else None
    grid, tiling = row_tiling(*x.shape)
    target.launch(
        norm_kernel,
        grid,
        x,
        update,
        total,
        out,
        quantised.values if quantised is not None else None,
        quantised.scales if quantised is not None else None,
        weight,
        float(factor),
        eps,
        len(x),
        x.stride(0),
        update.stride(0) if update is not None else None,
        quantised.scales.stride(1) if quantised is not None else None,
        **tiling,
    )
    return total, out if quantised is None else replace(quantised, original=out)


def rotate_(target: Target, x: Tensor, rotation: Rotation, *, backwards: bool = False) -> None:
    tokens, heads, _ = x.shape
    grid, tiling = row_tiling(tokens * heads, rotation.table.shape[1])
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
        BACKWARDS=backwards,
        **tiling,
    )


def quantise(target: Target, x: Tensor) -> Quantised:
    """`fp8.quantise` of x [rows, width]."""
    count, width = x.shape
    rows = _TILE_VALUES // fp8.BLOCK
    out = empty_quantised(x, count, width)
    target.launch(
        quantise_kernel,
        (cdiv(count, rows), fp8.blocks(width)),
        x,
        out.values,
        out.scales,
        count,
        x.stride(0),
        out.scales.stride(1),
        WIDTH=width,
        ROWS=rows,
    )
    return out


def empty_quantised(like: Tensor, count: int, width: int) -> Quantised:
    """The scales of one block are adjacent in memory, as one step of a product reads them."""
    aligned = cdiv(count, _SCALE_ALIGNMENT) * _SCALE_ALIGNMENT
    scales = like.new_empty(fp8.blocks(width), aligned, dtype=torch.float32)
    return Quantised(like.new_empty(count, width, dtype=fp8.DTYPE), scales.T[:count])


def row_tiling(count: int, width: int) -> tuple[tuple[int], dict[str, Any]]:
    columns = padded(width)
    rows = cdiv(_TILE_VALUES, columns)
    warps = min(rows * columns // 512, 16)  # 16 values a thread: two 16-byte loads of bf16
    constants = {"WIDTH": width, "PADDED": columns, "ROWS": rows, "num_warps": warps}
    return (cdiv(count, rows),), constants
