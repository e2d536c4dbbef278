"""The routers, and the experts that they choose."""

from math import inf

import torch
from torch import Tensor
from torch.nn import functional

from baton_kernels.activations import Activations, unquantised
from baton_kernels.operands import ExpertShard, Matrix
from baton_kernels.reference.base import BaseOps
from baton_kernels.reference.products import dense, swiglu
from baton_kernels.reference.ranking import top


class ExpertOps(BaseOps):
    def route_softmax(self, logits: Tensor, count: int) -> tuple[Tensor, Tensor]:
        """The best experts, int32 [T, count], and the softmax of their float32 logits."""
        experts = top(logits, count)
        return experts.int(), logits.gather(1, experts).softmax(-1)

    def route_grouped(
        self,
        logits: Tensor,
        bias: Tensor,
        *,
        groups: int,
        kept_groups: int,
        count: int,
        normalise: bool,
        scale: float,
    ) -> tuple[Tensor, Tensor]:
        """DeepSeek-V3's router. The bias steers the choice of experts, but never their weights."""
        scores = logits.sigmoid()  # [T, experts]
        biased = (scores + bias).unflatten(1, (groups, -1))
        group_scores = biased.topk(2, dim=-1).values.sum(-1)  # [T, groups]
        kept = torch.zeros_like(group_scores, dtype=torch.bool)
        kept.scatter_(1, top(group_scores, kept_groups), True)
        experts = top(biased.masked_fill(~kept[..., None], -inf).flatten(1), count)
        weights = scores.gather(1, experts)
        if normalise:
            weights = _shares(weights)
        return experts.int(), weights * scale

    def route_softplus(
        self, logits: Tensor, bias: Tensor, count: int, scale: float
    ) -> tuple[Tensor, Tensor]:
        """DeepSeek-V4's router. Scores are √softplus, and the bias only steers the choice."""
        scores = functional.softplus(logits).sqrt()  # [T, experts]
        experts = top(scores + bias, count)
        return experts.int(), _shares(scores.gather(1, experts)) * scale

    def route_hashed(
        self, logits: Tensor, table: Tensor, tokens: Tensor, scale: float
    ) -> tuple[Tensor, Tensor]:
        """As `route_softplus`, but each token's row of `table` names its experts.

        The table is int32 [vocabulary, count]. Tokens are int32 [T], with any stride.
        """
        experts = table[tokens]
        scores = functional.softplus(logits.gather(1, experts.long())).sqrt()
        return experts, _shares(scores) * scale

    def experts(
        self,
        x: Activations,
        chosen: Tensor,
        weights: Tensor,
        gate: Matrix,
        up: Matrix,
        down: Matrix,
        dtype: torch.dtype | None = None,
        shard: ExpertShard | None = None,
        limit: float = inf,
    ) -> Tensor:
        """Σⱼ weightsⱼ · downₑ(swigluₑ(x)) with e = chosenⱼ: [T, hidden], as `dtype` or else as x.

        `chosen` is int32 [T, count], and a row may repeat an expert. −1 adds nothing, and nor does
        an expert outside the shard. The float32 terms are summed in float64, so the total does not
        depend on how the experts are divided among ranks.
        """
        x = unquantised(x)
        chosen = within_shard(chosen, shard, gate)
        total = torch.zeros_like(x, dtype=torch.float64, memory_format=torch.contiguous_format)
        for expert in chosen[chosen >= 0].unique().tolist():
            rows, slots = torch.where(chosen == expert)
            inner = swiglu(x[rows].float(), dense(gate, expert), dense(up, expert), limit)
            terms = inner @ dense(down, expert).T * weights[rows, slots, None]
            total.index_add_(0, rows, terms.double())
        return total.to(dtype or x.dtype)


def within_shard(chosen: Tensor, shard: ExpertShard | None, stack: Matrix) -> Tensor:
    """The choices as indices into the stack, with −1 for those that it does not hold."""
    if shard is None:
        return chosen
    indices = chosen - shard.first
    return indices.where((indices >= 0) & (indices < stack.shape[0]), -1)


def _shares(scores: Tensor) -> Tensor:
    return scores / (scores.sum(-1, keepdim=True) + 1e-20)
