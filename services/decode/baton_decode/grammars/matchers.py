"""A request's place in its grammar. The event loop waits for every mask, so their time is rationed:
for each request, and for all the requests in a step."""

import asyncio
import time
from collections.abc import Iterator
from contextlib import contextmanager

from baton_decode.grammars.constraint import refusal
from baton_decode.grammars.messages import Advance, Masks
from baton_decode.grammars.processes import GrammarProcess, OverrunError

# Of CPU time, for one request.
MASK_SECONDS = 0.6
MASK_SECONDS_PER_TOKEN = 0.025
# Of waiting, in one step.
STEP_SECONDS = 0.15
_CHEAP_SECONDS = 0.0005
_RESUMED_AT_ONCE = 128  # tokens; only a mask refills the fuel of llguidance's lexer


class MaskTime:
    """Says which masks a step waits for. Once its time is spent, the other requests sit it out.

    They come before the rest in the next. Cheap masks take no turns, and have as much time again.
    """

    def __init__(self) -> None:
        self._spent = 0.0
        self._owed: set[object] = set()  # since the step before
        self._deferred: set[object] = set()
        self._has_begun = False

    def admits(self, request: object, expected_seconds: float) -> bool:
        if not self._has_begun:  # a step is planned without a return to the event loop
            self._has_begun = True
            asyncio.get_running_loop().call_soon(self._end_step)
            return True  # or the step might be empty, and the engine would sleep
        if expected_seconds < _CHEAP_SECONDS:
            return self._spent < 2 * STEP_SECONDS
        if self._owed and request not in self._owed:
            return False
        if self._spent >= STEP_SECONDS:
            self._deferred.add(request)
        return self._spent < STEP_SECONDS

    def spend(self, seconds: float) -> None:
        self._spent += seconds

    def forget(self, request: object) -> None:
        self._owed.discard(request)

    def _end_step(self) -> None:
        self._owed = self._deferred
        self._deferred = set()
        self._spent = 0.0
        self._has_begun = False


class Matcher:
    def __init__(self, process: GrammarProcess, mask_time: MaskTime) -> None:
        self.finished = False
        self._process = process
        self._mask_time = mask_time
        self._allowance = MASK_SECONDS
        self._last_mask_seconds = 0.0

    def masks(self, drafts: list[int]) -> list[bytes]:
        """Empty if the request must sit this step out."""
        if not self._mask_time.admits(self, self._last_mask_seconds):
            return []
        began, used = time.monotonic(), self._process.cpu_seconds
        try:
            with self._rationed(tokens=1 + len(drafts)):
                return self._process.call(Masks(drafts), self._allowance).masks
        finally:
            self._mask_time.spend(time.monotonic() - began)
            self._last_mask_seconds = self._process.cpu_seconds - used

    def advance(self, token: int) -> None:
        with self._rationed(tokens=0):
            self.finished = self._process.call(Advance([token]), self._allowance).finished

    async def resume(self, output: tuple[int, ...]) -> None:
        """Go on from what another worker generated, without holding up the event loop."""
        for start in range(0, len(output), _RESUMED_AT_ONCE):
            tokens = list(output[start : start + _RESUMED_AT_ONCE])
            with self._rationed(len(tokens)):
                reply = await self._process.call_async(Advance(tokens), self._allowance)
                await self._process.call_async(Masks([]), self._allowance)
            self.finished = reply.finished

    def close(self) -> None:
        self._mask_time.forget(self)
        self._process.close()

    @contextmanager
    def _rationed(self, tokens: int) -> Iterator[None]:
        self._allowance = min(self._allowance + tokens * MASK_SECONDS_PER_TOKEN, MASK_SECONDS)
        used = self._process.cpu_seconds
        try:
            yield
        except OverrunError:
            raise refusal(
                f"its grammar is above the limit of {MASK_SECONDS:g} s of CPU time for one token, "
                f"or {MASK_SECONDS_PER_TOKEN:g} s on average."
            ) from None
        self._allowance -= self._process.cpu_seconds - used
