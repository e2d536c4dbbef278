"""Shares a compilation among the requests with one grammar, and keeps the costly results."""

import asyncio
import hashlib
from collections import Counter, deque
from collections.abc import AsyncIterator, Callable, Coroutine
from contextlib import asynccontextmanager
from dataclasses import dataclass

from baton_core.errors import RequestError
from baton_decode.grammars.processes import GrammarProcess

_WORTH_KEEPING_SECONDS = 0.025  # of compiling; a kept grammar holds a process
_KEPT_SECONDS = 60
_KEPT_RESULTS = 32
_KEPT_BYTES = 64 << 20
_REMEMBERED_USES = 1024


@dataclass(frozen=True, slots=True)
class Result:
    """Of compiling one grammar: the process that holds it, or why there is none."""

    cpu_seconds: float
    process: GrammarProcess | None = None
    added_bytes: int = 0
    refusal: str = ""


class GrammarCache:
    def __init__(self, compile_grammar: Callable[[str], Coroutine[None, None, Result]]) -> None:
        self._compile = compile_grammar
        self._results: dict[bytes, asyncio.Task[Result]] = {}  # by the grammar's digest
        self._users = Counter[bytes]()
        self._expiries: dict[bytes, asyncio.TimerHandle] = {}  # of unused results, oldest first
        self._uses = deque[bytes](maxlen=_REMEMBERED_USES)  # of costly grammars

    @asynccontextmanager
    async def compiled(self, grammar: str) -> AsyncIterator[GrammarProcess]:
        """The compilation stops if all who wait for it are cancelled."""
        key = hashlib.sha256(grammar.encode()).digest()
        if expiry := self._expiries.pop(key, None):
            expiry.cancel()
            if (process := self._kept(key).process) and not process.is_alive:
                self._forget(key)
        if key not in self._results:
            self._results[key] = asyncio.create_task(self._compile(grammar))
        self._users[key] += 1
        try:
            result = await asyncio.shield(self._results[key])
            if result.process is None:
                raise RequestError(result.refusal)
            yield result.process
        finally:
            self._users[key] -= 1
            if not self._users[key]:
                del self._users[key]
                self._keep_or_forget(key)

    def clear(self) -> None:
        for key in list(self._expiries):
            self._forget(key)

    def _kept(self, key: bytes) -> Result:
        return self._results[key].result()

    def _keep_or_forget(self, key: bytes) -> None:
        result = _result_of(self._results[key])
        if result is None or result.cpu_seconds < _WORTH_KEEPING_SECONDS:
            self._forget(key)
            return
        self._uses.append(key)
        if result.process:
            self._forget_those_used_once()
        loop = asyncio.get_running_loop()
        self._expiries[key] = loop.call_later(_KEPT_SECONDS, self._forget, key)
        while len(self._expiries) > _KEPT_RESULTS or self._kept_bytes() > _KEPT_BYTES:
            self._forget(next(iter(self._expiries)))

    def _forget_those_used_once(self) -> None:
        """Many grammars never come again, so only the latest of those keeps its process."""
        for key in list(self._expiries):
            if self._kept(key).process and self._uses.count(key) < 2:
                self._forget(key)

    def _kept_bytes(self) -> int:
        return sum(self._kept(key).added_bytes for key in self._expiries)

    def _forget(self, key: bytes) -> None:
        if expiry := self._expiries.pop(key, None):
            expiry.cancel()
        task = self._results.pop(key)
        task.cancel()
        if (result := _result_of(task)) and result.process:
            result.process.close()


def _result_of(task: asyncio.Task[Result]) -> Result | None:
    return task.result() if task.done() and not (task.cancelled() or task.exception()) else None
