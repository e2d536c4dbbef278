"""Multi-head latent attention, in the absorbed form for prefill and decode alike."""

from torch import Tensor

from baton_engine.models.batch import Batch, Rotary
from baton_engine.models.decoder import Options
from baton_engine.models.deepseek.config import V3Config, V32Config
from baton_engine.models.deepseek.indexer import Indexer
from baton_engine.models.layers import Linear, RMSNorm, head_rows
from baton_engine.weights.loader import Loader
from baton_kernels import Norm, Paged, fp8

_NORM_EPS = 1e-6  # as in transformers, `rms_norm_eps` does not reach the two low-rank norms


class LatentAttention:
    """scoreₛ = σ·((Ukᵀ·q_nope)·cₛ + q_rope·k_ropeₛ), and out = Uv·Σₛ pₛ·cₛ.

    The cache holds only the latent c and the rotated key, which all heads share.
    """

    def __init__(self, load: Loader, config: V3Config, rope: Tensor, options: Options) -> None:
        self.ops, self.group = load.ops, load.topology.heads
        self.rotary = Rotary(rope, interleaved=True)
        hidden, heads = config.hidden_size, config.num_attention_heads
        q_rank, kv_rank = config.q_lora_rank, config.kv_lora_rank
        nope, roped, value = config.qk_nope_head_dim, config.qk_rope_head_dim, config.v_head_dim
        own = load.topology.heads_of(heads)
        self.scale = (nope + roped) ** -0.5 * config.rope_parameters.softmax_gain

        self.compress = load.pack(
            load.weight("q_a_proj", (q_rank, hidden)),
            load.weight("kv_a_proj_with_mqa", (kv_rank + roped, hidden)),
        )
        self.compressed_widths = [q_rank, kv_rank, roped]
        self.query_norm = RMSNorm(load / "q_a_layernorm", q_rank, _NORM_EPS)
        self.latent_norm = Norm(load.vector("kv_a_layernorm.weight", kv_rank), None, _NORM_EPS)

        self.query_shape, self.query_widths = (len(own), nope + roped), [nope, roped]
        self.query = load.pack(
            load.weight("q_b_proj", (heads * (nope + roped), q_rank), head_rows(own, nope + roped))
        )
        expand = load.weight(
            "kv_b_proj", (heads * (nope + value), kv_rank), head_rows(own, nope + value)
        ).map(lambda w: w.unflatten(0, (len(own), nope + value)))
        self.absorb_key = load.pack(
            expand.map(lambda w: w[:, :nope]).transposed(load.ops.dtype)
        )  # Ukᵀ
        self.expand_value = load.pack(expand.map(lambda w: w[:, nope:]))  # Uv
        self.all_values = heads * value
        self.output = Linear(load, "o_proj", self.all_values, hidden, self.group)

        latent_dtype = fp8.DTYPE if options.fp8_cache else load.ops.dtype
        self.latents = load.buffer("latents", 1, kv_rank, latent_dtype)
        self.rope_keys = load.buffer("rope_keys", 1, roped, load.ops.dtype)
        self.indexer = None
        if isinstance(config, V32Config):
            self.indexer = Indexer(load / "indexer", config, rope, options)

    def remember(self, x: Tensor, batch: Batch) -> tuple[Tensor, Paged, Paged]:
        """The compressed queries of x, and the caches, which now hold its latents and keys."""
        compressed = self.ops.linear(x, self.compress)
        cq, c, k_rope = compressed.split_with_sizes(self.compressed_widths, dim=1)
        latents = batch.store(self.latents, c[:, None], norm=self.latent_norm)
        rope_keys = batch.store(self.rope_keys, k_rope[:, None], rotary=self.rotary)
        if self.indexer:
            self.indexer.remember(x, batch)
        return cq, latents, rope_keys

    def __call__(self, x: Tensor, batch: Batch) -> Tensor:
        ops, tokens = self.ops, batch.own
        cq, latents, rope_keys = self.remember(x, batch)
        cq = self.query_norm(cq)  # [T, q_rank]
        q = ops.linear(cq, self.query).view(len(x), *self.query_shape)
        q_nope, q_rope = q.split_with_sizes(self.query_widths, dim=2)  # [T, heads, nope | roped]
        batch.rotate_(q_rope, self.rotary)
        selected = self.indexer(x, cq, batch) if self.indexer else None
        q_latent = ops.linear_per_head(q_nope, self.absorb_key)  # [T, heads, kv_rank]
        mixed = ops.latent_attention(
            q_latent, q_rope, latents, rope_keys, tokens, selected, self.scale
        )
        out = ops.linear_per_head(mixed, self.expand_value)  # [T, heads, value]
        return self.output(self.group.join(out.flatten(1), self.all_values))
