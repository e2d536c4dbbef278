"""Keeps bulky work on a worker's event loop from holding up its steps."""

import asyncio
import time

_SMALL_ITEMS = 2048  # about a millisecond's worth


class Pacer:
    """Lets bulky pieces of work run one at a time, each followed by a pause as long as it took.

    A thread would not help: it would take the GIL from the step after every kernel.
    """

    def __init__(self) -> None:
        self._lock = asyncio.Lock()

    async def wait_turn(self, items: int) -> None:
        """The piece is what the caller does with that many `items` before it next waits."""
        if items > _SMALL_ITEMS:
            await self._lock.acquire()
            asyncio.get_running_loop().call_soon(self._pause, time.thread_time())

    def _pause(self, started: float) -> None:
        asyncio.get_running_loop().call_later(time.thread_time() - started, self._lock.release)
