"""A semaphore that does not make a newcomer wait for a whole burst of slow work."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from itertools import cycle

_Turn = asyncio.Future[None]


class Slots:
    """A worker cannot tell its clients apart. So it serves in rotation the smallest job, the newest
    and the oldest, and no job waits for ever."""

    def __init__(self, count: int) -> None:
        self._free = count
        self._sizes: dict[_Turn, int] = {}  # of the jobs that wait, oldest first
        self._choosers = cycle([self._smallest, self._newest, self._oldest])

    @asynccontextmanager
    async def taken(self, size: int, deadline: float | None = None) -> AsyncIterator[None]:
        """Raises `TimeoutError` if it is still waiting at the deadline."""
        turn = asyncio.get_running_loop().create_future()
        self._sizes[turn] = size
        self._serve()
        try:
            async with asyncio.timeout_at(deadline):
                await asyncio.shield(turn)
            yield
        finally:
            if turn.done():
                self._free += 1
                self._serve()
            else:
                del self._sizes[turn]

    def _serve(self) -> None:
        if self._free and self._sizes:
            turn = next(self._choosers)()
            del self._sizes[turn]
            self._free -= 1
            turn.set_result(None)

    def _smallest(self) -> _Turn:
        return min(self._sizes, key=self._sizes.__getitem__)

    def _newest(self) -> _Turn:
        return next(reversed(self._sizes))

    def _oldest(self) -> _Turn:
        return next(iter(self._sizes))
