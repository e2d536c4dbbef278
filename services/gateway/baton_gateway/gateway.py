"""The way of a request, whichever API it came by: admit it, plan it, and read the tokens."""

import asyncio
from collections.abc import AsyncGenerator, Iterator, Mapping
from contextlib import aclosing, contextmanager
from dataclasses import asdict, replace
from functools import partial

from baton_core.errors import RequestError
from baton_core.process import Drain
from baton_core.records import RecordStore
from baton_core.settings import Settings
from baton_core.tracing import Tracing
from baton_gateway import limits, planning
from baton_gateway.errors import OverloadedError, UnavailableError
from baton_gateway.events import Finish
from baton_gateway.fanout import Fanout, SparePlaces, Update
from baton_gateway.metrics import Metrics
from baton_gateway.model import Model
from baton_gateway.output.choice import Choice
from baton_gateway.planning import Plan
from baton_gateway.reclaiming import Reclaimer
from baton_gateway.request import Request
from baton_gateway.routing.failover import Relay
from baton_gateway.routing.router import Placement, Router
from baton_gateway.sessions import Sessions
from baton_gateway.telemetry import Meter, report, trace_request
from baton_gateway.threads import Threads
from baton_gateway.uploads import Uploads
from baton_gateway.visit import Visit

_TURN_SECONDS = 0.1
_TOKENS_ON_LOOP = 256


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
        self.sessions = Sessions(store)
        self.metrics = Metrics(router.roles_seen)
        self.threads = Threads()
        self.uploads = Uploads()
        self.reclaimer = Reclaimer()
        self._spare_places = SparePlaces(router)
        self.visits: set[Visit] = set()
        self.metrics.in_flight.set_function(lambda: len(self.visits))
        self._tracing, self._drain = tracing, drain
        self._turn = asyncio.Event()
        self._turn.set()

    async def close(self) -> None:
        await self.sessions.close()
        self.threads.close()

    async def check_health(self) -> None:
        self._refuse_if_draining()
        await self.router.check_health()

    @contextmanager
    def visit(self, route: str, headers: Mapping[str, str], tenant: str | None) -> Iterator[Visit]:
        with self._tracing.serve(route, headers) as span:
            visit = Visit(route, span, self.threads, self.metrics, headers, tenant)
            self.visits.add(visit)
            try:
                yield visit
            finally:
                self.visits.remove(visit)
                self.reclaimer.notice(visit)
                report(visit)

    async def wait_for_turn(self) -> None:
        """After a refusal, arrivals are let in together a moment later. One at a time, they would
        interrupt this machine's workers each, and a client that retries at once would spin."""
        await self._turn.wait()

    def admit(self, visit: Visit) -> None:
        """Refuse what the workers would, before any work goes into it. They have the last word,
        since other gateways fill their queues too."""
        self._refuse_if_draining()
        if len(visit.session or "") > limits.SESSION_ID_LENGTH:
            raise RequestError(
                f"A session id may have {limits.SESSION_ID_LENGTH} characters at most.",
                "x-session-id",
            )
        if sum(len(other.unfinished) for other in self.visits) >= self.router.capacity():
            if self._turn.is_set():
                self._turn.clear()
                asyncio.get_running_loop().call_later(_TURN_SECONDS, self._turn.set)
            raise OverloadedError
        visit.unfinished.add(0)

    async def plan(self, request: Request, visit: Visit) -> Plan:
        if (context_length := self.router.context_length()) is None:
            raise self.router.no_worker()
        plan = await visit.offload(planning.plan, request, self.model, context_length)
        trace_request(visit.span, request, self.model.name)
        return plan

    async def run(self, plan: Plan, visit: Visit) -> AsyncGenerator[Update]:
        """Each choice's last event is a `Finish`. Closing this early stops them all."""
        visit.id = plan.id
        home = await self.sessions.recall(visit)
        run_choice = partial(self._run_choice, plan, visit)
        if plan.size == 1:
            updates = run_choice(0, home)
        else:
            updates = Fanout(plan, visit, self._spare_places, run_choice).updates(home)
        try:
            async with aclosing(updates):
                async for update in updates:
                    yield update
        finally:
            await self.sessions.add_turn(visit, home)

    def _refuse_if_draining(self) -> None:
        if self._drain.has_begun:
            raise UnavailableError("This gateway is draining.")

    async def _run_choice(
        self, plan: Plan, visit: Visit, index: int, placement: Placement
    ) -> AsyncGenerator[Update]:
        task = plan.task_of(index)
        request = task.choices[index % plan.n]
        choice = Choice(request, task.reading, self.model.tokenizer)
        meter = Meter(visit, counts_prompt=index % plan.n == 0)
        relay = Relay(request, index, placement, visit, self.router, self._tracing, self.settings)
        try:
            async with aclosing(relay.deltas()) as deltas:
                async for delta in deltas:
                    meter.time(len(delta.tokens))
                    if len(delta.tokens) <= _TOKENS_ON_LOOP:
                        events = choice.feed(delta)
                    else:  # they have piled up behind a client that was not reading
                        events = await visit.offload(choice.feed, delta)
                    meter.count(choice.usage)
                    if choice.finished:
                        break
                    if events:
                        yield index, events
        except RequestError as error:
            # The plan has passed every check but the grammar's, which only a worker compiles.
            raise RequestError(str(error), task.grammar_field) from None
        finally:
            relay.finished()
            self.metrics.parser_recoveries.inc(choice.recoveries)
        *events, finish = events
        assert isinstance(finish, Finish)
        visit.finish_reasons[index] = finish.cause
        self.metrics.finished.labels(finish.cause).inc()
        account = asdict(delta.stats) if delta.stats else {}  # none if a stop string ended it
        account |= {"worker": relay.worker, "dp_rank": relay.dp_rank, "failovers": relay.failovers}
        yield index, [*events, replace(finish, account=account)]
