"""The prefill worker's gRPC service."""

import asyncio
import time
from collections.abc import AsyncIterator
from dataclasses import asdict

import grpc

from baton_core.endpoint import WorkerEndpoint
from baton_core.errors import RequestError
from baton_core.generation import GenerationRequest, Switches
from baton_core.layout import Layout
from baton_core.process import Drain
from baton_core.rpc import Context, metadata_of
from baton_core.settings import Settings
from baton_core.wire import logprobs_to_wire
from baton_engine.scheduling.plan import Destination, LinkSpec
from baton_engine.scheduling.sequence import Export, Phase, Sequence
from baton_engine.worker.engine import Engine
from baton_engine.worker.lifecycle import run_worker
from baton_proto.v1 import prefill_pb2, prefill_pb2_grpc
from baton_proto.v1.worker_pb2 import WorkerStatus

_LANDING_SECONDS = 1  # a decode worker gives up on pages that are in flight when their link closes


class PrefillService(prefill_pb2_grpc.PrefillServicer):
    name = "baton.v1.Prefill"

    def __init__(self, engine: Engine, endpoint: WorkerEndpoint) -> None:
        self._engine, self._endpoint = engine, endpoint
        self._links: dict[str, LinkSpec] = {}
        self._busy_until = 0.0

    def status(self) -> WorkerStatus:
        return self._engine.status()

    def is_idle(self) -> bool:
        if not self._engine.is_idle:
            self._busy_until = time.monotonic() + _LANDING_SECONDS
        return time.monotonic() > self._busy_until

    async def Pair(
        self, request: prefill_pb2.PairRequest, context: Context
    ) -> AsyncIterator[prefill_pb2.PairResponse]:
        await self._endpoint.refuse_if_draining(context)
        engine, theirs = self._engine, request.layout
        if mismatch := _differences(engine, request):
            await context.abort(grpc.StatusCode.FAILED_PRECONDITION, mismatch)
        if request.link in self._links or not theirs.ranks >= theirs.dp_size * theirs.cp_size > 0:
            await context.abort(grpc.StatusCode.INVALID_ARGUMENT, "a used link id or a bad layout")
        receiver = Layout(theirs.ranks, theirs.dp_size, theirs.cp_size)
        key = self._endpoint.trust.sign(request.link)
        link = LinkSpec(request.link, request.rendezvous, engine.layout, receiver, key)
        pairs = sum(map(engine.pairs_in, [link, *self._links.values()]))
        if self._links and pairs > engine.settings.max_pairs:
            await context.abort(grpc.StatusCode.RESOURCE_EXHAUSTED, "it has --max-pairs already")
        self._links[link.id] = link
        try:
            with engine.linked(link) as failure:
                yield prefill_pb2.PairResponse(
                    layout=prefill_pb2.RankLayout(**asdict(engine.layout))
                )
                await context.abort(grpc.StatusCode.ABORTED, await failure)
        finally:
            del self._links[link.id]

    async def Compute(
        self, request: prefill_pb2.PrefillRequest, context: Context
    ) -> AsyncIterator[prefill_pb2.PrefillResponse]:
        await self._endpoint.refuse_if_draining(context)
        changed = asyncio.Event()
        try:
            await self._engine.wait_to_read(len(request.prompt))
            export = Export(self._destination(request), request.first_page)
            sequence = Sequence(self._prompt(request), export=export, on_change=changed.set)
        except RequestError as error:
            await context.abort(grpc.StatusCode.INVALID_ARGUMENT, str(error))
        span = self._endpoint.tracing.serve("prefill", metadata_of(context))
        with span, self._engine.running(sequence):
            last = prefill_pb2.PrefillResponse()
            response = None
            while response is not last:
                await changed.wait()
                changed.clear()
                # A chunk at a time, since a whole prompt's would hold up the event loop.
                last.prompt_logprobs.extend(logprobs_to_wire(sequence.prompt_logprobs))
                sequence.prompt_logprobs.clear()
                if sequence.error:
                    await context.abort(grpc.StatusCode.DATA_LOSS, str(sequence.error))
                response = last if sequence.phase is Phase.DONE else prefill_pb2.PrefillResponse()
                response.pages_sent, response.cached_tokens = export.sent, sequence.cached_tokens
                yield response
            span.set_attribute("baton.computed_tokens", sequence.goal - sequence.cached_tokens)

    def _destination(self, request: prefill_pb2.PrefillRequest) -> Destination:
        if request.link not in self._links:
            raise RequestError("The link is not open; call Pair first.", "link")
        if request.first_page < 0:
            raise RequestError("first_page must not be negative.", "first_page")
        return Destination(request.link, request.transfer, request.dp_rank)

    def _prompt(self, request: prefill_pb2.PrefillRequest) -> GenerationRequest:
        logprobs = request.prompt_logprobs if request.HasField("prompt_logprobs") else None
        switches = Switches(prefix_cache=not request.skip_prefix_cache)
        prompt = GenerationRequest(
            request.link, list(request.prompt), 1, prompt_logprobs=logprobs, switches=switches
        )
        prompt.check(self._engine.vocab_size, self._engine.context_length)
        return prompt


def _differences(engine: Engine, request: prefill_pb2.PairRequest) -> str:
    ours = dict(engine.fingerprint)
    theirs = dict(request.fingerprint)
    if request.weights_digest:  # release 0.1.0 sends none
        ours["the weights' digest"] = engine.weights_digest
        theirs["the weights' digest"] = request.weights_digest
    return "; ".join(
        f"{name} is {ours.get(name)} at prefill and {theirs.get(name)} at decode"
        for name in sorted(ours | theirs)
        if ours.get(name) != theirs.get(name)
    )


async def serve_engine(engine: Engine, endpoint: WorkerEndpoint) -> None:
    service = PrefillService(engine, endpoint)
    prefill_pb2_grpc.add_PrefillServicer_to_server(service, endpoint.rpc.server)
    await endpoint.serve(service, engine.journal)


async def serve(settings: Settings, drain: Drain) -> None:
    await run_worker(settings, "prefill", drain, WorkerEndpoint, serve_engine)
