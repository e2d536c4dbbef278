"""Spreads one layer's experts over ranks, so that the busiest rank has as few tokens as it can.

Every rank computes this for itself, so ties go to the lowest index and sums do not depend on order.
"""

import heapq
from collections.abc import Iterator, Sequence
from math import fsum

import numpy as np

Packing = list[list[int]]  # the items in each bin: the experts of each rank, or groups of each node

# The busiest rank over the mean. Below the first a search stops, and above the second it goes on
# to placements that copy other experts or that spread a group over nodes.
_BALANCED = 1.005
_ACCEPTABLE = 1.05
_LEAST_RELIEF = 1e-4  # of the mean, for a swap to be worth making


def pack_experts(
    loads: Sequence[float], slots: int, ranks: int, nodes: int = 1, groups: int = 1
) -> Packing:
    """Each rank gets `slots / ranks` different experts, and each expert at least one slot."""
    best: Packing = []
    for packing in _candidates(loads, slots, ranks, nodes, groups):
        if not best or imbalance(packing, loads) < imbalance(best, loads):
            best = packing
        if imbalance(best, loads) <= _ACCEPTABLE:
            break
    return best


def imbalance(packing: Packing, loads: Sequence[float]) -> float:
    """The busiest rank's load over the mean, when an expert's copies share its load equally."""
    shares = np.divide(loads, np.bincount(np.ravel(packing))).tolist()
    busiest = max(fsum(shares[expert] for expert in experts) for experts in packing)
    return busiest * len(packing) / fsum(loads)


def _candidates(
    loads: Sequence[float], slots: int, ranks: int, nodes: int, groups: int
) -> Iterator[Packing]:
    """In order of preference."""
    if nodes > 1 and groups % nodes == 0 and slots // ranks <= len(loads) // nodes:
        yield _pack_by_node(loads, slots, ranks, nodes, groups)
    # The smallest copies do not always pack best: 12 equal ones load 8 ranks worse than 8 do.
    mean = fsum(loads) / ranks
    tried = []
    for fraction in (0, 1, 0.8, 0.65, 0.5, 0.4, 0.3):
        copies = _count_copies(loads, slots, ranks, small_enough=mean * fraction)
        if copies not in tried:
            tried.append(copies)
            yield _pack(loads, copies, ranks)


def _pack_by_node(
    loads: Sequence[float], slots: int, ranks: int, nodes: int, groups: int
) -> Packing:
    """Keeps each group on one node, so that a token's experts are on few nodes."""
    members = np.arange(len(loads)).reshape(groups, -1)
    group_loads = [fsum(loads[expert] for expert in group) for group in members.tolist()]
    packing = []
    for node_groups in _pack(group_loads, [1] * groups, nodes):
        experts = members[node_groups].ravel().tolist()
        node_loads = [loads[expert] for expert in experts]
        copies = _count_copies(node_loads, slots // nodes, ranks // nodes)
        for held in _pack(node_loads, copies, ranks // nodes):
            packing.append([experts[index] for index in held])
    return packing


def _count_copies(
    loads: Sequence[float], slots: int, ranks: int, small_enough: float = 0
) -> list[int]:
    """Spare slots go to the greatest load per copy, and once that is small enough to the least."""
    copies = [1] * len(loads)
    spare = slots - len(loads)
    busiest = [(-load, expert) for expert, load in enumerate(loads)]
    heapq.heapify(busiest)
    while spare and -busiest[0][0] > small_enough:
        _, expert = heapq.heappop(busiest)
        copies[expert] += 1
        spare -= 1
        if copies[expert] < ranks:
            heapq.heappush(busiest, (-loads[expert] / copies[expert], expert))
    for expert in sorted(range(len(loads)), key=lambda expert: loads[expert]):
        extra = min(spare, ranks - copies[expert])
        copies[expert] += extra
        spare -= extra
    return copies


def _pack(loads: Sequence[float], copies: Sequence[int], bins: int) -> Packing:
    """Heaviest first, into the emptiest bins, which always leaves enough bins for later copies."""
    shares = [load / count for load, count in zip(loads, copies, strict=True)]
    packing: Packing = [[] for _ in range(bins)]
    emptiest = [(0, 0.0, index) for index in range(bins)]
    for item in sorted(range(len(loads)), key=lambda item: -shares[item]):
        chosen = [heapq.heappop(emptiest) for _ in range(copies[item])]
        for size, total, index in chosen:
            packing[index].append(item)
            heapq.heappush(emptiest, (size + 1, total + shares[item], index))
    return _improve_by_swaps(packing, shares)


def _improve_by_swaps(packing: Packing, shares: Sequence[float]) -> Packing:
    """Repeats the exchange of two items that most relieves the heaviest bin, while one does."""
    items = np.array(packing)  # [bins, size]
    weights = np.array(shares)[items]
    totals = np.array([fsum(row) for row in weights.tolist()])
    mean = fsum(totals) / len(totals)
    holds = np.zeros((len(items), len(shares)), dtype=bool)  # [bins, all items]
    np.put_along_axis(holds, items, values=True, axis=1)
    while totals.max() > mean * _BALANCED:
        heavy = totals.argmax()
        moved = weights[heavy, :, None, None] - weights  # [size, bins, size]
        # What the heavier of the two bins then has, below what the heaviest has now.
        relief = np.minimum(moved, (totals[heavy] - totals)[:, None] - moved)
        relief[:, holds[heavy][items]] = 0
        relief[holds[:, items[heavy]].T] = 0
        own, other, theirs = np.unravel_index(relief.argmax(), relief.shape)
        if relief[own, other, theirs] <= mean * _LEAST_RELIEF:
            break
        pair = [heavy, other]
        places = [own, theirs]
        holds[pair, items[pair, places]] = False
        items[pair, places] = items[pair, places][::-1]
        weights[pair, places] = weights[pair, places][::-1]
        holds[pair, items[pair, places]] = True
        totals[heavy] -= moved[own, other, theirs]
        totals[other] += moved[own, other, theirs]
    return [sorted(row) for row in items.tolist()]
