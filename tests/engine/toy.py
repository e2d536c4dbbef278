"""A scheduler and a KV connector over a rank whose model only counts.

Where a model keeps a vector, this rank keeps all the tokens that the vector would depend on. So
reading a wrong, stale or missing page fails at once.
"""

import asyncio
import random
import time
from collections import defaultdict

from baton_core.generation import GenerationRequest
from baton_core.layout import Layout
from baton_engine.cache.groups import FULL
from baton_engine.connector.connector import KVConnector
from baton_engine.connector.sources import KVTransferError
from baton_engine.scheduling.kv_manager import KVCacheManager
from baton_engine.scheduling.plan import KVRecv, RankReport, SegmentOutput, StepPlan
from baton_engine.scheduling.scheduler import Scheduler, SchedulerConfig
from baton_engine.scheduling.sequence import Generation
from baton_engine.scheduling.stats import SchedulerStats

PAGE = 4


def successor(tokens):
    return sum(tokens[-3:]) % 5


def continued(prompt, length):
    tokens = list(prompt)
    for _ in range(length):
        tokens.append(successor(tokens))
    return tokens


def positions_read(group, position):
    """The earlier ones whose slots the token at that position reads."""
    if group.window is None:
        return range(group.tokens_per_entry - 1, position, group.tokens_per_entry)
    end = position - position % group.window_step + group.window_step
    return range(max(end - group.window, 0), position)


class ToyRank:
    def __init__(self, groups, draft_steps, rng):
        self.groups, self.draft_steps, self.rng = groups, draft_steps, rng
        self.sent = defaultdict(dict)  # transfer → (group, offset) → a page's slots
        self.recvs, self.received = {}, {}
        self.carried_segments = 0
        self._tables = defaultdict(dict)  # stale entries stay, as on a real rank
        self._slots, self._carry, self._samplers = {}, {}, set()

    def execute(self, plan):
        for request in plan.released:
            self._samplers.remove(request)
        self._samplers.update(spec.request_row for spec in plan.sample_specs)
        for update in plan.page_updates:
            self._tables[update.request_row, update.group] |= enumerate(update.pages, update.first)
        outputs = [self._run(segment) for segment in plan.segments]
        for recv in plan.recvs:
            self.recvs[recv.transfer] = recv.pages
        for transfer in plan.ended_recvs:
            del self.recvs[transfer]
        for send in plan.sends:
            page_tokens = self.groups[send.group].page_tokens(PAGE)
            for offset, page in enumerate(send.pages, send.offset):
                assert (send.group, offset) not in self.sent[send.transfer]
                slots = [self._slots.get((send.group, page, i)) for i in range(page_tokens)]
                self.sent[send.transfer][send.group, offset] = slots
        return RankReport(outputs, dict(self.received))

    def receive(self, transfer, tokens):
        """Fill the pages of a transfer for all the tokens but the last, if it is still on."""
        for group, pages in enumerate(self.recvs.get(transfer, [])):
            page_tokens = self.groups[group].page_tokens(PAGE)
            last_page = (len(tokens) - 2) // page_tokens
            for index, page in enumerate(pages, last_page + 1 - len(pages)):
                for i in range(page_tokens):
                    self._slots[group, page, i] = tokens[: index * page_tokens + i + 1]
            self.received[transfer] = self.received.get(transfer, 0) + len(pages)

    def _slot(self, request, group, position):
        column, offset = divmod(position, self.groups[group].page_tokens(PAGE))
        return group, self._tables[request, group][column], offset

    def _write(self, request, position, value):
        for group in range(len(self.groups)):
            self._slots[self._slot(request, group, position)] = value

    def _run(self, segment):
        request, start, new = segment.request_row, segment.start, segment.tokens
        if segment.is_carried:
            self.carried_segments += 1
            start, new = self._carry[request]
            new = new[: len(segment.tokens)]
        seen = self._slots[self._slot(request, 0, start - 1)] if start else []
        for index, group in enumerate(self.groups):
            for position in positions_read(group, start):
                assert self._slots[self._slot(request, index, position)] == seen[: position + 1]
        seen = seen + new
        for position in range(start, len(seen)):
            self._write(request, position, seen[: position + 1])
        return self._sample(segment, seen) if segment.samples else SegmentOutput()

    def _sample(self, segment, seen):
        assert segment.request_row in self._samplers
        output = SegmentOutput()
        for length in range(len(seen) - segment.drafts, len(seen) + 1):
            output.tokens.append(successor(seen[:length]))
            if seen[length : length + 1] != output.tokens[-1:]:
                break
        truth = continued(seen[:length], 1 + self.draft_steps)[length + 1 :]
        output.drafts = [token if self.rng.random() < 0.7 else 9 for token in truth]
        for position in range(length, length + self.draft_steps - 1):
            self._write(segment.request_row, position, "a draft layer's scratch")
        self._carry[segment.request_row] = length, [output.tokens[-1], *output.drafts]
        return output


