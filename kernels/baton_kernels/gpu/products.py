"""Matrix products that cuBLAS lacks: quantised weights, and gate and up with SwiGLU fused.

The tensor cores multiply 128 columns of FP8 at a time. Each such partial product is scaled into a
float32 total, which also keeps Hopper's short FP8 accumulator from drifting over a long row.
`Grouped` weights are unpacked to the type of the activations, and their factors scale the total.
"""

from math import gcd, inf, lcm
from typing import Any, NamedTuple, Self

import torch
import triton
import triton.language as tl
from torch import Tensor

from baton_kernels import fp8
from baton_kernels.activations import Activations
from baton_kernels.gpu.matrices import (
    Operand,
    load_factors,
    load_fp8_scales,
    load_grouped,
    load_values,
)
from baton_kernels.gpu.numerics import (
    FP8_BLOCK,
    Block,
    Scalar,
    dot,
    narrow,
    rounded,
    scale_for_fp8,
    store,
)
from baton_kernels.gpu.target import Target, cdiv
from baton_kernels.gpu.tiles import Tile, Work
from baton_kernels.operands import Matrix

_BAND = tl.constexpr(8)  # row tiles that sweep the weights together, and so share them in L2
_FEW_ROWS = 16
_SOME_ROWS = 128
_QUANTISING_ROWS = 32
_MOST_REGISTERS = 255


class Output(NamedTuple):
    """Where a product goes, as one argument of a kernel."""

    data: Any
    scales: Any  # for FP8, or None
    scale_stride: Any  # of a block

    @classmethod
    def of(cls, out: Activations) -> Self:
        if isinstance(out, Tensor):
            return cls(out, None, None)
        return cls(out.values, out.scales, out.scales.stride(1))


@triton.jit
def _start(weight: Operand, rows: Block, columns: Block) -> Block:
    """Unpacked weights must be the left operand, the only one that `wgmma` takes from registers."""
    if weight.code is None:
        total = tl.zeros((rows.shape[0], columns.shape[0]), tl.float32)
    else:
        total = tl.zeros((columns.shape[0], rows.shape[0]), tl.float32)
    return total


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
    if weight.code is not None:
        b = load_grouped(weight, group, columns, step, a.dtype, DEPTH, STEP)
        total = dot(b, tl.trans(a), total)
    elif weight.scales is None:
        b = load_values(weight, group, columns, step, DEPTH, STEP)
        total = dot(a, tl.trans(b), total)
    else:
        b = load_values(weight, group, columns, step, DEPTH, STEP)
        if a.dtype != b.dtype:  # unquantised activations: FP8 widens exactly
            b = narrow(b.to(tl.float32), a.dtype)
        partial = dot(a, tl.trans(b), tl.zeros_like(total))
        total += partial * a_scales * load_fp8_scales(weight, group, columns, step)[None, :]
    return total


