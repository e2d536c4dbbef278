"""Granite MoE: Llama's attention, softmax-routed experts, and four constant multipliers."""

import torch
from pydantic import PositiveInt
from torch import Tensor

from baton_core.layout import Layout
from baton_engine.models.config import check_divides
from baton_engine.models.decoder import Block, Decoder, Options
from baton_engine.models.experts import FUSED_DOWN, FUSED_GATE_UP, Experts, fused_experts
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

    def check_layout(self, layout: Layout) -> None:
        super().check_layout(layout)
        check_divides(self.num_local_experts, "experts", layout.ranks)


def _experts(load: Loader, config: GraniteConfig) -> Experts:
    count, hidden, width = config.num_local_experts, config.hidden_size, config.intermediate_size
    if FUSED_GATE_UP in load:
        router, gate_up, down = "router", FUSED_GATE_UP, FUSED_DOWN
    else:
        router, gate_up, down = "router.layer", "input_linear", "output_linear"
    ops, gate = load.ops, Linear(load, router, hidden, count)

    def route(x: Tensor) -> tuple[Tensor, Tensor]:
        return ops.route_softmax(gate(x, torch.float32), config.num_experts_per_tok)

    return Experts(load, route, *fused_experts(load, gate_up, down, count, hidden, width))


def build(load: Loader, config: GraniteConfig, options: Options) -> Decoder:
    rope = config.rope_parameters.table(config.head_width, options.positions, load.ops.device)

    def block(load: Loader) -> Block:
        scale = config.attention_multiplier
        attention = GroupedQueryAttention(load / "self_attn", config, rope, scale)
        experts = _experts(load / "block_sparse_moe", config)
        return Block(load, config, attention, experts, config.residual_multiplier)

    return Decoder(
        load,
        config,
        [block(load / "model.layers" / i) for i in range(config.num_hidden_layers)],
        embedding_scale=config.embedding_multiplier,
        logit_scale=1 / config.logits_scaling,
    )
