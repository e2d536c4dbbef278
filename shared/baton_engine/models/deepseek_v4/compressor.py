"""Compression, which pools each group of tokens into one entry, and the indexer over entries."""

import torch
from torch import Tensor

from baton_engine.cache.description import Buffer
from baton_engine.cache.groups import CacheGroup
from baton_engine.models.batch import Batch, KVWrite, Rotary
from baton_engine.models.decoder import BuildOptions
from baton_engine.models.deepseek_v4.config import SPARSE_RATIO, V4Config
from baton_engine.models.layers import Linear
from baton_engine.weights.loader import Loader
from baton_kernels import Activations, Compression, Norm, fp8


class Compressor:
    """entryⱼ = RoPE(norm(Σₛ softmaxₛ(wgate·xₛ + apeₛ) ⊙ wkv·xₛ)), over the tokens s of group j.

    Each token's wkv·x and wgate·x, its state, wait in the KV cache until its entry is made. So a
    group that is still open is a window like any other, which moves a whole group at a time.
    """

    def __init__(self, load: Loader, config: V4Config, *entries: Buffer) -> None:
        """`entries` are the buffers for an entry's consecutive parts."""
        ratio = entries[0].group.tokens_per_entry
        width = sum(buffer.width for buffer in entries)
        groups_pooled = 2 if ratio == SPARSE_RATIO else 1
        projected = groups_pooled * width
        shape = projected, config.hidden_size

        self.entries = entries
        self.wkv_wgate = load.pack(load.weight("wkv", shape), load.weight("wgate", shape))
        self.ape = load.floats("ape", (ratio, projected))
        self.norm = Norm(load.vector("norm.weight", width), None, config.rms_norm_eps)
        open_groups = CacheGroup(window=groups_pooled * ratio, window_step=ratio)
        self.states = load.buffer("states", 1, 2 * projected, torch.float32, open_groups)

    def state_write(self, x: Activations, batch: Batch) -> KVWrite:
        states = batch.cache.ops.linear(x, self.wkv_wgate, torch.float32)
        return KVWrite(self.states, states[:, None])

    def compression(self, batch: Batch) -> Compression:
        entries = tuple(batch.cache[buffer] for buffer in self.entries)
        return Compression(batch.cache[self.states], self.ape, self.norm, entries)


def compress(compressors: list[Compressor], x: Activations, batch: Batch, rotary: Rotary) -> None:
    """Cache the tokens' states, and the entries that they complete. All have the same ratio."""
    batch.write_kv(*(each.state_write(x, batch) for each in compressors))
    compressions = [each.compression(batch) for each in compressors]
    tokens = batch.replica_token_map(compressors[0].states)
    slots = batch.slots[compressors[0].entries[0].group]
    batch.cache.ops.compress(compressions, tokens, slots, rotary.table)


class Indexer:
    """I(t, j) = Σₕ wₜₕ·ReLU(qₜₕ·kⱼ), as in V3.2, but each key k is a compressed entry."""

    def __init__(
        self, load: Loader, config: V4Config, rotary: Rotary, options: BuildOptions
    ) -> None:
        self.ops = load.ops
        self.rotary = rotary
        self.topk = config.index_topk
        self.heads = config.index_n_heads
        self.width = config.index_head_dim
        self.rope_width = config.qk_rope_head_dim
        self.wq_b = Linear(load, "wq_b", config.q_lora_rank, self.heads * self.width)
        self.weights_proj = Linear(load, "weights_proj", config.hidden_size, self.heads)
        exact = load.ops.dtype == torch.float32 and not options.fp8_cache
        dtype = torch.float32 if exact else fp8.DTYPE
        group = CacheGroup(tokens_per_entry=SPARSE_RATIO)
        self.keys = load.buffer("keys", 1, self.width, dtype, group)
        self.compressor = Compressor(load / "compressor", config, self.keys)

    def __call__(self, x: Activations, q_a: Activations, batch: Batch) -> Tensor | None:
        """Entries [T, topk], or None while every token sees no more than that."""
        if batch.size.longest // SPARSE_RATIO <= self.topk:
            return None
        q = self.wq_b(q_a).view(len(x), self.heads, self.width)
        batch.rotate_(q[:, :, -self.rope_width :], self.rotary)
        weights = self.weights_proj(x, torch.float32)  # [T, heads], signed
        tokens = batch.token_map(self.keys)
        return self.ops.select_keys(q, weights, batch.cache[self.keys], tokens, self.topk)
