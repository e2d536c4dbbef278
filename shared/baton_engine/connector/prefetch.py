"""Reads a waiting sequence's pages from disk into the host tier, from which it will be restored.

If its turn comes first, it is held back, but for no longer than computing those tokens would take.
"""

import asyncio
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from math import inf

from baton_core.tasks import all_of
from baton_engine.cache.hits import PageName
from baton_engine.connector.compute_rate import ComputeRate
from baton_engine.connector.disk_tier import DiskTier, OnEnd
from baton_engine.scheduling.scheduler import Scheduler
from baton_engine.scheduling.sequence import Phase, Sequence
from baton_engine.tiers.disk_jobs import DiskJob, DiskResult, FindPages, PageFile, ReadPages

LEAST_PATIENCE_SECONDS = 0.5  # a busy machine can hold up a thread for a good part of this

_AHEAD_SHARE = 1 / 2  # of the host tier, for the sequences whose turn has not come
_RETRIES = 2
_POLL_SECONDS = 0.005


@dataclass(eq=False)
class _Prefetch:
    sequence: Sequence
    scheduler: Scheduler
    retries: int = _RETRIES
    due_at: float | None = None  # when the sequence's turn came
    expected: int = 0  # keys that it has seen in some tier
    unread_keys: int = 0  # at most, until the disk has said which it has
    share: float = 0  # of the host tier, that it needs
    has_share: asyncio.Event = field(default_factory=asyncio.Event)
    held: list[tuple[int, int]] = field(default_factory=list)  # a group, and a slot in it
    jobs: set[int] = field(default_factory=set)  # that the disk has not answered
    has_ended: bool = False
    task: asyncio.Task[None] | None = None
    timer: asyncio.TimerHandle | None = None

    @property
    def is_running(self) -> bool:
        return self.task is not None and not self.task.done()


