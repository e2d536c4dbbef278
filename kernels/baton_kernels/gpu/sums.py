"""Sums of a few rows for each token, in a fixed order: of split products, experts and ranks."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from baton_kernels.gpu.numerics import Pointer, Scalar, store
from baton_kernels.gpu.target import Target, cdiv, padded

_TILE_VALUES = 1024


@triton.jit(do_not_specialize=["tokens", "place_stride", "slot_stride", "weight_stride"])
def sum_rows_kernel(
    rows: Pointer,  # [any, WIDTH]
    places: Pointer,  # [tokens, COUNT], or None if the strides lead straight to the rows
    weights: Pointer,  # [tokens, COUNT], or None
    addend: Pointer,  # [tokens, WIDTH], or None
    out: Pointer,
    tokens: Scalar,
    place_stride: Scalar,
    slot_stride: Scalar,
    weight_stride: Scalar,
    COUNT: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    present = (token < tokens) & (columns < WIDTH)
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    for slot in tl.static_range(COUNT):
        place = token * place_stride + slot * slot_stride
        if places is not None:
            place = tl.load(places + place, token < tokens, -1).to(tl.int64)
        term = tl.load(rows + place * WIDTH + columns, present & (place >= 0), 0.0).to(tl.float32)
        if weights is not None:
            term *= tl.load(weights + token * weight_stride + slot, place >= 0, 0.0)
        total += term
    if addend is not None:
        total += tl.load(addend + token * WIDTH + columns, present, 0.0).to(tl.float32)
    store(out + token * WIDTH + columns, total, present)


def sum_rows(
    target: Target,
    rows: Tensor,
    places: Tensor | None,
    dtype: torch.dtype,
    *,
    weights: Tensor | None = None,
    addend: Tensor | None = None,
) -> Tensor:
    """Σⱼ weightsⱼ·rows[placesⱼ] + addend, in float32. A place of −1 is not read.

    Without places, rows are [tokens, count, width], and their first two axes may be transposed.
    """
    width = rows.shape[-1]
    if places is None:
        tokens, count, _ = rows.shape
        strides = [stride // width for stride in rows.stride()[:2]]
    else:
        tokens, count = places.shape
        strides = list(places.stride())
    out = rows.new_empty(tokens, width, dtype=dtype)
    columns = min(padded(width), _TILE_VALUES)
    tile_rows = _TILE_VALUES // columns
    target.launch(
        sum_rows_kernel,
        (cdiv(tokens, tile_rows), cdiv(width, columns)),
        rows,
        places,
        weights,
        None if addend is None else addend.contiguous(),
        out,
        tokens,
        *strides,
        0 if weights is None else weights.stride(0),
        COUNT=count,
        WIDTH=width,
        ROWS=tile_rows,
        COLUMNS=columns,
    )
    return out
