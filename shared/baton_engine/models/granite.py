"""Granite MoE: Llama's attention, softmax-routed experts, and four constant multipliers."""

import torch
from pydantic import PositiveInt
from torch import Tensor

from baton_core.layout import Layout
from baton_engine.models.config import check_divides
from baton_engine.models.decoder import Block, Decoder, Options
from baton_engine.models.experts import Experts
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
    ops, gate = load.ops, Linear(load, "router.layer", hidden, count)

    def route(x: Tensor) -> tuple[Tensor, Tensor]:
        return ops.route_softmax(gate(x, torch.float32), config.num_experts_per_tok)

    own = load.topology.world.share(count)
    gate_up = load.weight("input_linear", (count, 2 * width, hidden), own)
    down = load.weight("output_linear", (count, hidden, width), own)
    return Experts(
        load, route, gate_up.map(lambda w: w[:, :width]), gate_up.map(lambda w: w[:, width:]), down
    )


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
