"""Dispatch takes tokens to the ranks that hold their experts, and combine brings the sums back.

Across nodes a token takes two hops. It crosses to each other node once, to the rank in the same
place there, which passes it on within its node. On the way back, each hop sums what it gets.
"""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from baton_engine.distributed.topology import Group, Topology
from baton_engine.models.experts.tokens import RoutedTokens
from baton_kernels import Ops


@dataclass(frozen=True, slots=True)
class _Hop:
    group: Group
    first_slot: int  # that the group's first member leads to
    slots_each: int
    sent: list[int]  # rows, for each member
    received: list[int]


@dataclass(frozen=True, slots=True)
class Dispatch:
    """The tokens that came to this rank, and their way back."""

    tokens: RoutedTokens
    pairs: int | None  # how many of their choices fall on this rank, if the host knows
    # For each hop: where each member's copy of each row went, or None if all went to all.
    hops: list[tuple[_Hop, Tensor | None]]


class ExpertExchange:
    """`counts` is always the number of tokens on each rank of the worker."""

    def __init__(self, ops: Ops, topology: Topology, slots: int) -> None:
        self.ops = ops
        self.topology = topology
        self.slots_per_rank = slots // topology.world.size

    def dispatch(self, tokens: RoutedTokens, counts: list[int]) -> Dispatch:
        """Each token goes only where it is wanted. The host has to wait for the routing."""
        ranks = self.topology.world.size
        tallies = self.gather_tallies(tokens.slots, counts)
        pairs, by_rank, by_node = np.split(tallies, [ranks, 2 * ranks], axis=1)
        rows = tokens.packed()
        hops: list[tuple[_Hop, Tensor | None]] = []
        for hop in self._hops(by_rank, by_node):
            places = _places(tokens.unpack(rows).slots, hop)
            rows = hop.group.all_to_all(_copies(rows, places, hop), hop.sent, hop.received)
            hops.append((hop, places))
        return Dispatch(tokens.unpack(rows), int(pairs[:, self.topology.rank].sum()), hops)

    def broadcast(self, tokens: RoutedTokens, counts: list[int]) -> Dispatch:
        """Each token goes to every rank, so no shape depends on the routing."""
        to_each = np.array(counts)[:, None]
        by_rank = to_each.repeat(self.topology.world.size, axis=1)
        by_node = to_each.repeat(self.topology.across_nodes.size, axis=1)
        rows = tokens.packed()
        hops = self._hops(by_rank, by_node)
        for hop in hops:
            rows = hop.group.concatenate(rows, hop.received)
        return Dispatch(tokens.unpack(rows), None, [(hop, None) for hop in hops])

    def combine(self, dispatch: Dispatch, sums: Tensor, addend: Tensor | None) -> Tensor:
        """From this rank's sum for each token that came, the totals of the tokens that left."""
        first, *later = dispatch.hops
        for hop, places in reversed(later):
            sums = self._sum_replies(hop, places, sums, sums.dtype, None)
        return self._sum_replies(*first, sums, self.ops.activation_dtype, addend)

    def gather_tallies(self, slots: Tensor, counts: list[int]) -> np.ndarray:
        """Every rank's `tally`, on the host."""
        return self.topology.world.gather_to_host(self.tally(slots)).numpy()

    def tally(self, slots: Tensor) -> Tensor:
        """The choices that fall on each rank, then the tokens for each rank, then for each node."""
        matches = _matches(slots, 0, self.slots_per_rank, self.topology.world.size)
        by_rank = matches.any(2)  # [ranks, T]
        by_node = by_rank.unflatten(0, (self.topology.across_nodes.size, -1)).any(1)
        return torch.cat([matches.sum((1, 2)), by_rank.sum(1), by_node.sum(1)])

    def _hops(self, by_rank: np.ndarray, by_node: np.ndarray) -> list[_Hop]:
        """From the number of tokens that each rank has for each rank, and for each node."""
        across = self.topology.across_nodes
        within = self.topology.node
        slots_per_node = self.slots_per_rank * within.size
        # A rank's neighbours get the tokens of the ranks in its place on all nodes.
        between_nodes = by_node.reshape(across.size, within.size, -1)[:, within.rank]
        by_place = by_rank.reshape(across.size, within.size, across.size, within.size).sum(0)
        hops = [
            _hop(across, 0, slots_per_node, between_nodes),
            _hop(
                within, across.rank * slots_per_node, self.slots_per_rank, by_place[:, across.rank]
            ),
        ]
        return [hop for hop in hops if hop.group.size > 1]

    def _sum_replies(
        self,
        hop: _Hop,
        places: Tensor | None,
        sums: Tensor,
        dtype: torch.dtype,
        addend: Tensor | None,
    ) -> Tensor:
        replies = hop.group.all_to_all(sums, hop.received, hop.sent)
        if places is None:
            replies = replies.unflatten(0, (hop.group.size, hop.sent[0])).transpose(0, 1)
        return self.ops.sum_rows(replies, places, dtype, addend)


def _hop(group: Group, first_slot: int, slots_each: int, rows: np.ndarray) -> _Hop:
    """`rows` is [sender, receiver]."""
    sent = rows[group.rank].tolist()
    received = rows[:, group.rank].tolist()
    return _Hop(group, first_slot, slots_each, sent, received)


def _matches(slots: Tensor, first_slot: int, slots_each: int, members: int) -> Tensor:
    """[members, T, count]: whether each choice falls on each member."""
    owners = (slots - first_slot) // slots_each
    return owners == torch.arange(members, device=slots.device)[:, None, None]


def _places(slots: Tensor, hop: _Hop) -> Tensor:
    """[T, members]: where each member's copy of a row stands among those sent, or −1."""
    is_wanted = _matches(slots, hop.first_slot, hop.slots_each, hop.group.size).any(2)
    places = is_wanted.flatten().cumsum(0, dtype=torch.int32).view_as(is_wanted) - 1
    return places.where(is_wanted, -1).T


def _copies(rows: Tensor, places: Tensor, hop: _Hop) -> Tensor:
    sources = torch.empty(sum(hop.sent) + 1, dtype=torch.int64, device=rows.device)
    sources[places] = torch.arange(len(rows), device=rows.device)[:, None]  # −1 is the spare last
    return rows[sources[:-1]]
