"""A process that `baton serve` starts, and starts again whenever it ends."""

import asyncio
import logging
import signal
import time
from collections.abc import Mapping
from functools import partial
from typing import NoReturn

from baton_core.children import Child
from baton_core.errors import StartupError

log = logging.getLogger(__name__)

_FIRST_BACKOFF = 1.0
_LONGEST_BACKOFF = 60.0


class Supervised:
    def __init__(
        self, name: str, command: list[str], environment: Mapping[str, str], *, quiet: bool = False
    ) -> None:
        self._start = partial(Child, name, command, environment, quiet=quiet)
        self.child = self._start()

    async def fail_if_it_ends(self) -> NoReturn:
        """For start-up, when another try would end the same way."""
        raise StartupError(f"{self.child.name}: {await self.child.wait()}")

    async def keep_running(self) -> NoReturn:
        backoff = _FIRST_BACKOFF
        while True:
            started = time.monotonic()
            cause = await self.child.wait()
            if time.monotonic() - started > _LONGEST_BACKOFF:
                backoff = _FIRST_BACKOFF
            log.error("%s ended: %s; restarting it in %g s", self.child.name, cause, backoff)
            await asyncio.sleep(backoff)
            backoff = min(2 * backoff, _LONGEST_BACKOFF)
            self.child = self._start()

    async def stop(self) -> None:
        await self.child.stop(signal.SIGINT)  # SIGTERM would drain it
