"""Decides which grammar is compiled when, and keeps the results that were dear."""

import asyncio
import hashlib
import os
import signal
import subprocess
import sys
from collections import Counter, deque
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from multiprocessing import Pipe
from pathlib import Path

from baton_core.errors import RequestError
from baton_decode.grammars import server
from baton_decode.grammars.matchers import MaskTime, Matcher
from baton_decode.grammars.messages import Compile
from baton_decode.grammars.processes import GrammarProcess, OverrunError
from baton_engine.grammar import refusal

MOST_CHARACTERS = 16 << 20
# Every grammar gets a short try. One that needs more starts again, in a queue of its like.
QUICK_SECONDS = 0.1
SLOW_SECONDS = 1.0
_SLOW_WAIT_SECONDS = 0.5  # from its arrival
_AT_ONCE = max(2, len(os.sched_getaffinity(0)) // 8)  # in each queue

_WORTH_KEEPING_SECONDS = 0.025  # of compiling; a kept grammar holds a process
_KEPT_SECONDS = 60
_KEPT_RESULTS = 32
_KEPT_BYTES = 64 << 20


class BusyError(Exception):
    """Other slow grammars are in the way. The same request may succeed later."""


@dataclass(frozen=True, slots=True)
class _Result:
    """Of compiling one grammar."""

    outcome: GrammarProcess | RequestError
    cpu_seconds: float
    added_bytes: int = 0


class Compiler:
    def __init__(self, folder: Path, vocab_size: int, stop_tokens: frozenset[int]) -> None:
        self._arguments = [str(each) for each in (folder, vocab_size, *stop_tokens)]
        self._quick = _Slots(_AT_ONCE)
        self._slow = _Slots(_AT_ONCE)
        self._mask_time = MaskTime()
        self._results: dict[bytes, asyncio.Task[_Result]] = {}  # by the grammar's digest
        self._users = Counter[bytes]()
        self._expiries: dict[bytes, asyncio.TimerHandle] = {}  # of unused results, oldest first
        self._start_server()

    async def matcher(self, grammar: str, output: tuple[int, ...] = ()) -> Matcher:
        """At the end of `output`. The caller closes it."""
        if len(grammar) > MOST_CHARACTERS:
            raise refusal(f"its grammar is above the limit of {MOST_CHARACTERS} characters.")
        async with self._compiled(grammar) as process:
            matcher = Matcher(await process.fork(), self._mask_time)
        await matcher.resume(output)
        return matcher

    def close(self) -> None:
        for key in list(self._expiries):
            self._forget(key)
        self._server.close()
        with suppress(ProcessLookupError):
            os.killpg(self._program.pid, signal.SIGKILL)
        self._program.wait()

    def _start_server(self) -> None:
        ours, theirs = Pipe()
        with theirs:
            self._program = subprocess.Popen(
                [sys.executable, "-m", server.__name__, str(theirs.fileno()), *self._arguments],
                pass_fds=[theirs.fileno()],
                stdin=subprocess.DEVNULL,
                start_new_session=True,  # Ctrl-C is for the worker, which drains first
            )
        self._server = GrammarProcess(ours)

    @asynccontextmanager
    async def _compiled(self, grammar: str) -> AsyncIterator[GrammarProcess]:
        """Requests with the same grammar share one compilation, which stops if all have left."""
        key = hashlib.sha256(grammar.encode()).digest()
        if key in self._expiries:
            self._expiries.pop(key).cancel()
            outcome = self._results[key].result().outcome
            if isinstance(outcome, GrammarProcess) and not outcome.is_alive:
                self._forget(key)
        if key not in self._results:
            self._results[key] = asyncio.create_task(self._compile(grammar))
        self._users[key] += 1
        try:
            outcome = (await asyncio.shield(self._results[key])).outcome
            if isinstance(outcome, RequestError):
                raise RequestError(str(outcome))
            yield outcome
        finally:
            self._users[key] -= 1
            if not self._users[key]:
                del self._users[key]
                self._keep_or_forget(key)

    async def _compile(self, grammar: str) -> _Result:
        patience = asyncio.get_running_loop().time() + _SLOW_WAIT_SECONDS
        with suppress(OverrunError):
            async with self._quick.taken():
                return await self._try(grammar, QUICK_SECONDS)
        try:
            async with self._slow.taken(patience):
                return await self._try(grammar, SLOW_SECONDS)
        except TimeoutError:
            raise BusyError(f"it is at its limit of {_AT_ONCE} slow grammars at once") from None
        except OverrunError:
            cause = f"its grammar is above the limit of {SLOW_SECONDS:g} s of CPU time to compile."
            return _Result(refusal(cause), SLOW_SECONDS)

    async def _try(self, grammar: str, cpu_seconds: float) -> _Result:
        if not self._server.is_alive:
            self._server.close()
            self._program.wait()
            self._start_server()
        process = await self._server.fork()
        inherited = process.resident_bytes
        try:
            await process.call_async(Compile(grammar), cpu_seconds)
        except RequestError as error:
            return _Result(error, process.cpu_seconds)
        return _Result(process, process.cpu_seconds, process.resident_bytes - inherited)

    def _keep_or_forget(self, key: bytes) -> None:
        result = _result_of(self._results[key])
        if result is None or result.cpu_seconds < _WORTH_KEEPING_SECONDS:
            self._forget(key)
            return
        loop = asyncio.get_running_loop()
        self._expiries[key] = loop.call_later(_KEPT_SECONDS, self._forget, key)
        while len(self._expiries) > _KEPT_RESULTS or self._kept_bytes() > _KEPT_BYTES:
            self._forget(next(iter(self._expiries)))

    def _kept_bytes(self) -> int:
        return sum(self._results[key].result().added_bytes for key in self._expiries)

    def _forget(self, key: bytes) -> None:
        if expiry := self._expiries.pop(key, None):
            expiry.cancel()
        task = self._results.pop(key)
        task.cancel()
        if (result := _result_of(task)) and isinstance(result.outcome, GrammarProcess):
            result.outcome.close()


def _result_of(task: asyncio.Task[_Result]) -> _Result | None:
    return task.result() if task.done() and not (task.cancelled() or task.exception()) else None


class _Slots:
    """A semaphore that serves its oldest and its newest waiter in turn. So a grammar that arrives
    behind a burst of slow ones does not wait for them all, and none waits for ever."""

    def __init__(self, count: int) -> None:
        self._free = count
        self._waiters: deque[asyncio.Future[None]] = deque()
        self._serves_newest = False

    @asynccontextmanager
    async def taken(self, deadline: float | None = None) -> AsyncIterator[None]:
        """Raises `TimeoutError` if it is still waiting at the deadline."""
        turn = asyncio.get_running_loop().create_future()
        self._waiters.append(turn)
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
                self._waiters.remove(turn)

    def _serve(self) -> None:
        if self._free and self._waiters:
            self._free -= 1
            self._serves_newest = not self._serves_newest
            turn = self._waiters.pop() if self._serves_newest else self._waiters.popleft()
            turn.set_result(None)
