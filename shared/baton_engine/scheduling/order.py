"""The queue order: who goes next, and who is preempted.

A higher level goes first. Within a level, the owner goes first who has been served the fewest
tokens for its weight. Within an owner, a higher priority goes first, and then the earlier arrival.
"""

import time
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator
from itertools import chain

from baton_core.generation import Caller
from baton_engine.scheduling.sequence import Sequence

# A running sequence counts for up to this many of the tokens that it has yet to be served.
# Otherwise all the rows that fall free in one step would go to the same owner.
_EXPECTED_TOKENS = 256
_PATIENCE_TOKENS = 1024  # that an owner with a backlog falls behind before it may preempt
_AGEING_CHECKS = 10  # in each ageing period


class QueueOrder:
    def __init__(
        self, waiting: list[Sequence], active: list[Sequence], ageing_seconds: float
    ) -> None:
        """It reads the scheduler's two lists as they change."""
        self._waiting = waiting
        self._active = active
        self._ageing_seconds = ageing_seconds
        self._ages_at = 0.0
        self._served: dict[str, float] = {}  # by owner, in tokens over its weight
        self._present = Counter[str]()  # each owner's sequences, waiting or active

    def arrive(self, sequence: Sequence) -> None:
        """Call it before the sequence joins the queue.

        An owner saves up no credit while it has nothing waiting, and leaves no debt by going away.
        """
        waiting = {each.caller.owner for each in self._waiting}
        served = self._served
        uncontended = max((served[other] for other in self._present), default=0)
        least = min((served[other] for other in waiting), default=uncontended)
        for absent in served.keys() - self._present.keys():
            if served[absent] <= least or not self._present:
                del served[absent]
        owner = sequence.caller.owner
        served[owner] = max(served.get(owner, 0), least)
        self._present[owner] += 1

    def leave(self, sequence: Sequence) -> None:
        self._present -= Counter([sequence.caller.owner])

    def charge(self, sequence: Sequence, tokens: int) -> None:
        self._served[sequence.caller.owner] += tokens / sequence.caller.weight

    def age(self) -> None:
        """In each period, promote the oldest sequence that waits behind a higher priority.

        Promoting all of them would leave priorities without effect in a long queue.
        """
        now = time.monotonic()
        if now < self._ages_at or not self._waiting:
            return
        self._ages_at = now + self._ageing_seconds / _AGEING_CHECKS
        ranks = {_rank(each): each for each in (*self._waiting, *self._active)}
        overdue = (
            sequence
            for sequence in sorted(self._waiting, key=lambda each: each.arrived_at)
            if not sequence.is_promoted
            and now - sequence.arrived_at >= self._ageing_seconds
            and any(_has_priority(other, sequence) for other in ranks.values())
        )
        if oldest := next(overdue, None):
            oldest.is_promoted = True
            self._ages_at = now + self._ageing_seconds

    def turns(self, may_run: Callable[[Sequence], bool]) -> Iterator[Sequence]:
        """The active sequences with a prompt to compute, and the waiting ones that `may_run`.

        A waiting one that may not run keeps those of its own rank behind it.
        """
        computing = (sequence for sequence in self._active if sequence.uncomputed)
        admissible = (sequence for sequence in self._waiting if sequence.is_admissible)
        lines: dict[_Rank, deque[Sequence]] = {}
        for sequence in chain(computing, admissible):
            lines.setdefault(_rank(sequence), deque()).append(sequence)
        standings = self._standings()
        seniority = {owner: place for place, owner in enumerate(self._present)}

        def turn(rank: _Rank) -> tuple[bool, int, float, int, int]:
            is_promoted, level, owner, priority = rank
            return not is_promoted, -level, standings[owner], seniority[owner], -priority

        while lines:
            rank = min(lines, key=turn)
            sequence = lines[rank].popleft()
            runs = may_run(sequence)
            if not (runs and lines[rank]):
                del lines[rank]
            if runs:
                tokens = max(sequence.uncomputed, _expected_tokens(sequence))
                standings[sequence.caller.owner] += tokens / sequence.caller.weight
                yield sequence

    def may_pass(self, sequences: Iterable[Sequence], blocker: Sequence) -> Iterator[Sequence]:
        """Those that would not take the blocker's turn from another owner or a higher priority."""
        standings = self._standings()
        limit = standings[blocker.caller.owner]
        for sequence in sequences:
            is_due = standings[sequence.caller.owner] <= limit
            is_outranked = _has_priority(blocker, sequence)
            if _has_priority(sequence, blocker) or (is_due and not is_outranked):
                yield sequence

    def victim_for(self, sequence: Sequence) -> Sequence | None:
        """The active sequence that should give way to this waiting one, if any should."""
        held = Counter(each.caller.owner for each in self._active)
        standings = self._standings() if len(self._present) > 1 else {}

        callers = {each.caller.owner: each.caller for each in self._active}
        debtors = {
            owner
            for owner, caller in callers.items()
            if self._is_owed_row(sequence, caller, held, standings)
        }

        def gives_way(other: Sequence) -> bool:
            is_equal = other.caller.level == sequence.caller.level
            return _has_priority(sequence, other) or (is_equal and other.caller.owner in debtors)

        candidates = [other for other in self._active if not other.is_promoted and gives_way(other)]
        return max(reversed(candidates), key=lambda other: _exposure(other, held), default=None)

    def sort_active(self) -> None:
        """So that the last is the one to preempt when pages run out."""
        if len(set(map(_rank, self._active))) > 1:
            held = Counter(each.caller.owner for each in self._active)
            self._active.sort(key=lambda sequence: _exposure(sequence, held))

    def _is_owed_row(
        self, sequence: Sequence, theirs: Caller, held: Counter[str], standings: dict[str, float]
    ) -> bool:
        """Only a sequence that has never run may claim one, or two would take turns for ever."""
        own = sequence.caller
        if sequence.admissions or own.owner == theirs.owner:
            return False
        weights = {each.caller.owner: each.caller.weight for each in self._active}
        share = own.weight / sum((weights | {own.owner: own.weight}).values())
        has_backlog = self._present[own.owner] > max(share * len(self._active), 1)
        tokens_behind = (standings[theirs.owner] - standings[own.owner]) * theirs.weight
        if tokens_behind < (_PATIENCE_TOKENS if has_backlog else 0):
            return False
        if held[own.owner]:
            return (held[own.owner] + 1) / own.weight <= (held[theirs.owner] - 1) / theirs.weight
        own_demand = self._present[own.owner] / own.weight
        return has_backlog or own_demand < self._present[theirs.owner] / theirs.weight

    def _standings(self) -> dict[str, float]:
        standings = {owner: self._served[owner] for owner in self._present}
        if len(standings) > 1:
            for sequence in self._active:
                caller = sequence.caller
                standings[caller.owner] += _expected_tokens(sequence) / caller.weight
        return standings


_Rank = tuple[bool, int, str, int]  # sequences of one rank keep their order of arrival


def _rank(sequence: Sequence) -> _Rank:
    caller = sequence.caller
    return sequence.is_promoted, caller.level, caller.owner, caller.priority


def _exposure(sequence: Sequence, held: Counter[str]) -> tuple[bool, int, float, str, int]:
    """The higher this is, the sooner the sequence is preempted."""
    caller = sequence.caller
    rows = held[caller.owner] / caller.weight
    return not sequence.is_promoted, -caller.level, rows, caller.owner, -caller.priority


def _has_priority(sequence: Sequence, other: Sequence) -> bool:
    own = sequence.caller
    theirs = other.caller
    if own.level != theirs.level:
        return own.level > theirs.level
    return own.owner == theirs.owner and own.priority > theirs.priority


def _expected_tokens(sequence: Sequence) -> int:
    return min(sequence.final_length - sequence.computed, _EXPECTED_TOKENS)
