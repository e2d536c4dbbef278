"""The prefill worker's gRPC service."""

import asyncio
import time
from collections.abc import AsyncIterator
from dataclasses import asdict

import grpc

from baton_core.endpoint import WorkerEndpoint
from baton_core.errors import RequestError
from baton_core.generation import check_logprobs, check_prompt
from baton_core.layout import Layout
from baton_core.process import Drain
from baton_core.rpc import Context, metadata_of
from baton_core.settings import Settings
from baton_core.wire import caller_from_wire, logprobs_to_wire
from baton_engine.config.engine_config import Fingerprint
from baton_engine.connector.sending import SendState
from baton_engine.handoff.transports import can_link_directly
from baton_engine.scheduling.plan import LinkSpec, Transport
from baton_engine.scheduling.sequence import Phase, Sequence
from baton_engine.worker.controls import ControlServicer
from baton_engine.worker.engine import Engine
from baton_engine.worker.lifecycle import run_worker
from baton_proto.v1 import prefill_pb2_grpc
from baton_proto.v1.prefill_pb2 import (
    PairRequest,
    PairResponse,
    PrefillRequest,
    PrefillResponse,
    RankLayout,
)
from baton_proto.v1.worker_pb2 import WorkerStatus

_LINGER_SECONDS = 1  # a decode worker gives up on pages that are in flight when their link closes


class PrefillService(prefill_pb2_grpc.PrefillServicer):
    name = "baton.v1.Prefill"

    def __init__(self, engine: Engine, endpoint: WorkerEndpoint) -> None:
        self._engine = engine
        self._endpoint = endpoint
        self._links: dict[str, LinkSpec] = {}
        self._busy_until = 0.0

    def status(self) -> WorkerStatus:
        return self._engine.status()

    def is_idle(self) -> bool:
        if not self._engine.is_idle:
            self._busy_until = time.monotonic() + _LINGER_SECONDS
        return time.monotonic() > self._busy_until

    async def Pair(self, request: PairRequest, context: Context) -> AsyncIterator[PairResponse]:
        await self._endpoint.refuse_if_draining(context)
        engine = self._engine
        if mismatch := _differences(engine.fingerprint, request):
            await context.abort(grpc.StatusCode.FAILED_PRECONDITION, mismatch)
        theirs = [Transport(each.backend, each.device) for each in request.transports]
        is_direct = can_link_directly(await engine.connector.links.transports(), theirs)
        receiver = Layout(request.layout.ranks, request.layout.dp_size, request.layout.cp_size)
        is_valid = receiver.ranks >= receiver.dp_size * receiver.cp_size > 0
        if request.link in self._links or not is_valid:
            await context.abort(grpc.StatusCode.INVALID_ARGUMENT, "a used link id or a bad layout")
        key = self._endpoint.trust.sign(request.link)
        link = LinkSpec(request.link, request.rendezvous, engine.layout, receiver, key, is_direct)
        pairs = sum(map(engine.pairs_in, [link, *self._links.values()]))
        if self._links and pairs > engine.settings.max_pairs:
            await context.abort(grpc.StatusCode.RESOURCE_EXHAUSTED, "it has --max-pairs already")
        self._links[link.id] = link
        try:
            with engine.connector.links.open(link) as state:
                yield PairResponse(layout=RankLayout(**asdict(engine.layout)), is_direct=is_direct)
                await context.abort(grpc.StatusCode.ABORTED, await state.failure)
        finally:
            del self._links[link.id]

    async def Compute(
        self, request: PrefillRequest, context: Context
    ) -> AsyncIterator[PrefillResponse]:
        await self._endpoint.refuse_if_draining(context)
        try:
            await self._engine.wait_to_read(len(request.prompt))
            sequence = self._read(request)
        except RequestError as error:
            await context.abort(grpc.StatusCode.INVALID_ARGUMENT, str(error))
        send = SendState(request.link, request.transfer, request.dp_rank, request.first_page)
        has_changed = asyncio.Event()
        sequence.on_change = has_changed.set
        dp_rank = request.prefill_dp_rank if request.HasField("prefill_dp_rank") else None
        last = PrefillResponse()
        span = self._endpoint.tracing.serve("prefill", metadata_of(context))
        with span, self._engine.enqueue(sequence, dp_rank):
            self._engine.connector.send(sequence, send)
            while True:
                await has_changed.wait()
                has_changed.clear()
                # A chunk at a time, since a whole prompt's would hold up the event loop.
                last.prompt_logprobs.extend(logprobs_to_wire(sequence.prompt_logprobs))
                sequence.prompt_logprobs.clear()
                if sequence.error:
                    await context.abort(grpc.StatusCode.DATA_LOSS, str(sequence.error))
                if sequence.phase is Phase.DONE:
                    break
                yield PrefillResponse(pages_sent=send.sent, cached_tokens=sequence.cached_tokens)
            span.set_attribute("baton.computed_tokens", sequence.goal - sequence.cached_tokens)
        last.pages_sent = send.sent
        last.cached_tokens = sequence.cached_tokens
        yield last

    def _read(self, request: PrefillRequest) -> Sequence:
        engine = self._engine
        if request.link not in self._links:
            raise RequestError("The link is not open; call Pair first.", "link")
        if request.first_page < 0:
            raise RequestError("first_page must not be negative.", "first_page")
        if not 0 <= request.dp_rank < self._links[request.link].receiver.dp_size:
            raise RequestError("dp_rank is not one of the decode worker's replicas.", "dp_rank")
        engine.check_dp_rank(request.prefill_dp_rank, "prefill_dp_rank")
        prompt = list(request.prompt)
        check_prompt(prompt, 1, engine.vocab_size, engine.context_length)
        logprobs = request.prompt_logprobs if request.HasField("prompt_logprobs") else None
        check_logprobs(logprobs, engine.vocab_size)
        caller = caller_from_wire(request.caller)
        caller.check()
        return Sequence(
            f"{request.link}/{request.transfer}",
            prompt,
            caller=caller,
            uses_prefix_cache=not request.skip_prefix_cache,
            wanted_prompt_logprobs=logprobs,
        )


def _differences(fingerprint: Fingerprint, request: PairRequest) -> str:
    ours = dict(fingerprint.entries)
    theirs = dict(request.fingerprint)
    if request.weights_digest:  # release 0.1.0 sends none
        ours["the weights' digest"] = fingerprint.weights_digest
        theirs["the weights' digest"] = request.weights_digest
    return "; ".join(
        f"{name} is {ours.get(name)} at prefill and {theirs.get(name)} at decode"
        for name in sorted(ours | theirs)
        if ours.get(name) != theirs.get(name)
    )


async def serve_engine(engine: Engine, endpoint: WorkerEndpoint) -> None:
    service = PrefillService(engine, endpoint)
    prefill_pb2_grpc.add_PrefillServicer_to_server(service, endpoint.rpc.server)
    engine.experts_servicer.add_to(endpoint.rpc.server)
    ControlServicer(engine, endpoint.identity.id, endpoint.drain).add_to(endpoint.rpc.server)
    await endpoint.serve(service, engine.journal)


async def serve(settings: Settings, drain: Drain) -> None:
    await run_worker(settings, "prefill", drain, WorkerEndpoint, serve_engine)
