"""Layers that every architecture uses.

Tensor parallelism splits a matrix only by its output rows, and gathers the results. Splitting the
input columns would save a collective, but its sum over ranks would round differently at each width.
"""

import torch
from torch import Tensor

from baton_engine.distributed.topology import Group
from baton_engine.models.batch import Batch
from baton_engine.weights.loader import Loader


class RMSNorm:
    def __init__(self, load: Loader, width: int, eps: float) -> None:
        self.ops = load.ops
        self.eps = eps
        self.weight = load.vector("weight", width)

    def __call__(self, x: Tensor) -> Tensor:
        return self.ops.rms_norm(x, self.weight, self.eps)


class Linear:
    """Whole on every rank, or split over `group`. Either way every rank gets the whole result."""

    def __init__(
        self, load: Loader, name: str, inputs: int, outputs: int, group: Group | None = None
    ) -> None:
        self.ops = load.ops
        self.outputs = outputs
        self.group = group or Group(0, 1)
        rows = self.group.shard_range(outputs)
        self.weight = load.pack(load.weight(name, (outputs, inputs), rows))

    def __call__(self, x: Tensor, dtype: torch.dtype | None = None) -> Tensor:
        return self.group.gather_columns(self.ops.linear(x, self.weight, dtype), self.outputs)


class MLP:
    """down(silu(gate·x) ⊙ up·x)"""

    def __init__(self, load: Loader, hidden: int, width: int) -> None:
        self.ops = load.ops
        self.width = width
        self.group = load.topology.heads
        rows = self.group.shard_range(width)
        self.gate_proj = load.pack(load.weight("gate_proj", (width, hidden), rows))
        self.up_proj = load.pack(load.weight("up_proj", (width, hidden), rows))
        self.down_proj = Linear(load, "down_proj", width, hidden, self.group)

    def __call__(self, x: Tensor, batch: Batch) -> Tensor:
        inner = self.ops.swiglu(x, self.gate_proj, self.up_proj)
        return self.down_proj(self.group.gather_columns(inner, self.width))


def head_rows(heads: range, width: int) -> range:
    """The rows of a projection that produce these heads."""
    return range(heads.start * width, heads.stop * width)
