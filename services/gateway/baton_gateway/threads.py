"""Runs a request's blocking work off the event loop, for as long as its client waits."""

import asyncio
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextvars import ContextVar, copy_context
from math import inf
from typing import TypeVar

T = TypeVar("T")

# The most bytes that a pool's jobs work on, and its threads. The largest jobs get few, since each
# busy thread makes the event loop wait longer for the GIL.
_POOLS = [(64 << 10, 4), (2 << 20, 4), (inf, 1)]
# A parser holds the GIL throughout. If large jobs ran back to back, the event loop would get one
# turn between them, and a token needs several turns to reach its client.
_BUSY_SECONDS = 0.05
_LONGEST_REST_SECONDS = 0.15

_abandoned = ContextVar[threading.Event | None]("abandoned", default=None)


class AbandonedError(Exception):
    """Nobody waits for this thread's result any more."""


def stop_if_abandoned() -> None:
    """A thread cannot be cancelled, so a loop that a request can make long must ask."""
    if (abandoned := _abandoned.get()) and abandoned.is_set():
        raise AbandonedError


class Threads:
    """Keeps a pool for each size of job, so that a small request never queues behind large ones."""

    def __init__(self) -> None:
        self._pools = [(most, ThreadPoolExecutor(count, "requests")) for most, count in _POOLS]
        self._thread = threading.local()

    async def run(self, size: int, job: Callable[[], T]) -> T:
        """If this is cancelled, a job that waits is dropped, and one that runs is told to stop."""
        pool = next(pool for most, pool in self._pools if size <= most)
        abandoned = threading.Event()
        context = copy_context()
        context.run(_abandoned.set, abandoned)
        try:
            loop = asyncio.get_running_loop()
            return await loop.run_in_executor(pool, context.run, self._run_rested, job)
        finally:
            abandoned.set()

    def close(self) -> None:
        for _, pool in self._pools:
            pool.shutdown(wait=False, cancel_futures=True)

    def _run_rested(self, job: Callable[[], T]) -> T:
        """After a long job, a thread waits as long again before it starts the next."""
        rest = getattr(self._thread, "rested_at", 0) - time.monotonic()
        if rest > 0:
            time.sleep(rest)
        started = time.thread_time()
        try:
            return job()
        finally:
            spent = time.thread_time() - started
            if spent > _BUSY_SECONDS:
                self._thread.rested_at = time.monotonic() + min(spent, _LONGEST_REST_SECONDS)
