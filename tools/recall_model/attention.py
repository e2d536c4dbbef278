"""Latent attention and the indexer that selects its positions."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .config import CONFIG
from .layers import RMSNorm, linear
from .rope import SOFTMAX_GAIN, rotate_half_split, rotate_interleaved

_HEADS = CONFIG.num_attention_heads
_NOPE = CONFIG.qk_nope_head_dim
_ROPE = CONFIG.qk_rope_head_dim
_VALUE = CONFIG.v_head_dim
_SCALE = SOFTMAX_GAIN * (_NOPE + _ROPE) ** -0.5
_FITTED_QUERIES = 64  # Per sequence. Fitting the indexer to every query would double a step's cost.


@dataclass(frozen=True)
class Mode:
    """How one forward pass attends."""

    sparse: bool = True
    fp8: bool = False  # Round latents, index keys and index queries through e4m3.
    withheld: Tensor | None = None  # [batch]: how many leading index keys to zero.
    indexer_losses: list[Tensor] | None = None  # If given, each layer appends its own.


class Memory(NamedTuple):
    """What a server would cache: tensors of [batch, tokens, heads, width]."""

    keys: Tensor
    values: Tensor
    index_keys: Tensor

    def followed_by(self, later: "Memory") -> "Memory":
        return Memory(*(torch.cat(parts, dim=1) for parts in zip(self, later, strict=True)))


class Indexer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.wq_b = linear(CONFIG.q_lora_rank, CONFIG.index_n_heads * CONFIG.index_head_dim)
        self.wk = linear(CONFIG.hidden_size, CONFIG.index_head_dim)
        self.k_norm = nn.LayerNorm(CONFIG.index_head_dim, eps=1e-6)
        self.weights_proj = linear(CONFIG.hidden_size, CONFIG.index_n_heads)

    def keys(self, x: Tensor, positions: Tensor, mode: Mode) -> Tensor:
        keys = self.k_norm(self.wk(x).float()).to(x.dtype)
        if mode.withheld is not None:
            keys = keys * (positions >= mode.withheld[:, None])[..., None]
        keys = rotate_half_split(keys[:, :, None], positions)
        return _through_fp8(keys) if mode.fp8 else keys

    def forward(
        self, x: Tensor, query_latent: Tensor, positions: Tensor, keys: Tensor, mode: Mode
    ) -> Tensor:
        """Scores [batch, queries, keys]."""
        queries = self.wq_b(query_latent).unflatten(-1, (CONFIG.index_n_heads, -1))
        queries = rotate_half_split(queries, positions)
        if mode.fp8:
            queries = _through_fp8(queries)
        weights = self.weights_proj(x).float() * (CONFIG.index_n_heads * keys.size(-1)) ** -0.5
        matches = torch.einsum("bqhd,bkd->bqhk", queries.float(), keys[:, :, 0].float())
        return torch.einsum("bqh,bqhk->bqk", weights, matches.relu_())


class Attention(nn.Module):
    """The indexer reads detached inputs: it learns to imitate attention and never shapes it."""

    def __init__(self) -> None:
        super().__init__()
        self.q_a_proj = linear(CONFIG.hidden_size, CONFIG.q_lora_rank)
        self.q_a_layernorm = RMSNorm(CONFIG.q_lora_rank)
        self.q_b_proj = linear(CONFIG.q_lora_rank, _HEADS * (_NOPE + _ROPE))
        self.kv_a_proj_with_mqa = linear(CONFIG.hidden_size, CONFIG.kv_lora_rank + _ROPE)
        self.kv_a_layernorm = RMSNorm(CONFIG.kv_lora_rank)
        self.kv_b_proj = linear(CONFIG.kv_lora_rank, _HEADS * (_NOPE + _VALUE))
        self.o_proj = linear(_HEADS * _VALUE, CONFIG.hidden_size)
        self.indexer = Indexer()

    def remember(self, x: Tensor, positions: Tensor, mode: Mode) -> Memory:
        latent, rope_key = self.kv_a_proj_with_mqa(x).split([CONFIG.kv_lora_rank, _ROPE], dim=-1)
        latent = self.kv_a_layernorm(latent)
        if mode.fp8:
            latent = _through_fp8(latent)
        heads = self.kv_b_proj(latent).unflatten(-1, (_HEADS, -1))
        nope_keys, values = heads.split([_NOPE, _VALUE], dim=-1)
        rope_keys = rotate_interleaved(rope_key[:, :, None], positions).expand(-1, -1, _HEADS, -1)
        keys = torch.cat([nope_keys, rope_keys], dim=-1)
        return Memory(keys, values, self.indexer.keys(x.detach(), positions, mode))

    def forward(
        self, x: Tensor, positions: Tensor, memory: Memory, visible: Tensor, mode: Mode
    ) -> Tensor:
        """Attend from x to the entries of `memory` that `visible` [batch, queries, keys] allows."""
        query_latent = self.q_a_layernorm(self.q_a_proj(x))
        heads = self.q_b_proj(query_latent).unflatten(-1, (_HEADS, -1))
        nope, rope = heads.split([_NOPE, _ROPE], dim=-1)
        queries = torch.cat([nope, rotate_interleaved(rope, positions)], dim=-1)

        def index_scores(rows: Tensor | slice) -> Tensor:
            inputs = (part[:, rows].detach() for part in (x, query_latent, positions))
            scores: Tensor = self.indexer(*inputs, memory.index_keys, mode)
            return scores.masked_fill(~visible[:, rows], -torch.inf)

        if mode.indexer_losses is not None:
            rows = torch.randperm(x.size(1))[:_FITTED_QUERIES]
            wanted = _mean_attention(queries[:, rows], memory.keys, visible[:, rows])
            predicted = index_scores(rows).log_softmax(-1).masked_fill(~visible[:, rows], 0)
            mode.indexer_losses.append(F.kl_div(predicted, wanted, reduction="none").sum(-1).mean())

        attended = visible
        if mode.sparse:
            with torch.no_grad():
                attended = visible & _top_k_mask(index_scores(slice(None)))
        mixed = F.scaled_dot_product_attention(
            queries.transpose(1, 2),
            memory.keys.transpose(1, 2),
            memory.values.transpose(1, 2),
            attn_mask=attended[:, None],
            scale=_SCALE,
        )
        output: Tensor = self.o_proj(mixed.transpose(1, 2).flatten(2))
        return output


@torch.no_grad()
def _mean_attention(queries: Tensor, keys: Tensor, visible: Tensor) -> Tensor:
    """Dense attention, averaged over heads: it also shows the indexer what it failed to select."""
    scores = torch.einsum("bqhd,bkhd->bhqk", queries * _SCALE, keys)
    return scores.masked_fill_(~visible[:, None], -torch.inf).softmax(-1).mean(1)


def _top_k_mask(scores: Tensor) -> Tensor:
    """Marks each row's index_topk best scores. Ties go to the lowest index."""
    budget = min(CONFIG.index_topk, scores.size(-1))
    cutoff = scores.topk(budget, sorted=False).values.amin(-1, keepdim=True)
    above = scores > cutoff
    tied = scores == cutoff
    return above | (tied & (tied.cumsum(-1) <= budget - above.sum(-1, keepdim=True)))


def _through_fp8(x: Tensor) -> Tensor:
    """Round each vector to e4m3 under a power-of-two scale."""
    largest = x.float().abs().amax(-1, keepdim=True).clamp(min=1e-4)
    scale = (largest / torch.finfo(torch.float8_e4m3fn).max).log2().ceil().exp2()
    return ((x / scale).to(torch.float8_e4m3fn).float() * scale).to(x.dtype)
