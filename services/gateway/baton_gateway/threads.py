"""Runs a request's blocking work off the event loop, for as long as its client waits."""

import asyncio
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextvars import ContextVar, copy_context
from math import inf
from typing import TypeVar

T = TypeVar("T")

# The most bytes that a pool's jobs work on, and its threads. The largest jobs get few, since each
# busy thread makes the event loop wait longer for the GIL.
_POOLS = [(64 << 10, 4), (2 << 20, 4), (inf, 1)]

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

    async def run(self, size: int, job: Callable[[], T]) -> T:
        """If this is cancelled, a job that waits is dropped, and one that runs is told to stop."""
        pool = next(pool for most, pool in self._pools if size <= most)
        abandoned = threading.Event()
        context = copy_context()
        context.run(_abandoned.set, abandoned)
        try:
            return await asyncio.get_running_loop().run_in_executor(pool, context.run, job)
        finally:
            abandoned.set()

    def close(self) -> None:
        for _, pool in self._pools:
            pool.shutdown(wait=False, cancel_futures=True)