@triton.jit
def _finish(total: Block, weight: Operand, group: Scalar, columns: Block) -> Block:
    """As [rows, columns]."""
    if weight.factors is not None:
        total *= load_factors(weight, group, columns)[:, None]
    if weight.code is not None:
        total = tl.trans(total)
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
    LIMIT: tl.constexpr,  # on both factors of a gated product, or None
) -> Block:
    """x·weightᵀ, or silu(x·weightᵀ) ⊙ x·upᵀ: float32 [rows, columns]. Every index must exist."""
    total = _start(weight, rows, columns)
    if GATED:
        up_total = _start(up, rows, columns)
    for step in tl.range((DEPTH + STEP - 1) // STEP, num_stages=STAGES):
        a = load_values(x, x_group, rows, step, DEPTH, STEP)
        a_scales = 1.0 if x.scales is None else load_fp8_scales(x, x_group, rows, step)[:, None]
        total = _accumulate(total, a, a_scales, weight, group, columns, step, DEPTH, STEP)
        if GATED:
            up_total = _accumulate(up_total, a, a_scales, up, group, columns, step, DEPTH, STEP)
    total = _finish(total, weight, group, columns)
    if GATED:
        up_total = _finish(up_total, up, group, columns)
        if LIMIT is not None:
            total = tl.minimum(total, LIMIT, propagate_nan=tl.PropagateNan.ALL)
            up_total = tl.clamp(up_total, -LIMIT, LIMIT, propagate_nan=tl.PropagateNan.ALL)
        total *= tl.sigmoid(total) * up_total
    return total


@triton.jit
def store_tile(
    out: Output,
    rows: Block,
    present: Block,
    group: Scalar,
    groups: Scalar,
    column_tile: Scalar,
    total: Block,
    OUTPUTS: tl.constexpr,
) -> None:
    """Into [rows, groups, OUTPUTS]. An FP8 output needs tiles that are one block wide."""
    columns = column_tile * total.shape[1] + tl.arange(0, total.shape[1])
    if out.scales is not None:
        total, scales = scale_for_fp8(rounded(total, tl.bfloat16))
        block = group * (OUTPUTS // FP8_BLOCK) + column_tile
        tl.store(out.scales + block * out.scale_stride + rows[:, None], scales, present[:, None])
    starts = out.data + (rows.to(tl.int64) * groups + group) * OUTPUTS
    store(
        starts[:, None] + columns[None, :], total, present[:, None] & (columns < OUTPUTS)[None, :]
    )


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
    out: Output,  # [tokens, groups, OUTPUTS]
    tokens: Scalar,
    OUTPUTS: tl.constexpr,
    DEPTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    STEP: tl.constexpr,
    STAGES: tl.constexpr,
    GATED: tl.constexpr,
    LIMIT: tl.constexpr,
) -> None:
    row_tile, column_tile = program_tile((OUTPUTS + COLUMNS - 1) // COLUMNS)
    group = tl.program_id(1).to(tl.int64)
    groups = tl.num_programs(1)
    rows = row_tile * ROWS + tl.arange(0, ROWS)
    columns = column_tile * COLUMNS + tl.arange(0, COLUMNS)
    # Edge tiles wrap round and compute some values twice, which keeps masks out of the loop.
    columns %= OUTPUTS
    total = tile_product(
        x, group, rows % tokens, weight, up, group, columns, DEPTH, STEP, STAGES, GATED, LIMIT
    )
    store_tile(out, rows, rows < tokens, group, groups, column_tile, total, OUTPUTS)


def product_tile(
    target: Target, rows: int, dtype: torch.dtype, weight: Operand, *, gated: bool
) -> Tile:
    return target.tile(_work(target, rows, weight, gated=gated), dtype)


def _work(target: Target, rows: int, weight: Operand, *, gated: bool) -> Work:
    """Few rows are bound by reading the weights, so they get many narrow tiles."""
    # Another shape may use other instructions, which round otherwise.
    if target.deterministic or _FEW_ROWS < rows <= _SOME_ROWS:
        return "unpacking product, some rows" if weight.is_grouped else "product, some rows"
    if weight.is_grouped:
        if rows <= _FEW_ROWS:
            return "unpacking product, few rows"
        return "unpacking gated product" if gated else "unpacking product"
    if rows <= _FEW_ROWS:
        return "product, few rows" if weight.is_fp8 else "product, few rows, unquantised"
    return "gated product" if gated else "product"


def quantising_tile(target: Target, rows: int, weight: Operand, dtype: torch.dtype) -> Tile | None:
    """One that can store its result in FP8, if there are so few rows that a launch matters."""
    is_whole_blocks = weight.is_fp8 and weight.data.shape[1] % fp8.BLOCK == 0
    if rows > _QUANTISING_ROWS or not is_whole_blocks or target.deterministic:
        return None
    return target.tile("product, few rows", dtype)._replace(columns=fp8.BLOCK, warps=8, stages=4)


def product_constants(
    x: Operand, weight: Operand, up: Operand | None, tile: Tile, limit: float
) -> dict[str, float | None]:
    outputs = weight.data.shape[1]
    depth = x.data.shape[2]
    is_unquantised = weight.scales is None and (up is None or up.scales is None)
    step = 64 if is_unquantised else fp8.BLOCK  # 128 bytes, the widest swizzle
    shape = {"ROWS": tile.rows, "COLUMNS": tile.columns, "STEP": step}
    options = tile.options
    if weight.is_grouped:  # with no stated limit, ptxas spills a few bytes to stay at 128
        options["maxnreg"] = _MOST_REGISTERS
    gating = {"GATED": up is not None, "LIMIT": None if limit == inf else float(limit)}
    return {"OUTPUTS": outputs, "DEPTH": depth, **gating, **shape, **options}


def depth_splits(target: Target, tokens: int, weight: Matrix, dtype: torch.dtype) -> int:
    """How to cut the depth of a product that has too few tiles to occupy the GPU."""
    outputs, depth = weight.shape
    unit = fp8.BLOCK  # a cut falls between two steps, and between two scales
    if weight.grouped and weight.grouped.group < depth:
        unit = lcm(unit, weight.grouped.group)
    if depth % unit:
        return 1
    tile = product_tile(target, tokens, dtype, Operand.of_weight(weight), gated=False)
    row_tiles = 1 if target.deterministic else cdiv(tokens, tile.rows)
    programs = row_tiles * cdiv(outputs, tile.columns)
    return gcd(target.splits(programs, most=depth // (4 * fp8.BLOCK)), depth // unit)


def product(
    target: Target,
    x: Operand,
    weight: Operand,
    up: Operand | None,
    dtype: torch.dtype,
    limit: float = inf,
) -> Tensor:
    """Each group of x by its own weight, or its own gate and up: [tokens, groups, outputs]."""
    groups, tokens, _ = x.data.shape
    tile = product_tile(target, tokens, x.data.dtype, weight, gated=up is not None)
    out: Tensor = x.data.new_empty(tokens, groups, weight.data.shape[1], dtype=dtype)
    launch_product(target, x, weight, up, out, tile, limit)
    return out


def launch_product(
    target: Target,
    x: Operand,
    weight: Operand,
    up: Operand | None,
    out: Activations,
    tile: Tile,
    limit: float = inf,
) -> None:
    groups, tokens, _ = x.data.shape
    grid = cdiv(tokens, tile.rows) * cdiv(weight.data.shape[1], tile.columns), groups
    constants = product_constants(x, weight, up, tile, limit)
    target.launch(product_kernel, grid, x, weight, up, Output.of(out), tokens, **constants)
