"""The plainest router, which several families share."""

import torch
from torch import Tensor

from baton_engine.models.config import DecoderConfig
from baton_engine.models.layers import Linear
from baton_engine.weights.loader import Loader
from baton_kernels import Activations


class SoftmaxRouter:
    """The experts with the highest logits, weighted by the softmax of those logits alone."""

    def __init__(self, load: Loader, name: str, config: DecoderConfig) -> None:
        self.ops = load.ops
        self.gate = Linear(load, name, config.hidden_size, config.expert_count)
        self.per_token = config.expert_shape.per_token

    def __call__(self, x: Activations) -> tuple[Tensor, Tensor]:
        return self.ops.route_softmax(self.gate(x, torch.float32), self.per_token)
