"""One layer's routed experts. A rank holds some of the layer's slots, and an expert in each."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import cycle, islice
from math import inf

import torch
from torch import Tensor

from baton_engine.models.batch import Batch
from baton_engine.models.experts.exchange import ExpertExchange
from baton_engine.models.experts.tokens import RoutedTokens
from baton_engine.models.experts.weights import ExpertWeights
from baton_engine.weights.loader import Loader
from baton_kernels import Activations, ExpertShard, take_rows

# [T, hidden] and any `router_inputs` → the chosen experts and their weights, both [T, count]
Router = Callable[..., tuple[Tensor, Tensor]]

# Of all ranks together. It bounds a rank's buffers even if every token chooses that rank.
SLICE_TOKENS = 16_384
# On a rank. For so few, waiting for the routing would cost more than sending them everywhere.
_BROADCAST_TOKENS = 16
_PERIOD = 240  # positions after which the choice among an expert's copies repeats


@dataclass(frozen=True)
class ExpertOptions:
    slots: Mapping[int, Sequence[int]]  # by layer: the expert in each slot, over all ranks
    are_counted: bool = False
    exchange: type[ExpertExchange] = ExpertExchange


class Experts:
    def __init__(
        self,
        load: Loader,
        options: ExpertOptions,
        layer: int,
        router: Router,
        read: Callable[[Sequence[int]], ExpertWeights],
        limit: float = inf,
    ) -> None:
        """`limit` is that of `MLP`."""
        slots = options.slots[layer]
        self.ops = load.ops
        self.topology = load.topology
        self.router = router
        self.limit = limit
        self.slot_count = len(slots)
        self.own_slots = load.topology.world.shard_range(len(slots))
        gate, up, down = read([slots[slot] for slot in self.own_slots])
        self.matrices = load.pack(gate), load.pack(up), load.pack(down)
        self.exchange = options.exchange(load.ops, load.topology, len(slots))
        self.slot_table = _slot_table(slots, self.matrices[0].data.device)
        self.counts = (
            load.counter(layer, len(slots), self.own_slots) if options.are_counted else None
        )

    def __call__(
        self,
        x: Activations,
        batch: Batch,
        shared: Tensor | None = None,
        router_inputs: Sequence[Tensor] = (),
    ) -> Tensor:
        """The experts' sum plus `shared`, which is the `term` of a row-parallel layer.

        Each of the `router_inputs` has a row for each token.
        """
        topology = self.topology
        heads = topology.heads
        if topology.world.size == 1 or (topology.all_reduces and heads is topology.world):
            own_sum = self._compute_in_slices(self._route(x, router_inputs, batch, slice(None)))
            return topology.sum_terms(self._add(own_sum, shared))
        # Ranks that split the heads hold the same tokens, so each routes only some of them.
        tokens = self._route(x, router_inputs, batch, slice(heads.rank, None, heads.size))
        if heads.size == 1:
            return self._exchange_in_slices(tokens, batch, shared)
        total = heads.gather_rows(self._exchange_in_slices(tokens, batch, None), len(x))
        return total if shared is None else self._add(total, topology.sum_terms(shared))

    def _route(
        self, x: Activations, router_inputs: Sequence[Tensor], batch: Batch, rows: slice
    ) -> RoutedTokens:
        x = take_rows(x, rows)
        slots, weights = self.router(x, *(each[rows] for each in router_inputs))
        if self.slot_table is not None:  # by position, so that a token's batch has no say
            slots = self.slot_table[slots, batch.own_positions[rows, None] % _PERIOD]
        if self.counts is not None and batch.size.is_padded:
            slots = slots.masked_fill(batch.own_padding()[rows, None], -1)
        return RoutedTokens(self.ops.input_for(x, self.matrices[0]), slots, weights)

    def _compute_in_slices(self, tokens: RoutedTokens) -> Tensor:
        count = len(tokens.slots)
        return _joined([self._compute(tokens[part]) for part in _slices(count, _parts(count))])

    def _exchange_in_slices(
        self, tokens: RoutedTokens, batch: Batch, addend: Tensor | None
    ) -> Tensor:
        exchange = self.exchange
        broadcasts = batch.size.is_padded or max(batch.routed) <= _BROADCAST_TOKENS
        send = exchange.broadcast if broadcasts else exchange.dispatch
        is_exact = self.ops.sums_exactly and not self.topology.all_reduces
        parts = _parts(sum(batch.routed))
        totals = []
        for slices in zip(*(_slices(count, parts) for count in batch.routed), strict=True):
            own = slices[self.topology.rank]
            dispatch = send(tokens[own], [each.stop - each.start for each in slices])
            sums = self._compute(
                dispatch.tokens, dispatch.pairs, torch.float64 if is_exact else None
            )
            totals.append(exchange.combine(dispatch, sums, None if addend is None else addend[own]))
        return _joined(totals)

    def _compute(
        self, tokens: RoutedTokens, pairs: int | None = None, dtype: torch.dtype | None = None
    ) -> Tensor:
        """For each token, the sum over those of its experts that this rank holds."""
        if self.counts is not None:
            slots = tokens.slots.flatten()
            self.counts.index_add_(0, slots.clamp(min=0), (slots >= 0).long())
        shard = None
        if self.topology.world.size > 1:
            shard = ExpertShard(self.own_slots.start, self.slot_count, pairs)
        return self.ops.experts(
            tokens.x, tokens.slots, tokens.weights, *self.matrices, dtype, shard, self.limit
        )

    def _add(self, x: Tensor, addend: Tensor | None) -> Tensor:
        return x if addend is None else self.ops.add(x, addend)


def _slot_table(slots: Sequence[int], device: torch.device) -> Tensor | None:
    """[experts, period]: each expert's copies, in turn. None if each slot holds its own number."""
    if list(slots) == list(range(len(slots))):
        return None
    copies: list[list[int]] = [[] for _ in set(slots)]
    for slot, expert in enumerate(slots):
        copies[expert].append(slot)
    table = [list(islice(cycle(own), _PERIOD)) for own in copies]
    return torch.tensor(table, dtype=torch.int32).to(device)


def _parts(tokens: int) -> int:
    return max(-(-tokens // SLICE_TOKENS), 1)


def _slices(count: int, parts: int) -> list[slice]:
    return [slice(count * part // parts, count * (part + 1) // parts) for part in range(parts)]


def _joined(parts: list[Tensor]) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(parts)
