"""Matrix products that cuBLAS lacks: block-scaled FP8, and gate and up with SwiGLU fused.

The tensor cores multiply 128 columns of FP8 at a time. Each such partial product is scaled into a
float32 total, which also keeps Hopper's short FP8 accumulator from drifting over a long row.
"""

from math import gcd
from typing import Any, NamedTuple, Self

import torch
import triton
import triton.language as tl
from torch import Tensor

from baton_kernels import fp8
from baton_kernels.gpu.numerics import Block, Pointer, Scalar, dot, narrow, store
from baton_kernels.gpu.target import Target, cdiv, padded
from baton_kernels.gpu.tiles import Tile

_BAND = tl.constexpr(8)  # row tiles that sweep the weights together, and so share them in L2
_SUM_VALUES = 1024


class Operand(NamedTuple):
    """A stack of matrices [groups, rows, depth], as one argument of a kernel."""

    data: Any
    scales: Any  # [groups, rows, ⌈depth/128⌉], or None
    strides: Any  # of a group and of a row
    scale_strides: Any

    @classmethod
    def of(cls, data: Tensor, scales: Tensor | None = None, *, splits: int = 1) -> Self:
        """A lone matrix becomes a stack of its `splits` ranges of columns."""
        if data.ndim == 2:
            data = data.unflatten(1, (splits, -1)).transpose(0, 1)
            scales = None if scales is None else scales.unflatten(1, (splits, -1)).transpose(0, 1)
        return cls(data, scales, data.stride()[:2], None if scales is None else scales.stride())

    @property
    def quantised(self) -> bool:
        return self.scales is not None


@triton.jit
def _load(
    matrix: Operand,
    group: Scalar,
    rows: Block,
    step: Scalar,
    DEPTH: tl.constexpr,
    STEP: tl.constexpr,
) -> Block:
    inner = step * STEP + tl.arange(0, STEP)[None, :]
    starts = matrix.data + group * matrix.strides[0] + rows.to(tl.int64) * matrix.strides[1]
    if DEPTH % STEP == 0:
        values = tl.load(starts[:, None] + inner)
    else:
        values = tl.load(starts[:, None] + inner, inner < DEPTH, 0.0)
    return values


@triton.jit
def _load_scales(matrix: Operand, group: Scalar, rows: Block, step: Scalar) -> Block:
    strides = matrix.scale_strides
    return tl.load(matrix.scales + group * strides[0] + rows * strides[1] + step * strides[2])


@triton.jit
def _accumulate(
    total: Block,
    a: Block,
    a_scales: Block,
    weight: Operand,
    group: Scalar,
    columns: Block,
    step: Scalar,
    DEPTH: tl.constexpr,
    STEP: tl.constexpr,
) -> Block:
    b = _load(weight, group, columns, step, DEPTH, STEP)
    if weight.scales is None:
        total = dot(a, tl.trans(b), total)
    else:
        if a.dtype != b.dtype:  # unquantised activations: FP8 widens exactly
            b = narrow(b.to(tl.float32), a.dtype)
        partial = dot(a, tl.trans(b), tl.zeros_like(total))
        total += partial * a_scales * _load_scales(weight, group, columns, step)[None, :]
    return total


