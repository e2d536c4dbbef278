"""Routed experts, spread over all the ranks of a worker."""

from collections.abc import Callable

import torch
from torch import Tensor

from baton_engine.models.batch import Batch
from baton_engine.weights.loader import Loader, Weight

# [T, hidden] → the chosen experts and their weights, both [T, count]
Router = Callable[[Tensor], tuple[Tensor, Tensor]]

# transformers' own names, under which it saves with `save_original_format=False`.
FUSED_GATE_UP, FUSED_DOWN = "experts.gate_up_proj", "experts.down_proj"


class Experts:
    def __init__(
        self, load: Loader, router: Router, gate: Weight, up: Weight, down: Weight
    ) -> None:
        """The weights are stacks of this rank's `world.share` of the experts."""
        self.ops, self.topology, self.router = load.ops, load.topology, router
        self.matrices = load.pack(gate), load.pack(up), load.pack(down)
        self.held = self.matrices[0].shape[0]

    def __call__(self, x: Tensor, batch: Batch) -> Tensor:
        if self.topology.world.size == 1:
            return self.ops.experts(x, *self.router(x), *self.matrices)
        # Ranks that split the heads hold the same tokens, so each routes only some of them.
        heads = self.topology.heads
        return heads.collect(self._visit_experts(heads.deal(x), batch.routed), len(x))

    def _visit_experts(self, x: Tensor, routed: list[int]) -> Tensor:
        """Every token goes to every rank, which replies with the sum over its own experts.

        Sending only to the chosen ranks would move less, but the sizes would depend on the routing,
        which the host would have to wait for and a CUDA graph could not hold.
        """
        world, fields = self.topology.world, (x, *self.router(x))
        own = [len(x)] * world.size
        parcels = world.all_to_all(_join_bytes(fields).repeat(world.size, 1), own, routed)
        guests, chosen, weights = _split_bytes(parcels, fields)
        local = (chosen % self.held).where(chosen // self.held == world.rank, -1)
        exact = torch.float64 if self.ops.batch_invariant else x.dtype
        replies = self.ops.experts(guests, local, weights, *self.matrices, exact)
        return world.all_to_all(replies, routed, own).view(world.size, *x.shape).sum(0).to(x.dtype)


def fused_experts(
    load: Loader, gate_up: str, down: str, count: int, hidden: int, width: int
) -> tuple[Weight, Weight, Weight]:
    """This rank's gate, up and down, from two tensors that hold every expert's."""
    own = load.topology.world.share(count)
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
    for view, part in zip(views, rows.split([v.shape[1] for v in views], dim=1), strict=True):
        view.copy_(part)
    return fields
