"""How each of Baton's processes runs, drains and ends."""

import asyncio
import logging
import os
import signal
import sys
from collections.abc import Awaitable, Callable
from typing import NoReturn

import uvloop

from baton_core.errors import StartupError, WorkerFailure
from baton_core.logs import configure_logs
from baton_core.settings import Settings
from baton_core.tasks import first_of

log = logging.getLogger(__name__)

# A child says why it ends on this pipe, so that a fault common to many is told once, by the parent.
LAST_WORDS = "BATON_LAST_WORDS_FD"


class Drain:
    """A request to take no new work, finish what is running, and exit."""

    def __init__(self, seconds: float) -> None:
        self.seconds = seconds
        self._begun = asyncio.Event()
        self._is_awaited = False
        self._was_asked = False

    @property
    def has_begun(self) -> bool:
        return self._begun.is_set()

    def begin(self) -> bool:
        """False if it was asked before, or if the process is still starting and has no work."""
        is_first = self._is_awaited and not self._was_asked
        self._was_asked = True
        self._begun.set()
        return is_first

    def follow(self) -> None:
        """Begin for an operator, or because another machine has. A later SIGTERM is the first."""
        self._begun.set()

    async def begun(self) -> None:
        self._is_awaited = True
        await self._begun.wait()

    async def finish(self, is_idle: Callable[[], bool]) -> None:
        log.info("draining")
        try:
            async with asyncio.timeout(self.seconds):
                while not is_idle():  # noqa: ASYNC110
                    await asyncio.sleep(0.05)
        except TimeoutError:
            log.warning("requests are still running after %g s (--drain-timeout)", self.seconds)


def run_until_signalled(
    name: str, settings: Settings, main: Callable[[Drain], Awaitable[None]]
) -> NoReturn:
    """Run a process's main coroutine. SIGTERM drains it; a second, SIGINT or SIGHUP cancels it."""
    configure_logs(name, settings)

    async def supervise() -> NoReturn:
        loop = asyncio.get_running_loop()
        drain = Drain(settings.drain_timeout)
        signalled = asyncio.Event()
        for number in (signal.SIGINT, signal.SIGHUP):
            loop.add_signal_handler(number, signalled.set)
        loop.add_signal_handler(signal.SIGTERM, lambda: None if drain.begin() else signalled.set())
        try:
            await first_of(main(drain), signalled.wait())
        except (StartupError, WorkerFailure) as error:
            exit_with(str(error))
        except Exception as error:
            log.exception("crashed")
            exit_with(f"{type(error).__name__}: {error}")
        exit_with(None)

    uvloop.run(supervise())


def is_child() -> bool:
    return LAST_WORDS in os.environ


def exit_with(error: str | None, status: int = 1) -> NoReturn:
    """End at once: an orderly exit would wait for threads that are blocked in native code."""
    if error is not None:
        line = " ".join(error.split())
        if is_child():
            os.write(int(os.environ[LAST_WORDS]), line.encode())
        else:
            print(f"baton: error: {line}", file=sys.stderr)
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(0 if error is None else status)
