"""The routers. One warp holds all of a token's scores and takes the best, one at a time."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from baton_kernels.gpu.numerics import INFINITY, Block, Pointer, Scalar
from baton_kernels.gpu.ranking import index_of, sort_key
from baton_kernels.gpu.target import Target, padded


@triton.jit
def _best(sort_keys: Block, COUNT: tl.constexpr, SLOTS: tl.constexpr) -> Block:
    """The indices [SLOTS] of the COUNT highest keys, best first. Negative keys never win."""
    slots = tl.arange(0, SLOTS)
    best = tl.zeros((SLOTS,), tl.int32)
    for slot in range(COUNT):
        highest = tl.max(sort_keys)
        best = tl.where(slots == slot, index_of(highest), best)
        sort_keys = tl.where(sort_keys == highest, -1, sort_keys)
    return best


@triton.jit
def route_softmax_kernel(
    logits: Pointer,
    chosen: Pointer,
    weights: Pointer,
    row_stride: Scalar,
    EXPERTS: tl.constexpr,
    PADDED: tl.constexpr,
    COUNT: tl.constexpr,
    SLOTS: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64)
    logits += token * row_stride
    experts = tl.arange(0, PADDED)
    slots = tl.arange(0, SLOTS)
    real = experts < EXPERTS
    filled = slots < COUNT
    best = _best(
        tl.where(real, sort_key(tl.load(logits + experts, real), experts), -1), COUNT, SLOTS
    )

    scores = tl.load(logits + best, filled, -INFINITY)
    scores = tl.exp(scores - tl.max(scores))
    tl.store(chosen + token * COUNT + slots, best, filled)
    tl.store(weights + token * COUNT + slots, scores / tl.sum(scores), filled)


@triton.jit
def route_grouped_kernel(
    logits: Pointer,
    chosen: Pointer,
    weights: Pointer,
    row_stride: Scalar,
    bias: Pointer,
    scale: Scalar,
    GROUPS: tl.constexpr,
    PADDED_GROUPS: tl.constexpr,
    MEMBERS: tl.constexpr,
    PADDED_MEMBERS: tl.constexpr,
    KEPT_GROUPS: tl.constexpr,
    NORMALISE: tl.constexpr,
    COUNT: tl.constexpr,
    SLOTS: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64)
    logits += token * row_stride
    groups = tl.arange(0, PADDED_GROUPS)
    members = tl.arange(0, PADDED_MEMBERS)
    experts = groups[:, None] * MEMBERS + members[None, :]
    real = (groups < GROUPS)[:, None] & (members < MEMBERS)[None, :]
    biased = tl.sigmoid(tl.load(logits + experts, real, 0.0))
    biased += tl.load(bias + experts, real, -INFINITY)

    sort_keys = sort_key(biased, experts)
    runners_up = tl.where(sort_keys == tl.max(sort_keys, 1)[:, None], -INFINITY, biased)
    group_sort_keys = sort_key(tl.max(biased, 1) + tl.max(runners_up, 1), groups)
    better_groups = tl.sum((group_sort_keys[None, :] > group_sort_keys[:, None]).to(tl.int32), 1)
    eligible = tl.where((better_groups < KEPT_GROUPS)[:, None], biased, -INFINITY)
    best = _best(tl.where(real, sort_key(eligible, experts), -1), COUNT, SLOTS)

    slots = tl.arange(0, SLOTS)
    filled = slots < COUNT
    scores = tl.sigmoid(tl.load(logits + best, filled, -INFINITY))  # without the bias
    if NORMALISE:
        scores /= tl.sum(scores) + 1e-20
    tl.store(chosen + token * COUNT + slots, best, filled)
    tl.store(weights + token * COUNT + slots, scores * scale, filled)


@triton.jit
def _root_softplus(x: Block) -> Block:
    """A GPU's logarithm is coarse near 1, so a small y takes the series of log(1 + y)."""
    y = tl.exp(-tl.abs(x))
    log1p = tl.where(y < 0.03, y * (1 - y * (1 / 2 - y * (1 / 3 - y / 4))), tl.log(1 + y))
    return tl.sqrt(tl.maximum(x, 0.0) + log1p)