class ToySource:
    """Brings its pages after a few steps, or fails."""

    computes = True

    def __init__(self, bench, threshold=2, failure_rate=0):
        self._bench, self._threshold, self._failure_rate = bench, threshold, failure_rate
        self.fetches = self.failures = 0

    def loadable_tokens(self, sequence, cached, roughly=False):
        return len(sequence.tokens) - 1 if len(sequence.tokens) - cached >= self._threshold else 0

    def begin(self, recv, plan):
        plan.recvs.append(KVRecv(recv.transfer, recv.tables))

    async def fetch(self, recv, announce):
        self.fetches += 1
        rng = self._bench.rng
        for _ in range(rng.randrange(1, 5)):
            await asyncio.sleep(0)
        if rng.random() < self._failure_rate:
            self.failures += 1
            raise KVTransferError("as planned")
        self._bench.rank.receive(recv.transfer, list(recv.load.sequence.tokens))
        announce(recv.pages)
        await recv.until_received()


class Bench:
    def __init__(
        self,
        pages,
        chunk=6,
        max_running=8,
        groups=(FULL,),
        draft_steps=0,
        overlaps=False,
        seed=0,
        **config,
    ):
        self.rng, self.stats, self.overlaps = random.Random(seed), SchedulerStats(), overlaps
        step_tokens = chunk + 3 * (draft_steps + 1)
        self.kv = KVCacheManager(dict.fromkeys(groups, pages), PAGE, step_tokens)
        config = SchedulerConfig(chunk, max_running, draft_steps=draft_steps, **config)
        self.scheduler = Scheduler(self.kv, config, self.stats)
        self.connector = KVConnector([self.scheduler], Layout(), [1] * len(groups), 0, lambda: None)
        self.rank = ToyRank(groups, draft_steps, self.rng)
        self._inflight = []

    def add(self, prompt, max_tokens, sources=(), **fields):
        generation = Generation(GenerationRequest("", prompt, max_tokens, **fields))
        generation.kv_sources = list(sources)
        self.scheduler.enqueue(generation)
        return generation

    def step(self, meanwhile=lambda: None):
        batch = self.scheduler.schedule()
        plan = StepPlan([batch.plan])
        self.connector.add_to(plan, [batch])
        self._inflight.append((batch, self.rank.execute(batch.plan)))
        meanwhile()
        while len(self._inflight) > (self.overlaps and plan.computes):
            finished, report = self._inflight.pop(0)
            self.scheduler.apply(finished, report.outputs)
            self.connector.apply(StepPlan([finished.plan]), [report], time.monotonic())
        return batch.plan

    def finish(self):
        while self.step():
            pass
        assert self.kv.pages_in_use == 0

    async def finish_with_transfers(self):
        for _ in range(5000):
            self.step()
            await asyncio.sleep(0)
            if not self.scheduler.request_count:
                break
        assert not self.scheduler.request_count, "the requests make no progress"
        self.finish()
