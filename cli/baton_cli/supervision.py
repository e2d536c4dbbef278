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
        self._start = partial(Child, name, command, quiet=quiet)
        self._environment = environment
        self._is_outdated = False  # whether the child is ending because its environment changed
        self.child = self._start(environment)

    async def fail_if_it_ends(self) -> NoReturn:
        """For start-up, when another try would end the same way."""
        raise StartupError(f"{self.child.name}: {await self._until_it_ends()}")

    async def keep_running(self) -> NoReturn:
        backoff = _FIRST_BACKOFF
        while True:
            started = time.monotonic()
            cause = await self._until_it_ends()
            if time.monotonic() - started > _LONGEST_BACKOFF:
                backoff = _FIRST_BACKOFF
            log.error("%s ended: %s; restarting it in %g s", self.child.name, cause, backoff)
            await asyncio.sleep(backoff)
            backoff = min(2 * backoff, _LONGEST_BACKOFF)
            self._restart()

    async def reconfigure(self, environment: Mapping[str, str], drain_seconds: float) -> None:
        """If the environment is new, drain the process so that it starts again with it."""
        if environment == self._environment:
            return
        log.info("restarting the %s, since another node's address has changed", self.child.name)
        self._environment = environment
        self._is_outdated = True
        outdated = self.child
        await outdated.drain(drain_seconds)
        await outdated.stop()

    async def stop(self) -> None:
        await self.child.stop(signal.SIGINT)  # SIGTERM would drain it

    async def _until_it_ends(self) -> str:
        """The cause, once the process has ended without being asked to."""
        while True:
            cause = await self.child.wait()
            if not self._is_outdated:
                return cause
            self._restart()

    def _restart(self) -> None:
        self._is_outdated = False
        self.child = self._start(self._environment)
