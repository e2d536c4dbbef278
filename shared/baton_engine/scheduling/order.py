"""The queue order: who goes next, and who is preempted.

A higher level goes first. Within a level, the owner goes first who has been served the fewest
tokens for its weight. Within an owner, a higher priority goes first, and then the earlier arrival.
"""

import heapq
import time
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from itertools import chain
from typing import NamedTuple

from baton_core.generation import MAX_PRIORITY
from baton_engine.scheduling.sequence import Sequence

# A running sequence counts for up to this many of the tokens that it has yet to be served.
# Otherwise all the rows that fall free in one step would go to the same owner.
_EXPECTED_TOKENS = 256
_PATIENCE_TOKENS = 1024  # that an owner with a backlog falls behind before it may preempt
_AGEING_CHECKS = 10  # in each ageing period


class _Account(NamedTuple):
    """Tokens are counted for each level, since owners share fairly only within one."""

    level: int
    owner: str


class _Batch:
    """What the order needs to know of the active sequences, found in one pass over them."""

    def __init__(self, active: list[Sequence], served: dict[_Account, float]) -> None:
        self.rows = Counter(map(_account, active))
        self.weights = {each.caller.owner: each.caller.weight for each in active}
        self.total_weight = sum(self.weights.values())
        self.standings = dict(served)
        for sequence in active:
            tokens = _expected_tokens(sequence)
            self.standings[_account(sequence)] += tokens / sequence.caller.weight
        self.by_exposure = sorted(active, key=self._exposure)
        # The first to be preempted, in each account and at each level.
        self.last_of = {_account(each): each for each in self.by_exposure}
        self.last_at = {each.caller.level: each for each in self.by_exposure}

    def _exposure(self, sequence: Sequence) -> tuple[int, float, str, int]:
        caller = sequence.caller
        rows = self.rows[_account(sequence)] / caller.weight
        return -caller.level, rows, caller.owner, -caller.priority


