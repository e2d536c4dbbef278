"""Multi-head latent attention, in the absorbed form unless the back end prefers the other."""

from torch import Tensor

from baton_engine.models.batch import Batch, KVWrite, Rotary
from baton_engine.models.decoder import BuildOptions
from baton_engine.models.deepseek.config import V3Config
from baton_engine.models.deepseek.indexer import Indexer
from baton_engine.models.layers import MergedLinear, Residual, RMSNorm, RowParallelLinear, head_rows
from baton_engine.weights.loader import Loader
from baton_kernels import Activations, Norm, fp8


class LatentAttention:
    """scoreₛ = σ·((Ukᵀ·q_nope)·cₛ + q_rope·k_ropeₛ), and out = Uv·Σₛ pₛ·cₛ.

    Uk and Uv are the two halves of `kv_b_proj`. The KV cache holds only the latent c and the
    rotated key, which all heads share.
    """

    def __init__(
        self, load: Loader, config: V3Config, rope: Tensor, options: BuildOptions, layer: int
    ) -> None:
        hidden = config.hidden_size
        heads = config.num_attention_heads
        q_rank = config.q_lora_rank
        kv_rank = config.kv_lora_rank
        nope_dim = config.qk_nope_head_dim
        rope_dim = config.qk_rope_head_dim
        qk_dim = nope_dim + rope_dim
        kv_dim = nope_dim + config.v_head_dim
        own = load.topology.heads_of(heads)
        eps = config.latent_norm_eps
        indexer = config.indexer_of(layer)

        self.ops = load.ops
        self.rotary = Rotary(rope, interleaved=True)
        self.scale = qk_dim**-0.5 * config.rope_parameters.softmax_gain

        kv_a_proj = load.weight("kv_a_proj_with_mqa", (kv_rank + rope_dim, hidden))
        projections = [
            load.weight("q_a_proj", (q_rank, hidden)),
            kv_a_proj.map(lambda w: w[:kv_rank]),
            kv_a_proj.map(lambda w: w[kv_rank:]),
        ]
        if indexer:
            projections.append(load.weight("indexer.wk", (indexer.width, hidden)))
        self.qkv_a_proj = MergedLinear(load, *projections)
        self.q_a_layernorm = RMSNorm(
            load / "q_a_layernorm", q_rank, eps, for_fp8=config.has_fp8_weights
        )
        self.kv_a_layernorm = Norm(load.vector("kv_a_layernorm.weight", kv_rank), None, eps)

        q_b_proj = load.weight("q_b_proj", (heads * qk_dim, q_rank), head_rows(own, qk_dim))
        self.q_b_proj = load.pack(q_b_proj)
        self.q_shape = (len(own), qk_dim)
        self.q_widths = [nope_dim, rope_dim]

        kv_b_proj = load.weight("kv_b_proj", (heads * kv_dim, kv_rank), head_rows(own, kv_dim))
        kv_b_proj = kv_b_proj.map(lambda w: w.unflatten(0, (len(own), kv_dim)))
        k_b_proj = kv_b_proj.map(lambda w: w[:, :nope_dim])
        v_b_proj = kv_b_proj.map(lambda w: w[:, nope_dim:])
        self.k_b_proj = load.pack(k_b_proj.transposed(load.ops.dtype))  # Ukᵀ
        self.v_b_proj = load.pack(v_b_proj)  # Uv
        self.o_proj = RowParallelLinear(load, "o_proj", heads * config.v_head_dim, hidden)

        latent_dtype = fp8.DTYPE if options.fp8_cache else load.ops.dtype
        self.latents = load.buffer("latents", 1, kv_rank, latent_dtype)
        self.rope_keys = load.buffer("rope_keys", 1, rope_dim, load.ops.dtype)
        self.indexer = None
        if indexer:
            self.indexer = Indexer(load / "indexer", config, indexer, rope, options)

    def write_kv(self, x: Activations, batch: Batch) -> Tensor:
        """Returns the compressed queries of x."""
        q_a, latent, k_rope, *index_keys = self.qkv_a_proj(x)
        writes = [
            KVWrite(self.latents, latent[:, None], norm=self.kv_a_layernorm),
            KVWrite(self.rope_keys, k_rope[:, None], rotary=self.rotary),
        ]
        if self.indexer:
            writes.append(self.indexer.key_write(*index_keys))
        batch.write_kv(*writes)
        return q_a

    def select(self, x: Activations, q_a: Activations, batch: Batch) -> Tensor | None:
        """The positions that each token attends to, or None for all that it sees."""
        if self.indexer is None or batch.size.longest <= self.indexer.topk:
            return None
        return self.indexer(x, q_a, batch)

    def __call__(self, x: Activations, batch: Batch) -> Tensor:
        ops = self.ops
        q_a = self.q_a_layernorm(Residual(self.write_kv(x, batch)))  # [T, q_rank]
        q = ops.linear(q_a, self.q_b_proj).view(len(x), *self.q_shape)
        q_nope, q_rope = q.split_with_sizes(self.q_widths, dim=2)  # each [T, heads, its width]
        batch.rotate_(q_rope, self.rotary)
        selected = self.select(x, q_a, batch)
        latents = batch.cache[self.latents]
        rope_keys = batch.cache[self.rope_keys]
        tokens = batch.token_map(self.latents)
        keys = batch.size.keys
        if selected is None and keys and ops.expands(len(x), keys, batch.size.longest):
            weights = self.k_b_proj, self.v_b_proj
            out = ops.expanded_attention(q, latents, rope_keys, *weights, tokens, keys, self.scale)
            return self.o_proj(out.flatten(1))
        q_latent = ops.linear_per_head(q_nope, self.k_b_proj)  # [T, heads, kv_rank]
        mixed = ops.latent_attention(
            q_latent, q_rope, latents, rope_keys, tokens, selected, self.scale
        )
        return self.o_proj(ops.merge_heads(mixed, self.v_b_proj, for_fp8=self.o_proj.takes_fp8))
