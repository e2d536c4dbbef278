"""From logits to tokens and log-probabilities."""

from math import inf

import torch
from torch import Tensor

from baton_kernels import noise
from baton_kernels.operands import SamplingRows
from baton_kernels.reference.base import BaseOps
from baton_kernels.reference.ranking import top


class SamplingOps(BaseOps):
    def sample(self, logits: Tensor, rows: SamplingRows) -> Tensor:
        """One int32 token from each row of float32 logits, which may hold −∞.

        After temperature come top-k, then top-p over what is left, then min-p. The best token
        always survives. The draw is the survivor with the highest logit plus Gumbel noise.
        """
        greedy = rows.temperature == 0
        temperature = rows.temperature.where(~greedy, 1)
        scaled = (logits - logits.amax(-1, keepdim=True)) / temperature[:, None]
        ranked, order = scaled.sort(dim=-1, descending=True, stable=True)
        rank = torch.arange(logits.shape[1], device=logits.device)
        kept = (rank < rows.top_k[:, None]) | (rows.top_k[:, None] == 0)
        p = ranked.double().masked_fill(~kept, -inf).softmax(-1)
        kept &= (p.cumsum(-1) - p < rows.top_p[:, None]) | (rows.top_p[:, None] == 1)
        kept &= ranked.exp() >= rows.min_p[:, None]
        kept &= ~greedy[:, None]
        kept |= rank == 0
        kept = kept.scatter(1, order, kept)  # from ranked order back to the vocabulary's
        perturbed = scaled + noise.gumbel(rows.noise_keys, logits.shape[1])
        return perturbed.masked_fill(~kept, -inf).argmax(-1).int()

    def logprobs(self, logits: Tensor, tokens: Tensor, count: int) -> tuple[Tensor, Tensor, Tensor]:
        """Log-probabilities of int32 `tokens` [rows]; then the `count` best tokens and theirs."""
        logprobs = logits.log_softmax(-1)
        best = top(logits, count)
        return (
            logprobs.gather(1, tokens.long()[:, None])[:, 0],
            best.int(),
            logprobs.gather(1, best),
        )
