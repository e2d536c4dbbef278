"""Norms, MLPs and the grouped mixture of experts."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .config import CONFIG

_BALANCE_RATE = 1e-3


def linear(inputs: int, outputs: int) -> nn.Linear:
    return nn.Linear(inputs, outputs, bias=False)


class RMSNorm(nn.Module):
    """Computes in float32 whatever the activations' type."""

    def __init__(self, width: int = CONFIG.hidden_size) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(width))

    def forward(self, x: Tensor) -> Tensor:
        normed = F.rms_norm(x.float(), self.weight.shape, self.weight, CONFIG.rms_norm_eps)
        return normed.to(x.dtype)


class MLP(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.gate_proj = linear(CONFIG.hidden_size, width)
        self.up_proj = linear(CONFIG.hidden_size, width)
        self.down_proj = linear(width, CONFIG.hidden_size)

    def forward(self, x: Tensor) -> Tensor:
        output: Tensor = self.down_proj(F.silu(self.gate_proj(x)) * self.up_proj(x))
        return output


class Router(nn.Module):
    e_score_correction_bias: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.weight = linear(CONFIG.hidden_size, CONFIG.n_routed_experts).weight
        self.register_buffer("e_score_correction_bias", torch.zeros(CONFIG.n_routed_experts))

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Each token's experts, and their weights."""
        affinity = F.linear(x.float(), self.weight.float()).sigmoid()
        grouped = (affinity + self.e_score_correction_bias).view(len(x), CONFIG.n_group, -1)
        group_scores = grouped.topk(2).values.sum(-1)
        dropped = group_scores.topk(CONFIG.n_group - CONFIG.topk_group, largest=False).indices
        eligible = grouped.scatter(
            1, dropped[..., None].expand(-1, -1, grouped.size(2)), -torch.inf
        )
        experts = eligible.flatten(1).topk(CONFIG.num_experts_per_tok).indices
        if affinity.requires_grad:
            self._balance(experts)
        weights = F.normalize(affinity.gather(1, experts), p=1)
        return experts, (CONFIG.routed_scaling_factor * weights).to(x.dtype)

    def _balance(self, experts: Tensor) -> None:
        """Nudge the bias toward idle experts, so that every rank has work when they are sharded."""
        load = experts.flatten().bincount(minlength=CONFIG.n_routed_experts).float()
        self.e_score_correction_bias += _BALANCE_RATE * (load.mean() - load).sign()


class MoE(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        width = CONFIG.moe_intermediate_size
        self.gate = Router()
        self.experts = nn.ModuleList(MLP(width) for _ in range(CONFIG.n_routed_experts))
        self.shared_experts = MLP(width * CONFIG.n_shared_experts)

    def forward(self, x: Tensor) -> Tensor:
        tokens = x.flatten(0, -2)
        chosen, weights = self.gate(tokens)
        output: Tensor = self.shared_experts(tokens)
        for index, expert in enumerate(self.experts):
            rows, slots = torch.where(chosen == index)
            output.index_add_(0, rows, expert(tokens[rows]) * weights[rows, slots, None])
        return output.view_as(x)
