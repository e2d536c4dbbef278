"""The decode worker's gRPC service."""

import logging
from collections.abc import AsyncIterator, Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import asdict

import grpc
from opentelemetry.trace import Span

from baton_core.capacity import has_place
from baton_core.checkpoint import eos_tokens, locate
from baton_core.endpoint import WorkerEndpoint
from baton_core.errors import AbortedError, ModelError, RequestError
from baton_core.generation import Caller, GenerationRequest
from baton_core.process import Drain
from baton_core.rpc import Context, metadata_of
from baton_core.settings import Settings
from baton_core.tracing import mark_failed
from baton_core.wire import ACCEPTED, caller_from_wire, request_from_wire, token_ids_in
from baton_decode.grammars.compiler import BusyError, Compiler
from baton_decode.grammars.matchers import ProcessMatcher
from baton_decode.output import OutputCursor, OutputStream, stats_of
from baton_decode.peers import PrefillPeers
from baton_decode.prefill_source import HandoffStats, PrefillSource
from baton_engine.connector.sources import KVSource
from baton_engine.scheduling.sequence import Generation, GrammarState
from baton_engine.worker.controls import ControlServicer
from baton_engine.worker.engine import Engine
from baton_engine.worker.lifecycle import run_worker
from baton_proto.v1 import decode_pb2_grpc
from baton_proto.v1.decode_pb2 import (
    DecodeRequest,
    DecodeResponse,
    FeedRequest,
    FeedResponse,
    PrefillPeer,
)
from baton_proto.v1.worker_pb2 import WorkerStatus

log = logging.getLogger(__name__)


