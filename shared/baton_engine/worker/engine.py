"""The step loop of a worker. Schedulers live on the event loop; steps run on a thread beside it."""

import asyncio
import logging
import time
from collections import deque
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass
from functools import partial

from baton_core.errors import ModelError, RequestError, WorkerFailure
from baton_core.generation import Tier, check_size
from baton_core.prefixes import CacheJournal
from baton_engine.balance.recorder import ExpertRecorder
from baton_engine.balance.servicer import ExpertsServicer
from baton_engine.cache.description import token_bytes
from baton_engine.config.engine_config import Fingerprint
from baton_engine.connector.connector import KVConnector
from baton_engine.connector.tiers import Tiers
from baton_engine.ranks.rank import Command, Rank
from baton_engine.scheduling.kv_manager import KVCacheManager
from baton_engine.scheduling.plan import LinkSpec, RankReport, ReplicaPlan, StepPlan
from baton_engine.scheduling.policy import may_overlap, scheduler_config
from baton_engine.scheduling.scheduler import ScheduledBatch, Scheduler
from baton_engine.scheduling.sequence import Sequence
from baton_engine.scheduling.stats import SchedulerStats
from baton_engine.worker.grammars import GrammarRunner
from baton_engine.worker.pacing import Pacer
from baton_engine.worker.profiles import Profiles
from baton_engine.worker.status import describe_worker
from baton_proto.v1.worker_pb2 import WorkerStatus

log = logging.getLogger(__name__)

_IDLE_STEP_SECONDS = 2.0  # an idle worker takes an empty step this often, to notice a lost rank
_POLL_SECONDS = 0.01  # and this often while its links are connecting or sending


@dataclass(frozen=True, slots=True)
class _ScheduledStep:
    plan: StepPlan
    batches: list[ScheduledBatch]  # for each replica
    planned_at: float


