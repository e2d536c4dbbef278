"""Continuous batching for one data-parallel replica."""

import sys
from dataclasses import dataclass, field

from baton_core.errors import ModelError, RequestError
from baton_engine.scheduling.chunks import Demand, divide_chunk
from baton_engine.scheduling.pages import PagePool
from baton_engine.scheduling.plan import Landing, Outcome, ReplicaPlan, Segment, Shipment
from baton_engine.scheduling.segments import carried_segment, next_segment, next_shipment
from baton_engine.scheduling.sequence import Import, Phase, Sequence, UnseenDraw

# Entries of token tables that a step may send to the ranks, which takes some tens of milliseconds.
_TABLE_ENTRIES = 1 << 17
_SMALL_TABLES = 1 << 10  # these never wait for a later step


@dataclass(frozen=True)
class Policy:
    chunk_size: int  # prompt tokens in a step
    max_running: int
    prefix_cache: bool = True
    draft_steps: int = 0  # of the draft layer

    @property
    def lookahead(self) -> int:
        """How many positions past a segment the draft layer writes."""
        return max(self.draft_steps - 1, 0)


@dataclass
class Totals:
    draft_tokens: int = 0
    accepted_tokens: int = 0
    verify_steps: int = 0
    preemptions: int = 0


@dataclass
class Ticket:
    """Which sequences the parts of a plan belong to, and what room the plan has left."""

    shipped_pages: int
    table_entries: int = _TABLE_ENTRIES
    work: list[tuple[Sequence, Segment | None, Shipment | None]] = field(default_factory=list)
    imports: list[tuple[Sequence, Import]] = field(default_factory=list)

    def take_tables(self, sequence: Sequence) -> bool:
        """Whether the plan has room for the token tables that a draw would have to carry."""
        entries = sequence.table_entries if sequence.previous_draw is None else 0
        if entries > _SMALL_TABLES and self.table_entries <= 0:
            return False
        self.table_entries -= entries
        return True


