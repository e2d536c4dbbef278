"""The online softmax of both attentions, and the merging of its results when keys are split."""

from collections.abc import Iterator
from math import e, log2
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from baton_kernels.gpu.numerics import (
    INFINITY,
    Block,
    Pointer,
    Scalar,
    dot,
    narrow,
    store,
    store_rows,
)
from baton_kernels.gpu.paging import token_slices
from baton_kernels.gpu.target import Target, cdiv, padded
from baton_kernels.operands import TokenMap

LOG2_E = log2(e)  # scores are in base 2, the exponential that the hardware has
PARTIAL_BYTES = 256 * 2**20  # tokens whose keys are split go in slices whose results fit
_MAX_SPLITS = 32
# More would speed up a lone decode step, but a prompt pays for each in memory traffic.
_DETERMINISTIC_SPLITS = 4
_MERGE_SPLITS = 8  # at a time
_MERGE_COLUMNS = 512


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


@triton.jit(do_not_specialize=["splits"])
def merge_splits_kernel(
    partials: Pointer,
    log_totals: Pointer,
    out: Pointer,
    splits: Scalar,
    WIDTH: tl.constexpr,
    MAX_SPLITS: tl.constexpr,
    SPLITS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    present = columns < WIDTH
    log_totals += row * splits
    partials += row * splits * WIDTH + columns[None, :]
    every = tl.arange(0, MAX_SPLITS)
    logs = tl.load(log_totals + every, every < splits, -INFINITY)
    highest = tl.max(logs)
    acc = tl.zeros((SPLITS, COLUMNS), tl.float32)
    for first in range(0, splits, SPLITS):
        some = (first + tl.arange(0, SPLITS))[:, None]
        weights = tl.exp2(tl.load(log_totals + some, some < splits, -INFINITY) - highest)
        acc += weights * tl.load(partials + some * WIDTH, (some < splits) & present[None, :], 0.0)
    store(out + row * WIDTH + columns, tl.sum(acc, 0) / tl.sum(tl.exp2(logs - highest)), present)


def key_splits(target: Target, programs: int, key_tiles: int) -> int:
    """How many programs share a token's keys. Each rounds its own result."""
    if target.deterministic:
        return _DETERMINISTIC_SPLITS
    return target.splits(programs, most=min(key_tiles, _MAX_SPLITS))


class Results(NamedTuple):
    """What `softmax_store` should write to, for some of the tokens."""

    rows: slice
    tokens: TokenMap
    out: Tensor
    log_totals: Tensor | None


def split_results(target: Target, tokens: TokenMap, out: Tensor, splits: int) -> Iterator[Results]:
    """For each slice of the tokens. Once the caller has filled one, it is merged into `out`."""
    if splits == 1:
        yield Results(slice(None), tokens, out, None)
        return
    _, heads, width = out.shape
    columns = min(padded(width), _MERGE_COLUMNS)
    slices = list(token_slices(tokens, 4 * heads * splits * width, PARTIAL_BYTES))
    most = max((len(part.positions) for _, part in slices), default=0)
    partials = out.new_empty(most * heads, splits, width, dtype=torch.float32)
    log_totals = partials.new_empty(most * heads, splits)
    for rows, part in slices:
        yield Results(rows, part, partials, log_totals)
        target.launch(
            merge_splits_kernel,
            (len(part.positions) * heads, cdiv(width, columns)),
            partials,
            log_totals,
            out[rows],
            splits,
            WIDTH=width,
            MAX_SPLITS=_MAX_SPLITS,
            SPLITS=_MERGE_SPLITS,
            COLUMNS=columns,
        )
