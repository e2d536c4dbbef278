"""Runs the many choices of one request, a window at a time, so that others are still served."""

import asyncio
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing
from dataclasses import replace
from math import inf

from baton_core.generation import GenerationRequest
from baton_core.tasks import Background
from baton_gateway import limits
from baton_gateway.events import Event
from baton_gateway.planning import RequestPlan
from baton_gateway.request_context import RequestContext
from baton_gateway.routing.router import Placement, Router

Update = tuple[int, list[Event]]  # a choice's index, and what is new in it
RunChoice = Callable[[int, Placement], AsyncGenerator[Update]]

_ENTRY_WEIGHT = 8  # a bias, a stop token or a log-probability costs as much as so many token ids


class SpareSlots:
    """Every request may have one choice at the workers. All further choices, of all requests,
    share less than half of the slots in the workers' batches."""

    def __init__(self, router: Router) -> None:
        self.requests: set[RequestContext] = set()  # those with several choices
        self._router = router
        self._freed = asyncio.Event()

    async def take(self, context: RequestContext, index: int) -> None:
        while context.unfinished and self._taken() >= self._spare():
            await self._freed.wait()
        context.unfinished.add(index)

    def notify_freed(self) -> None:
        """Those who wait try again in order, and go to the back once they have taken a slot."""
        self._freed.set()
        self._freed = asyncio.Event()

    def cache_tokens(self) -> float:
        """How many tokens the workers' KV caches can hold."""
        workers = self._router.workers("decode")
        return sum(worker.pages_total * worker.page_size for worker in workers) or inf

    def _taken(self) -> int:
        return sum(max(len(context.unfinished) - 1, 0) for context in self.requests)

    def _spare(self) -> float:
        running = sum(worker.max_running for worker in self._router.workers("decode"))
        return (running - 1) // 2 if running else inf


class Fanout:
    def __init__(
        self, plan: RequestPlan, context: RequestContext, slots: SpareSlots, run: RunChoice
    ) -> None:
        self._plan = plan
        self._context = context
        self._slots = slots
        self._run = run
        width = _width(plan, slots.cache_tokens())
        self._window = asyncio.Semaphore(width)
        self._queue = asyncio.Queue[Update | Exception | None](width)
        self._starting = asyncio.Lock()
        self._background = Background()

    async def updates(self, affinity: Placement) -> AsyncGenerator[Update]:
        """A prompt's first choice has its first update before any of its others has."""
        self._slots.requests.add(self._context)
        self._background.start(self._start_all(affinity))
        try:
            for _ in range(self._plan.size):
                while item := await self._queue.get():  # None ends a choice
                    if isinstance(item, Exception):
                        raise item
                    yield item
        finally:
            self._slots.requests.remove(self._context)
            self._slots.notify_freed()
            await self._background.close()

    async def _start_all(self, affinity: Placement) -> None:
        n = self._plan.n
        placements = [affinity, *(replace(affinity) for _ in self._plan.prompts[1:])]
        for number, placement in enumerate(placements):
            prefilled = asyncio.Event()
            for index in range(number * n, (number + 1) * n):
                await self._window.acquire()
                if index > 0:  # the first has the request's own slot, and decides if it is served
                    await self._context.accepted.wait()
                    await self._slots.take(self._context, index)
                self._background.start(self._forward_choice(index, placement, prefilled))

    async def _forward_choice(
        self, index: int, placement: Placement, prefilled: asyncio.Event
    ) -> None:
        try:
            if index % self._plan.n > 0:  # wait until the first choice has cached the prompt
                await prefilled.wait()
            async with self._starting:  # a start copies the prompt, so let others run between two
                await asyncio.sleep(0)
            async with aclosing(self._run(index, placement)) as updates:
                async for update in updates:
                    await self._queue.put(update)
                    prefilled.set()
            self._window.release()
            self._slots.notify_freed()
            await self._queue.put(None)
        except Exception as error:
            await self._queue.put(error)


def _width(plan: RequestPlan, cache_tokens: float) -> int:
    """How many choices may run at once. Those of one prompt share its pages."""
    heaviest = max(_weight(prompt_plan.choices[0]) for prompt_plan in plan.prompts)
    longest = max(len(prompt_plan.tokens) for prompt_plan in plan.prompts)
    prompts = min(max(cache_tokens / 2 / longest, 1), len(plan.prompts))
    return max(min(limits.RUNNING_WEIGHT // heaviest, int(prompts) * plan.n), 1)


def _weight(choice: GenerationRequest) -> int:
    """What the gateway and a worker must each copy and hold for a choice, in token ids."""
    entries = len(choice.sampling.logit_bias) + len(choice.stop_tokens)
    if choice.prompt_logprobs is not None:
        entries += len(choice.prompt) * (choice.prompt_logprobs + 1)
    characters = len(choice.grammar or "") + len(choice.fallback_grammar or "")
    return len(choice.prompt) + characters + _ENTRY_WEIGHT * entries
