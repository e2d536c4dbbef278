"""V3.2's lightning indexer: it picks the positions that each token attends to."""

import torch
from torch import Tensor

from baton_engine.models.batch import Batch, KVWrite, Rotary
from baton_engine.models.decoder import BuildOptions
from baton_engine.models.deepseek.config import IndexerShape, V3Config
from baton_engine.models.layers import Linear
from baton_engine.weights.loader import Loader
from baton_kernels import Activations, Norm, fp8

_NORM_EPS = 1e-6


class Indexer:
    """I(t, s) = Σₕ wₜₕ·ReLU(qₜₕ·kₛ), up to a positive constant that cannot change the ranking.

    All heads share one selection, so ranks that split the heads each hold the whole indexer.
    Its key projection, `wk`, is part of the attention's first product.
    """

    def __init__(
        self,
        load: Loader,
        config: V3Config,
        shape: IndexerShape,
        rope: Tensor,
        options: BuildOptions,
    ) -> None:
        self.ops = load.ops
        self.topk = shape.topk
        self.heads = shape.heads
        self.width = shape.width
        self.rotary = Rotary(rope, shape.is_interleaved)
        self.wq_b = Linear(load, "wq_b", config.q_lora_rank, self.heads * self.width)
        gain = load.vector("k_norm.weight", self.width)
        bias = load.vector("k_norm.bias", self.width)
        self.k_norm = Norm(gain, bias, _NORM_EPS)
        self.weights_proj = Linear(load, "weights_proj", config.hidden_size, self.heads)
        exact = load.ops.dtype == torch.float32 and not options.fp8_cache
        self.keys = load.buffer("keys", 1, self.width, torch.float32 if exact else fp8.DTYPE)

    def key_write(self, k: Tensor) -> KVWrite:
        return KVWrite(self.keys, k[:, None], self.k_norm, self.rotary)

    def __call__(self, x: Activations, q_a: Activations, batch: Batch) -> Tensor:
        """Positions [T, topk], padded with −1."""
        q = self.wq_b(q_a).view(len(x), self.heads, self.width)
        batch.rotate_(q, self.rotary)
        weights = self.weights_proj(x, torch.float32)  # [T, heads], signed
        tokens = batch.token_map(self.keys)
        return self.ops.select_keys(q, weights, batch.cache[self.keys], tokens, self.topk)
