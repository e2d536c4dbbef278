"""A matrix as an argument of a kernel, and how a kernel reads a tile of it in each format.

Codes are unpacked in registers. They become floats by moving bits, because a GPU converts integers
at a fraction of the rate at which it adds.
"""

from typing import Any, NamedTuple, Self

import torch
import triton
import triton.language as tl
from torch import Tensor

from baton_kernels import grouped
from baton_kernels.activations import Activations
from baton_kernels.gpu.numerics import Block, Scalar, narrow
from baton_kernels.operands import Matrix

_INT4_ZERO = tl.constexpr(grouped.DEFAULT_ZERO["int4"] * grouped.ZERO_STEPS["int4"])
_INT4_STEPS = tl.constexpr(grouped.ZERO_STEPS["int4"])
_INT8_ZERO = tl.constexpr(grouped.DEFAULT_ZERO["int8"])


class Operand(NamedTuple):
    """A stack of matrices [groups, rows, depth], as one argument of a kernel."""

    data: Any  # values, or the bytes that hold their codes
    scales: Any  # [groups, rows, scales of a row], or None; FP8 has one for 128 columns
    strides: Any  # of a group and of a row
    scale_strides: Any  # which the zeros share
    # The rest describes `Grouped` weights. It is flat because Triton 3.6 cannot compare a tuple
    # that holds None with None, and loses a constant from a tuple that comes last in another.
    code: Any = None  # a constexpr
    scale_width: Any = None  # a constexpr: the columns that share a scale, or None if all do
    zeros: Any = None
    factors: Any = None  # [groups, rows, 1], with adjacent rows
    factor_stride: Any = None  # of a group

    @classmethod
    def of(cls, data: Tensor, scales: Tensor | None = None, *, splits: int = 1) -> Self:
        """A lone matrix becomes a stack of its `splits` ranges of columns."""
        data = _stacked(data, splits)
        if scales is None:
            return cls(data, None, data.stride()[:2], None)
        scales = _stacked(scales, splits)
        return cls(data, scales, data.stride()[:2], scales.stride())

    @classmethod
    def of_input(cls, x: Activations, splits: int = 1) -> Self:
        if isinstance(x, Tensor):
            return cls.of(x, splits=splits)
        return cls.of(x.values, x.scales, splits=splits)

    @classmethod
    def of_weight(cls, matrix: Matrix, splits: int = 1) -> Self:
        if matrix.grouped is None:
            return cls.of(matrix.data, matrix.scales, splits=splits)
        weight = matrix.grouped.map(lambda part: _stacked(part, splits))
        return cls.of(weight.codes, weight.scales)._replace(
            code=tl.constexpr(weight.code),
            scale_width=tl.constexpr(weight.group) if weight.scales.shape[2] > 1 else None,
            zeros=weight.zeros,
            factors=weight.factors,
            factor_stride=None if weight.factors is None else weight.factors.stride(0),
        )

    @property
    def is_grouped(self) -> bool:
        return self.code is not None

    @property
    def is_fp8(self) -> bool:
        return self.scales is not None and not self.is_grouped


def _stacked(part: Tensor, splits: int) -> Tensor:
    if part.ndim == 3:
        return part
    if part.shape[1] == 1:  # it holds for a whole row
        return part.expand(splits, -1, -1)
    return torch.unflatten(part, 1, (splits, -1)).transpose(0, 1)


@triton.jit
def load_values(
    matrix: Operand,
    group: Scalar,
    rows: Block,
    step: Scalar,
    DEPTH: tl.constexpr,
    STEP: tl.constexpr,
) -> Block:
    """[rows, STEP] as they are stored, and 0 past the depth."""
    inner = step * STEP + tl.arange(0, STEP)[None, :]
    starts = matrix.data + group * matrix.strides[0] + rows.to(tl.int64) * matrix.strides[1]
    if DEPTH % STEP == 0:
        values = tl.load(starts[:, None] + inner)
    else:
        values = tl.load(starts[:, None] + inner, inner < DEPTH, 0.0)
    return values


@triton.jit
def load_fp8_scales(matrix: Operand, group: Scalar, rows: Block, step: Scalar) -> Block:
    strides = matrix.scale_strides
    return tl.load(matrix.scales + group * strides[0] + rows * strides[1] + step * strides[2])