class Engine:
    def __init__(self, leader: Rank, fingerprint: Fingerprint) -> None:
        config = leader.config
        self.settings = config.settings
        self.role = config.role
        self.layout = config.layout
        self.fingerprint = fingerprint
        self.on_gpu = config.device.type == "cuda"
        self.vocab_size = config.model.vocab_size
        self.context_length = leader.context_length
        self.description = describe_worker(leader, fingerprint)
        self.pacer = Pacer()
        self.journal = CacheJournal()
        self._leader = leader
        self._stats = SchedulerStats()
        self._has_work = asyncio.Event()
        self._inflight: deque[_ScheduledStep] = deque()
        self._thread = ThreadPoolExecutor(1, "step")
        self._recorder = ExpertRecorder(config, self._has_work)
        self.experts_servicer = ExpertsServicer(self._recorder)

        wake = self._has_work.set
        self.schedulers = [self._new_scheduler(replica) for replica in range(self.layout.dp_size)]
        self.profiles = Profiles(wake)
        self.grammars = GrammarRunner(self.schedulers, wake)
        chunk_bytes = min(config.chunk_size, self.context_length) * token_bytes(leader.cache.shard)
        tiers = None
        if leader.tiers:
            tiers = Tiers(leader, fingerprint, self.schedulers, self._stats, self.journal, wake)
        self.connector = KVConnector(
            self.schedulers, self.layout, leader.cache.page_bytes, chunk_bytes, wake, tiers
        )

    @property
    def request_count(self) -> int:
        return sum(scheduler.request_count for scheduler in self.schedulers)

    @property
    def is_idle(self) -> bool:
        return not (self.request_count or self.connector.has_pages_to_deliver)

    def sequences(self) -> Iterator[Sequence]:
        for scheduler in self.schedulers:
            yield from scheduler.active
            yield from scheduler.waiting

    async def wait_to_read(self, token_ids: int) -> None:
        """Wait for the turn of a request of that size. Raises `RequestError` if it is too large."""
        check_size(token_ids, self.context_length)
        await self.pacer.wait_turn(token_ids)

    def check_dp_rank(self, dp_rank: int, field: str) -> None:
        if not 0 <= dp_rank < self.layout.dp_size:
            raise RequestError(f"{field} must be from 0 to {self.layout.dp_size - 1}.", field)

    @contextmanager
    def enqueue(
        self, sequence: Sequence, dp_rank: int | None = None, evict_to: Tier | None = None
    ) -> Iterator[None]:
        """Queue the sequence on that replica, or on the best. Leaving the block ends it."""
        if dp_rank is None:
            replicas = range(self.layout.dp_size)
            dp_rank = min(replicas, key=lambda replica: self.schedulers[replica].cost_of(sequence))
        sequence.dp_rank = dp_rank
        self.schedulers[dp_rank].enqueue(sequence)
        self.connector.offer_tiers(sequence, evict_to)
        self._has_work.set()
        try:
            yield
        finally:
            if isinstance(sequence.error, ModelError):
                log.error("request %r failed: %s", sequence.name, sequence.error)
            self.connector.cancel(sequence)
            self.schedulers[dp_rank].end(sequence)
            self._has_work.set()

    def pairs_in(self, link: LinkSpec) -> int:
        """How many two-rank groups the link costs a rank."""
        return len(self._leader.handoff.routes(link))

    def status(self) -> WorkerStatus:
        """The fields of a status that describe the engine."""
        status = WorkerStatus(
            **asdict(self._stats),
            replica_loads=[scheduler.request_count for scheduler in self.schedulers],
            running=sum(len(scheduler.active) for scheduler in self.schedulers),
            waiting=sum(len(scheduler.waiting) for scheduler in self.schedulers),
            pages_in_use=sum(scheduler.kv.pages_in_use for scheduler in self.schedulers),
        )
        page_bytes = [size * self.layout.replica_size for size in self._leader.cache.page_bytes]
        for scheduler in self.schedulers:
            for pool, size in zip(scheduler.kv.pools, page_bytes, strict=True):
                status.tier_capacity_bytes["device"] += pool.size * size
                status.tier_used_bytes["device"] += pool.filled * size
        if self.connector.tiers:
            status.MergeFrom(self.connector.tiers.status())
        if self.role == "prefill":
            status.kv_bytes_sent = self.connector.kv_bytes
        else:
            status.kv_bytes_received = self.connector.kv_bytes
        status.MergeFrom(self._recorder.status())
        status.MergeFrom(self.description)
        return status

    async def run(self) -> None:
        """Step until cancelled. Raises `WorkerFailure` if a step outlasts the watchdog."""
        try:
            if self._recorder.is_counting:
                await self._run_step(self._first_reading())
            while True:
                await self._run_step(await self._next_step())
        finally:
            self._thread.shutdown(wait=False)

    async def _run_step(self, step: _ScheduledStep) -> None:
        self._recorder.add_to(step.plan)
        self._inflight.append(step)
        await self._execute(step.plan)
        if step.plan.awaits_masks:
            await self._execute(await self.grammars.masks_for(step.batches))

    def _first_reading(self) -> _ScheduledStep:
        """An empty step, so that the recorder can leave out what the warm-up counted."""
        plan = StepPlan([ReplicaPlan() for _ in self.schedulers], reports_expert_counts=True)
        return _ScheduledStep(plan, [], time.monotonic())

    def _new_scheduler(self, replica: int) -> Scheduler:
        config = self._leader.config
        cache = self._leader.cache
        kv = KVCacheManager(
            pool_sizes=cache.pool_sizes,
            page_size=cache.page_size,
            step_tokens=config.step_tokens,
            key_lookahead=self.description.key_lookahead,
            on_change=partial(self.journal.record, replica),
        )
        policy = scheduler_config(config, prefix_cache=self.description.prefix_cache)
        return Scheduler(kv, policy, self._stats)

    async def _next_step(self) -> _ScheduledStep:
        self._has_work.clear()
        step = self._schedule()
        if step.plan or self._inflight or self._recorder.is_awaited:
            return step
        idle_seconds = min(_IDLE_STEP_SECONDS, self.settings.watchdog_timeout / 4)
        with suppress(TimeoutError):
            async with asyncio.timeout(_POLL_SECONDS if self.connector.is_busy else idle_seconds):
                await self._has_work.wait()
        return self._schedule()

    def _schedule(self) -> _ScheduledStep:
        self.connector.before_scheduling()
        batches = [scheduler.schedule() for scheduler in self.schedulers]
        plan = StepPlan([batch.plan for batch in batches])
        plan.awaits_masks = any(batch.constrained for batch in batches)
        plan.overlaps = may_overlap(self._leader.config, plan)
        self.connector.add_to(plan, batches)
        self.profiles.add_to(plan)
        return _ScheduledStep(plan, batches, time.monotonic())

    async def _execute(self, command: Command) -> None:
        limit = self.settings.watchdog_timeout
        loop = asyncio.get_running_loop()
        try:
            async with asyncio.timeout(limit):
                finished = await loop.run_in_executor(self._thread, self._leader.lead, command)
        except TimeoutError:
            raise WorkerFailure(f"a step took over {limit:g} s (--watchdog-timeout)") from None
        for reports in finished:
            self._apply(self._inflight.popleft(), reports)

    def _apply(self, step: _ScheduledStep, reports: list[RankReport]) -> None:
        for replica, batch in enumerate(step.batches):
            first_rank = self.layout.replica_ranks(replica)[0]
            self.schedulers[replica].apply(batch, reports[first_rank].outputs)
            self.grammars.notice_tokens(batch)
        self.connector.apply(step.plan, reports, step.planned_at)
        self._recorder.apply(step.plan, reports)
        self.profiles.apply(step.plan, reports)
