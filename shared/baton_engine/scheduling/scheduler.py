"""Continuous batching for one data-parallel replica."""

import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field

from baton_core.errors import ModelError
from baton_engine.connector.sources import KVLoad, estimate_loads, find_load
from baton_engine.scheduling import segments
from baton_engine.scheduling.chunks import Demand, admit_and_divide_chunk
from baton_engine.scheduling.kv_manager import KVCacheManager
from baton_engine.scheduling.order import QueueOrder
from baton_engine.scheduling.plan import ReplicaPlan, Segment, SegmentOutput
from baton_engine.scheduling.sequence import Generation, Phase, Sequence, SequenceError
from baton_engine.scheduling.stats import SchedulerStats

# Entries in the sample specs of one step, which take some tens of milliseconds to send and upload.
_TABLE_ENTRIES = 1 << 17
_SMALL_TABLE_ENTRIES = 1 << 10  # such a spec never waits for a later step
_SPREAD_STEPS = 8  # prompts that would take more steps of a graph are worth an eager one


@dataclass(frozen=True)
class SchedulerConfig:
    chunk_size: int  # prompt tokens in a step
    max_running: int
    prefix_cache: bool = True
    draft_steps: int = 0  # of a proposer on the device
    proposer_needs_tokens: bool = False
    graph_batch: int = 0  # a CUDA graph holds this many requests
    graph_prompt_room: int = 0  # and this many prompt tokens beside them
    ageing_seconds: float = 10


@dataclass
class ScheduledBatch:
    """A replica's plan, and whose its segments are."""

    plan: ReplicaPlan
    owners: list[tuple[Sequence, int]] = field(
        default_factory=list
    )  # with their admission's number
    constrained: list[Generation] = field(default_factory=list)  # those that sample under a grammar
    loads: list[KVLoad] = field(default_factory=list)  # for the KV connector to start
    table_entries: int = 0


