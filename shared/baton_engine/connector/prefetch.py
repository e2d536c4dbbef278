"""Reads a waiting sequence's pages from disk into the host tier, from which it will be restored.

The sequence is not admitted meanwhile, but for no longer than computing those tokens would take.
After that the reading goes on for as long as the sequence waits anyway.
"""

import asyncio
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

from baton_core.tasks import all_of
from baton_engine.cache.hits import PageName
from baton_engine.connector.disk_tier import DiskTier, OnEnd
from baton_engine.scheduling.scheduler import Scheduler
from baton_engine.scheduling.sequence import Phase, Sequence
from baton_engine.tiers.disk import READERS
from baton_engine.tiers.disk_jobs import DiskJob, DiskResult, FindPages, PageFile, ReadPages

LEAST_PATIENCE_SECONDS = 0.5  # a busy machine can hold up a thread for a good part of this

_HELD_SHARE = 1 / 2  # of the host tier, for the sequences that wait, unless it is for only one
_RETRIES = 2
_POLL_SECONDS = 0.005
_TIMED_TOKENS = 32  # a step with fewer prompt tokens is mostly something else
_SMOOTHING = 0.25


class ComputeRate:
    """How long this worker takes over a prompt token."""

    def __init__(self, *, on_gpu: bool) -> None:
        self._assumed = 50e-6 if on_gpu else 1e-3
        self._measured: float | None = None

    def observe(self, tokens: int, seconds: float) -> None:
        if tokens >= _TIMED_TOKENS:
            latest = seconds / tokens
            known = self._measured or latest
            self._measured = known + _SMOOTHING * (latest - known)

    def seconds_for(self, tokens: int) -> float:
        return tokens * (self._measured or self._assumed)