@triton.jit
def load_factors(matrix: Operand, group: Scalar, rows: Block) -> Block:
    return tl.load(matrix.factors + group * matrix.factor_stride + rows)


@triton.jit
def load_grouped(
    matrix: Operand,
    group: Scalar,
    rows: Block,
    step: Scalar,
    dtype: tl.constexpr,
    DEPTH: tl.constexpr,
    STEP: tl.constexpr,
) -> Block:
    """[rows, STEP] of (level − zero) × scale, rounded once. Past the depth they are finite."""
    if matrix.code == "int8":
        codes = load_values(matrix, group, rows, step, DEPTH, STEP)
    else:
        pairs = load_values(matrix, group, rows, step, (DEPTH + 1) // 2, STEP // 2)
        codes = tl.interleave(pairs & 15, pairs >> 4)

    strides = matrix.scale_strides
    starts = group * strides[0] + rows * strides[1]
    offsets = _scale_indices(step, matrix.scale_width, DEPTH, STEP) * strides[2]
    scales = _scales_as_floats(_load_as_words(matrix.scales + starts, offsets))  # [rows, runs]
    codes = tl.reshape(codes, (rows.shape[0], offsets.shape[0], STEP // offsets.shape[0]))
    if matrix.code == "fp4":
        # With its bits in a float16's places, E2M1 reads as 2^−14 of its value.
        bits = codes.to(tl.uint16)
        bits = (bits & 8) << 12 | (bits & 7) << 9
        levels = bits.to(tl.float16, bitcast=True).to(tl.float32)
        scales *= 16384.0
    else:
        steps: tl.constexpr = _INT4_STEPS if matrix.code == "int4" else 1
        if matrix.zeros is None:
            zeros = tl.full(scales.shape, _INT4_ZERO if steps > 1 else _INT8_ZERO, tl.uint8)
        else:
            zeros = _load_as_words(matrix.zeros + starts, offsets)
        levels = _plus_2_to_the_23(codes * steps) - _plus_2_to_the_23(zeros)[:, :, None]
        scales *= 1.0 / steps
    return narrow(tl.reshape(levels * scales[:, :, None], (rows.shape[0], STEP)), dtype)


@triton.jit
def _scale_indices(
    step: Scalar, WIDTH: tl.constexpr, DEPTH: tl.constexpr, STEP: tl.constexpr
) -> Block:
    """[runs], for the step cut into equal runs of columns that each have one scale."""
    if WIDTH is None:
        indices = tl.zeros((1,), tl.int32)
    else:
        run: tl.constexpr = min(WIDTH & -WIDTH, STEP)  # their greatest common divisor
        indices = tl.minimum(tl.arange(0, STEP // run) * run + step * STEP, DEPTH - 1) // WIDTH
    return indices


@triton.jit
def _load_as_words(starts: Block, offsets: Block) -> Block:
    """[starts, offsets], from the aligned 4 bytes around each value: Triton prefetches no fewer."""
    dtype: tl.constexpr = starts.dtype.element_ty
    pointers = starts[:, None] + offsets[None, :]
    if dtype.primitive_bitwidth == 32:
        values = tl.load(pointers)
    else:
        aligned = pointers.to(tl.int64, bitcast=True) & -4
        words = tl.load(aligned.to(tl.pointer_type(tl.uint32), bitcast=True))
        # Not from `pointers`, which every stage of the pipeline would then keep in registers.
        start_bits = starts.to(tl.int64, bitcast=True).to(tl.uint32) * 8
        offset_bits = offsets.to(tl.uint32) * dtype.primitive_bitwidth
        bits = words >> ((start_bits[:, None] + offset_bits[None, :]) & 31)
        bits = bits.to(tl.uint8 if dtype.primitive_bitwidth == 8 else tl.uint16)
        values = bits.to(dtype, bitcast=True)
    return values


@triton.jit
def _scales_as_floats(scales: Block) -> Block:
    if scales.dtype == tl.uint8:  # E8M0 is a float32's exponent, but its 0 is the subnormal 2^−127
        floats = tl.maximum(scales.to(tl.int32) << 23, 1 << 22).to(tl.float32, bitcast=True)
    else:
        floats = scales.to(tl.float32)
    return floats


@triton.jit
def _plus_2_to_the_23(byte: Block) -> Block:
    """As float32, whose last bit is then worth 1."""
    return (byte.to(tl.int32) | 0x4B000000).to(tl.float32, bitcast=True)