class Prefetcher:
    def __init__(
        self, disk: DiskTier, read_pages: int, rate: ComputeRate, wake: Callable[[], None]
    ) -> None:
        """`read_pages` are the most in one job."""
        self._disk = disk
        self._index = disk.index
        self._page_size = disk.index.lookup.page_size
        self._read_pages = read_pages
        self._rate = rate
        self._wake = wake
        self._prefetches: dict[Sequence, _Prefetch] = {}
        self._overdue_jobs: set[int] = set()  # while there are any, nobody waits for the disk
        self._is_answering = asyncio.Event()
        self._is_answering.set()

    def start(self, sequence: Sequence, scheduler: Scheduler) -> None:
        if scheduler.keys_to_match(sequence):
            self._begin(_Prefetch(sequence, scheduler))

    def stop(self, sequence: Sequence) -> None:
        if (prefetch := self._prefetches.pop(sequence, None)) is None:
            return
        prefetch.has_ended = True
        for pending in prefetch.task, prefetch.timer:
            if pending:
                pending.cancel()
        for group, slot in reversed(prefetch.held):
            self._index.release(group, [slot])
        if prefetch.share:
            self._grant_shares()

    def stop_admitted(self) -> None:
        """Call it once their restores hold the pages."""
        for sequence in [each for each in self._prefetches if each.phase is not Phase.WAITING]:
            self.stop(sequence)

    def holds_back(self, sequence: Sequence) -> bool:
        """Call it when the sequence's turn has come."""
        prefetch = self._prefetches.get(sequence)
        if prefetch is None or self._overdue_jobs:
            return False
        may_retry = prefetch.retries and not prefetch.is_running
        if may_retry and self._reachable(prefetch) < prefetch.expected:  # evicted while it waited
            prefetch = self._restart(prefetch, prefetch.retries - 1)
        if not prefetch.is_running:
            return False
        if prefetch.due_at is None:
            prefetch.due_at = time.monotonic()
            self._grant_shares()
        return self._is_patient(prefetch, prefetch.due_at)

    def _is_patient(self, prefetch: _Prefetch, due_at: float) -> bool:
        computing = self._rate.seconds_for(prefetch.unread_keys * self._page_size)
        left = due_at + max(computing, LEAST_PATIENCE_SECONDS) - time.monotonic()
        if prefetch.timer:
            prefetch.timer.cancel()
        if left > 0:
            prefetch.timer = asyncio.get_running_loop().call_later(left, self._wake)
        elif prefetch.jobs:
            self._disk.stats.timeouts += 1
            self._overdue_jobs |= prefetch.jobs
            self._is_answering.clear()
        return left > 0

    def _begin(self, prefetch: _Prefetch) -> None:
        self._prefetches[prefetch.sequence] = prefetch
        prefetch.expected = self._reachable(prefetch)
        prefetch.unread_keys = len(prefetch.sequence.page_keys) - prefetch.expected
        if prefetch.unread_keys:
            prefetch.task = asyncio.create_task(self._fetch(prefetch))
            prefetch.task.add_done_callback(lambda _: self._wake())

    def _restart(self, prefetch: _Prefetch, retries: int) -> _Prefetch:
        self.stop(prefetch.sequence)
        again = _Prefetch(prefetch.sequence, prefetch.scheduler, retries, prefetch.due_at)
        self._begin(again)
        return again

    def _reachable(self, prefetch: _Prefetch) -> int:
        keys = prefetch.sequence.page_keys
        return self._index.lookup.longest_hit(keys, prefetch.scheduler.kv.lookup.longest_hit(keys))

    async def _fetch(self, prefetch: _Prefetch) -> None:
        await self._is_answering.wait()
        sequence = prefetch.sequence
        index = self._index
        on_device = prefetch.scheduler.kv.lookup.longest_hit(sequence.page_keys)
        keys = sequence.page_keys[: on_device + index.pools[index.main_group].size]
        cached = index.lookup.longest_hit(keys, on_device)
        found = (await self._submit(prefetch, FindPages(keys, cached))).hit
        if found <= cached:
            return
        prefetch.expected = found
        prefetch.unread_keys = found - cached
        self._wake()  # its patience has changed
        pages = index.lookup.pages_between(keys, on_device, found)
        counts = Counter(group for group, _ in pages)
        prefetch.share = max(count / index.pools[group].size for group, count in counts.items())
        self._grant_shares()
        await prefetch.has_share.wait()
        sequence.prefetched_from = cached * self._page_size
        prefetch.held += [(page[0], index.hold(page)) for page in pages if page in index]
        missing = [page for page in reversed(pages) if page not in index]
        await all_of(self._read(prefetch, missing) for _ in range(self._disk.jobs_at_once))

    def _grant_shares(self) -> None:
        """Pages stay held until their sequence is admitted, or a long queue would evict its own.

        Sequences whose turn has come go first, and may take all that the others leave.
        """
        sharing = [prefetch for prefetch in self._prefetches.values() if prefetch.share]
        holders = [prefetch for prefetch in sharing if prefetch.has_share.is_set()]
        taken = sum(prefetch.share for prefetch in holders)
        for prefetch in sorted(sharing, key=lambda each: each.due_at or inf):
            if prefetch.has_share.is_set():
                continue
            limit = _AHEAD_SHARE if prefetch.due_at is None else 1
            if not taken or taken + prefetch.share <= limit:
                prefetch.has_share.set()
                taken += prefetch.share
                continue
            early = [holder for holder in holders if holder.due_at is None]
            if prefetch.due_at is not None and early:
                self._restart(early[-1], early[-1].retries)  # which grants the shares again
            return

    async def _read(self, prefetch: _Prefetch, missing: list[PageName]) -> None:
        """It goes on past a damaged file, so that the other damaged ones are removed too."""
        while missing:
            await self._is_answering.wait()
            if pages := self._next_to_read(prefetch, missing):
                on_end = partial(self._take_pages, prefetch, pages, self._index.epoch)
                await self._submit(prefetch, ReadPages(pages), on_end)
            elif prefetch.share > 1:
                return  # it can never fit
            elif missing:
                await asyncio.sleep(_POLL_SECONDS)

    def _next_to_read(self, prefetch: _Prefetch, missing: list[PageName]) -> list[PageFile]:
        """It stops at a page that is on its way for another sequence, or that has no room."""
        index = self._index
        pages: list[PageFile] = []
        while missing and len(pages) < self._read_pages:
            page = missing[-1]
            if page in index:
                prefetch.held.append((page[0], index.hold(page)))
            elif page in index.incoming or not index.has_room([page]):
                break
            else:
                index.incoming.add(page)
                pages.append(PageFile(*page, index.reserve(page[0])))
            missing.pop()
        return pages

    def _take_pages(
        self, prefetch: _Prefetch, pages: list[PageFile], epoch: int, result: DiskResult
    ) -> None:
        index = self._index
        for page, is_read in zip(pages, result.succeeded, strict=True):
            name = page.group, page.key
            index.incoming.remove(name)
            if is_read and epoch == index.epoch:
                index.publish(name, page.slot)
                if not prefetch.has_ended:
                    prefetch.held.append((page.group, index.hold(name)))
            index.release(page.group, [page.slot])
        self._disk.note(pages, result.succeeded)

    def _submit(
        self, prefetch: _Prefetch, job: DiskJob, on_end: OnEnd = lambda result: None
    ) -> asyncio.Future[DiskResult]:
        def end(result: DiskResult) -> None:
            prefetch.jobs.remove(job.number)
            self._overdue_jobs.discard(job.number)
            if not self._overdue_jobs:
                self._is_answering.set()
            on_end(result)

        result = self._disk.run(job, end)
        prefetch.jobs.add(job.number)
        return result
