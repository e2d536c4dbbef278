"""DeepSeek's layers, its mixture of experts, and its multi-token-prediction (MTP) layer."""

from collections.abc import Iterable
from dataclasses import replace

import torch
from torch import Tensor

from baton_engine.models.batch import Batch
from baton_engine.models.decoder import BuildOptions, Decoder, DecoderLayer, Sublayer
from baton_engine.models.deepseek.attention import LatentAttention
from baton_engine.models.deepseek.config import V3Config, V32Config
from baton_engine.models.experts import FUSED_DOWN, FUSED_GATE_UP, Experts, fused_experts
from baton_engine.models.family import ModelFamily
from baton_engine.models.layers import MLP, Linear, RMSNorm
from baton_engine.weights.formats import Weight
from baton_engine.weights.loader import Loader


class GroupedRouter:
    def __init__(self, load: Loader, config: V3Config) -> None:
        self.ops = load.ops
        self.config = config
        self.gate = Linear(load, "gate", config.hidden_size, config.n_routed_experts)
        self.e_score_correction_bias = load.vector(
            "gate.e_score_correction_bias", config.n_routed_experts
        )

    def __call__(self, x: Tensor) -> tuple[Tensor, Tensor]:
        return self.ops.route_grouped(
            self.gate(x, torch.float32),
            self.e_score_correction_bias,
            groups=self.config.n_group,
            kept_groups=self.config.topk_group,
            count=self.config.num_experts_per_tok,
            normalise=self.config.norm_topk_prob,
            scale=self.config.routed_scaling_factor,
        )


def _expert_weights(load: Loader, config: V3Config) -> Iterable[Weight]:
    """This rank's gate, up and down."""
    count = config.n_routed_experts
    hidden = config.hidden_size
    width = config.moe_intermediate_size
    if FUSED_GATE_UP in load:
        return fused_experts(load, FUSED_GATE_UP, FUSED_DOWN, count, hidden, width)
    own = load.topology.world.shard_range(count)
    shapes = {"gate": (width, hidden), "up": (width, hidden), "down": (hidden, width)}
    return [
        load.stack([f"experts.{expert}.{name}_proj" for expert in own], shape)
        for name, shape in shapes.items()
    ]


class MixtureOfExperts:
    def __init__(self, load: Loader, config: V3Config) -> None:
        shared_width = config.moe_intermediate_size * config.n_shared_experts
        self.ops = load.ops
        self.experts = Experts(load, GroupedRouter(load, config), *_expert_weights(load, config))
        self.shared_experts = MLP(load / "shared_experts", config.hidden_size, shared_width)

    def __call__(self, x: Tensor, batch: Batch) -> Tensor:
        return self.ops.add(self.experts(x, batch), self.shared_experts(x, batch))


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
        both = torch.cat([self.enorm(embeddings), self.hnorm(states)], dim=1)
        return self.norm(self.layer(self.eh_proj(both), batch))


def build(load: Loader, config: V3Config, options: BuildOptions) -> Decoder:
    rope = config.rope_parameters.table(config.qk_rope_head_dim, options.positions, load.ops.device)
    depth = config.num_hidden_layers

    def layer(index: int) -> DecoderLayer:
        own = load / "model.layers" / index
        self_attn = LatentAttention(own / "self_attn", config, rope, options)
        mlp: Sublayer
        if not config.has_experts(index):
            mlp = MLP(own / "mlp", config.hidden_size, config.intermediate_size)
        else:
            mlp = MixtureOfExperts(own / "mlp", config)
        return DecoderLayer(own, config, self_attn, mlp)

    layers = [layer(index) for index in range(depth)]
    mtp = None
    if options.draft_layer:
        mtp = MultiTokenPrediction(load / "model.layers" / depth, config, layer(depth))
    return Decoder(load, config, layers, draft_layer=mtp)


V3 = ModelFamily(
    "DeepseekV3ForCausalLM",
    model_types=("deepseek_v3", "kimi_k2"),
    config=V3Config,
    build=build,
    has_fp8_kv_cache=True,
    unquantised=("embed_tokens", "lm_head", "mlp.gate", "weights_proj", "eh_proj"),
)
V32 = replace(
    V3,
    architecture="DeepseekV32ForCausalLM",
    # Some copies say deepseek_v3, for the sake of older versions of transformers.
    model_types=("deepseek_v32", "deepseek_v3"),
    config=V32Config,
)
