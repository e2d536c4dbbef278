"""Advances each request's grammar beside the steps, so that masks are made while the model runs."""

import asyncio
import logging
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Protocol

from baton_core.errors import RequestError
from baton_engine.scheduling.plan import GrammarMasks, Masks
from baton_engine.scheduling.scheduler import ScheduledBatch, Scheduler
from baton_engine.scheduling.sequence import Generation, GrammarState

log = logging.getLogger(__name__)

MASK_WAIT_SECONDS = 0.05  # that a step waits for masks after it has launched its forward pass


@dataclass(frozen=True, slots=True)
class GrammarStep:
    consumed: int  # all the tokens, unless the grammar finished sooner
    is_finished: bool  # nothing more may follow
    masks: list[bytes]  # for the next token, and after each draft that the grammar allows


class Matcher(Protocol):
    """A request's place in its grammar."""

    async def advance(self, tokens: list[int], drafts: list[int] | None) -> GrammarStep:
        """Without `drafts`, no masks are wanted. Raises `RequestError` if the grammar fails."""


class GrammarRunner:
    def __init__(self, schedulers: list[Scheduler], wake: Callable[[], None]) -> None:
        self._schedulers = schedulers
        self._wake = wake
        self._has_new_tokens: dict[Generation, asyncio.Event] = {}
        self._has_progressed = asyncio.Event()

    @contextmanager
    def following(self, generation: Generation, matcher: Matcher) -> Iterator[None]:
        """For the block, the matcher follows the output. `generation.grammar` says how far."""
        self._has_new_tokens[generation] = asyncio.Event()
        task = asyncio.create_task(self._follow(generation, matcher))
        try:
            yield
        finally:
            task.cancel()
            del self._has_new_tokens[generation]
            self._has_progressed.set()

    def notice_tokens(self, batch: ScheduledBatch) -> None:
        for generation in batch.constrained:
            if generation in self._has_new_tokens and not generation.is_settled:
                self._has_new_tokens[generation].set()

    async def masks_for(self, batches: list[ScheduledBatch]) -> GrammarMasks:
        """A request whose masks are late loses this step, and holds up no later one."""
        with suppress(TimeoutError):
            async with asyncio.timeout(MASK_WAIT_SECONDS):
                for batch in batches:
                    for generation in batch.constrained:
                        await self._until_settled(generation)
        return GrammarMasks([self._take_masks(batch) for batch in batches])

    async def _until_settled(self, generation: Generation) -> None:
        while generation.inflight and not generation.is_settled:
            self._has_progressed.clear()
            await self._has_progressed.wait()

    def _take_masks(self, batch: ScheduledBatch) -> Masks:
        masks: Masks = {}
        for generation in batch.constrained:
            grammar = _grammar_of(generation)
            is_wanted = generation.inflight is not None  # or it has been released since
            if is_wanted and generation.is_settled:
                masks[generation.request_row] = grammar.masks
                continue
            masks[generation.request_row] = []
            if is_wanted:
                grammar.is_slow = True
                self._schedulers[generation.dp_rank].discard_inflight(generation)
        return masks

    async def _follow(self, generation: Generation, matcher: Matcher) -> None:
        has_new_tokens = self._has_new_tokens[generation]
        scheduler = self._schedulers[generation.dp_rank]
        while not generation.error:
            await has_new_tokens.wait()
            has_new_tokens.clear()
            try:
                await self._advance(generation, matcher)
            except RequestError as error:
                scheduler.end(generation, error)
            except Exception:
                log.exception("the grammar of %r crashed", generation.id)
                scheduler.end(generation, RequestError("The output's grammar crashed."))
            self._has_progressed.set()
            self._wake()

    async def _advance(self, generation: Generation, matcher: Matcher) -> None:
        if generation.is_settled:
            return
        grammar = _grammar_of(generation)
        started = time.monotonic()
        drafts = None if generation.finish_reason else generation.drafts
        step = await matcher.advance(generation.tokens[grammar.checked :], drafts)
        grammar.checked += step.consumed
        grammar.masks = step.masks
        if time.monotonic() - started < MASK_WAIT_SECONDS:
            grammar.is_slow = False
        if step.is_finished:
            generation.stop_at(grammar.checked)
            self._schedulers[generation.dp_rank].end(generation)
        generation.on_change()


def _grammar_of(generation: Generation) -> GrammarState:
    assert generation.grammar
    return generation.grammar
