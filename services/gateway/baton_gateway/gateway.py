"""The way of a request, whichever API it came by: plan it, route it, and read the tokens."""

import asyncio
import logging
from collections.abc import AsyncGenerator
from contextlib import aclosing
from dataclasses import dataclass

from baton_core.errors import RequestError
from baton_core.sessions import SessionStore
from baton_core.tasks import cancel
from baton_gateway import limits, planning
from baton_gateway.choice import Choice
from baton_gateway.events import Event
from baton_gateway.model import Model
from baton_gateway.planning import Plan
from baton_gateway.request import Request
from baton_gateway.routing import Placement, Router

log = logging.getLogger(__name__)

Update = tuple[int, list[Event]]  # a choice's index, and what is new in it


@dataclass(frozen=True, slots=True)
class Gateway:
    model: Model
    router: Router
    sessions: SessionStore

    async def plan(self, request: Request) -> Plan:
        context_length = self.router.context_length()
        return await asyncio.to_thread(planning.plan, request, self.model, context_length)

    async def run(self, plan: Plan, session: str | None = None) -> AsyncGenerator[Update]:
        """Each choice's last event is a `Finish`. Closing this early stops them all."""
        if session and len(session) > limits.SESSION_ID_LENGTH:
            raise RequestError(
                f"A session id may have {limits.SESSION_ID_LENGTH} characters at most.",
                "x-session-id",
            )
        home = await self.router.recall(session)
        updates = self._run_choice(plan, 0, home) if plan.size == 1 else self._run_all(plan, home)
        async with aclosing(updates):
            async for update in updates:
                yield update
                if session:  # now that the caller has its first tokens
                    await self.router.remember(session, home)
                    session = None

    async def _run_all(self, plan: Plan, home: Placement) -> AsyncGenerator[Update]:
        # Bounded, so that a slow reader holds the workers' streams back instead of filling memory.
        queue: asyncio.Queue[Update | Exception | None] = asyncio.Queue(plan.size)

        async def pump(index: int, placement: Placement, prefilled: asyncio.Event) -> None:
            try:
                if index % plan.n:  # follow the first choice, to find the prompt in its cache
                    await prefilled.wait()
                async with aclosing(self._run_choice(plan, index, placement)) as updates:
                    async for update in updates:
                        prefilled.set()
                        await queue.put(update)
                await queue.put(None)
            except Exception as error:
                await queue.put(error)

        others = [Placement(home.decode, home.prefill) for _ in plan.tasks[1:]]
        groups = [(placement, asyncio.Event()) for placement in (home, *others)]
        pumps = [asyncio.create_task(pump(i, *groups[i // plan.n])) for i in range(plan.size)]
        try:
            for _ in pumps:
                while item := await queue.get():
                    if isinstance(item, Exception):
                        raise item
                    yield item
        finally:
            await cancel(pumps)

    async def _run_choice(
        self, plan: Plan, index: int, placement: Placement
    ) -> AsyncGenerator[Update]:
        task = plan.task_of(index)
        request = task.choices[index % plan.n]
        choice = Choice(request, task.reading, self.model.tokenizer)
        try:
            async with aclosing(self.router.generate(request, placement)) as deltas:
                async for delta in deltas:
                    if events := choice.feed(delta):
                        yield index, events
                    if choice.finished:
                        log.debug("%s ended on %s: %s", request.id, placement.decode, events[-1])
                        return
        except RequestError as error:
            # The plan has passed every check but the grammar's, which only a worker compiles.
            raise RequestError(str(error), task.grammar_field) from None
