"""Granite MoE: Llama's attention, softmax-routed experts, and four constant multipliers."""

import torch
from pydantic import PositiveInt
from torch import Tensor

from baton_engine.models.decoder import BuildOptions, Decoder, DecoderLayer
from baton_engine.models.experts import FUSED_DOWN, FUSED_GATE_UP, Experts, fused_experts
from baton_engine.models.family import ModelFamily
from baton_engine.models.layers import Linear
from baton_engine.models.llama import GroupedQueryAttention, LlamaConfig
from baton_engine.weights.loader import Loader


class GraniteConfig(LlamaConfig):
    num_local_experts: PositiveInt
    num_experts_per_tok: PositiveInt
    attention_multiplier: float = 1
    embedding_multiplier: float = 1
    residual_multiplier: float = 1
    logits_scaling: float = 1
    quantization_config: None = None

    @property
    def expert_count(self) -> int:
        return self.num_local_experts


def _experts(load: Loader, config: GraniteConfig) -> Experts:
    count = config.num_local_experts
    hidden = config.hidden_size
    width = config.intermediate_size
    if FUSED_GATE_UP in load:
        router = Linear(load, "router", hidden, count)
        weights = fused_experts(load, FUSED_GATE_UP, FUSED_DOWN, count, hidden, width)
    else:
        router = Linear(load, "router.layer", hidden, count)
        weights = fused_experts(load, "input_linear", "output_linear", count, hidden, width)
    ops = load.ops  # the closure must not keep the loader, and with it the checkpoint's files

    def route(x: Tensor) -> tuple[Tensor, Tensor]:
        return ops.route_softmax(router(x, torch.float32), config.num_experts_per_tok)

    return Experts(load, route, *weights)


def build(load: Loader, config: GraniteConfig, options: BuildOptions) -> Decoder:
    rope = config.rope_parameters.table(config.head_width, options.positions, load.ops.device)
    scale = config.attention_multiplier

    def layer(index: int) -> DecoderLayer:
        own = load / "model.layers" / index
        self_attn = GroupedQueryAttention(own / "self_attn", config, rope, scale, index)
        experts = _experts(own / "block_sparse_moe", config)
        return DecoderLayer(own, config, self_attn, experts, config.residual_multiplier)

    return Decoder(
        load,
        config,
        [layer(index) for index in range(config.num_hidden_layers)],
        embedding_scale=config.embedding_multiplier,
        logit_scale=1 / config.logits_scaling,
    )


GRANITE_MOE = ModelFamily("GraniteMoeForCausalLM", ("granitemoe",), GraniteConfig, build)
