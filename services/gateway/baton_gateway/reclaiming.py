"""Gives back the memory that requests have used, which Python and glibc would both keep."""

import asyncio
import gc
from http import HTTPStatus

from baton_core.heap import keep_heaps_short, release_heap
from baton_gateway.request_context import RequestContext

_INTERVAL_SECONDS = 2
_LARGE_BYTES = 1 << 20


class Reclaimer:
    def __init__(self) -> None:
        self._has_garbage = False

    def notice(self, context: RequestContext) -> None:
        """An error's traceback holds a request in a cycle, and full collections are rare."""
        self._has_garbage |= context.size > _LARGE_BYTES and context.status != HTTPStatus.OK

    async def run(self) -> None:
        keep_heaps_short()
        gc.freeze()  # or each collection would hold the event loop to walk every module
        try:
            while True:
                await asyncio.sleep(_INTERVAL_SECONDS)
                await self._reclaim()
        finally:
            gc.unfreeze()

    async def _reclaim(self) -> None:
        if self._has_garbage:
            self._has_garbage = False
            gc.collect()
        await asyncio.to_thread(release_heap)
