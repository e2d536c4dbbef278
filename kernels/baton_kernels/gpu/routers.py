"""The routers. One warp holds all of a token's scores and takes the best, one at a time."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from baton_kernels.gpu.numerics import INFINITY, Block, Pointer, Scalar
from baton_kernels.gpu.ranking import index_of, merit
from baton_kernels.gpu.target import Target, padded


@triton.jit
def _best(merits: Block, COUNT: tl.constexpr, SLOTS: tl.constexpr) -> Block:
    """The indices [SLOTS] of the COUNT highest merits, best first. Negative merits never win."""
    slots = tl.arange(0, SLOTS)
    best = tl.zeros((SLOTS,), tl.int32)
    for slot in range(COUNT):
        highest = tl.max(merits)
        best = tl.where(slots == slot, index_of(highest), best)
        merits = tl.where(merits == highest, -1, merits)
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
    experts, slots = tl.arange(0, PADDED), tl.arange(0, SLOTS)
    real, filled = experts < EXPERTS, slots < COUNT
    best = _best(tl.where(real, merit(tl.load(logits + experts, real), experts), -1), COUNT, SLOTS)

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
    groups, members = tl.arange(0, PADDED_GROUPS), tl.arange(0, PADDED_MEMBERS)
    experts = groups[:, None] * MEMBERS + members[None, :]
    real = (groups < GROUPS)[:, None] & (members < MEMBERS)[None, :]
    biased = tl.sigmoid(tl.load(logits + experts, real, 0.0))
    biased += tl.load(bias + experts, real, -INFINITY)

    merits = merit(biased, experts)
    runners_up = tl.where(merits == tl.max(merits, 1)[:, None], -INFINITY, biased)
    group_merits = merit(tl.max(biased, 1) + tl.max(runners_up, 1), groups)
    better_groups = tl.sum((group_merits[None, :] > group_merits[:, None]).to(tl.int32), 1)
    eligible = tl.where((better_groups < KEPT_GROUPS)[:, None], biased, -INFINITY)
    best = _best(tl.where(real, merit(eligible, experts), -1), COUNT, SLOTS)

    slots = tl.arange(0, SLOTS)
    filled = slots < COUNT
    scores = tl.sigmoid(tl.load(logits + best, filled, -INFINITY))  # without the bias
    if NORMALISE:
        scores /= tl.sum(scores) + 1e-20
    tl.store(chosen + token * COUNT + slots, best, filled)
    tl.store(weights + token * COUNT + slots, scores * scale, filled)


def route_softmax(target: Target, logits: Tensor, count: int) -> tuple[Tensor, Tensor]:
    chosen, weights = _outputs(logits, count)
    target.launch(
        route_softmax_kernel,
        (len(logits),),
        *(logits, chosen, weights, logits.stride(0)),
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
        *(logits, chosen, weights, logits.stride(0), bias, float(scale)),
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


def _outputs(logits: Tensor, count: int) -> tuple[Tensor, Tensor]:
    shape = len(logits), count
    return logits.new_empty(shape, dtype=torch.int32), logits.new_empty(shape)
