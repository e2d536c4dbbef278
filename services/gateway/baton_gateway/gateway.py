"""The way of a request, whichever API it came by: admit it, plan it, and read the tokens."""

import asyncio
from collections.abc import AsyncGenerator, Iterator, Mapping
from contextlib import aclosing, contextmanager
from dataclasses import asdict, replace

from baton_core.errors import RequestError
from baton_core.process import Drain
from baton_core.records import RecordStore
from baton_core.settings import Settings
from baton_core.tasks import cancel
from baton_core.tracing import Tracing
from baton_gateway import limits, planning
from baton_gateway.errors import OverloadedError, UnavailableError
from baton_gateway.events import Event, Finish
from baton_gateway.metrics import Metrics
from baton_gateway.model import Model
from baton_gateway.output.choice import Choice
from baton_gateway.planning import Plan
from baton_gateway.request import Request
from baton_gateway.routing.failover import Relay
from baton_gateway.routing.router import Placement, Router
from baton_gateway.sessions import Sessions
from baton_gateway.telemetry import Pace, Tally, report
from baton_gateway.visit import Visit

Update = tuple[int, list[Event]]  # a choice's index, and what is new in it

_TURN_SECONDS = 0.1


class Gateway:
    def __init__(
        self,
        settings: Settings,
        model: Model,
        router: Router,
        store: RecordStore,
        tracing: Tracing,
        drain: Drain,
    ) -> None:
        self.settings, self.model, self.router, self.store = settings, model, router, store
        self.sessions, self.metrics = Sessions(store), Metrics()
        self.visits: set[Visit] = set()
        self.metrics.in_flight.set_function(lambda: len(self.visits))
        self._tracing, self._drain = tracing, drain
        self._turn = asyncio.Event()
        self._turn.set()

    async def check_health(self) -> None:
        self._refuse_if_draining()
        await self.router.check_health()

    @contextmanager
    def visit(self, route: str, headers: Mapping[str, str], tenant: str | None) -> Iterator[Visit]:
        with self._tracing.serve(route, headers) as span:
            self.visits.add(visit := Visit(route, span, tenant))
            try:
                yield visit
            finally:
                self.visits.remove(visit)
                report(visit, self.metrics)

    async def wait_for_turn(self) -> None:
        """After a refusal, arrivals are let in together a moment later. One at a time, they would
        interrupt this machine's workers each, and a client that retries at once would spin."""
        await self._turn.wait()

    def admit(self, visit: Visit, choices: int = 1) -> None:
        """Refuse what the workers would, before any work goes into it. They have the last word,
        since other gateways fill their queues too."""
        if not visit.unfinished:
            self._refuse_if_draining()
            if len(visit.session or "") > limits.SESSION_ID_LENGTH:
                raise RequestError(
                    f"A session id may have {limits.SESSION_ID_LENGTH} characters at most.",
                    "x-session-id",
                )
        ahead = sum(len(other.unfinished) for other in self.visits) - len(visit.unfinished)
        if ahead >= self.router.capacity():
            if self._turn.is_set():
                self._turn.clear()
                asyncio.get_running_loop().call_later(_TURN_SECONDS, self._turn.set)
            raise OverloadedError
        visit.unfinished = set(range(choices))

    async def plan(self, request: Request) -> Plan:
        if (context_length := self.router.context_length()) is None:
            raise self.router.no_worker()
        return await asyncio.to_thread(planning.plan, request, self.model, context_length)

    async def run(self, plan: Plan, visit: Visit) -> AsyncGenerator[Update]:
        """Each choice's last event is a `Finish`. Closing this early stops them all."""
        visit.id = plan.id
        if plan.size > 1:
            self.admit(visit, plan.size)
        home = await self.sessions.recall(visit)
        if plan.size == 1:
            updates = self._run_choice(plan, 0, home, visit)
        else:
            updates = self._run_all(plan, home, visit)
        try:
            async with aclosing(updates):
                async for update in updates:
                    yield update
        finally:
            await self.sessions.add_turn(visit, home)

    def _refuse_if_draining(self) -> None:
        if self._drain.has_begun:
            raise UnavailableError("This gateway is draining.")

    async def _run_all(self, plan: Plan, home: Placement, visit: Visit) -> AsyncGenerator[Update]:
        queue: asyncio.Queue[Update | Exception | None] = asyncio.Queue(plan.size)

        async def pump(index: int, placement: Placement, prefilled: asyncio.Event) -> None:
            try:
                if index:  # the first decides whether the request is served or refused
                    await visit.accepted.wait()
                if index % plan.n:  # follow the first choice, to find the prompt in its cache
                    await prefilled.wait()
                async with aclosing(self._run_choice(plan, index, placement, visit)) as updates:
                    async for update in updates:
                        prefilled.set()
                        await queue.put(update)
                await queue.put(None)
            except Exception as error:
                await queue.put(error)

        others = [replace(home) for _ in plan.tasks[1:]]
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
        self, plan: Plan, index: int, placement: Placement, visit: Visit
    ) -> AsyncGenerator[Update]:
        task, metrics = plan.task_of(index), self.metrics
        request = task.choices[index % plan.n]
        choice, pace = Choice(request, task.reading, self.model.tokenizer), Pace(visit, metrics)
        relay = Relay(request, index, placement, visit, self.router, self._tracing, self.settings)
        tally = Tally(visit, metrics, counts_prompt=index % plan.n == 0)
        try:
            async with aclosing(relay.deltas()) as deltas:
                async for delta in deltas:
                    pace.count(len(delta.tokens))
                    events = choice.feed(delta)
                    tally.count(choice.usage, relay.failovers)
                    if choice.finished:
                        break
                    if events:
                        yield index, events
        except RequestError as error:
            # The plan has passed every check but the grammar's, which only a worker compiles.
            raise RequestError(str(error), task.grammar_field) from None
        finally:
            relay.finished()
            tally.count(choice.usage, relay.failovers)
            metrics.parser_recoveries.inc(choice.recoveries)
        *events, finish = events
        assert isinstance(finish, Finish)
        visit.finish_reasons.add(finish.cause)
        metrics.finished.labels(finish.cause).inc()
        account = asdict(delta.account) if delta.account else {}  # none if a stop string ended it
        account |= {"worker": relay.worker, "dp_rank": relay.dp_rank, "failovers": relay.failovers}
        yield index, [*events, replace(finish, account=account)]