class DecodeService(decode_pb2_grpc.DecodeServicer):
    name = "baton.v1.Decode"

    def __init__(
        self, engine: Engine, endpoint: WorkerEndpoint, peers: PrefillPeers, compiler: Compiler
    ) -> None:
        self._engine = engine
        self._endpoint = endpoint
        self._peers = peers
        self._compiler = compiler
        self._handoff_stats = HandoffStats()
        self._feeds: dict[str, OutputStream] = {}
        self._arriving: list[
            Caller
        ] = []  # of requests that are taken, but not yet with a scheduler
        self._calls = 0

    def status(self) -> WorkerStatus:
        status = WorkerStatus(refused_peers=self._peers.refused, **asdict(self._handoff_stats))
        status.MergeFrom(self._engine.status())
        return status

    def is_idle(self) -> bool:
        return not (self._calls or self._arriving or self._engine.connector.has_pages_to_deliver)

    async def Feed(self, request: FeedRequest, context: Context) -> AsyncIterator[FeedResponse]:
        if not request.feed or request.feed in self._feeds:
            await context.abort(grpc.StatusCode.INVALID_ARGUMENT, "a feed needs a fresh id")
        feed = self._feeds[request.feed] = OutputStream()
        try:
            yield FeedResponse()
            while True:
                yield FeedResponse(responses=await feed.take())
        finally:
            del self._feeds[request.feed]

    async def Generate(
        self, request: DecodeRequest, context: Context
    ) -> AsyncIterator[DecodeResponse]:
        own_stream = OutputStream()
        stream = self._feeds.get(request.feed) if request.feed else own_stream
        if stream is None:
            await context.abort(grpc.StatusCode.UNAVAILABLE, "the feed is not open")
        span = self._endpoint.tracing.serve("decode", metadata_of(context))
        with span, ExitStack() as held:
            try:
                generation = await self._accept(request, context, held)
                generation.kv_sources = self._kv_sources(generation.request, request.prefill, span)
                dp_rank = request.dp_rank if request.HasField("dp_rank") else None
                with (
                    self._streaming(generation, stream, own_stream, span),
                    self._engine.enqueue(generation, dp_rank, generation.request.switches.evict_to),
                ):
                    while True:
                        for response in await own_stream.take():
                            yield response
                            if response.finish_reason:
                                return
            except RequestError as error:
                mark_failed(span, "the request is invalid")
                status = grpc.StatusCode.INVALID_ARGUMENT, str(error)
            except ModelError as error:
                mark_failed(span, "the model computed NaN or infinity")
                status = grpc.StatusCode.DATA_LOSS, str(error)
            except AbortedError as error:
                status = grpc.StatusCode.ABORTED, str(error)
            except BusyError as error:
                status = grpc.StatusCode.RESOURCE_EXHAUSTED, str(error)
        await context.abort(*status)

    async def _accept(
        self, request: DecodeRequest, context: Context, held: ExitStack
    ) -> Generation:
        await self._endpoint.refuse_if_draining(context)
        caller = caller_from_wire(request.caller)
        caller.check()
        if not (request.admitted or self._has_place(caller)):
            await context.abort(grpc.StatusCode.RESOURCE_EXHAUSTED, "its queue is full")
        self._arriving.append(caller)
        try:
            await self._engine.wait_to_read(token_ids_in(request))
            generation = await self._read(request, held)
            await context.send_initial_metadata([(ACCEPTED, "true")])
            return generation
        finally:
            self._arriving.remove(caller)

    def _has_place(self, caller: Caller) -> bool:
        settings = self._engine.settings
        holders = [sequence.caller for sequence in self._engine.sequences()] + self._arriving
        capacity = settings.max_running_requests + settings.max_queued_requests
        return has_place(caller, holders, capacity)

    async def _read(self, message: DecodeRequest, held: ExitStack) -> Generation:
        engine = self._engine
        request = request_from_wire(message)
        request.check(engine.vocab_size, engine.context_length)
        engine.check_dp_rank(message.dp_rank, "dp_rank")
        generation = Generation(request)
        has_ended = generation.finish_reason is not None
        if request.grammar is not None:
            matcher = held.enter_context(closing(await self._compile(request, request.grammar)))
            step = await matcher.resume(request.output)
            has_ended |= step.is_finished
            generation.grammar = GrammarState(len(generation.tokens), step.masks)
            held.enter_context(engine.grammars.following(generation, matcher))
        if has_ended:
            raise RequestError("The output has already ended.", "output")
        return generation

    async def _compile(self, request: GenerationRequest, grammar: str) -> ProcessMatcher:
        try:
            return await self._compiler.matcher(grammar)
        except RequestError as error:
            if request.fallback_grammar is None:
                raise
            log.info(
                "%r falls back to its looser grammar. %r", request.caller.request_id, str(error)
            )
        return await self._compiler.matcher(request.fallback_grammar)

    def _kv_sources(
        self, request: GenerationRequest, peer: PrefillPeer, span: Span
    ) -> list[KVSource]:
        """Where the request's missing pages may come from, in the order in which they are asked."""
        handoff = request.switches.handoff
        if not peer.address or handoff is False:
            return []
        prefill = PrefillSource(
            peer,
            threshold=1 if handoff else self._engine.settings.min_handoff_tokens,
            peers=self._peers,
            stats=self._handoff_stats,
            pacer=self._engine.pacer,
            tracing=self._endpoint.tracing,
            parent_span=span,
        )
        return [prefill]

    @contextmanager
    def _streaming(
        self, generation: Generation, stream: OutputStream, own_stream: OutputStream, span: Span
    ) -> Iterator[None]:
        """Tokens go to `stream`, and an error always to the request's own call."""
        cursor = OutputCursor(generation)

        def on_change() -> None:
            stream.offer(cursor)
            if generation.error:
                own_stream.fail(generation.error)

        generation.on_change = on_change
        self._calls += 1
        try:
            yield
        finally:
            self._calls -= 1
            generation.on_change = lambda: None  # or the cycle would keep it until a collection
            figures = asdict(stats_of(generation))
            figures["output_tokens"] = len(generation.tokens) - generation.resumed_at
            span.set_attributes({f"baton.{name}": value for name, value in figures.items()})


async def serve_engine(engine: Engine, endpoint: WorkerEndpoint) -> None:
    peers = PrefillPeers(engine, endpoint.trust)
    folder = locate(engine.settings.model_path, weights=False)
    compiler = Compiler(folder, engine.vocab_size, eos_tokens(folder))
    service = DecodeService(engine, endpoint, peers, compiler)
    decode_pb2_grpc.add_DecodeServicer_to_server(service, endpoint.rpc.server)
    engine.experts_servicer.add_to(endpoint.rpc.server)
    ControlServicer(engine, endpoint.identity.id, endpoint.drain).add_to(endpoint.rpc.server)
    try:
        await compiler.warm_up()
        await endpoint.serve(service, engine.journal)
    finally:
        compiler.close()
        await peers.close()


async def serve(settings: Settings, drain: Drain) -> None:
    await run_worker(settings, "decode", drain, WorkerEndpoint, serve_engine)
