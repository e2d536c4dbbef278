"""V3.2's lightning indexer: it picks the positions that each token attends to."""

import torch
from torch import Tensor

from baton_engine.models.batch import Batch, Rotary
from baton_engine.models.decoder import Options
from baton_engine.models.deepseek.config import V32Config
from baton_engine.models.layers import Linear
from baton_engine.weights.loader import Loader
from baton_kernels import Norm, fp8

_NORM_EPS = 1e-6


class Indexer:
    """I(t, s) = Σₕ wₜₕ·ReLU(qₜₕ·kₛ), up to a positive constant that cannot change the ranking.

    All heads share one selection, so ranks that split the heads each hold the whole indexer.
    """

    def __init__(self, load: Loader, config: V32Config, rope: Tensor, options: Options) -> None:
        self.ops, self.topk = load.ops, config.index_topk
        self.rotary = Rotary(rope, interleaved=False)  # unlike the attention beside it
        self.heads, self.width = config.index_n_heads, config.index_head_dim
        self.query = Linear(load, "wq_b", config.q_lora_rank, self.heads * self.width)
        self.key = Linear(load, "wk", config.hidden_size, self.width)
        gain, bias = (load.vector(f"k_norm.{name}", self.width) for name in ("weight", "bias"))
        self.key_norm = Norm(gain, bias, _NORM_EPS)
        self.head_weights = Linear(load, "weights_proj", config.hidden_size, self.heads)
        exact = load.ops.dtype == torch.float32 and not options.fp8_cache
        self.keys = load.buffer("keys", 1, self.width, torch.float32 if exact else fp8.DTYPE)

    def remember(self, x: Tensor, batch: Batch) -> None:
        batch.store(self.keys, self.key(x)[:, None], norm=self.key_norm, rotary=self.rotary)

    def __call__(self, x: Tensor, query_latent: Tensor, batch: Batch) -> Tensor | None:
        """Positions [T, topk], or None while every token sees no more than that."""
        if batch.longest <= self.topk:
            return None
        q = self.query(query_latent).view(len(x), self.heads, self.width)
        batch.rotate_(q, self.rotary)
        weights = self.head_weights(x, torch.float32)  # [T, heads], signed
        return self.ops.select_keys(q, weights, batch.cache[self.keys], batch.own, self.topk)