class Scheduler:
    """Sequences may come, go or be preempted between a `schedule` and its `apply`. Pages freed then
    are reused only by a later plan, and a device runs plans in order."""

    def __init__(self, kv: KVCacheManager, config: SchedulerConfig, stats: SchedulerStats) -> None:
        self.kv = kv
        self.waiting: list[Sequence] = []
        self.active: list[Sequence] = []  # those that hold pages; the last is preempted first
        self.order = QueueOrder(self.waiting, self.active, config.ageing_seconds)
        # Called before a sequence that is loading gives back its pages.
        self.cancel_load: Callable[[Sequence], None] = lambda sequence: None
        # Asked when a sequence's turn has come, and there is room for it.
        self.is_prefetching: Callable[[Sequence], bool] = lambda sequence: False
        self._config = config
        self._stats = stats
        self._lookahead = max(config.draft_steps - 1, 0)  # positions that drafting writes ahead
        self._free_rows = list(reversed(range(config.max_running)))
        self._next_batch = ScheduledBatch(ReplicaPlan())
        self._just_loaded: list[Sequence] = []

    @property
    def request_count(self) -> int:
        return len(self.active) + len(self.waiting)

    def enqueue(self, sequence: Sequence) -> None:
        """One that has begun elsewhere goes first in its rank, as one that was preempted does."""
        self.order.arrive(sequence)
        self.waiting.insert(0 if sequence.has_output else len(self.waiting), sequence)

    def cost_of(self, sequence: Sequence) -> tuple[bool, int]:
        """The sort key for choosing a replica: whether it is full, and then its pages of work."""
        is_full = self.request_count >= self._config.max_running
        queued = sum(self.kv.pages_for(len(other.tokens)) for other in self.waiting)
        hit = self.kv.lookup.longest_hit(self.keys_to_match(sequence))
        uncached = self.kv.pages_for(len(sequence.tokens)) - hit
        return is_full, uncached + queued + self.kv.pages_in_use

    def schedule(self) -> ScheduledBatch:
        """Admit what fits, and plan a segment for each sequence that can run."""
        self._continue_loads()
        self.order.age()
        shares = admit_and_divide_chunk(self._config.chunk_size, self)
        if self._spreads(shares):
            shares = admit_and_divide_chunk(self._config.graph_prompt_room, self)
        self.order.sort_active()
        for sequence in list(self.active):
            if sequence.phase is Phase.RUNNING:
                self._schedule(sequence, shares.get(sequence, 0))
        batch = self._next_batch
        self._next_batch = ScheduledBatch(ReplicaPlan())
        return batch

    def apply(self, batch: ScheduledBatch, outputs: list[SegmentOutput]) -> None:
        work = zip(batch.owners, batch.plan.segments, outputs, strict=True)
        for (sequence, admission), segment, output in work:
            is_current = sequence.phase is Phase.RUNNING and sequence.admissions == admission
            if not is_current or output.is_discarded:
                continue
            if not output.is_finite:
                self._reject(sequence, segment)
                continue
            sequence.add_prompt_logprobs(segment.start, output.prompt_logprobs)
            self._stats.computed_tokens += segment.prompt_tokens
            self.order.charge(sequence, segment.prompt_tokens + len(output.tokens))
            if isinstance(sequence, Generation) and segment.samples:
                self._take_tokens(sequence, segment, output)
            else:
                self._mark_computed(sequence, segment.end)
            sequence.on_change()

    def discard_inflight(self, generation: Generation) -> None:
        """Its latest segment will give nothing, and is to be planned again."""
        generation.inflight = None
        generation.scheduled = generation.computed

    def finish_load(self, load: KVLoad) -> None:
        sequence = load.sequence
        if load.source.computes:
            sequence.loaded_tokens += load.tokens - sequence.computed
            self.order.charge(sequence, load.tokens - sequence.computed)
        elif not sequence.has_output:
            sequence.cached_tokens = load.tokens
        sequence.phase = Phase.RUNNING
        sequence.scheduled = load.tokens
        self._mark_computed(sequence, load.tokens)
        self._just_loaded.append(sequence)

    def fail_load(self, load: KVLoad) -> None:
        """The sequence starts again without that source."""
        load.sequence.kv_sources.remove(load.source)
        self._requeue(load.sequence)

    def end(self, sequence: Sequence, error: SequenceError | None = None) -> None:
        """Finish, fail or cancel a sequence, in any phase."""
        sequence.error = sequence.error or error
        if sequence.phase is Phase.WAITING:
            self.waiting.remove(sequence)
        if sequence.phase is not Phase.DONE:
            self.order.leave(sequence)
        self._release(sequence, Phase.DONE)

    def keys_to_match(self, sequence: Sequence) -> list[bytes]:
        if not self._uses_prefix_cache(sequence):
            return []
        self.kv.extend_keys(sequence.page_keys, sequence.tokens, sequence.caller.cache_salt)
        return sequence.reusable_keys

    def demand_of(self, sequence: Sequence) -> Demand:
        """Quick enough to ask of every sequence at every step."""
        if sequence.phase is Phase.WAITING:
            pages = self.kv.lookup.estimate_hit(self.keys_to_match(sequence))
            supplied = estimate_loads(sequence, pages * self.kv.page_size)
            pages = supplied // self.kv.page_size
            # After a hand-off only the last token is left, which takes none of the chunk.
            tokens = sequence.goal - supplied if supplied < len(sequence.tokens) - 1 else 0
        else:
            pages = sequence.computed // self.kv.page_size
            tokens = sequence.uncomputed
        if tokens and pages < len(sequence.page_keys):
            return Demand(tokens, sequence.page_keys[pages])
        return Demand(tokens)

    def awaits_prefetch(self, sequence: Sequence) -> bool:
        is_due = self._may_fit(sequence) or self.order.victim_for(sequence) is not None
        return is_due and self.is_prefetching(sequence)

    def admit(self, sequence: Sequence) -> bool:
        """Give a waiting sequence its row and its pages, from those that have to give way to it."""
        while not self._admit_if_room(sequence):
            if (victim := self.order.victim_for(sequence)) is None:
                return False
            self._preempt(victim)
            sequence.has_preempted = True
        return True

    def _may_fit(self, sequence: Sequence) -> bool:
        """Quick enough to ask at every step, of a long prompt that waits for pages."""
        return bool(self._free_rows) and self.kv.may_fit(
            self.keys_to_match(sequence), sequence.goal
        )

    def _admit_if_room(self, sequence: Sequence) -> bool:
        if not self._may_fit(sequence):
            return False
        hit = self.kv.lookup.longest_hit(self.keys_to_match(sequence))
        cached = hit * self.kv.page_size
        load = find_load(sequence, cached)
        start = load.tokens if load else cached
        tokens = sequence.goal + (self._lookahead if isinstance(sequence, Generation) else 0)
        # Leave a page for each that is generating, or the newcomer would be preempted at once.
        spare = sum(isinstance(other, Generation) for other in self.active)
        if not self.kv.allocate(sequence, hit, start, tokens, spare):
            return False
        self.waiting.remove(sequence)
        self.active.append(sequence)
        self.order.notice_change()
        if not sequence.admissions:
            self._stats.add_queue_time(time.monotonic() - sequence.arrived_at)
            self._stats.tier_hit_tokens["device"] += cached
        sequence.phase = Phase.LOADING if load else Phase.RUNNING
        sequence.admissions += 1
        sequence.request_row = self._free_rows.pop()
        sequence.computed = sequence.scheduled = cached
        if not sequence.has_output:
            sequence.cached_tokens = cached
        if load:
            self._next_batch.loads.append(load)
        return True

    def _continue_loads(self) -> None:
        """Where a source has left off, the next goes on. What was loaded is by now a prefix hit."""
        for sequence in self._just_loaded:
            if sequence.phase is Phase.RUNNING and find_load(sequence, sequence.computed):
                self._requeue(sequence)
                self._admit_if_room(sequence)
        self._just_loaded.clear()

    def _spreads(self, shares: Counter[Sequence]) -> bool:
        """Whether these prompts are to take several steps, so that each step fits a CUDA graph.

        A long prompt or a backlog goes eagerly, since it has enough work to hide the launches.
        """
        config = self._config
        room = config.graph_prompt_room
        if not shares or len(self.active) > config.graph_batch or max(shares.values()) > room:
            return False
        return room < shares.total() < min(config.chunk_size, _SPREAD_STEPS * room)

    def _uses_prefix_cache(self, sequence: Sequence) -> bool:
        return self._config.prefix_cache and sequence.uses_prefix_cache

    def _schedule(self, sequence: Sequence, share: int) -> None:
        """Put the sequence in this step, with its share of the chunk, if it can run."""
        reaches_last_token = share == sequence.uncomputed  # for a decode step, both are 0
        if isinstance(sequence, Generation) and reaches_last_token:
            self._schedule_sampling(sequence)
        elif share:
            self._add(sequence, segments.prompt_segment(sequence, share), lookahead=0)

    def _schedule_sampling(self, generation: Generation) -> None:
        batch = self._next_batch
        grammar = generation.grammar
        if grammar and grammar.is_slow and (generation.inflight or not generation.is_settled):
            return
        spec = None
        if not generation.has_sent_sample_spec:
            spec = segments.sample_spec(generation, with_tokens=self._config.proposer_needs_tokens)
            is_large = segments.table_entries(spec) > _SMALL_TABLE_ENTRIES
            if is_large and batch.table_entries >= _TABLE_ENTRIES:
                return
        if generation.inflight:
            drafts = self._config.draft_steps
            segment = segments.carried_segment(generation, generation.inflight, drafts)
        else:
            segment = segments.sampling_segment(generation)
        if segment is None or not self._add(generation, segment, self._lookahead):
            return
        generation.inflight = segment
        if grammar:
            batch.constrained.append(generation)
        if spec:
            generation.has_sent_sample_spec = True
            batch.plan.sample_specs.append(spec)
            batch.table_entries += segments.table_entries(spec)

    def _add(self, sequence: Sequence, segment: Segment, lookahead: int) -> bool:
        """False if there are no pages for it."""
        batch = self._next_batch
        end = segment.end
        if end + lookahead > sequence.capacity:
            # A segment behind one in flight only waits. Preempting its own sequence would discard
            # that step, and two sequences could do that in turn for ever.
            follows_inflight = segment.is_carried or segment.start > sequence.computed
            grow = self.kv.grow if follows_inflight else self._grow_or_preempt
            if not grow(sequence, end + lookahead):
                return False
            batch.plan.page_updates += segments.take_page_updates(sequence)
        elif not sequence.page_tables[0].synced:
            batch.plan.page_updates += segments.take_page_updates(sequence)
        sequence.scheduled = end
        batch.plan.segments.append(segment)
        batch.owners.append((sequence, sequence.admissions))
        return True

    def _grow_or_preempt(self, sequence: Sequence, tokens: int) -> bool:
        """Find pages for `tokens`, preempting the last active sequence, which may be this one."""
        while not self.kv.grow(sequence, tokens):
            victim = next(other for other in reversed(self.active) if other.phase is Phase.RUNNING)
            self._preempt(victim)
            if victim is sequence:
                return False
        return True

    def _preempt(self, sequence: Sequence) -> None:
        self._requeue(sequence)
        self._stats.preemptions += 1

    def _requeue(self, sequence: Sequence) -> None:
        self._release(sequence, Phase.WAITING)
        self.waiting.insert(0, sequence)

    def _reject(self, sequence: Sequence, segment: Segment) -> None:
        """The segment gave NaN or infinity. Attention spreads that to the rows before it."""
        if isinstance(sequence, Generation) and segment.drafts:
            # The cause may be a draft that the model would never have sampled.
            sequence.speculates = False
            self._preempt(sequence)
            return
        # The cause may be any page that it read, so none stays in the prefix cache.
        self.kv.withdraw(sequence)
        error = ModelError(
            f"The model computed NaN or infinity within the first {segment.end} tokens of this "
            "request. Its weights may be damaged, or their values may overflow."
        )
        self.end(sequence, error)

    def _take_tokens(self, generation: Generation, segment: Segment, output: SegmentOutput) -> None:
        if segment.drafts:
            for stats in (self._stats, generation.stats):
                stats.verify_steps += 1
                stats.draft_tokens += segment.drafts
                stats.accepted_tokens += len(output.tokens) - 1
        length = len(generation.tokens)
        generation.extend(output.tokens)
        generation.logprobs += output.logprobs[: len(generation.tokens) - length]
        generation.drafts = output.drafts
        if generation.inflight is segment:
            generation.inflight = None
        generation.scheduled = len(generation.tokens) - 1
        self._mark_computed(generation, generation.scheduled)
        if generation.finish_reason:
            self.end(generation)

    def _mark_computed(self, sequence: Sequence, computed: int) -> None:
        if self._uses_prefix_cache(sequence):
            self.kv.publish(sequence, sequence.computed, computed)
        sequence.computed = computed
        self.kv.release_behind_windows(sequence)

    def _release(self, sequence: Sequence, phase: Phase) -> None:
        """The only way that a sequence gives back its row and its last pages."""
        if sequence.phase is Phase.LOADING:
            self.cancel_load(sequence)
            loads = self._next_batch.loads
            loads[:] = [load for load in loads if load.sequence is not sequence]
        if sequence.phase in (Phase.LOADING, Phase.RUNNING):
            self.active.remove(sequence)
            self.order.notice_change()
            self.kv.release(sequence)
            self._free_rows.append(sequence.request_row)
        if isinstance(sequence, Generation) and sequence.has_sent_sample_spec:
            self._next_batch.plan.released.append(sequence.request_row)
            sequence.has_sent_sample_spec = False
            sequence.inflight = None
            sequence.drafts = []  # so that the pages of its next admission suffice for a step
        sequence.phase = phase
        sequence.on_change()
