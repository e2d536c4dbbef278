"""V4's blocks, the decoder around them, and the MTP layer of its preview checkpoints."""

from functools import cache

from torch import Tensor

from baton_engine.models.batch import Batch
from baton_engine.models.decoder import BuildOptions, Decoder
from baton_engine.models.deepseek_v4.attention import CompressedAttention
from baton_engine.models.deepseek_v4.config import V4Config
from baton_engine.models.deepseek_v4.experts import TOKENS, MixtureOfExperts
from baton_engine.models.deepseek_v4.streams import HyperConnection
from baton_engine.models.family import ModelFamily
from baton_engine.models.layers import Linear, Residual, RMSNorm
from baton_engine.models.rope import PlainRope
from baton_engine.weights.loader import Loader
from baton_kernels import Activations, unquantised


class Block:
    def __init__(
        self, load: Loader, config: V4Config, index: int, rope: Tensor, options: BuildOptions
    ) -> None:
        self.prefix = load.prefix
        self.hc_attn = HyperConnection(load, config, "hc_attn", "attn_norm")
        self.self_attn = CompressedAttention(
            load / "attn", config, config.ratio_of(index), rope, options
        )
        self.hc_ffn = HyperConnection(load, config, "hc_ffn", "ffn_norm")
        self.mlp = MixtureOfExperts(load / "ffn", config, options.experts, index)

    def __call__(self, residual: Residual, batch: Batch) -> Residual:
        residual, x = self.hc_attn.begin(residual)
        residual = residual._replace(update=self.self_attn(x, batch))
        batch.cache.on_layer_written(self.prefix)
        residual, x = self.hc_ffn.begin(residual)
        return residual._replace(update=self.mlp(x, batch))

    def write_kv(self, residual: Residual, batch: Batch) -> Tensor:
        residual, x = self.hc_attn.begin(residual)
        self.self_attn.write_kv(x, batch)
        return residual.stream


class MultiTokenPrediction:
    """X′ = block(h_proj·hnorm(Xᵢ) + e_proj·enorm(Emb(the next token))), for each stream Xᵢ."""

    def __init__(self, load: Loader, config: V4Config, block: Block) -> None:
        hidden = config.hidden_size
        eps = config.rms_norm_eps
        self.enorm = RMSNorm(load / "enorm", hidden, eps, for_fp8=config.has_fp8_weights)
        self.hnorm = RMSNorm(load / "hnorm", hidden, eps, for_fp8=config.has_fp8_weights)
        self.e_proj = Linear(load, "e_proj", hidden, hidden, load.topology.heads)
        self.h_proj = Linear(load, "h_proj", hidden, hidden, load.topology.heads)
        self.block = block
        self.hc_head = HyperConnection(load, config, "hc_head", "norm", is_head=True)

    def __call__(self, embeddings: Tensor, streams: Tensor, batch: Batch) -> Tensor:
        e = self.e_proj(self.enorm(Residual(embeddings)))  # [T, hidden]
        h = self.h_proj(self.hnorm(Residual(streams.flatten(0, 1))))  # [T·n, hidden]
        residual = Residual(h.view_as(streams) + e[:, None])
        return self.hc_head.streams(self.block(residual, batch))


class V4Decoder(Decoder):
    """Its states are the streams [T, n, hidden], since the MTP layer reads them unmerged."""

    table_names = "embed", "head"

    def __init__(
        self, load: Loader, config: V4Config, blocks: list[Block], mtp: MultiTokenPrediction | None
    ) -> None:
        self.stream_count = config.hc_mult
        self.hc_head = HyperConnection(load, config, "hc_head", "norm", is_head=True)
        self.mtp = mtp
        super().__init__(load, config, blocks, norm=self.hc_head, draft_layer=mtp)

    def logits(self, states: Tensor) -> Tensor:
        return self._merged_logits(self.hc_head(Residual(states)))

    def draft_logits(self, states: Tensor) -> Tensor:
        assert self.mtp
        return self._merged_logits(self.mtp.hc_head(Residual(states)))

    def _merged_logits(self, merged: Activations) -> Tensor:
        return super().logits(unquantised(merged))

    def _first_residual(self, tokens: Tensor, batch: Batch) -> Residual:
        batch.shared[TOKENS] = tokens
        return Residual(self._embed(tokens)[:, None].expand(-1, self.stream_count, -1))

    def _states(self, residual: Residual) -> Tensor:
        return self.hc_head.streams(residual)


def build(load: Loader, config: V4Config, options: BuildOptions) -> Decoder:
    @cache
    def rope(*, compresses: bool) -> Tensor:
        window_rope = PlainRope(rope_theta=config.window_rope_theta)
        rule = config.rope_parameters if compresses else window_rope
        return rule.table(config.qk_rope_head_dim, options.positions, load.ops.device)

    def block(own: Loader, index: int) -> Block:
        return Block(own, config, index, rope(compresses=config.ratio_of(index) > 0), options)

    depth = config.num_hidden_layers
    blocks = [block(load / "layers" / index, index) for index in range(depth)]
    mtp = None
    if options.draft_layer:
        mtp = MultiTokenPrediction(load / "mtp.0", config, block(load / "mtp.0", depth))
    return V4Decoder(load, config, blocks, mtp)


V4 = ModelFamily(
    "DeepseekV4ForCausalLM",
    V4Config,
    build,
    has_fp8_kv_cache=True,
    unquantised=("embed", "head", "ffn.gate", "weights_proj", "compressor.wkv", "compressor.wgate"),
    ignored=("mtp.",),  # DSpark, or an MTP layer that is not in use
)
