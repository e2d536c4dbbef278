"""Meta tensors hold no routing, so a rehearsal supplies what the host would have read."""

from functools import cache
from typing import Literal

import numpy as np
import torch
from torch import Tensor

from baton_engine.models.config import ExpertShape
from baton_engine.models.experts import ExpertExchange
from baton_engine.models.experts.layer import SLICE_TOKENS
from baton_kernels import Ops

# "even" is the router's choice from random scores. "worst" sends every token to the first experts.
Routing = Literal["even", "worst"]


def exchange_with(shape: ExpertShape, routing: Routing) -> type[ExpertExchange]:
    known: dict[int, np.ndarray] = {}  # every layer has the same tallies

    class RehearsedExchange(ExpertExchange):
        def gather_tallies(self, slots: Tensor, counts: list[int]) -> np.ndarray:
            self.topology.world.all_gather(self.tally(slots))
            for count in set(counts) - known.keys():
                known[count] = self.tally(_choices(shape, routing)[:count]).numpy()
            return np.stack([known[count] for count in counts])

    return RehearsedExchange


@cache
def _choices(shape: ExpertShape, routing: Routing) -> Tensor:
    if routing == "worst":
        return torch.arange(shape.per_token).expand(SLICE_TOKENS, -1)
    logits = torch.randn(SLICE_TOKENS, shape.count, generator=torch.Generator().manual_seed(0))
    chosen, _ = Ops(torch.float32).route_grouped(
        logits,
        torch.zeros(shape.count),
        groups=shape.groups,
        kept_groups=shape.groups_per_token,
        count=shape.per_token,
        normalise=False,
        scale=1,
    )
    return chosen