class QueueOrder:
    def __init__(
        self, waiting: list[Sequence], active: list[Sequence], ageing_seconds: float
    ) -> None:
        """It reads the scheduler's two lists as they change."""
        self._waiting = waiting
        self._active = active
        self._ageing_seconds = ageing_seconds
        self._checks_ages_at = 0.0
        self._promoted_at: dict[str, float] = {}  # by owner
        self._served: dict[_Account, float] = {}  # in tokens over the owner's weight
        self._present = Counter[_Account]()  # sequences that are waiting or active
        self._known_batch: _Batch | None = None

    def arrive(self, sequence: Sequence) -> None:
        """Call it before the sequence joins the queue.

        An owner saves up no credit while it has nothing waiting, and leaves no debt by going away.
        """
        account = _account(sequence)
        served = self._served
        rivals = {other for other in self._present if other.level == account.level}
        waiting = rivals.intersection(map(_account, self._waiting))
        uncontended = max((served[other] for other in rivals), default=0)
        least = min((served[other] for other in waiting), default=uncontended)
        for absent in served.keys() - self._present.keys():
            if absent.level != account.level or not rivals or served[absent] <= least:
                del served[absent]
        served[account] = max(served.get(account, 0), least)
        self._present[account] += 1
        self.notice_change()

    def leave(self, sequence: Sequence) -> None:
        self._present -= Counter([_account(sequence)])

    def charge(self, sequence: Sequence, tokens: int) -> None:
        self._served[_account(sequence)] += tokens / sequence.caller.weight
        self.notice_change()

    def notice_change(self) -> None:
        """Call it when a sequence joins or leaves the active ones."""
        self._known_batch = None

    def age(self) -> None:
        """In each period, promote each owner's oldest sequence that waits behind a higher priority.

        Promoting all of them would leave priorities without effect in a long queue.
        """
        now = time.monotonic()
        if now < self._checks_ages_at or not self._waiting:
            return
        self._checks_ages_at = now + self._ageing_seconds / _AGEING_CHECKS
        due = now - self._ageing_seconds
        self._promoted_at = {owner: at for owner, at in self._promoted_at.items() if at > due}
        top_level = max(account.level for account in self._present)
        top_priority: dict[str, int] = {}
        for caller in (each.caller for each in (*self._waiting, *self._active)):
            top_priority[caller.owner] = max(
                caller.priority, top_priority.get(caller.owner, caller.priority)
            )
        for sequence in sorted(self._waiting, key=lambda each: each.arrived_at):
            caller = sequence.caller
            is_outranked = caller.level < top_level or caller.priority < top_priority[caller.owner]
            if (
                is_outranked
                and sequence.arrived_at <= due
                and caller.owner not in self._promoted_at
            ):
                self._promoted_at[caller.owner] = now
                self._promote(sequence, top_level)

    def turns(self, may_run: Callable[[Sequence], bool]) -> Iterator[Sequence]:
        """The active sequences with a prompt to compute, and the waiting ones that `may_run`.

        One that may not run keeps its owner's other waiting sequences behind it.
        """
        computing = (sequence for sequence in self._active if sequence.uncomputed)
        admissible = (sequence for sequence in self._waiting if not sequence.is_held_back)
        lines: dict[_Account, deque[Sequence]] = {}
        for sequence in sorted(chain(computing, admissible), key=lambda s: -s.caller.priority):
            lines.setdefault(_account(sequence), deque()).append(sequence)
        standings = self._batch.standings if len(lines) > 1 else self._served
        heap = [
            (-account.level, standings[account], seniority, account)
            for seniority, account in enumerate(self._present)
            if account in lines
        ]
        heapq.heapify(heap)
        while heap:
            rank, standing, seniority, account = heapq.heappop(heap)
            sequence = lines[account].popleft()
            if may_run(sequence):
                tokens = max(sequence.uncomputed, _expected_tokens(sequence))
                standing += tokens / sequence.caller.weight
                yield sequence
            else:
                lines[account] = deque(each for each in lines[account] if each.uncomputed)
            if lines[account]:
                heapq.heappush(heap, (rank, standing, seniority, account))

    def may_pass(self, sequences: Iterable[Sequence], blocker: Sequence) -> Iterator[Sequence]:
        """Those that would not take the blocker's turn from another owner or a higher priority."""
        standings = self._batch.standings
        for sequence in sequences:
            is_due = standings[_account(sequence)] <= standings[_account(blocker)]
            is_outranked = _has_priority(blocker, sequence)
            if _has_priority(sequence, blocker) or (is_due and not is_outranked):
                yield sequence

    def victim_for(self, sequence: Sequence) -> Sequence | None:
        """The active sequence that should give way to this waiting one, if any should."""
        if sequence.is_promoted or not self._active or self._is_uniform_with(sequence):
            return None
        batch = self._batch
        if _has_priority(sequence, lowest := batch.by_exposure[-1]):
            return lowest
        rival = batch.last_at.get(sequence.caller.level)
        if rival and self._is_owed_row(sequence, rival):
            return rival
        own = batch.last_of.get(_account(sequence))
        return own if own and _has_priority(sequence, own) else None

    def sort_active(self) -> None:
        """So that the last is the one to preempt when pages run out."""
        if self._active and not self._is_uniform_with(self._active[0]):
            self._active[:] = self._batch.by_exposure

    def _is_uniform_with(self, sequence: Sequence) -> bool:
        """The usual case, of one owner and one priority, should cost a step next to nothing."""
        priority = sequence.caller.priority
        is_alone = len(self._present) == 1
        return is_alone and all(each.caller.priority == priority for each in self._active)

    @property
    def _batch(self) -> _Batch:
        if self._known_batch is None:
            self._known_batch = _Batch(self._active, self._served)
        return self._known_batch

    def _promote(self, sequence: Sequence, level: int) -> None:
        """It goes first among its owner's, at the highest level that anyone has."""
        self.leave(sequence)
        sequence.caller = replace(sequence.caller, level=level, priority=MAX_PRIORITY)
        sequence.is_promoted = True
        self.arrive(sequence)

    def _is_owed_row(self, sequence: Sequence, rival: Sequence) -> bool:
        """A sequence claims a row only once, or two could take turns for ever."""
        batch = self._batch
        own = _account(sequence)
        theirs = _account(rival)
        if sequence.admissions or sequence.has_preempted or own == theirs:
            return False
        own_weight = sequence.caller.weight
        their_weight = rival.caller.weight
        share = own_weight / (batch.total_weight - batch.weights.get(own.owner, 0) + own_weight)
        has_backlog = self._present[own] > max(share * len(self._active), 1)
        tokens_behind = (batch.standings[theirs] - batch.standings[own]) * their_weight
        if tokens_behind < (_PATIENCE_TOKENS if has_backlog else 0):
            return False
        if batch.rows[own]:
            return (batch.rows[own] + 1) / own_weight <= (batch.rows[theirs] - 1) / their_weight
        return has_backlog or self._present[own] / own_weight < self._present[theirs] / their_weight


def _account(sequence: Sequence) -> _Account:
    return _Account(sequence.caller.level, sequence.caller.owner)


def _has_priority(sequence: Sequence, other: Sequence) -> bool:
    own = sequence.caller
    theirs = other.caller
    if own.level != theirs.level:
        return own.level > theirs.level
    return own.owner == theirs.owner and own.priority > theirs.priority


def _expected_tokens(sequence: Sequence) -> int:
    return min(sequence.final_length - sequence.computed, _EXPECTED_TOKENS)
