"""The decode worker's gRPC service."""

import asyncio
import logging
from collections.abc import AsyncIterator, Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import asdict

import grpc
from opentelemetry.trace import Span

from baton_core.checkpoint import eos_tokens, locate
from baton_core.endpoint import WorkerEndpoint
from baton_core.errors import ModelError, RequestError
from baton_core.generation import GenerationRequest
from baton_core.process import Drain
from baton_core.rpc import Context, metadata_of
from baton_core.settings import Settings
from baton_core.tracing import mark_failed
from baton_core.wire import ACCEPTED, request_from_wire, token_ids_in
from baton_decode.grammars.compiler import BusyError, Compiler
from baton_decode.grammars.matchers import Matcher
from baton_decode.links import Links
from baton_decode.outlets import Cursor, Outlet
from baton_decode.transfers import Importer, Want
from baton_engine.scheduling.ngram import NgramDrafter
from baton_engine.scheduling.sequence import Sequence
from baton_engine.worker.engine import Engine
from baton_engine.worker.lifecycle import run_worker
from baton_proto.v1 import decode_pb2_grpc
from baton_proto.v1.decode_pb2 import DecodeRequest, DecodeResponse, FeedRequest, FeedResponse
from baton_proto.v1.worker_pb2 import WorkerStatus

log = logging.getLogger(__name__)


class DecodeService(decode_pb2_grpc.DecodeServicer):
    name = "baton.v1.Decode"

    def __init__(
        self, engine: Engine, endpoint: WorkerEndpoint, links: Links, compiler: Compiler
    ) -> None:
        self._engine, self._endpoint, self._links = engine, endpoint, links
        self._importer = Importer(engine, links, endpoint.tracing)
        self._compiler = compiler
        self._feeds: dict[str, Outlet] = {}
        self._arriving = 0  # requests that are taken, but not yet with a scheduler
        self._calls = 0

    def status(self) -> WorkerStatus:
        status = WorkerStatus(refused_peers=self._links.refused, **asdict(self._importer.totals))
        status.MergeFrom(self._engine.status())
        return status

    def is_idle(self) -> bool:
        return not (self._calls or self._arriving)

    async def Feed(self, request: FeedRequest, context: Context) -> AsyncIterator[FeedResponse]:
        if not request.feed or request.feed in self._feeds:
            await context.abort(grpc.StatusCode.INVALID_ARGUMENT, "a feed needs a fresh id")
        feed = self._feeds[request.feed] = Outlet()
        try:
            yield FeedResponse()
            while True:
                yield FeedResponse(responses=await feed.take())
        finally:
            del self._feeds[request.feed]

    async def Generate(
        self, request: DecodeRequest, context: Context
    ) -> AsyncIterator[DecodeResponse]:
        own = Outlet()
        if (outlet := self._feeds.get(request.feed) if request.feed else own) is None:
            await context.abort(grpc.StatusCode.UNAVAILABLE, "the feed is not open")
        with (
            self._endpoint.tracing.serve("decode", metadata_of(context)) as span,
            ExitStack() as held,
        ):
            try:
                sequence = await self._admit(request, context, held)
                with self._running(sequence, request, outlet, own, span):
                    while True:
                        for response in await own.take():
                            yield response
                            if response.finish_reason:
                                return
            except RequestError as error:
                mark_failed(span, "the request is invalid")
                code, cause = grpc.StatusCode.INVALID_ARGUMENT, str(error)
            except ModelError as error:
                mark_failed(span, "the model computed NaN or infinity")
                code, cause = grpc.StatusCode.DATA_LOSS, str(error)
            except BusyError as error:
                code, cause = grpc.StatusCode.RESOURCE_EXHAUSTED, str(error)
        await context.abort(code, cause)

    async def _admit(self, request: DecodeRequest, context: Context, held: ExitStack) -> Sequence:
        await self._endpoint.refuse_if_draining(context)
        settings = self._engine.settings
        capacity = settings.max_running_requests + settings.max_queued_requests
        if self._engine.load + self._arriving >= capacity and not request.admitted:
            await context.abort(grpc.StatusCode.RESOURCE_EXHAUSTED, "its queue is full")
        self._arriving += 1
        try:
            await self._engine.wait_to_read(token_ids_in(request))
            sequence = await self._sequence(request, held)
            await context.send_initial_metadata([(ACCEPTED, "true")])
            return sequence
        finally:
            self._arriving -= 1

    async def _sequence(self, message: DecodeRequest, held: ExitStack) -> Sequence:
        engine, request = self._engine, request_from_wire(message)
        request.check(engine.vocab_size, engine.context_length)
        if not 0 <= message.dp_rank < engine.layout.dp_size:
            raise RequestError(f"dp_rank must be from 0 to {engine.layout.dp_size - 1}.", "dp_rank")
        sequence = Sequence(request)
        if matcher := await self._matcher(request):
            sequence.constraint = held.enter_context(closing(matcher))
        if sequence.finish_reason or (matcher and matcher.finished):
            raise RequestError("The output has already ended.", "output")
        if engine.settings.speculative_algorithm == "NGRAM":
            sequence.drafter = NgramDrafter(engine.settings.draft_length)
        if self._links.may_use(message.prefill):
            thresholds = {None: engine.settings.min_handoff_tokens, True: 1, False: None}
            sequence.import_threshold = thresholds[request.switches.handoff]
        return sequence

    async def _matcher(self, request: GenerationRequest) -> Matcher | None:
        if request.grammar is None:
            return None
        try:
            return await self._compiler.matcher(request.grammar, request.output)
        except RequestError as error:
            if request.fallback_grammar is None:
                raise
            log.info("%s falls back to its looser grammar. %r", request.id, str(error))
        return await self._compiler.matcher(request.fallback_grammar, request.output)

    @contextmanager
    def _running(
        self, sequence: Sequence, request: DecodeRequest, outlet: Outlet, own: Outlet, span: Span
    ) -> Iterator[None]:
        cursor, want = Cursor(sequence), Want(sequence)

        def notice() -> None:
            want.notice()
            outlet.offer(cursor)
            if sequence.error:
                own.fail(sequence.error)

        sequence.on_change = notice
        # Beside the stream, since a reader that stalls must not leave pages half fetched.
        importing = asyncio.create_task(self._importer.supply(want, request.prefill, span))
        self._calls += 1
        try:
            replica = request.dp_rank if request.HasField("dp_rank") else None
            with self._engine.running(sequence, replica):
                yield
        finally:
            self._calls -= 1
            importing.cancel()
            sequence.on_change = lambda: None  # or the cycle would keep it until a collection
            figures = asdict(sequence.stats) | {"output_tokens": sequence.drawn}
            span.set_attributes({f"baton.{name}": value for name, value in figures.items()})


async def serve_engine(engine: Engine, endpoint: WorkerEndpoint) -> None:
    links = Links(engine, endpoint.trust)
    folder = locate(engine.settings.model_path, weights=False)
    compiler = Compiler(folder, engine.vocab_size, eos_tokens(folder))
    service = DecodeService(engine, endpoint, links, compiler)
    decode_pb2_grpc.add_DecodeServicer_to_server(service, endpoint.rpc.server)
    try:
        await endpoint.serve(service, engine.journal)
    finally:
        compiler.close()
        await links.close()


async def serve(settings: Settings, drain: Drain) -> None:
    await run_worker(settings, "decode", drain, WorkerEndpoint, serve_engine)
