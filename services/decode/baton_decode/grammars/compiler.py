"""Turns a grammar into a matcher, and decides which grammar is compiled when."""

import asyncio
import os
import signal
import subprocess
import sys
from contextlib import suppress
from multiprocessing import Pipe
from pathlib import Path

from baton_core.errors import RequestError
from baton_decode.grammars import server
from baton_decode.grammars.cache import GrammarCache, Result
from baton_decode.grammars.constraint import refusal
from baton_decode.grammars.matchers import MaskQueues, ProcessMatcher
from baton_decode.grammars.messages import Compile
from baton_decode.grammars.processes import GrammarProcess, OverrunError
from baton_decode.grammars.slots import Slots

MOST_CHARACTERS = 16 << 20
# Every grammar gets a short try. One that needs more starts again, in a queue of its like.
QUICK_SECONDS = 0.1
SLOW_SECONDS = 1.0
_SLOW_WAIT_SECONDS = 0.5  # from its arrival
_AT_ONCE = max(2, len(os.sched_getaffinity(0)) // 8)  # in each queue


class BusyError(Exception):
    """Other slow grammars are in the way. The same request may succeed later."""


class _ServerProgram:
    """The process that has indexed the vocabulary, from which each grammar's is forked."""

    def __init__(self, arguments: list[str]) -> None:
        ours, theirs = Pipe()
        with theirs:
            self._child = subprocess.Popen(
                [sys.executable, "-m", server.__name__, str(theirs.fileno()), *arguments],
                pass_fds=[theirs.fileno()],
                stdin=subprocess.DEVNULL,
                start_new_session=True,  # Ctrl-C is for the worker, which drains first
            )
        self.process = GrammarProcess(ours)

    def reap(self) -> None:
        """Call it once the program has died. Its forks go on."""
        self.process.close()
        self._child.wait()

    def kill_with_forks(self) -> None:
        self.process.close()
        with suppress(ProcessLookupError):
            os.killpg(self._child.pid, signal.SIGKILL)
        self._child.wait()


class Compiler:
    def __init__(self, folder: Path, vocab_size: int, stop_tokens: frozenset[int]) -> None:
        self._arguments = [str(each) for each in (folder, vocab_size, *stop_tokens)]
        self._quick = Slots(_AT_ONCE)
        self._slow = Slots(_AT_ONCE)
        self._mask_queues = MaskQueues()
        self._cache = GrammarCache(self._compile)
        self._server: _ServerProgram | None = None

    async def warm_up(self) -> None:
        """Indexing the vocabulary takes a core, which the first requests would have to share."""
        with suppress(RequestError):  # then the first grammar starts the server again
            (await self._live_server().fork()).close()

    async def matcher(self, grammar: str) -> ProcessMatcher:
        """At the start of the grammar. The caller closes it."""
        if len(grammar) > MOST_CHARACTERS:
            raise refusal(f"its grammar is above the limit of {MOST_CHARACTERS} characters.")
        async with self._cache.compiled(grammar) as process:
            return ProcessMatcher(await process.fork(), self._mask_queues)

    def close(self) -> None:
        self._cache.clear()
        if self._server:
            self._server.kill_with_forks()

    def _live_server(self) -> GrammarProcess:
        if self._server and not self._server.process.is_alive:
            self._server.reap()
            self._server = None
        self._server = self._server or _ServerProgram(self._arguments)
        return self._server.process

    async def _compile(self, grammar: str) -> Result:
        patience = asyncio.get_running_loop().time() + _SLOW_WAIT_SECONDS
        with suppress(OverrunError):
            async with self._quick.taken(len(grammar)):
                return await self._try(grammar, QUICK_SECONDS)
        try:
            async with self._slow.taken(len(grammar), patience):
                return await self._try(grammar, SLOW_SECONDS)
        except TimeoutError:
            raise BusyError(f"it is at its limit of {_AT_ONCE} slow grammars at once") from None
        except OverrunError:
            cause = f"its grammar is above the limit of {SLOW_SECONDS:g} s of CPU time to compile."
            return Result(SLOW_SECONDS, refusal=str(refusal(cause)))

    async def _try(self, grammar: str, cpu_seconds: float) -> Result:
        process = await self._live_server().fork()
        inherited = process.resident_bytes
        try:
            await process.call(Compile(grammar), cpu_seconds)
        except RequestError as error:
            return Result(process.cpu_seconds, refusal=str(error))
        return Result(process.cpu_seconds, process, process.resident_bytes - inherited)
