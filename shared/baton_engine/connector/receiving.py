"""The transfers that fill one replica's pages."""

import asyncio
import logging
import time
from collections.abc import Callable
from functools import partial
from itertools import count

from baton_engine.connector.sources import KVLoad, KVTransferError, RecvState
from baton_engine.scheduling.plan import RankReport, ReplicaPlan
from baton_engine.scheduling.scheduler import ScheduledBatch, Scheduler
from baton_engine.scheduling.sequence import Sequence

log = logging.getLogger(__name__)

STALL_SECONDS = 60.0


class Recvs:
    def __init__(self, scheduler: Scheduler, wake: Callable[[], None]) -> None:
        self._scheduler = scheduler
        self._wake = wake
        self._transfers = count()
        self._active: dict[Sequence, RecvState] = {}
        self._fetches: dict[asyncio.Task[None], Sequence] = {}
        self._ended: list[int] = []
        scheduler.cancel_load = self.cancel

    @property
    def is_active(self) -> bool:
        """Layers may arrive before their pages are announced."""
        return bool(self._active)

    @property
    def awaits_pages(self) -> bool:
        return any(recv.is_owed_pages for recv in self._active.values())

    def add_to(self, batch: ScheduledBatch) -> None:
        for load in batch.loads:
            self._start(load, batch.plan)
        batch.plan.ended_recvs = self._ended
        self._ended = []

    def apply(self, reports: list[RankReport], planned_at: float) -> None:
        """`reports` are from the replica's ranks, for a step that was planned at that time."""
        for recv in list(self._active.values()):
            in_place = min(report.received.get(recv.transfer, 0) for report in reports)
            received = min(in_place, recv.announced)  # a sender vouches only for those
            if received > recv.received:
                recv.received = received
                recv.progress_at = time.monotonic()
            if recv.is_complete:
                self._end(recv)
                self._scheduler.finish_load(recv.load)
            elif recv.is_owed_pages:
                self._check_for_stall(recv, planned_at)

    def cancel(self, sequence: Sequence) -> None:
        if sequence in self._active:
            self._end(self._active[sequence])
        for task, owner in self._fetches.items():
            if owner is sequence:
                task.cancel()

    def _check_for_stall(self, recv: RecvState, planned_at: float) -> None:
        """The ranks may not have polled during a long step, so only its start is counted."""
        now = time.monotonic()
        uncounted = max(now - planned_at - STALL_SECONDS / 10, 0)
        recv.progress_at = min(recv.progress_at + uncounted, now)
        if now - recv.progress_at > STALL_SECONDS:
            recv.is_stalled = True
            recv.has_ended.set()

    def _start(self, load: KVLoad, plan: ReplicaPlan) -> None:
        sequence = load.sequence
        kv = self._scheduler.kv
        first_page = sequence.computed // kv.page_size
        pages = []
        for group, table in zip(kv.groups, sequence.page_tables, strict=True):
            wanted = group.pages_to_load(sequence.computed, load.tokens, kv.page_size)
            pages.append(table.between(wanted.start, wanted.stop))
        recv = RecvState(next(self._transfers), load, first_page, pages)
        load.source.begin(recv, plan)
        self._active[sequence] = recv
        task = asyncio.create_task(self._fetch(recv))
        self._fetches[task] = sequence
        task.add_done_callback(self._fetches.pop)

    async def _fetch(self, recv: RecvState) -> None:
        sequence = recv.load.sequence
        try:
            await recv.load.source.fetch(recv, partial(self._announce, recv))
        except KVTransferError as error:
            log.warning("computing %r here; its hand-off failed: %s", sequence.name, error)
        except Exception:
            log.exception("computing %r here; its hand-off crashed", sequence.name)
        if self._active.get(sequence) is recv:
            self._end(recv)
            self._scheduler.fail_load(recv.load)

    def _announce(self, recv: RecvState, pages: int) -> None:
        if not recv.is_owed_pages:
            recv.progress_at = time.monotonic()
        recv.announced = min(pages, recv.pages)
        self._wake()

    def _end(self, recv: RecvState) -> None:
        """The ranks learn of this no later than the plan that reuses the pages."""
        del self._active[recv.load.sequence]
        self._ended.append(recv.transfer)
        recv.on_end()
        recv.has_ended.set()
        self._wake()
