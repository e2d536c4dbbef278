"""V4's mixture of experts, whose first layers choose by the token alone."""

from collections.abc import Sequence

import torch
from torch import Tensor

from baton_engine.models.batch import Batch
from baton_engine.models.deepseek_v4.config import V4Config
from baton_engine.models.experts import ExpertOptions, Experts
from baton_engine.models.experts.weights import ExpertWeights, separate_experts
from baton_engine.models.layers import MLP, Linear
from baton_engine.weights.loader import Loader
from baton_kernels import Activations

TOKENS = "tokens"  # in `Batch.shared`
_NAMES = "w1", "w3", "w2"  # of gate, up and down


class ScoreRouter:
    """The experts with the highest √softplus(gate·x) + bias, weighted without the bias."""

    def __init__(self, load: Loader, config: V4Config) -> None:
        self.ops = load.ops
        self.gate = Linear(load, "gate", config.hidden_size, config.n_routed_experts)
        self.bias = load.vector("gate.bias", config.n_routed_experts)
        self.count = config.num_experts_per_tok
        self.scale = config.routed_scaling_factor

    def __call__(self, x: Activations) -> tuple[Tensor, Tensor]:
        logits = self.gate(x, torch.float32)
        return self.ops.route_softplus(logits, self.bias, self.count, self.scale)


class HashRouter:
    """The experts in the token's row of a table, weighted as `ScoreRouter` would."""

    def __init__(self, load: Loader, config: V4Config) -> None:
        self.ops = load.ops
        self.gate = Linear(load, "gate", config.hidden_size, config.n_routed_experts)
        shape = config.vocab_size, config.num_experts_per_tok
        self.tid2eid = load.indices("gate.tid2eid", shape, config.n_routed_experts)
        self.scale = config.routed_scaling_factor

    def __call__(self, x: Activations, tokens: Tensor) -> tuple[Tensor, Tensor]:
        logits = self.gate(x, torch.float32)
        return self.ops.route_hashed(logits, self.tid2eid, tokens, self.scale)


class MixtureOfExperts:
    def __init__(self, load: Loader, config: V4Config, options: ExpertOptions, layer: int) -> None:
        hidden = config.hidden_size
        width = config.moe_intermediate_size
        limit = config.swiglu_limit

        def read(experts: Sequence[int]) -> ExpertWeights:
            return separate_experts(load, experts, hidden, width, _NAMES)

        self.routes_by_token = config.routes_by_token(layer)
        router = (HashRouter if self.routes_by_token else ScoreRouter)(load, config)
        self.experts = Experts(load, options, layer, router, read, limit)
        self.shared_experts = MLP(load / "shared_experts", hidden, width, _NAMES, limit)

    def __call__(self, x: Activations, batch: Batch) -> Tensor:
        tokens = [batch.shared[TOKENS]] if self.routes_by_token else []
        return self.experts(x, batch, self.shared_experts.term(x), router_inputs=tokens)
