"""Layers that every architecture uses."""

from itertools import groupby
from math import inf
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from baton_engine.distributed.topology import Group
from baton_engine.models.batch import Batch
from baton_engine.weights.formats import Weight
from baton_engine.weights.loader import Loader
from baton_kernels import Activations, unquantised

MLP_NAMES = "gate_proj", "up_proj", "down_proj"


class Residual(NamedTuple):
    """stream + scale·update. The next norm does that sum, in the same pass over the rows."""

    stream: Tensor
    update: Tensor | None = None
    scale: float = 1
    mixing: Tensor | None = None  # with hyper-connections, how the update enters each stream


class RMSNorm:
    def __init__(self, load: Loader, width: int, eps: float, *, for_fp8: bool = False) -> None:
        """`for_fp8` says that FP8 matrices read the result, which may then come quantised."""
        self.ops = load.ops
        self.eps = eps
        self.for_fp8 = for_fp8
        self.weight = load.vector("weight", width)

    def __call__(self, x: Residual) -> Activations:
        return self.sum_and_norm(x)[1]

    def sum_and_norm(self, x: Residual) -> tuple[Tensor, Activations]:
        return self.ops.add_norm(
            x.stream, x.update, x.scale, self.weight, self.eps, for_fp8=self.for_fp8
        )


class Linear:
    """Whole on every rank, or split by outputs over `group`. Every rank gets the whole result."""

    def __init__(
        self, load: Loader, name: str, inputs: int, outputs: int, group: Group | None = None
    ) -> None:
        self.ops = load.ops
        self.outputs = outputs
        self.group = group or Group(0, 1)
        rows = self.group.shard_range(outputs)
        self.weight = load.pack(load.weight(name, (outputs, inputs), rows))

    def __call__(self, x: Activations, dtype: torch.dtype | None = None) -> Tensor:
        return self.group.gather_columns(self.ops.linear(x, self.weight, dtype), self.outputs)


class MergedLinear:
    """Several matrices with one input. Neighbours that are stored alike make one product."""

    def __init__(self, load: Loader, *weights: Weight) -> None:
        self.ops = load.ops
        runs = [list(run) for _, run in groupby(weights, lambda weight: weight.kind)]
        self.matrices = [load.pack(*run) for run in runs]
        self.widths = [[len(weight.parts[0]) for weight in run] for run in runs]

    def __call__(self, x: Activations) -> list[Tensor]:
        outputs: list[Tensor] = []
        for matrix, widths in zip(self.matrices, self.widths, strict=True):
            outputs += self.ops.linear(x, matrix).split_with_sizes(widths, dim=1)
        return outputs


class RowParallelLinear:
    """Its input is split over the ranks that split the heads, as `shard_range` says.

    If the topology all-reduces, a rank multiplies its own inputs, and the ranks' terms are summed.
    That sum rounds differently at each width. Otherwise the inputs are gathered, a rank computes
    some of the outputs, and those are gathered: a collective more, for the same bits at any width.
    """

    def __init__(self, load: Loader, name: str, inputs: int, outputs: int) -> None:
        self.ops = load.ops
        self.topology = load.topology
        self.inputs = inputs
        self.margins = 0, 0  # zeros that pad this rank's inputs to whole blocks of the weight
        heads = load.topology.heads
        if load.topology.all_reduces and heads.size > 1:
            self.gathered = Group(0, 1)
            weight = self._own_columns(load.weight(name, (outputs, inputs)), heads)
        else:
            self.gathered = heads
            weight = load.weight(name, (outputs, inputs), heads.shard_range(outputs))
        self.outputs = outputs
        self.weight = load.pack(weight)
        takes_input_as_is = self.gathered.size == 1 and not any(self.margins)
        self.takes_fp8 = takes_input_as_is and self.weight.scales is not None

    def __call__(self, x: Activations) -> Tensor:
        return self.topology.sum_terms(self.term(x))

    def term(self, x: Activations) -> Tensor:
        """What `Topology.sum_terms` makes the result of."""
        if any(self.margins):
            x = pad(unquantised(x), self.margins)
        if self.gathered.size > 1:
            x = self.gathered.gather_columns(unquantised(x), self.inputs)
        return self.gathered.gather_columns(self.ops.linear(x, self.weight), self.outputs)

    def _own_columns(self, weight: Weight, heads: Group) -> Weight:
        own = heads.shard_range(self.inputs)
        block = weight.encoding.column_block
        start = min(own.start, self.inputs - 1) // block * block  # a rank may have no inputs
        stop = min(-(-own.stop // block) * block, self.inputs)
        self.margins = own.start - start, stop - own.stop
        return weight.encoding.take_columns(weight, range(start, stop))


class MLP:
    """down(silu(gate·x) ⊙ up·x), where gate·x is capped at `limit` and up·x at ±`limit`."""

    def __init__(
        self,
        load: Loader,
        hidden: int,
        width: int,
        names: tuple[str, str, str] = MLP_NAMES,
        limit: float = inf,
    ) -> None:
        gate, up, down = names
        self.ops = load.ops
        self.topology = load.topology
        self.limit = limit
        rows = load.topology.heads.shard_range(width)
        self.gate_proj = load.pack(load.weight(gate, (width, hidden), rows))
        self.up_proj = load.pack(load.weight(up, (width, hidden), rows))
        self.down_proj = RowParallelLinear(load, down, width, hidden)

    def __call__(self, x: Activations, batch: Batch) -> Tensor:
        return self.topology.sum_terms(self.term(x))

    def term(self, x: Activations) -> Tensor:
        return self.down_proj.term(self.ops.swiglu(x, self.gate_proj, self.up_proj, self.limit))


def head_rows(heads: range, width: int) -> range:
    """The rows of a projection that produce these heads."""
    return range(heads.start * width, heads.stop * width)
