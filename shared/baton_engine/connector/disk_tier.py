"""The leader's view of the files behind one host tier: its jobs, and the pages to be written."""

import asyncio
import time
from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import count

from baton_engine.cache.hits import PageName
from baton_engine.connector.host_index import HostIndex
from baton_engine.scheduling.pages import SESSION_SECONDS
from baton_engine.scheduling.plan import RankReport, StepPlan
from baton_engine.tiers.disk import READERS, DiskWorker
from baton_engine.tiers.disk_jobs import DiskJob, DiskResult, PageFile, RemovePages, WritePages

_REMOTE_JOBS = 64  # at once, since a job takes two steps to reach another node and come back
_WRITE_PAGES = 2048  # in one job, which holds their slots
_WRITE_SHARE = 1 / 4  # or this much of a pool, so that a slow disk cannot take the host tier
_KNOWN_PAGES = 1 << 18  # every gateway keeps a copy of that list

OnEnd = Callable[[DiskResult], None]


@dataclass
class DiskStats:
    used_bytes: int = 0
    errors: int = 0
    timeouts: int = 0


@dataclass(slots=True)
class _Job:
    on_end: OnEnd
    result: asyncio.Future[DiskResult]
    results: list[DiskResult] = field(default_factory=list)  # one comes from each node


class DiskTier:
    def __init__(
        self,
        index: HostIndex,
        namespace: str,
        ranks: list[int],
        own_worker: DiskWorker,
        capacity: int,
        stats: DiskStats,
        wake: Callable[[], None],
    ) -> None:
        """`ranks` do the I/O, and the folder has room for `capacity` pages of the main group."""
        self.index = index
        self.stats = stats
        # Hears which of the main group's pages this worker believes to be on disk.
        self.on_change: Callable[[bytes, bool], None] = lambda key, is_stored: None
        self.jobs_at_once = READERS if ranks == [0] else _REMOTE_JOBS
        self._namespace = namespace
        self._ranks = ranks
        self._own_worker = own_worker
        self._capacity = min(capacity, _KNOWN_PAGES)
        self._wake = wake
        self._numbers = count()
        self._jobs: dict[int, _Job] = {}
        self._unplanned: list[DiskJob] = []
        self._unwritten: OrderedDict[PageName, int] = OrderedDict()  # when each was used
        self._is_writing = False
        self._known: OrderedDict[bytes, None] = OrderedDict()
        index.on_use = self._store

    def __contains__(self, key: bytes) -> bool:
        """As far as it knows: other workers add files and remove them too."""
        return key in self._known

    @property
    def is_writing(self) -> bool:
        return self._is_writing

    @property
    def awaits_reports(self) -> bool:
        return bool(self._jobs) and self._ranks != [0]

    def run(self, job: DiskJob, on_end: OnEnd = lambda result: None) -> asyncio.Future[DiskResult]:
        """`on_end` is called even if the future has been cancelled.

        The leader's own node starts at once. The others get the job with the next plan.
        """
        loop = asyncio.get_running_loop()
        job.number = next(self._numbers)
        job.namespace = self._namespace
        self._jobs[job.number] = _Job(on_end, loop.create_future())
        if 0 in self._ranks:
            own = asyncio.wrap_future(self._own_worker.submit(job))
            own.add_done_callback(lambda _: self._take_result(own.result()))
        if self._ranks != [0]:
            self._unplanned.append(job)
            self._wake()
        return self._jobs[job.number].result

    def add_to(self, plan: StepPlan) -> None:
        if self._unplanned:
            plan.disk_jobs |= {rank: self._unplanned for rank in self._ranks if rank}
            self._unplanned = []

    def apply(self, reports: list[RankReport]) -> None:
        for rank in self._ranks:
            for result in reports[rank].disk_results:
                self._take_result(result)

    def note(self, pages: list[PageFile], are_stored: list[bool]) -> None:
        for page, is_stored in zip(pages, are_stored, strict=True):
            if page.group == self.index.main_group:
                self._set_known(page.key, is_stored)
        while len(self._known) > self._capacity:
            self._set_known(next(iter(self._known)), is_stored=False)

    def withdraw(self, keys: list[bytes] | None) -> asyncio.Future[DiskResult]:
        """Remove the pages under those keys in every group, or else all of this model's."""
        if keys is None:
            self._unwritten.clear()
        groups = range(len(self.index.pools))
        pages = None if keys is None else [PageFile(g, key) for g in groups for key in keys]

        def forget(result: DiskResult) -> None:
            for key in list(self._known) if keys is None else keys:
                self._set_known(key, is_stored=False)

        return self.run(RemovePages(pages), forget)

    def _set_known(self, key: bytes, is_stored: bool) -> None:
        if is_stored != (key in self._known):
            self.on_change(key, is_stored)
        self._known.pop(key, None)
        if is_stored:
            self._known[key] = None

    def _take_result(self, result: DiskResult) -> None:
        job = self._jobs[result.number]
        job.results.append(result)
        if len(job.results) < len(self._ranks):
            return
        del self._jobs[result.number]
        result = _agreed(job.results)
        self.stats.used_bytes = result.used_bytes
        self.stats.errors += result.errors
        job.on_end(result)
        if not job.result.done():
            job.result.set_result(result)

    def _store(self, pages: list[PageName], in_session: bool) -> None:
        """A page keeps its place in the queue, or one that is used all the time would starve."""
        now = time.time_ns() + in_session * SESSION_SECONDS * 10**9
        for order, page in enumerate(pages):
            self._unwritten[page] = max(now + 1000 * order, self._unwritten.get(page, 0))
        while len(self._unwritten) > sum(pool.size for pool in self.index.pools):
            self._unwritten.popitem(last=False)
        if self._unwritten and not self._is_writing:
            self._is_writing = True
            asyncio.get_running_loop().call_soon(self._write_next)

    def _write_next(self) -> None:
        """A page that leaves the host tier before its turn is not written."""
        most = min(_WRITE_PAGES, *(pool.size * _WRITE_SHARE for pool in self.index.pools))
        files: list[PageFile] = []
        while self._unwritten and len(files) < most:
            page, used_at = self._unwritten.popitem(last=False)
            if page in self.index:
                is_known = page[0] == self.index.main_group and page[1] in self._known
                files.append(PageFile(*page, self.index.hold(page), used_at, is_known))
        self._is_writing = bool(files)

        def end(result: DiskResult) -> None:
            for file in sorted(files, key=lambda each: each.used_at):
                self.index.release(file.group, [file.slot])
            self.note(files, result.succeeded)
            self._write_next()

        if files:
            self.run(WritePages(files), end)


def _agreed(results: list[DiskResult]) -> DiskResult:
    """A page counts only if every node has its heads of it."""
    return DiskResult(
        results[0].number,
        hit=min(result.hit for result in results),
        succeeded=[all(each) for each in zip(*(r.succeeded for r in results), strict=True)],
        errors=sum(result.errors for result in results),
        used_bytes=max(result.used_bytes for result in results),
        failure=max(result.failure for result in results),
    )
