"""DeepSeek's blocks, its mixture of experts, and its multi-token-prediction (MTP) layer."""

from collections.abc import Iterable

import torch
from torch import Tensor

from baton_engine.models.batch import Batch
from baton_engine.models.decoder import Block, Decoder, Options, Sublayer
from baton_engine.models.deepseek.attention import LatentAttention
from baton_engine.models.deepseek.config import V3Config
from baton_engine.models.experts import FUSED_DOWN, FUSED_GATE_UP, Experts, fused_experts
from baton_engine.models.layers import MLP, Linear, RMSNorm
from baton_engine.weights.loader import Loader, Weight


class GroupedRouter:
    def __init__(self, load: Loader, config: V3Config) -> None:
        self.ops, self.config = load.ops, config
        self.gate = Linear(load, "gate", config.hidden_size, config.n_routed_experts)
        self.bias = load.vector("gate.e_score_correction_bias", config.n_routed_experts)

    def __call__(self, x: Tensor) -> tuple[Tensor, Tensor]:
        return self.ops.route_grouped(
            self.gate(x, torch.float32),
            self.bias,
            groups=self.config.n_group,
            kept_groups=self.config.topk_group,
            count=self.config.num_experts_per_tok,
            normalise=self.config.norm_topk_prob,
            scale=self.config.routed_scaling_factor,
        )


def _expert_weights(load: Loader, config: V3Config) -> Iterable[Weight]:
    """This rank's gate, up and down."""
    count, hidden, width = config.n_routed_experts, config.hidden_size, config.moe_intermediate_size
    if FUSED_GATE_UP in load:
        return fused_experts(load, FUSED_GATE_UP, FUSED_DOWN, count, hidden, width)
    own = load.topology.world.share(count)
    shapes = {"gate": (width, hidden), "up": (width, hidden), "down": (hidden, width)}
    return [
        load.stack([f"experts.{expert}.{name}_proj" for expert in own], shape)
        for name, shape in shapes.items()
    ]


class MixtureOfExperts:
    def __init__(self, load: Loader, config: V3Config) -> None:
        hidden, width = config.hidden_size, config.moe_intermediate_size
        self.ops = load.ops
        self.routed = Experts(load, GroupedRouter(load, config), *_expert_weights(load, config))
        self.shared = MLP(load / "shared_experts", hidden, width * config.n_shared_experts)

    def __call__(self, x: Tensor, batch: Batch) -> Tensor:
        return self.ops.add(self.routed(x, batch), self.shared(x, batch))


class MultiTokenPrediction:
    """h′ᵢ = norm(Block(eh_proj·[enorm(Emb(tᵢ₊₁)) ; hnorm(hᵢ)])), where hᵢ is already normalised.

    The layer stores copies of the embedding and the head; the model's own are used instead.
    """

    def __init__(self, load: Loader, config: V3Config, block: Block) -> None:
        hidden = config.hidden_size
        self.embedding_norm, self.state_norm, self.norm = (
            RMSNorm(load / name, hidden, config.rms_norm_eps)
            for name in ("enorm", "hnorm", "shared_head.norm")
        )
        self.merge = Linear(load, "eh_proj", 2 * hidden, hidden, load.topology.heads)
        self.block = block

    def __call__(self, embeddings: Tensor, states: Tensor, batch: Batch) -> Tensor:
        both = torch.cat([self.embedding_norm(embeddings), self.state_norm(states)], dim=1)
        return self.norm(self.block(self.merge(both), batch))


def build(load: Loader, config: V3Config, options: Options) -> Decoder:
    rope = config.rope_parameters.table(config.qk_rope_head_dim, options.positions, load.ops.device)
    layers, depth = load / "model.layers", config.num_hidden_layers

    def block(index: int) -> Block:
        load = layers / index
        attention = LatentAttention(load / "self_attn", config, rope, options)
        mlp: Sublayer
        if config.is_dense(index):
            mlp = MLP(load / "mlp", config.hidden_size, config.intermediate_size)
        else:
            mlp = MixtureOfExperts(load / "mlp", config)
        return Block(load, config, attention, mlp)

    blocks = [block(index) for index in range(depth)]
    mtp = (
        MultiTokenPrediction(layers / depth, config, block(depth)) if options.draft_layer else None
    )
    return Decoder(load, config, blocks, draft_layer=mtp)
