"""Granite MoE: Llama's attention, softmax-routed experts, and four constant multipliers."""

from pydantic import PositiveInt

from baton_engine.models.config import ExpertShape
from baton_engine.models.decoder import BuildOptions, Decoder, DecoderLayer
from baton_engine.models.experts import ExpertOptions, Experts, SoftmaxRouter
from baton_engine.models.experts.weights import FUSED_DOWN, FUSED_GATE_UP, fused_experts
from baton_engine.models.family import ModelFamily
from baton_engine.models.llama import GroupedQueryAttention, LlamaConfig
from baton_engine.weights.loader import Loader


class GraniteConfig(LlamaConfig):
    num_local_experts: PositiveInt
    num_experts_per_tok: PositiveInt
    attention_multiplier: float = 1
    embedding_multiplier: float = 1
    residual_multiplier: float = 1
    logits_scaling: float = 1

    @property
    def expert_shape(self) -> ExpertShape:
        return ExpertShape(self.num_local_experts, self.num_experts_per_tok, self.intermediate_size)


def _experts(load: Loader, config: GraniteConfig, options: ExpertOptions, layer: int) -> Experts:
    shape = config.num_local_experts, config.hidden_size, config.intermediate_size
    if FUSED_GATE_UP in load:
        router_name, *names = "router", FUSED_GATE_UP, FUSED_DOWN
    else:
        router_name, *names = "router.layer", "input_linear", "output_linear"
    router = SoftmaxRouter(load, router_name, config)
    return Experts(
        load, options, layer, router, lambda own: fused_experts(load, own, shape, *names)
    )


def build(load: Loader, config: GraniteConfig, options: BuildOptions) -> Decoder:
    rope = config.rope_parameters.table(config.head_width, options.positions, load.ops.device)
    scale = config.attention_multiplier

    def layer(index: int) -> DecoderLayer:
        own = load / "model.layers" / index
        self_attn = GroupedQueryAttention(own / "self_attn", config, rope, scale, index)
        experts = _experts(own / "block_sparse_moe", config, options.experts, index)
        return DecoderLayer(own, config, self_attn, experts, config.residual_multiplier)

    return Decoder(
        load,
        config,
        [layer(index) for index in range(config.num_hidden_layers)],
        embedding_scale=config.embedding_multiplier,
        logit_scale=1 / config.logits_scaling,
    )


GRANITE_MOE = ModelFamily("GraniteMoeForCausalLM", GraniteConfig, build)
