"""Runs the disk jobs of one host tier on one node, on threads that no step waits for."""

import errno
import logging
import os
import time
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass

from baton_core.errors import StartupError
from baton_engine.cache.groups import CacheGroup
from baton_engine.cache.hits import PrefixLookup
from baton_engine.tiers import page_files
from baton_engine.tiers.disk_jobs import (
    DiskJob,
    DiskResult,
    FindPages,
    PageFile,
    ReadPages,
    RemovePages,
    WritePages,
)
from baton_engine.tiers.folder import PageFolder
from baton_engine.tiers.host_memory import Slots
from baton_engine.tiers.layout import PageShape

log = logging.getLogger(__name__)

READERS = 4
_WARNING_SECONDS = 60  # between two warnings
_WRITE_SECONDS = 10  # a file that is younger, and still blank, may be another worker's next write
_BAD_FILE = (errno.EIO, errno.ELOOP, errno.EACCES, errno.ENXIO)  # unlike a lack of resources


@dataclass(frozen=True, slots=True)
class _GroupFiles:
    """The keys that have a file in one cache group."""

    folder: PageFolder
    namespace: str
    group: int

    def __contains__(self, key: object) -> bool:
        assert isinstance(key, bytes)
        name = page_files.file_name(self.namespace, self.group, key)
        return self.folder.stat(name) is not None


class DiskWorker:
    def __init__(
        self,
        folder: PageFolder,
        shapes: dict[CacheGroup, PageShape],
        slots: list[Slots],
        page_size: int,
    ) -> None:
        self._folder = folder
        self._groups = list(shapes)
        self._shapes = list(shapes.values())
        self._slots = slots
        self._page_size = page_size
        self._warned_at = -float("inf")
        self._readers = ThreadPoolExecutor(READERS, "disk-read")
        self._writer = ThreadPoolExecutor(1, "disk-write")  # so a removal follows earlier writes
        if folder.path.parent.exists() and not folder.path.parent.is_dir():
            raise StartupError(f"--hicache-storage-dir {folder.path.parent} is not a folder")
        self._writer.submit(self._open_folder)

    @property
    def used_bytes(self) -> int:
        return self._folder.used_bytes

    def submit(self, job: DiskJob) -> Future[DiskResult]:
        threads = self._readers if isinstance(job, FindPages | ReadPages) else self._writer
        return threads.submit(self._run, job)

    def _open_folder(self) -> None:
        try:
            self._folder.enforce_limit()
        except OSError as error:
            self._warn("cannot write to", error)

    def _run(self, job: DiskJob) -> DiskResult:
        result = DiskResult(job.number)
        match job:
            case FindPages():
                result.hit = self._find(job)
            case ReadPages():
                result.succeeded = [self._read(job, page, result) for page in job.pages]
            case WritePages():
                result.succeeded = [self._write(job, page) for page in job.pages]
                result.errors = result.succeeded.count(False)
            case RemovePages():
                result.failure = self._remove(job)
        result.used_bytes = self._folder.used_bytes
        return result

    def _find(self, job: FindPages) -> int:
        files = {
            group: _GroupFiles(self._folder, job.namespace, number)
            for number, group in enumerate(self._groups)
        }
        return PrefixLookup(files, self._page_size).longest_hit(job.keys, job.cached)

    def _read(self, job: DiskJob, page: PageFile, result: DiskResult) -> bool:
        name = page_files.file_name(job.namespace, page.group, page.key)
        shape = self._shapes[page.group]
        try:
            with self._folder.open(name) as file:
                stat = os.fstat(file)
                is_whole = stat.st_size == page_files.file_bytes(shape)
                slot = self._slots[page.group][page.slot]
                if is_whole and page_files.read_page(file, name, shape, slot):
                    return True
                is_young = time.time() < stat.st_ctime + _WRITE_SECONDS
                if is_whole and is_young and page_files.is_blank(file, shape):
                    return False
            cause = "it is damaged, or half written"
            self._folder.remove(name)
        except FileNotFoundError:
            return False  # it was evicted after it was found
        except OSError as error:
            cause = str(error)
            if error.errno in _BAD_FILE:
                self._folder.remove(name)
        self._warn("cannot read a file in", cause)
        result.errors += 1
        return False

    def _write(self, job: DiskJob, page: PageFile) -> bool:
        name = page_files.file_name(job.namespace, page.group, page.key)
        shape = self._shapes[page.group]
        size = page_files.file_bytes(shape)
        is_written = False
        try:
            stat = self._folder.stat(name)
            if stat is None or stat.st_size != size:
                stat = None
                self._folder.create(name, size)
            is_written = bool(stat and page.was_written) or self._seems_written(name, shape)
            if not is_written:
                with self._folder.open(name, os.O_WRONLY) as file:
                    page_files.write_page(file, name, shape, self._slots[page.group][page.slot])
                is_written = True
            if stat is None or stat.st_mtime_ns < page.used_at:
                self._folder.mark_used(name, page.used_at)
        except OSError as error:
            if not is_written and error.errno not in (errno.EMFILE, errno.ENFILE):
                self._folder.remove(name)
            self._warn("cannot write to", error)
        return is_written

    def _seems_written(self, name: str, shape: PageShape) -> bool:
        with self._folder.open(name) as file:
            return page_files.seems_written(file, shape)

    def _remove(self, job: RemovePages) -> str:
        for page in job.pages or ():
            self._folder.remove(page_files.file_name(job.namespace, page.group, page.key))
        try:
            if job.pages is None:
                self._folder.remove_all(job.namespace)
        except OSError as error:
            return str(error)
        return ""

    def _warn(self, what: str, cause: object) -> None:
        if time.monotonic() >= self._warned_at + _WARNING_SECONDS:
            self._warned_at = time.monotonic()
            log.warning("the disk tier %s %s: %s", what, self._folder.path, cause)
