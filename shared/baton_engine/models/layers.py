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
        self.ops, self.eps = load.ops, eps
        self.weight = load.vector("weight", width)

    def __call__(self, x: Tensor) -> Tensor:
        return self.ops.rms_norm(x, self.weight, self.eps)


class Linear:
    """Whole on every rank, or split over `group`. Either way every rank gets the whole result."""

    def __init__(
        self, load: Loader, name: str, inputs: int, outputs: int, group: Group | None = None
    ) -> None:
        self.ops, self.outputs, self.group = load.ops, outputs, group or Group(0, 1)
        self.weight = load.pack(load.weight(name, (outputs, inputs), self.group.share(outputs)))

    def __call__(self, x: Tensor, dtype: torch.dtype | None = None) -> Tensor:
        return self.group.join(self.ops.linear(x, self.weight, dtype), self.outputs)


class MLP:
    """down(silu(gate·x) ⊙ up·x)"""

    def __init__(self, load: Loader, hidden: int, width: int) -> None:
        self.ops, self.width, self.group = load.ops, width, load.topology.heads
        self.gate, self.up = (
            load.pack(load.weight(name, (width, hidden), self.group.share(width)))
            for name in ("gate_proj", "up_proj")
        )
        self.down = Linear(load, "down_proj", width, hidden, self.group)

    def __call__(self, x: Tensor, batch: Batch) -> Tensor:
        return self.down(self.group.join(self.ops.swiglu(x, self.gate, self.up), self.width))


def head_rows(heads: range, width: int) -> range:
    """The rows of a projection that produce these heads."""
    return range(heads.start * width, heads.stop * width)
