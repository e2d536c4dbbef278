"""Products, rounding and FP8 scaling, as every kernel does them.

Triton's interpreter multiplies bf16 as integers and rounds wrongly when it narrows a float. All
that works around it is in this file, behind `INTERPRETED`, and is compiled out on a GPU.
"""

from typing import TypeAlias

import triton
import triton.language as tl

from baton_kernels import fp8

Pointer: TypeAlias = tl.tensor
Scalar: TypeAlias = tl.tensor
Block: TypeAlias = tl.tensor

INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)
FP8_BLOCK = tl.constexpr(fp8.BLOCK)
INFINITY = tl.constexpr(float("inf"))


@triton.jit
def dot(a: Block, b: Block, total: Block) -> Block:
    """total + a·b in float32.

    Warpgroup instructions need 64 rows but only 8 columns, so a product with few rows is computed
    transposed. That keeps 16 heads, or a handful of tokens, on `wgmma` without padding them.
    """
    if INTERPRETED:
        a = a.to(tl.float32)
        b = b.to(tl.float32)
    if a.dtype == tl.float32:
        total = tl.dot(a, b, total, input_precision="ieee")
    elif a.shape[0] < 64 and b.shape[1] >= 64:
        total = tl.trans(tl.dot(tl.trans(b), tl.trans(a), tl.trans(total)))
    else:
        total = tl.dot(a, b, total)
    return total


@triton.jit
def narrow(x: Block, dtype: tl.constexpr) -> Block:
    """float32 as `dtype`, rounded to nearest even."""
    if INTERPRETED and dtype == tl.bfloat16:
        result = _drop_bits(x.to(tl.uint32, bitcast=True), 16).to(tl.uint16).to(dtype, bitcast=True)
    elif INTERPRETED and dtype == tl.float8e4nv:
        sign = x.to(tl.uint32, bitcast=True) >> 31 << 7
        # Times 2^(7 − 1023), a float64 has e4m3's exponent bits, subnormals included.
        rebiased = (tl.abs(x).to(tl.float64) * 2.0**-508 * 2.0**-508).to(tl.uint64, bitcast=True)
        result = (sign | _drop_bits(rebiased, 49)).to(tl.uint8).to(dtype, bitcast=True)
    else:
        result = x.to(dtype)
    return result


@triton.jit
def rounded(x: Block, dtype: tl.constexpr) -> Block:
    """float32 as it would read back after being stored as `dtype`."""
    return narrow(x, dtype).to(tl.float32)


@triton.jit
def _drop_bits(bits: Block, count: tl.constexpr) -> Block:
    return (bits + (bits >> count & 1) + ((1 << count - 1) - 1)) >> count


@triton.jit
def store(pointers: Block, x: Block, mask: Block) -> None:
    """Store float32 values as whatever the pointers point to."""
    tl.store(pointers, narrow(x, pointers.dtype.element_ty), mask)


@triton.jit
def load_rows(starts: Block, present: Block, WIDTH: tl.constexpr, PADDED: tl.constexpr) -> Block:
    """[rows, PADDED] from a pointer to each row. Padding, and rows not `present`, are 0."""
    columns = tl.arange(0, PADDED)[None, :]
    mask = columns < WIDTH
    if present is not None:
        mask &= present[:, None]
    return tl.load(starts[:, None] + columns, mask, 0.0)


@triton.jit
def store_rows(starts: Block, x: Block, present: Block, WIDTH: tl.constexpr) -> None:
    columns = tl.arange(0, x.shape[1])[None, :]
    store(starts[:, None] + columns, x, present[:, None] & (columns < WIDTH))


@triton.jit
def scale_for_fp8(x: Block) -> tuple[Block, Block]:
    """`fp8.quantise` on float32 [rows, width], short of the cast: values, and [rows, blocks]."""
    BLOCK: tl.constexpr = min(x.shape[1], FP8_BLOCK)
    blocks = tl.reshape(x, (x.shape[0], x.shape[1] // BLOCK, BLOCK))
    least = tl.div_rn(tl.maximum(tl.max(tl.abs(blocks), 2), 1e-4), 448.0)
    # Any bit of the mantissa carries into the exponent: 2^⌈log₂⌉, and its exact reciprocal.
    exponent = (least.to(tl.int32, bitcast=True) + 0x007FFFFF) & 0x7F800000
    reciprocal = (0x7F000000 - exponent).to(tl.float32, bitcast=True)
    scaled = tl.reshape(blocks * reciprocal[:, :, None], x.shape)
    return scaled, exponent.to(tl.float32, bitcast=True)


@triton.jit
def dequantise(values: Block, scales: Block, dtype: tl.constexpr) -> Block:
    """FP8 [rows, width] times its scales [rows, blocks]. Powers of two lose nothing in bf16."""
    blocks = tl.reshape(
        values, (scales.shape[0], scales.shape[1], values.shape[1] // scales.shape[1])
    )
    wide: tl.constexpr = tl.float32 if INTERPRETED else dtype
    product = tl.reshape(blocks.to(wide) * scales.to(wide)[:, :, None], values.shape)
    return narrow(product, dtype)
