"""Serves a request, whichever API it came by: admit it, plan it, and read the tokens."""

import asyncio
from collections.abc import AsyncGenerator, Iterator, Mapping
from contextlib import aclosing, contextmanager
from dataclasses import asdict, replace
from functools import partial

from baton_core.errors import RequestError
from baton_core.process import Drain
from baton_core.settings import Settings
from baton_core.tracing import Tracing
from baton_gateway import limits, planning
from baton_gateway.errors import OverloadedError, UnavailableError
from baton_gateway.events import Finish
from baton_gateway.fanout import Fanout, SpareSlots, Update
from baton_gateway.metrics import Metrics
from baton_gateway.model import Model
from baton_gateway.output.processor import OutputProcessor
from baton_gateway.planning import RequestPlan
from baton_gateway.reclaiming import Reclaimer
from baton_gateway.request import Request
from baton_gateway.request_context import RequestContext
from baton_gateway.routing.failover import FailoverStream
from baton_gateway.routing.router import Placement, Router
from baton_gateway.sessions import Sessions
from baton_gateway.store.records import RecordStore
from baton_gateway.telemetry import TokenMeter, record_request, trace_request
from baton_gateway.threads import Threads
from baton_gateway.uploads import Uploads

_OVERLOAD_PAUSE_SECONDS = 0.1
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
        self.settings = settings
        self.model = model
        self.router = router
        self.store = store
        self.sessions = Sessions(store)
        self.metrics = Metrics(router.roles_seen)
        self.threads = Threads()
        self.uploads = Uploads()
        self.reclaimer = Reclaimer()
        self._spare_slots = SpareSlots(router)
        self.in_flight: set[RequestContext] = set()
        self.metrics.in_flight.set_function(lambda: len(self.in_flight))
        self._tracing = tracing
        self._drain = drain
        self._not_paused = asyncio.Event()
        self._not_paused.set()

    async def close(self) -> None:
        await self.sessions.close()
        self.threads.close()

    async def check_health(self) -> None:
        self._refuse_if_draining()
        await self.router.check_health()

    @contextmanager
    def open_request(
        self, route: str, headers: Mapping[str, str], tenant: str | None
    ) -> Iterator[RequestContext]:
        with self._tracing.serve(route, headers) as span:
            context = RequestContext(route, span, self.threads, self.metrics, headers, tenant)
            self.in_flight.add(context)
            try:
                yield context
            finally:
                self.in_flight.remove(context)
                self.reclaimer.notice(context)
                record_request(context)

    async def pause_if_overloaded(self) -> None:
        """After a refusal, arrivals are let in together a moment later. One at a time, they would
        interrupt this machine's workers each, and a client that retries at once would spin."""
        await self._not_paused.wait()

    def admit(self, context: RequestContext) -> None:
        """Refuse what the workers would, before any work goes into it. They check again,
        since other gateways fill their queues too."""
        self._refuse_if_draining()
        if len(context.session or "") > limits.SESSION_ID_LENGTH:
            raise RequestError(
                f"A session id may have {limits.SESSION_ID_LENGTH} characters at most.",
                "x-session-id",
            )
        if sum(len(other.unfinished) for other in self.in_flight) >= self.router.capacity():
            if self._not_paused.is_set():
                self._not_paused.clear()
                asyncio.get_running_loop().call_later(_OVERLOAD_PAUSE_SECONDS, self._not_paused.set)
            raise OverloadedError
        context.unfinished.add(0)

    async def plan(self, request: Request, context: RequestContext) -> RequestPlan:
        if (context_length := self.router.context_length()) is None:
            raise self.router.no_worker_error()
        plan = await context.offload(planning.plan, request, self.model, context_length)
        trace_request(context.span, request, self.model.name)
        return plan

    async def run(self, plan: RequestPlan, context: RequestContext) -> AsyncGenerator[Update]:
        """Each choice's last event is a `Finish`. Closing this early stops them all."""
        context.id = plan.id
        affinity = await self.sessions.placement_of(context)
        run_choice = partial(self._run_choice, plan, context)
        if plan.size == 1:
            updates = run_choice(0, affinity)
        else:
            updates = Fanout(plan, context, self._spare_slots, run_choice).updates(affinity)
        try:
            async with aclosing(updates):
                async for update in updates:
                    yield update
        finally:
            await self.sessions.add_turn(context, affinity)

    def _refuse_if_draining(self) -> None:
        if self._drain.has_begun:
            raise UnavailableError("This gateway is draining.")

    async def _run_choice(
        self, plan: RequestPlan, context: RequestContext, index: int, placement: Placement
    ) -> AsyncGenerator[Update]:
        prompt_plan = plan.prompt_of(index)
        request = prompt_plan.choices[index % plan.n]
        processor = OutputProcessor(request, prompt_plan.output_options, self.model.tokenizer)
        meter = TokenMeter(context, counts_prompt=index % plan.n == 0)
        stream = FailoverStream(
            request, index, placement, context, self.router, self._tracing, self.settings
        )
        try:
            async with aclosing(stream.deltas()) as deltas:
                async for delta in deltas:
                    meter.time(len(delta.tokens))
                    if len(delta.tokens) <= _TOKENS_ON_LOOP:
                        events = processor.feed(delta)
                    else:  # they have piled up behind a client that was not reading
                        events = await context.offload(processor.feed, delta)
                    meter.count(processor.usage)
                    if processor.finished:
                        break
                    if events:
                        yield index, events
        except RequestError as error:
            # The plan has passed every check but the grammar's, which only a worker compiles.
            raise RequestError(str(error), prompt_plan.grammar_field) from None
        finally:
            stream.finished()
            self.metrics.parser_recoveries.inc(processor.recoveries)
        *events, finish = events
        assert isinstance(finish, Finish)
        context.finish_reasons[index] = finish.cause
        self.metrics.finished.labels(finish.cause).inc()
        stats = asdict(delta.stats) if delta.stats else {}  # none if a stop string ended it
        stats |= {"worker": stream.worker, "dp_rank": stream.dp_rank, "failovers": stream.failovers}
        yield index, [*events, replace(finish, stats=stats)]
