"""A request's place in its grammar, which a process of its own holds. Its CPU time is rationed."""

import asyncio
import os
from contextlib import AbstractAsyncContextManager

from baton_decode.grammars.constraint import refusal
from baton_decode.grammars.messages import Advance
from baton_decode.grammars.processes import GrammarProcess, OverrunError
from baton_engine.worker.grammars import GrammarStep

# Of CPU time, for one request.
MASK_SECONDS = 0.6
MASK_SECONDS_PER_TOKEN = 0.025
# llguidance's longest pause grows with the work that it has done.
_BURST_PER_SECOND_USED = 0.2
_CHEAP_SECONDS = 0.002
_CORES = len(os.sched_getaffinity(0))
_RESUMED_AT_ONCE = 128  # tokens; only a mask refills the fuel of llguidance's lexer


class MaskQueues:
    """Limits the processes that make masks at once, so that they leave the model its cores.

    Grammars whose last masks were costly have a queue of their own, and hold up no cheap one.
    """

    def __init__(self) -> None:
        self._cheap = asyncio.Semaphore(max(_CORES // 2, 8))
        self._costly = asyncio.Semaphore(max(_CORES // 4, 1))

    def turn(self, expected_seconds: float) -> AbstractAsyncContextManager[None]:
        return self._cheap if expected_seconds < _CHEAP_SECONDS else self._costly


class ProcessMatcher:
    def __init__(self, process: GrammarProcess, queues: MaskQueues) -> None:
        self._process = process
        self._queues = queues
        self._allowance = MASK_SECONDS
        self._last_seconds = 0.0

    async def advance(self, tokens: list[int], drafts: list[int] | None) -> GrammarStep:
        earned = max(len(tokens), 1 + len(drafts or ())) * MASK_SECONDS_PER_TOKEN
        used = self._process.cpu_seconds
        burst = MASK_SECONDS + used * _BURST_PER_SECOND_USED
        self._allowance = min(self._allowance + earned, burst)
        try:
            async with self._queues.turn(self._last_seconds):
                reply = await self._process.call(Advance(tokens, drafts), self._allowance)
        except OverrunError:
            raise refusal(
                f"its grammar is above the limit of {round(burst, 2):g} s of CPU time "
                f"for one token, or {MASK_SECONDS_PER_TOKEN:g} s on average."
            ) from None
        self._last_seconds = self._process.cpu_seconds - used
        self._allowance -= self._last_seconds
        return GrammarStep(reply.consumed, reply.finished, reply.masks)

    async def resume(self, output: tuple[int, ...]) -> GrammarStep:
        """Go on from what another worker generated, if anything, and make the first mask."""
        step = await self.advance(list(output[:_RESUMED_AT_ONCE]), [])
        for start in range(_RESUMED_AT_ONCE, len(output), _RESUMED_AT_ONCE):
            step = await self.advance(list(output[start : start + _RESUMED_AT_ONCE]), [])
        return step

    def close(self) -> None:
        self._process.close()
