"""DeepSeek's layers, its mixture of experts, and its multi-token-prediction (MTP) layer."""

from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from baton_engine.models.batch import Batch
from baton_engine.models.decoder import BuildOptions, Decoder, DecoderLayer, Sublayer
from baton_engine.models.deepseek.attention import LatentAttention
from baton_engine.models.deepseek.config import V3Config, V32Config
from baton_engine.models.experts import ExpertOptions, Experts
from baton_engine.models.experts.weights import stored_experts
from baton_engine.models.family import ModelFamily
from baton_engine.models.layers import MLP, Linear, Residual, RMSNorm
from baton_engine.weights.loader import Loader
from baton_kernels import Activations, unquantised


class GroupedRouter:
    def __init__(self, load: Loader, config: V3Config) -> None:
        self.ops = load.ops
        self.config = config
        self.gate = Linear(load, "gate", config.hidden_size, config.n_routed_experts)
        self.e_score_correction_bias = load.vector(
            "gate.e_score_correction_bias", config.n_routed_experts
        )

    def __call__(self, x: Activations) -> tuple[Tensor, Tensor]:
        return self.ops.route_grouped(
            self.gate(x, torch.float32),
            self.e_score_correction_bias,
            groups=self.config.n_group,
            kept_groups=self.config.topk_group,
            count=self.config.num_experts_per_tok,
            normalise=self.config.norm_topk_prob,
            scale=self.config.routed_scaling_factor,
        )


class MixtureOfExperts:
    def __init__(self, load: Loader, config: V3Config, options: ExpertOptions, layer: int) -> None:
        hidden = config.hidden_size
        width = config.moe_intermediate_size
        read = partial(stored_experts, load, (config.n_routed_experts, hidden, width))
        self.experts = Experts(load, options, layer, GroupedRouter(load, config), read)
        self.shared_experts = MLP(load / "shared_experts", hidden, width * config.n_shared_experts)

    def __call__(self, x: Activations, batch: Batch) -> Tensor:
        return self.experts(x, batch, shared=self.shared_experts.term(x))


class MultiTokenPrediction:
    """h′ᵢ = norm(layer(eh_proj·[enorm(Emb(tᵢ₊₁)) ; hnorm(hᵢ)])), where hᵢ is already normalised.

    The checkpoint has copies of the embedding and the head here; the model's own are used instead.
    """

    def __init__(self, load: Loader, config: V3Config, layer: DecoderLayer) -> None:
        hidden = config.hidden_size
        eps = config.rms_norm_eps
        self.enorm = RMSNorm(load / "enorm", hidden, eps)
        self.hnorm = RMSNorm(load / "hnorm", hidden, eps)
        self.norm = RMSNorm(load / "shared_head.norm", hidden, eps)
        self.eh_proj = Linear(load, "eh_proj", 2 * hidden, hidden, load.topology.heads)
        self.layer = layer

    def __call__(self, embeddings: Tensor, states: Tensor, batch: Batch) -> Tensor:
        halves = self.enorm(Residual(embeddings)), self.hnorm(Residual(states))
        hidden = self.eh_proj(torch.cat([unquantised(half) for half in halves], dim=1))
        return unquantised(self.norm(self.layer(Residual(hidden), batch)))


def build(
    load: Loader,
    config: V3Config,
    options: BuildOptions,
    attention: type[LatentAttention] = LatentAttention,
    mtp_attention: type[LatentAttention] = LatentAttention,
) -> Decoder:
    rope = config.rope_parameters.table(config.qk_rope_head_dim, options.positions, load.ops.device)
    depth = config.num_hidden_layers

    def layer(index: int, attention: type[LatentAttention]) -> DecoderLayer:
        own = load / "model.layers" / index
        self_attn = attention(own / "self_attn", config, rope, options, index)
        mlp: Sublayer
        if config.has_experts(index):
            mlp = MixtureOfExperts(own / "mlp", config, options.experts, index)
        else:
            mlp = MLP(own / "mlp", config.hidden_size, config.intermediate_size)
        return DecoderLayer(own, config, self_attn, mlp)

    layers = [layer(index, attention) for index in range(depth)]
    mtp = None
    if options.draft_layer:
        mtp_layer = layer(depth, mtp_attention)
        mtp = MultiTokenPrediction(load / "model.layers" / depth, config, mtp_layer)
    return Decoder(load, config, layers, draft_layer=mtp)


V3 = ModelFamily(
    "DeepseekV3ForCausalLM",
    config=V3Config,
    build=build,
    has_fp8_kv_cache=True,
    unquantised=("embed_tokens", "lm_head", "mlp.gate", "weights_proj", "eh_proj"),
)
V32 = replace(V3, architecture="DeepseekV32ForCausalLM", config=V32Config)
