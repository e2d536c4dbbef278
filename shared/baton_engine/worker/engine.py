"""The step loop of a worker. Schedulers live on the event loop; steps run on a thread beside it."""

import asyncio
import logging
import sys
from collections import deque
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import asdict
from functools import partial

from baton_core.errors import ModelError, WorkerFailure
from baton_core.generation import check_size
from baton_core.prefixes import CacheJournal
from baton_engine.config.engine_config import Fingerprint
from baton_engine.config.memory import context_length
from baton_engine.ranks.rank import Rank
from baton_engine.scheduling.pages import PagePool
from baton_engine.scheduling.plan import LinkSpec, Plan, Report
from baton_engine.scheduling.scheduler import Policy, Scheduler, Ticket, Totals
from baton_engine.scheduling.sequence import Sequence
from baton_engine.worker.pacing import Pacer
from baton_proto.v1.worker_pb2 import WorkerStatus

log = logging.getLogger(__name__)

_ROLL_CALL_SECONDS = 2.0  # an idle worker takes an empty step this often, to notice a lost rank
_DRAIN_SECONDS = 0.01  # and this often while pages are on their way out
_UNSENT_BYTES = 1 << 30  # of copies waiting for a peer; a whole chunk is always allowed


class Engine:
    def __init__(self, leader: Rank, fingerprint: Fingerprint) -> None:
        config, pages = leader.config, leader.cache.pages
        self.settings, self.layout = settings, layout = config.settings, config.layout
        self.fingerprint = fingerprint.entries
        self.weights_digest = fingerprint.weights_digest
        self.on_gpu = config.device.type == "cuda"
        self.vocab_size = config.model.vocab_size
        self.context_length = context_length(config, pages)
        self.pacer = Pacer()
        self._leader = leader
        self._totals = Totals()
        self._kv_bytes = self._unsent_bytes = 0

        chunk = settings.chunked_prefill_size
        policy = Policy(
            chunk_size=chunk if chunk > 0 else sys.maxsize,
            max_running=config.most_running,
            prefix_cache=not settings.disable_radix_cache,
            draft_steps=config.draft_steps,
        )
        self.journal, key_lookahead = CacheJournal(), int(settings.uses_draft_layer)
        pools = [
            PagePool(
                pages, settings.page_size, key_lookahead, partial(self.journal.record, replica)
            )
            for replica in range(layout.dp_size)
        ]
        self.schedulers = [Scheduler(pool, policy, self._totals) for pool in pools]
        self._description = WorkerStatus(
            **asdict(layout),
            context_length=self.context_length,
            pages_total=pages * layout.dp_size,
            checkpoint=self.fingerprint["checkpoint"],
            weights_digest=self.weights_digest,
            device=config.device.type,
            dtype=self.fingerprint["dtype"],
            kv_cache_dtype=settings.kv_cache_dtype,
            speculation=settings.speculative_algorithm or "",
            page_size=settings.page_size,
            key_lookahead=key_lookahead,
            prefix_cache=policy.prefix_cache,
            chunk_size=chunk,
            index_topk=getattr(config.model, "index_topk", 0),
            min_handoff_tokens=settings.min_handoff_tokens,
            max_running=settings.max_running_requests,
            max_queued=settings.max_queued_requests,
            kernels=leader.cache.ops.name,
            batch_invariant=leader.cache.ops.batch_invariant,
            supports_min_tokens=True,
        )
        self._has_work = asyncio.Event()
        self._unfinished: deque[list[Ticket]] = deque()  # for each step, a ticket per replica
        self._opening: list[LinkSpec] = []
        self._closing: list[str] = []
        self._link_failures: dict[str, asyncio.Future[str]] = {}

    @property
    def load(self) -> int:
        return sum(scheduler.load for scheduler in self.schedulers)

    @property
    def is_idle(self) -> bool:
        return not (self.load or self._unsent_bytes)

    async def wait_to_read(self, token_ids: int) -> None:
        """Wait for the turn of a request of that size. Raises `RequestError` if it is too large."""
        check_size(token_ids, self.context_length)
        await self.pacer.wait_turn(token_ids)

    @contextmanager
    def running(self, sequence: Sequence, replica: int | None = None) -> Iterator[None]:
        """Schedule the sequence, on the given replica or the best, until the block is left."""
        candidates = self.schedulers if replica is None else [self.schedulers[replica]]
        scheduler = min(candidates, key=lambda scheduler: scheduler.cost_of(sequence))
        sequence.stats.dp_rank = self.schedulers.index(scheduler)
        scheduler.enqueue(sequence)
        self._has_work.set()
        try:
            yield
        finally:
            if isinstance(sequence.error, ModelError):
                log.error("request %r failed: %s", sequence.request.id, sequence.error)
            scheduler.end(sequence)
            self._has_work.set()

    def expect_pages(self, sequence: Sequence, announced: int) -> None:
        """A prefill worker has sent this many pages of the sequence's import."""
        if sequence.incoming:
            sequence.incoming.announced = announced
            self._has_work.set()

    def abandon_import(self, sequence: Sequence) -> None:
        """Compute the prompt here instead. Pages that still arrive for it are dropped."""
        sequence.import_threshold, sequence.prompt_logprobs = None, []
        self.schedulers[sequence.stats.dp_rank].stop_import(sequence)
        self._has_work.set()

    @contextmanager
    def linked(self, link: LinkSpec) -> Iterator[asyncio.Future[str]]:
        """Keep the ranks' ends of a link open for the block. The future says why one broke."""
        failure = self._link_failures[link.id] = asyncio.get_running_loop().create_future()
        self._opening.append(link)
        self._has_work.set()
        try:
            yield failure
        finally:
            del self._link_failures[link.id]
            self._closing.append(link.id)
            self._has_work.set()

    def pairs_in(self, link: LinkSpec) -> int:
        """How many two-rank groups the link costs a rank."""
        return len(self._leader.port.routes(link))

    def status(self) -> WorkerStatus:
        """The fields of a status that describe the engine."""
        sends = self._leader.config.role == "prefill"
        status = WorkerStatus(
            **asdict(self._totals),
            replica_loads=[scheduler.load for scheduler in self.schedulers],
            running=sum(len(scheduler.active) for scheduler in self.schedulers),
            waiting=sum(len(scheduler.waiting) for scheduler in self.schedulers),
            pages_in_use=sum(scheduler.pool.in_use for scheduler in self.schedulers),
            kv_bytes_sent=self._kv_bytes if sends else 0,
            kv_bytes_received=0 if sends else self._kv_bytes,
        )
        status.MergeFrom(self._description)
        return status

    async def run(self) -> None:
        """Step until cancelled. Raises `WorkerFailure` if a step outlasts the watchdog."""
        loop, thread = asyncio.get_running_loop(), ThreadPoolExecutor(1, "step")
        limit = self.settings.watchdog_timeout
        try:
            while True:
                plan, tickets = await self._next_plan(min(_ROLL_CALL_SECONDS, limit / 4))
                self._unfinished.append(tickets)
                async with asyncio.timeout(limit):
                    finished = await loop.run_in_executor(thread, self._leader.lead, plan)
                for reports in finished:
                    self._apply(self._unfinished.popleft(), reports)
        except TimeoutError:
            raise WorkerFailure(f"a step took over {limit:g} s (--watchdog-timeout)") from None
        finally:
            thread.shutdown(wait=False)

    async def _next_plan(self, patience: float) -> tuple[Plan, list[Ticket]]:
        self._has_work.clear()
        plan, tickets = self._plan()
        if plan or self._unfinished:
            return plan, tickets
        with suppress(TimeoutError):
            async with asyncio.timeout(_DRAIN_SECONDS if self._unsent_bytes else patience):
                await self._has_work.wait()
        return self._plan()

    def _plan(self) -> tuple[Plan, list[Ticket]]:
        page_bytes = self._leader.cache.page_bytes
        chunk_pages = self.settings.chunked_prefill_size // self.settings.page_size
        allowed = max(_UNSENT_BYTES // page_bytes, chunk_pages, 1)
        room = max(allowed - self._unsent_bytes // page_bytes, 0)
        parts = [scheduler.plan(room) for scheduler in self.schedulers]
        plan = Plan([part for part, _ in parts], self._opening, self._closing)
        plan.runs_ahead = self._leader.config.overlaps and plan.can_be_continued_unseen
        self._opening, self._closing = [], []
        return plan, [ticket for _, ticket in parts]

    def _apply(self, tickets: list[Ticket], reports: list[Report]) -> None:
        for replica, scheduler in enumerate(self.schedulers):
            own = [reports[rank] for rank in self.layout.replica_ranks(replica)]
            landed = [min(pages) for pages in zip(*(report.landed for report in own), strict=True)]
            scheduler.apply(tickets[replica], own[0].outcomes, landed)
        self._kv_bytes = sum(report.kv_bytes for report in reports)
        self._unsent_bytes = max(report.unsent_bytes for report in reports)
        for report in reports:
            for link, cause in report.broken_links.items():
                if (failure := self._link_failures.get(link)) and not failure.done():
                    failure.set_result(cause)