class Scheduler:
    """Sequences may come, go or be preempted between a `plan` and its `apply`. Pages freed then
    are reused only by a later plan, and a device runs plans in order."""

    def __init__(self, pool: PagePool, policy: Policy, totals: Totals) -> None:
        self.pool = pool
        self.waiting: list[Sequence] = []
        self.active: list[Sequence] = []  # those that hold pages, in order of admission
        self._policy = policy
        self._totals = totals
        self._next_transfer = 0

    @property
    def load(self) -> int:
        return len(self.active) + len(self.waiting)

    def enqueue(self, sequence: Sequence) -> None:
        """One that has begun elsewhere goes first, as one that was preempted does."""
        self.waiting.insert(0 if sequence.generated else len(self.waiting), sequence)

    def cost_of(self, sequence: Sequence) -> tuple[bool, int]:
        """Whether it would wait for a place; then the pages to compute, and those in its way."""
        full = self.load >= self._policy.max_running
        queued = sum(self.pool.pages_for(len(other.tokens)) for other in self.waiting)
        uncached = self.pool.pages_for(len(sequence.tokens)) - len(self._cached_pages(sequence))
        return full, uncached + queued + self.pool.in_use

    def plan(self, most_shipped: int = sys.maxsize) -> tuple[ReplicaPlan, Ticket]:
        ticket = Ticket(most_shipped)
        shares = divide_chunk(self._policy.chunk_size, self)
        for sequence in list(self.active):
            self._schedule(sequence, shares[sequence], ticket)

        draws = [(sequence, s.draw) for sequence, s, _ in ticket.work if s and s.draw]
        for sequence in self.active:
            sequence.previous_draw = None
        for index, (sequence, draw) in enumerate(draws):
            sequence.unseen = UnseenDraw(index, draw)
            sequence.previous_draw = index
        imports = [(sequence, sequence.incoming) for sequence in self.active if sequence.incoming]
        ticket.imports = [(sequence, i) for sequence, i in imports if i.landed < i.announced]
        return ReplicaPlan(
            segments=[segment for _, segment, _ in ticket.work if segment],
            shipments=[shipment for _, _, shipment in ticket.work if shipment],
            landings=[Landing(i.id, s.pages[i.first_page :][: i.pages]) for s, i in ticket.imports],
            oldest_transfer=min((i.id for _, i in imports), default=self._next_transfer),
        ), ticket

    def apply(self, ticket: Ticket, outcomes: list[Outcome], landed: list[int]) -> None:
        remaining = iter(outcomes)
        for sequence, segment, shipment in ticket.work:
            outcome = next(remaining) if segment else Outcome()
            readmitted = segment and segment.pages is not sequence.pages
            if sequence.phase is not Phase.RUNNING or readmitted:
                continue  # it has been released since
            if segment and not outcome.is_finite:
                self._reject(sequence, segment)
                continue
            if segment:
                self._advance(sequence, segment, outcome)
            if sequence.export and shipment:
                sequence.export.sent += len(shipment.pages)
            if sequence.finished:
                self.end(sequence)
            if segment or shipment:
                sequence.on_change()
        for (sequence, incoming), pages in zip(ticket.imports, landed, strict=True):
            incoming.landed = min(pages, incoming.announced)
            if sequence.incoming is incoming and incoming.landed == incoming.pages:
                sequence.stats.handed_off_tokens += len(sequence.tokens) - 1 - sequence.computed
                self._mark_computed(sequence, len(sequence.tokens) - 1)
                self.stop_import(sequence)

    def stop_import(self, sequence: Sequence) -> None:
        """Run the sequence here, from as far as it is computed."""
        sequence.incoming, sequence.phase = None, Phase.RUNNING
        sequence.on_change()

    def end(self, sequence: Sequence) -> None:
        """Finish or cancel a sequence, in any phase."""
        if sequence.phase is Phase.WAITING:
            self.waiting.remove(sequence)
        self._release(sequence, Phase.DONE)

    def demand_of(self, sequence: Sequence) -> Demand:
        """Quick enough to ask of every sequence at every step."""
        if sequence.phase is Phase.WAITING:
            pages = self.pool.estimate_match(self._keys_to_match(sequence))
            computed = pages * self.pool.page_size
            tokens = 0 if sequence.imports_from(computed) else sequence.goal - computed
        else:
            pages = sequence.computed // self.pool.page_size
            tokens = sequence.uncomputed
        if tokens and pages < len(sequence.page_keys):
            return Demand(tokens, sequence.page_keys[pages])
        return Demand(tokens)

    def admit(self, sequence: Sequence) -> bool:
        """Give a waiting sequence its place and its pages, if there is room."""
        if len(self.active) >= self._policy.max_running:
            return False
        pool = self.pool
        cached = self._cached_pages(sequence)
        needed = pool.pages_for(sequence.goal + (0 if sequence.export else self._policy.lookahead))
        # Leave a page for each that is generating, or the newcomer would be preempted at once.
        spare = sum(other.export is None for other in self.active)
        if (pages := pool.acquire(needed - len(cached), cached, spare)) is None:
            return False
        self.waiting.remove(sequence)
        self.active.append(sequence)
        sequence.phase, sequence.pages = Phase.RUNNING, pages
        sequence.computed = len(cached) * pool.page_size
        if not sequence.generated:
            sequence.cached_tokens, sequence.prompt_logprobs = sequence.computed, []
        if sequence.imports_from(sequence.computed):
            missing = pool.pages_for(len(sequence.tokens) - 1) - len(cached)
            sequence.phase = Phase.RECEIVING
            sequence.incoming = Import(self._next_transfer, len(cached), missing)
            self._next_transfer += 1
            sequence.on_change()
        return True

    def _uses_cache(self, sequence: Sequence) -> bool:
        return self._policy.prefix_cache and sequence.request.switches.prefix_cache

    def _keys_to_match(self, sequence: Sequence) -> list[bytes]:
        # Log-probabilities of the prompt need its hidden states, which no cache keeps.
        if not self._uses_cache(sequence) or sequence.prompt_logprobs_wanted is not None:
            return []
        self.pool.extend_keys(sequence.page_keys, sequence.tokens)
        return sequence.page_keys

    def _cached_pages(self, sequence: Sequence) -> list[int]:
        return self.pool.match(self._keys_to_match(sequence))

    def _schedule(self, sequence: Sequence, share: int, ticket: Ticket) -> None:
        """Put the sequence in this step, with its share of the chunk, if it can run."""
        if sequence.phase is not Phase.RUNNING:
            return
        if share == sequence.uncomputed and not ticket.take_tables(sequence):
            return
        try:
            if sequence.unseen:
                segment = carried_segment(sequence, sequence.unseen, self._policy.draft_steps)
            else:
                segment = next_segment(sequence, share)
        except RequestError as error:
            sequence.error = error
            self.end(sequence)
            return
        if segment and segment.draw and not self._grow(sequence, segment.end):
            return
        computed = segment.end if segment else sequence.computed
        shipment = next_shipment(sequence, computed, self.pool.page_size, ticket.shipped_pages)
        ticket.work.append((sequence, segment, shipment))
        if shipment:
            ticket.shipped_pages -= len(shipment.pages)

    def _grow(self, sequence: Sequence, tokens: int) -> bool:
        """Find pages for `tokens`, preempting the youngest, which may be the sequence itself."""
        missing = self.pool.pages_for(tokens + self._policy.lookahead) - len(sequence.pages)
        while (pages := self.pool.acquire(max(missing, 0), [])) is None:
            victim = next(other for other in reversed(self.active) if other.phase is Phase.RUNNING)
            self._preempt(victim)
            if victim is sequence:
                return False
        sequence.pages += pages
        return True

    def _preempt(self, sequence: Sequence) -> None:
        self._release(sequence, Phase.WAITING)
        self.waiting.insert(0, sequence)
        self._totals.preemptions += 1

    def _reject(self, sequence: Sequence, segment: Segment) -> None:
        """The segment gave NaN or infinity. Attention spreads that to the rows before it."""
        if segment.draw and segment.draw.drafts:
            # The cause may be a draft that the model would never have sampled.
            sequence.speculates = False
            self._preempt(sequence)
            return
        # The cause may be any page that it read, so none stays in the prefix cache.
        self.pool.withdraw(sequence.pages)
        sequence.error = ModelError(
            f"The model computed NaN or infinity within the first {segment.end} tokens of this "
            "request. Its weights may be damaged, or their values may overflow."
        )
        self.end(sequence)

    def _advance(self, sequence: Sequence, segment: Segment, outcome: Outcome) -> None:
        sequence.prompt_logprobs += outcome.prompt_logprobs
        if segment.draw and segment.draw.drafts:
            for tally in (self._totals, sequence.stats):
                tally.verify_steps += 1
                tally.draft_tokens += segment.draw.drafts
                tally.accepted_tokens += len(outcome.tokens) - 1
        try:
            for token in outcome.tokens:
                if sequence.finish_reason is None:
                    sequence.append(token)
        except RequestError as error:
            sequence.error = error
        sequence.logprobs += outcome.logprobs[: sequence.drawn - len(sequence.logprobs)]
        sequence.drafts = outcome.drafts
        if sequence.unseen and sequence.unseen.draw is segment.draw:
            sequence.unseen = None
        self._mark_computed(sequence, len(sequence.tokens) - 1 if segment.draw else segment.end)

    def _mark_computed(self, sequence: Sequence, computed: int) -> None:
        """Record progress, and publish the pages that it filled."""
        if self._uses_cache(sequence):
            self.pool.extend_keys(sequence.page_keys, sequence.tokens)
            size = self.pool.page_size
            for index in range(sequence.computed // size, computed // size):
                self.pool.publish(sequence.pages[index], sequence.page_keys[index])
        sequence.computed = computed

    def _release(self, sequence: Sequence, phase: Phase) -> None:
        """The only way that pages go back to the pool."""
        if sequence.phase in (Phase.RECEIVING, Phase.RUNNING):
            self.active.remove(sequence)
            self.pool.release(sequence.pages)
        sequence.phase, sequence.pages = phase, []
        sequence.incoming = sequence.unseen = sequence.previous_draw = None
        sequence.on_change()