@triton.jit
def tile_product(
    x: Operand,
    x_group: Scalar,
    rows: Block,
    weight: Operand,
    up: Operand,
    group: Scalar,
    columns: Block,
    DEPTH: tl.constexpr,
    STEP: tl.constexpr,
    STAGES: tl.constexpr,
    GATED: tl.constexpr,  # Triton 3.6 cannot compare a tuple that holds None with None
) -> Block:
    """x·weightᵀ, or silu(x·weightᵀ) ⊙ x·upᵀ: float32 [rows, columns]. Every index must exist."""
    total = tl.zeros((rows.shape[0], columns.shape[0]), tl.float32)
    up_total = tl.zeros_like(total)
    for step in tl.range((DEPTH + STEP - 1) // STEP, num_stages=STAGES):
        a = _load(x, x_group, rows, step, DEPTH, STEP)
        a_scales = 1.0 if x.scales is None else _load_scales(x, x_group, rows, step)[:, None]
        total = _accumulate(total, a, a_scales, weight, group, columns, step, DEPTH, STEP)
        if GATED:
            up_total = _accumulate(up_total, a, a_scales, up, group, columns, step, DEPTH, STEP)
    if GATED:
        total *= tl.sigmoid(total) * up_total
    return total


@triton.jit
def program_tile(column_tiles: tl.constexpr) -> tuple[Scalar, Scalar]:
    """This program's row tile and column tile."""
    program = tl.program_id(0)
    row_tiles = tl.num_programs(0) // column_tiles
    first = program // (_BAND * column_tiles) * _BAND
    height = tl.minimum(row_tiles - first, _BAND)
    within = program % (_BAND * column_tiles)
    return first + within % height, within // height


@triton.jit(do_not_specialize=["tokens"])
def product_kernel(
    x: Operand,
    weight: Operand,
    up: Operand,
    out: Pointer,  # [tokens, groups, OUTPUTS]
    tokens: Scalar,
    OUTPUTS: tl.constexpr,
    DEPTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    STEP: tl.constexpr,
    STAGES: tl.constexpr,
    GATED: tl.constexpr,
) -> None:
    row_tile, column_tile = program_tile((OUTPUTS + COLUMNS - 1) // COLUMNS)
    group = tl.program_id(1).to(tl.int64)
    groups = tl.num_programs(1)
    rows = row_tile * ROWS + tl.arange(0, ROWS)
    columns = column_tile * COLUMNS + tl.arange(0, COLUMNS)
    # Edge tiles wrap round and compute some values twice, which keeps masks out of the loop.
    total = tile_product(
        x, group, rows % tokens, weight, up, group, columns % OUTPUTS, DEPTH, STEP, STAGES, GATED
    )
    starts = out + (rows.to(tl.int64) * groups + group) * OUTPUTS
    present = (rows < tokens)[:, None] & (columns < OUTPUTS)[None, :]
    store(starts[:, None] + columns[None, :], total, present)


@triton.jit(do_not_specialize=["tokens"])
def sum_terms_kernel(
    terms: Pointer,  # [tokens, COUNT, WIDTH]
    chosen: Pointer,
    weights: Pointer,
    out: Pointer,
    tokens: Scalar,
    COUNT: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    present = (rows < tokens) & (columns < WIDTH)
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    for slot in tl.static_range(COUNT):
        term = rows * COUNT + slot
        used = True if chosen is None else tl.load(chosen + term, rows < tokens, -1) >= 0
        values = tl.load(terms + term * WIDTH + columns, present & used, 0.0).to(tl.float32)
        total += values if weights is None else values * tl.load(weights + term, used, 0.0)
    store(out + rows * WIDTH + columns, total, present)


def product_tile(
    target: Target, rows: int, dtype: torch.dtype, *, quantised: bool, gated: bool
) -> Tile:
    """Few rows are bound by reading the weights, so they get many narrow tiles."""
    if rows <= 16 and not quantised:
        return target.tile("product, few rows, unquantised", dtype)
    if rows <= 16:
        return target.tile("product, few rows", dtype)
    if rows <= 128:
        return target.tile("product, some rows", dtype)
    return target.tile("gated product" if gated else "product", dtype)


def product_constants(weight: Operand, up: Operand | None, tile: Tile) -> dict[str, int]:
    _, outputs, depth = weight.data.shape
    step = 64 if weight.scales is None else fp8.BLOCK  # 128 bytes, the widest swizzle
    shape = {"ROWS": tile.rows, "COLUMNS": tile.columns, "STEP": step}
    return {"OUTPUTS": outputs, "DEPTH": depth, "GATED": up is not None, **shape, **tile.options}


def depth_splits(target: Target, tokens: int, outputs: int, depth: int, dtype: torch.dtype) -> int:
    """How to cut the depth of a product that has too few tiles to occupy the GPU."""
    if depth % fp8.BLOCK:
        return 1
    tile = product_tile(target, tokens, dtype, quantised=True, gated=False)
    programs = cdiv(tokens, tile.rows) * cdiv(outputs, tile.columns)
    return gcd(target.splits(programs, most=depth // (4 * fp8.BLOCK)), depth // fp8.BLOCK)


def product(
    target: Target, x: Operand, weight: Operand, up: Operand | None, dtype: torch.dtype
) -> Tensor:
    """Each group of x by its own weight, or its own gate and up: [tokens, groups, outputs]."""
    groups, tokens, _ = x.data.shape
    outputs = weight.data.shape[1]
    tile = product_tile(
        target, tokens, x.data.dtype, quantised=weight.quantised, gated=up is not None
    )
    out: Tensor = x.data.new_empty(tokens, groups, outputs, dtype=dtype)
    grid = cdiv(tokens, tile.rows) * cdiv(outputs, tile.columns), groups
    target.launch(
        product_kernel, grid, x, weight, up, out, tokens, **product_constants(weight, up, tile)
    )
    return out


def sum_terms(
    target: Target,
    terms: Tensor,
    dtype: torch.dtype,
    chosen: Tensor | None = None,
    weights: Tensor | None = None,
) -> Tensor:
    """Σⱼ weightsⱼ·termsⱼ over the middle axis, in order. Terms with `chosen` −1 are not read."""
    tokens, count, width = terms.shape
    out = terms.new_empty(tokens, width, dtype=dtype)
    columns = min(padded(width), _SUM_VALUES)
    rows = _SUM_VALUES // columns
    target.launch(
        sum_terms_kernel,
        (cdiv(tokens, rows), cdiv(width, columns)),
        terms,
        chosen,
        weights,
        out,
        tokens,
        COUNT=count,
        WIDTH=width,
        ROWS=rows,
        COLUMNS=columns,
    )
    return out
