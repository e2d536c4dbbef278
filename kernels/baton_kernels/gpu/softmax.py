"""The online softmax of both attentions, and the merging of its results when keys are split."""

from collections.abc import Iterator
from contextlib import contextmanager
from math import e, log2

import torch
import triton
import triton.language as tl
from torch import Tensor

from baton_kernels.gpu.numerics import Block, Pointer, dot, narrow, store, store_rows
from baton_kernels.gpu.target import Target, cdiv, padded

LOG2_E = log2(e)  # scores are in base 2, the exponential that the hardware has
MAX_SPLITS = 32
_MERGE_VALUES = 4096


@triton.jit
def softmax_init(ROWS: tl.constexpr, WIDTH: tl.constexpr) -> tuple[Block, Block, Block]:
    """Each row's highest score, total weight and weighted sum. A finite maximum avoids ∞ − ∞."""
    row_max = tl.full((ROWS,), -1e30, tl.float32)
    return row_max, tl.zeros((ROWS,), tl.float32), tl.zeros((ROWS, WIDTH), tl.float32)


@triton.jit
def softmax_update(
    row_max: Block, total: Block, acc: Block, scores: Block, values: Block
) -> tuple[Block, Block, Block]:
    """Take in a tile: scores [rows, keys], which are −∞ where unseen, and values [keys, width]."""
    new_max = tl.maximum(row_max, tl.max(scores, 1))
    decay = tl.exp2(row_max - new_max)
    weights = tl.exp2(scores - new_max[:, None])
    acc = dot(narrow(weights, values.dtype), values, acc * decay[:, None])
    return new_max, total * decay + tl.sum(weights, 1), acc


@triton.jit
def softmax_store(
    row_max: Block,
    total: Block,
    acc: Block,
    out: Pointer,  # [rows, splits, WIDTH]
    log_totals: Pointer,  # [rows, splits], or None for a single split
    rows: Block,
    present: Block,
    WIDTH: tl.constexpr,
) -> None:
    places = rows.to(tl.int64) * tl.num_programs(1) + tl.program_id(1)
    total = tl.maximum(total, 1e-30)  # a split may have had no keys
    store_rows(out + places * WIDTH, acc * (1 / total)[:, None], present, WIDTH)
    if log_totals is not None:
        tl.store(log_totals + places, row_max + tl.log2(total), present)


@triton.jit
def merge_splits_kernel(
    partials: Pointer,
    log_totals: Pointer,
    out: Pointer,
    SPLITS: tl.constexpr,
    WIDTH: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    places = row * SPLITS + tl.arange(0, SPLITS)
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    present = columns < WIDTH
    logs = tl.load(log_totals + places)
    weights = tl.exp2(logs - tl.max(logs))
    values = tl.load(partials + places[:, None] * WIDTH + columns[None, :], present[None, :], 0.0)
    acc = tl.sum(values * weights[:, None], 0) / tl.sum(weights)
    store(out + row * WIDTH + columns, acc, present)


@contextmanager
def split_results(
    target: Target, out: Tensor, splits: int
) -> Iterator[tuple[Tensor, Tensor | None]]:
    """What `softmax_store` should write to. On leaving, the splits are merged into `out`."""
    if splits == 1:
        yield out, None
        return
    tokens, heads, width = out.shape
    partials = out.new_empty(tokens * heads, splits, width, dtype=torch.float32)
    log_totals = partials.new_empty(tokens * heads, splits)
    yield partials, log_totals
    columns = min(padded(width), _MERGE_VALUES // splits)
    target.launch(
        merge_splits_kernel,
        (tokens * heads, cdiv(width, columns)),
        partials,
        log_totals,
        out,
        SPLITS=splits,
        WIDTH=width,
        COLUMNS=columns,
    )
