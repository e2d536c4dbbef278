"""Routed experts, spread over all the ranks of a worker."""

from collections.abc import Callable

import torch
from torch import Tensor

from baton_engine.models.batch import Batch
from baton_engine.weights.formats import Weight
from baton_engine.weights.loader import Loader

# [T, hidden] → the chosen experts and their weights, both [T, count]
Router = Callable[[Tensor], tuple[Tensor, Tensor]]

# transformers' own names, under which it saves with `save_original_format=False`.
FUSED_GATE_UP = "experts.gate_up_proj"
FUSED_DOWN = "experts.down_proj"


class Experts:
    def __init__(
        self, load: Loader, router: Router, gate: Weight, up: Weight, down: Weight
    ) -> None:
        """The weights are stacks of this rank's `world.shard_range` of the experts."""
        self.ops = load.ops
        self.topology = load.topology
        self.router = router
        self.matrices = load.pack(gate), load.pack(up), load.pack(down)
        self.local_experts = self.matrices[0].shape[0]

    def __call__(self, x: Tensor, batch: Batch) -> Tensor:
        if self.topology.world.size == 1:
            return self.ops.experts(x, *self.router(x), *self.matrices)
        # Ranks that split the heads hold the same tokens, so each routes only some of them.
        heads = self.topology.heads
        out = self._dispatch_and_combine(heads.shard_rows(x), batch.routed)
        return heads.gather_rows(out, len(x))

    def _dispatch_and_combine(self, x: Tensor, routed: list[int]) -> Tensor:
        """Every token goes to every rank, which replies with the sum over its own experts.

        Sending only to the chosen ranks would move less, but the sizes would depend on the routing,
        which the host would have to wait for and a CUDA graph could not hold.
        """
        world = self.topology.world
        fields = (x, *self.router(x))
        own = [len(x)] * world.size
        dispatched = world.all_to_all(_join_bytes(fields).repeat(world.size, 1), own, routed)
        tokens, chosen, weights = _split_bytes(dispatched, fields)
        is_local = chosen // self.local_experts == world.rank
        local = (chosen % self.local_experts).where(is_local, -1)
        exact = torch.float64 if self.ops.batch_invariant else x.dtype
        outputs = self.ops.experts(tokens, local, weights, *self.matrices, exact)
        partial_sums = world.all_to_all(outputs, routed, own).view(world.size, *x.shape)
        return partial_sums.sum(0).to(x.dtype)


def fused_experts(
    load: Loader, gate_up: str, down: str, count: int, hidden: int, width: int
) -> tuple[Weight, Weight, Weight]:
    """This rank's gate, up and down, from two tensors that hold every expert's."""
    own = load.topology.world.shard_range(count)
    both = load.weight(gate_up, (count, 2 * width, hidden), own)
    return (
        both.map(lambda weight: weight[:, :width]),
        both.map(lambda weight: weight[:, width:]),
        load.weight(down, (count, hidden, width), own),
    )


def _join_bytes(fields: tuple[Tensor, ...]) -> Tensor:
    """Rows of several types side by side, so that one collective carries them all."""
    return torch.cat([field.view(torch.uint8) for field in fields], dim=1)


def _split_bytes(rows: Tensor, like: tuple[Tensor, ...]) -> list[Tensor]:
    fields = [field.new_empty(len(rows), field.shape[1]) for field in like]
    views = [field.view(torch.uint8) for field in fields]
    parts = rows.split([view.shape[1] for view in views], dim=1)
    for view, part in zip(views, parts, strict=True):
        view.copy_(part)
    return fields
