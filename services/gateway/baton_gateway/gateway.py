"""Serves a request, whichever API it came by: admit it, plan it, and read the tokens."""

import asyncio
from collections.abc import AsyncGenerator, Iterator, Mapping
from contextlib import aclosing, contextmanager
from dataclasses import asdict, replace
from functools import partial

from baton_core.capacity import has_place
from baton_core.errors import RequestError
from baton_core.process import Drain
from baton_core.settings import Settings
from baton_core.tracing import Tracing
from baton_gateway import limits, planning
from baton_gateway.errors import DeadlineError, OverloadedError, RateLimitError, UnavailableError
from baton_gateway.events import Finish
from baton_gateway.fanout import Fanout, SpareSlots, Update
from baton_gateway.metrics import Metrics
from baton_gateway.model import Model
from baton_gateway.output.processor import OutputProcessor
from baton_gateway.output.thinking import within_budget
from baton_gateway.planning import RequestPlan
from baton_gateway.reclaiming import Reclaimer
from baton_gateway.request import Request
from baton_gateway.request_context import RequestContext, given_id
from baton_gateway.routing.failover import FailoverStream
from baton_gateway.routing.router import Placement, Router
from baton_gateway.served_names import ServedNames
from baton_gateway.sessions import Sessions
from baton_gateway.store.records import RecordStore
from baton_gateway.telemetry import TokenMeter, record_request, trace_request
from baton_gateway.tenant import Tenant
from baton_gateway.tenants.keys import Keys
from baton_gateway.tenants.limiter import Limiter
from baton_gateway.threads import Threads
from baton_gateway.uploads import Uploads

_OVERLOAD_PAUSE_SECONDS = 0.1
_TOKENS_ON_LOOP = 256
_RESERVED_TOKENS = 256  # of each choice's output, which count against a limit in advance


class Gateway:
    def __init__(
        self,
        settings: Settings,
        model: Model,
        router: Router,
        store: RecordStore,
        keys: Keys,
        tracing: Tracing,
        drain: Drain,
    ) -> None:
        self.settings = settings
        self.model = model
        self.router = router
        self.store = store
        self.keys = keys
        self.names = ServedNames(settings)
        self.limiter = Limiter(store)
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
        self._pauses: dict[str | None, asyncio.Event] = {}  # by tenant; each is set as it ends

    async def close(self) -> None:
        await self.sessions.close()
        await self.limiter.close()
        self.threads.close()

    async def check_health(self) -> None:
        self._refuse_if_draining()
        await self.router.check_health()

    @contextmanager
    def open_request(
        self, route: str, headers: Mapping[str, str], tenant: Tenant
    ) -> Iterator[RequestContext]:
        with self._tracing.serve(route, headers) as span:
            context = RequestContext(route, span, self.threads, self.metrics, headers, tenant)
            context.identify(tenant.caller(given_id(headers) or context.id))
            self.in_flight.add(context)
            try:
                yield context
            finally:
                self.in_flight.remove(context)
                if context.deadline:
                    context.deadline.cancel()
                self.limiter.release(context)
                self.reclaimer.notice(context)
                record_request(context)

    async def pause_if_overloaded(self, tenant: Tenant) -> None:
        """After a refusal, a tenant's arrivals are let in together a moment later. One at a time,
        they would each interrupt this machine's workers, and a client that retries would spin."""
        if pause := self._pauses.get(tenant.id):
            await pause.wait()

    async def admit(self, context: RequestContext) -> None:
        """Refuse what the workers would, before any work goes into it. They check again,
        since other gateways fill their queues too."""
        self._refuse_if_draining()
        if len(context.session or "") > limits.SESSION_ID_LENGTH:
            raise RequestError(
                f"A session id may have {limits.SESSION_ID_LENGTH} characters at most.",
                "x-session-id",
            )
        holders = [other.caller for other in self.in_flight for _ in other.unfinished]
        with self._pausing_on_refusal(context.tenant):
            if not has_place(context.caller, holders, self.router.capacity()):
                raise OverloadedError
            context.unfinished.add(0)
            await self.limiter.take(context)
        if seconds := self.settings.request_timeout:
            loop = asyncio.get_running_loop()
            context.deadline = loop.call_later(seconds, context.interrupt, DeadlineError(seconds))

    async def plan(
        self, request: Request, context: RequestContext, model_name: str | None = None
    ) -> RequestPlan:
        """For the served name that the request asks for."""
        name = self.names.resolve(model_name)
        request = self.names.complete(request, name)
        if (context_length := self.router.context_length()) is None:
            raise self.router.no_worker_error()
        plan = await context.offload(
            planning.plan, request, self.model, context_length, context.caller
        )
        trace_request(context.span, request, name)
        return replace(plan, id=context.id, model_name=name)

    async def run(self, plan: RequestPlan, context: RequestContext) -> AsyncGenerator[Update]:
        """Each choice's last event is a `Finish`. Closing this early stops them all."""
        with self._pausing_on_refusal(context.tenant):
            await self.limiter.take(context, *_expected_tokens(plan))
        affinity = await self.sessions.placement_of(context)
        run_choice = partial(self._run_choice, plan, context)
        if plan.size == 1:
            updates = run_choice(0, affinity)
        else:
            updates = Fanout(plan, context, self._spare_slots, run_choice).updates(affinity)
        try:
            with self._pausing_on_refusal(context.tenant):
                async with aclosing(updates):
                    async for update in updates:
                        yield update
        finally:
            settling = self.limiter.release(context)
            await self.sessions.add_turn(context, affinity)
            if settling:  # or a caller's next request could find this one still running
                await asyncio.wait([settling])

    @contextmanager
    def _pausing_on_refusal(self, tenant: Tenant) -> Iterator[None]:
        try:
            yield
        except (OverloadedError, RateLimitError):
            if tenant.id not in self._pauses:
                self._pauses[tenant.id] = asyncio.Event()
                asyncio.get_running_loop().call_later(
                    _OVERLOAD_PAUSE_SECONDS, lambda: self._pauses.pop(tenant.id).set()
                )
            raise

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
        if budget := prompt_plan.output_options.thinking_budget:
            deltas = within_budget(stream, request, budget, self.model.tokenizer)
        else:
            deltas = stream.deltas()
        try:
            async with aclosing(deltas):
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


def _expected_tokens(plan: RequestPlan) -> tuple[int, int]:
    """Of the prompts, and of the output."""
    outputs = (min(each.choices[0].max_tokens, _RESERVED_TOKENS) for each in plan.prompts)
    return sum(len(each.tokens) for each in plan.prompts), plan.n * sum(outputs)
