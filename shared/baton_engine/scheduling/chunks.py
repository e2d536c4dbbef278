"""Admits waiting sequences, and divides a step's chunk so that short prompts pass a long one.

Half of the chunk goes to prompts in the queue's order, so none can starve. The other half is
offered to prompts that are much shorter than the one in their way. What they leave goes in order.
"""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Protocol

from baton_engine.scheduling.order import QueueOrder
from baton_engine.scheduling.sequence import Phase, Sequence


@dataclass(frozen=True, slots=True)
class Demand:
    """What a sequence has yet to compute on this worker."""

    tokens: int
    first_key: bytes | None = None  # of the first page that it would add to the prefix cache


class Queue(Protocol):
    """The scheduler, as far as a chunk needs it."""

    @property
    def active(self) -> list[Sequence]: ...
    @property
    def waiting(self) -> list[Sequence]: ...
    @property
    def order(self) -> QueueOrder: ...
    def demand_of(self, sequence: Sequence) -> Demand: ...
    def awaits_prefetch(self, sequence: Sequence) -> bool: ...
    def admit(self, sequence: Sequence) -> bool: ...


def admit_and_divide_chunk(size: int, queue: Queue) -> Counter[Sequence]:
    """Each sequence's share. Waiting sequences are admitted as their turn comes."""
    chunk = _Chunk(size)
    if not queue.waiting and not any(sequence.uncomputed for sequence in queue.active):
        return chunk.shares  # a plain decode step, which should not walk the batch three times
    chunk.offer(_in_order(queue), keep=size // 2)
    if blocker := next(filter(chunk.wanted_by, queue.active), None):
        chunk.offer(_passing(blocker, queue))
    chunk.offer(_in_order(queue))
    return chunk.shares


class _Chunk:
    def __init__(self, size: int) -> None:
        self.shares = Counter[Sequence]()
        self._left = size

    def wanted_by(self, sequence: Sequence) -> int:
        return sequence.uncomputed - self.shares[sequence]

    def offer(self, sequences: Iterator[Sequence], keep: int = 0) -> None:
        """Give each all that it wants, until only `keep` tokens are left."""
        while self._left > keep and (sequence := next(sequences, None)):
            share = min(self.wanted_by(sequence), self._left - keep)
            self.shares[sequence] += share
            self._left -= share


def _in_order(queue: Queue) -> Iterator[Sequence]:
    """Behind one that lacks pages, others would keep taking them. So only those that have a
    right to preempt are admitted there."""
    is_blocked = False

    def may_run(sequence: Sequence) -> bool:
        nonlocal is_blocked
        if sequence.phase is not Phase.WAITING:
            return True
        if is_blocked and queue.order.victim_for(sequence) is None:
            return False
        if queue.awaits_prefetch(sequence):
            return False
        is_admitted = queue.admit(sequence)
        is_blocked |= not is_admitted
        return is_admitted

    return queue.order.turns(may_run)


def _passing(blocker: Sequence, queue: Queue) -> Iterator[Sequence]:
    """Those with at most half as much to compute as the blocker, shortest first."""
    ahead = queue.demand_of(blocker)
    lengths = {}
    admissible = [sequence for sequence in queue.waiting if not sequence.is_held_back]
    for sequence in queue.order.may_pass((*queue.active, *admissible), blocker):
        demand = queue.demand_of(sequence)
        # It would compute the blocker's pages again, which it can soon take from the cache.
        duplicates = demand.first_key is not None and demand.first_key == ahead.first_key
        if 2 * demand.tokens <= ahead.tokens and not duplicates:
            lengths[sequence] = demand.tokens

    has_room = True
    for sequence in sorted(lengths, key=lengths.__getitem__):
        if sequence.phase is Phase.WAITING and has_room and not queue.awaits_prefetch(sequence):
            has_room = queue.admit(sequence)
        yield sequence