@dataclass(eq=False)
class _Prefetch:
    sequence: Sequence
    scheduler: Scheduler
    retries: int
    expected: int = 0  # keys that it has seen in some tier
    share: float = 0  # of the host tier
    held: list[tuple[int, int]] = field(default_factory=list)  # a group, and a slot in it
    jobs: int = 0  # that the disk has not answered
    started_at: float = field(default_factory=time.monotonic)
    has_ended: bool = False
    task: asyncio.Task[None] | None = None
    timer: asyncio.TimerHandle | None = None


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
        self._stuck: set[_Prefetch] = set()  # overdue, with jobs that have not been answered
        self._turn = asyncio.Lock()

    def start(self, sequence: Sequence, scheduler: Scheduler, retries: int = _RETRIES) -> None:
        """While the disk is stuck, it is left alone and nobody waits for it."""
        keys = scheduler.keys_to_match(sequence)
        if self._stuck or not keys:
            return
        prefetch = self._prefetches[sequence] = _Prefetch(sequence, scheduler, retries)
        prefetch.expected = self._reachable(prefetch)
        if prefetch.expected < len(keys):
            self._hold_back(prefetch, len(keys) - prefetch.expected)
            prefetch.task = asyncio.create_task(self._run(prefetch))

    def stop(self, sequence: Sequence) -> None:
        if prefetch := self._prefetches.pop(sequence, None):
            prefetch.has_ended = True
            if prefetch.task:
                prefetch.task.cancel()
            self._let_go(prefetch)
            for group, slot in reversed(prefetch.held):
                self._index.release(group, [slot])

    def confirm(self, sequence: Sequence) -> bool:
        """False if its prefix has been evicted while it waited, and is now being read again."""
        prefetch = self._prefetches.get(sequence)
        if prefetch is None or (prefetch.task and not prefetch.task.done()):
            return True
        if prefetch.retries and self._reachable(prefetch) < prefetch.expected:
            self.stop(sequence)
            self.start(sequence, prefetch.scheduler, prefetch.retries - 1)
        return not sequence.is_prefetching

    def stop_admitted(self) -> None:
        """Call it once their restores hold the pages."""
        for sequence in [each for each in self._prefetches if each.phase is not Phase.WAITING]:
            self.stop(sequence)

    async def _run(self, prefetch: _Prefetch) -> None:
        try:
            await self._fetch(prefetch)
        finally:
            if not prefetch.has_ended:
                self._let_go(prefetch)

    async def _fetch(self, prefetch: _Prefetch) -> None:
        sequence = prefetch.sequence
        index = self._index
        on_device = prefetch.scheduler.kv.lookup.longest_hit(sequence.page_keys)
        keys = sequence.page_keys[: on_device + index.pools[index.main_group].size]
        cached = prefetch.expected
        found = (await self._submit(prefetch, FindPages(keys, cached))).hit
        if found <= cached:
            return
        prefetch.expected = found
        self._hold_back(prefetch, found - cached)
        pages = index.lookup.pages_between(keys, on_device, found)
        if await self._wait_for_share(prefetch, pages):
            prefetch.started_at = time.monotonic()  # that wait was for the queue, not the disk
            self._hold_back(prefetch, found - cached)
        prefetch.held += [(page[0], index.hold(page)) for page in pages if page in index]
        sequence.prefetched_from = cached * self._page_size
        missing = [page for page in reversed(pages) if page not in index]
        await all_of(self._read(prefetch, missing) for _ in range(READERS))

    async def _wait_for_share(self, prefetch: _Prefetch, pages: list[PageName]) -> bool:
        """Whether it had to wait, until sequences that were ahead of it had been admitted."""
        counts = Counter(group for group, _ in pages)
        share = max(count / self._index.pools[group].size for group, count in counts.items())
        has_waited = self._turn.locked()
        async with self._turn:
            while (taken := self._taken_share()) and taken + share > _HELD_SHARE:
                has_waited = True
                await asyncio.sleep(_POLL_SECONDS)
        prefetch.share = share
        return has_waited

    def _taken_share(self) -> float:
        return sum(prefetch.share for prefetch in self._prefetches.values())

    async def _read(self, prefetch: _Prefetch, missing: list[PageName]) -> None:
        """It goes on past a damaged file, so that the other damaged ones are removed too."""
        index = self._index
        while missing:
            pages: list[PageFile] = []
            while missing and len(pages) < self._read_pages and index.has_room(missing[-1:]):
                group, key = missing.pop()
                pages.append(PageFile(group, key, index.reserve(group)))
            if pages:
                on_end = partial(self._take_pages, prefetch, pages, index.epoch)
                await self._submit(prefetch, ReadPages(pages), on_end)
            elif prefetch.share > 1:
                return  # it can never fit
            else:
                await asyncio.sleep(_POLL_SECONDS)

    def _take_pages(
        self, prefetch: _Prefetch, pages: list[PageFile], epoch: int, result: DiskResult
    ) -> None:
        index = self._index
        for page, is_read in zip(pages, result.succeeded, strict=True):
            if is_read and epoch == index.epoch:
                name = page.group, page.key
                index.publish(name, page.slot)
                if not prefetch.has_ended:
                    prefetch.held.append((page.group, index.hold(name)))
            index.release(page.group, [page.slot])
        self._disk.note(pages, result.succeeded)

    def _submit(
        self, prefetch: _Prefetch, job: DiskJob, on_end: OnEnd = lambda result: None
    ) -> asyncio.Future[DiskResult]:
        def end(result: DiskResult) -> None:
            prefetch.jobs -= 1
            if not prefetch.jobs:
                self._stuck.discard(prefetch)
            on_end(result)

        prefetch.jobs += 1
        return self._disk.run(job, end)

    def _reachable(self, prefetch: _Prefetch) -> int:
        keys = prefetch.sequence.page_keys
        return self._index.lookup.longest_hit(keys, prefetch.scheduler.kv.lookup.longest_hit(keys))

    def _hold_back(self, prefetch: _Prefetch, keys: int) -> None:
        """For as long from its start as the tokens of that many keys would take to compute."""
        loop = asyncio.get_running_loop()
        seconds = max(self._rate.seconds_for(keys * self._page_size), LEAST_PATIENCE_SECONDS)
        if prefetch.timer:
            prefetch.timer.cancel()
        prefetch.timer = loop.call_later(
            prefetch.started_at + seconds - time.monotonic(), self._time_out, prefetch
        )
        prefetch.sequence.is_prefetching = True

    def _time_out(self, prefetch: _Prefetch) -> None:
        if prefetch.jobs:
            self._disk.stats.timeouts += 1
            self._stuck.add(prefetch)
        self._let_go(prefetch)

    def _let_go(self, prefetch: _Prefetch) -> None:
        if prefetch.timer:
            prefetch.timer.cancel()
        prefetch.sequence.is_prefetching = False
        self._wake()