@triton.jit(do_not_specialize=["tokens", "token_stride"])
def route_softplus_kernel(
    logits: Pointer,
    chosen: Pointer,
    weights: Pointer,
    row_stride: Scalar,
    bias: Pointer,  # or None, and then each token's row of the table names its experts
    table: Pointer,
    tokens: Pointer,
    token_stride: Scalar,
    scale: Scalar,
    EXPERTS: tl.constexpr,
    PADDED: tl.constexpr,
    COUNT: tl.constexpr,
    SLOTS: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64)
    logits += token * row_stride
    slots = tl.arange(0, SLOTS)
    filled = slots < COUNT
    if bias is None:
        best = tl.load(table + tl.load(tokens + token * token_stride) * COUNT + slots, filled, 0)
    else:
        experts = tl.arange(0, PADDED)
        real = experts < EXPERTS
        biased = _root_softplus(tl.load(logits + experts, real, 0.0))
        biased += tl.load(bias + experts, real, 0.0)
        best = _best(tl.where(real, sort_key(biased, experts), -1), COUNT, SLOTS)

    scores = _root_softplus(tl.load(logits + best, filled, -INFINITY))
    tl.store(chosen + token * COUNT + slots, best, filled)
    tl.store(weights + token * COUNT + slots, scores / (tl.sum(scores) + 1e-20) * scale, filled)


def route_softmax(target: Target, logits: Tensor, count: int) -> tuple[Tensor, Tensor]:
    chosen, weights = _outputs(logits, count)
    target.launch(
        route_softmax_kernel,
        (len(logits),),
        logits,
        chosen,
        weights,
        logits.stride(0),
        EXPERTS=logits.shape[1],
        PADDED=padded(logits.shape[1]),
        COUNT=count,
        SLOTS=padded(count),
        num_warps=1,
    )
    return chosen, weights


def route_grouped(
    target: Target,
    logits: Tensor,
    bias: Tensor,
    *,
    groups: int,
    kept_groups: int,
    count: int,
    normalise: bool,
    scale: float,
) -> tuple[Tensor, Tensor]:
    chosen, weights = _outputs(logits, count)
    members = logits.shape[1] // groups
    target.launch(
        route_grouped_kernel,
        (len(logits),),
        logits,
        chosen,
        weights,
        logits.stride(0),
        bias,
        float(scale),
        GROUPS=groups,
        PADDED_GROUPS=padded(groups),
        MEMBERS=members,
        PADDED_MEMBERS=padded(members),
        KEPT_GROUPS=kept_groups,
        NORMALISE=normalise,
        COUNT=count,
        SLOTS=padded(count),
        num_warps=1,
    )
    return chosen, weights


def route_softplus(
    target: Target,
    logits: Tensor,
    count: int,
    scale: float,
    *,
    bias: Tensor | None = None,
    table: Tensor | None = None,
    tokens: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """By score and `bias`, or else by the rows of `table` that `tokens` name."""
    chosen, weights = _outputs(logits, count)
    target.launch(
        route_softplus_kernel,
        (len(logits),),
        logits,
        chosen,
        weights,
        logits.stride(0),
        bias,
        table,
        tokens,
        None if tokens is None else tokens.stride(0),
        float(scale),
        EXPERTS=logits.shape[1],
        PADDED=padded(logits.shape[1]),
        COUNT=count,
        SLOTS=padded(count),
        num_warps=1,
    )
    return chosen, weights


def _outputs(logits: Tensor, count: int) -> tuple[Tensor, Tensor]:
    shape = len(logits), count
    return logits.new_empty(shape, dtype=torch.int32), logits.new_empty(shape)
