"""The queue order: who goes next, and who is preempted.

A higher level goes first. Within a level, the owner goes first who has been served the fewest
tokens for its weight. Within an owner, a higher priority goes first, and then the earlier arrival.
"""

import time
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator
from itertools import chain

from baton_engine.scheduling.sequence import Sequence

# A running sequence counts for up to this many of the tokens that it has yet to be served.
# Otherwise all the rows that fall free in one step would go to the same owner.
_EXPECTED_TOKENS = 256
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
        """An owner saves up no credit while it is absent, and leaves no debt by a short absence."""
        owner = sequence.caller.owner
        if not self._present[owner]:
            least = min((self._served[other] for other in self._present), default=0)
            self._served = {
                other: served
                for other, served in self._served.items()
                if self._present and (other in self._present or served > least)
            }
            self._served.setdefault(owner, least)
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
        while lines:
            rank = min(lines, key=lambda each: _turn(lines[each][0], standings))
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

        def gives_way(other: Sequence) -> bool:
            if _has_priority(sequence, other):
                return True
            is_equal = other.caller.level == sequence.caller.level
            return is_equal and self._is_owed_row(sequence, other, held, standings)

        candidates = [other for other in self._active if not other.is_promoted and gives_way(other)]
        return max(reversed(candidates), key=lambda other: _exposure(other, held), default=None)

    def sort_active(self) -> None:
        """So that the last is the one to preempt when pages run out."""
        if len(set(map(_rank, self._active))) > 1:
            held = Counter(each.caller.owner for each in self._active)
            self._active.sort(key=lambda sequence: _exposure(sequence, held))

    def _is_owed_row(
        self, sequence: Sequence, other: Sequence, held: Counter[str], standings: dict[str, float]
    ) -> bool:
        """Only a sequence that has never run may claim one, or two would take turns for ever."""
        own = sequence.caller
        theirs = other.caller
        if sequence.admissions or own.owner == theirs.owner:
            return False
        if standings[own.owner] > standings[theirs.owner]:
            return False
        if held[own.owner]:
            return (held[own.owner] + 1) / own.weight <= (held[theirs.owner] - 1) / theirs.weight
        return self._present[own.owner] / own.weight < self._present[theirs.owner] / theirs.weight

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


def _turn(sequence: Sequence, standings: dict[str, float]) -> tuple[bool, int, float, str, int]:
    caller = sequence.caller
    standing = standings[caller.owner]
    return not sequence.is_promoted, -caller.level, standing, caller.owner, -caller.priority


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
