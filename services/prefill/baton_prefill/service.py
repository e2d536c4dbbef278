"""The prefill worker's gRPC service."""

from collections.abc import AsyncIterator
from dataclasses import asdict
from typing import Any

import grpc

from baton_core.endpoint import WorkerEndpoint
from baton_core.errors import RequestError
from baton_core.generation import GenerationRequest
from baton_core.layout import Layout
from baton_core.settings import Settings
from baton_core.wire import logprobs_to_wire
from baton_engine.engine import Engine
from baton_engine.plan import Destination, LinkSpec
from baton_engine.scheduling.sequence import Export, Phase, Sequence
from baton_engine.worker import run_worker
from baton_proto.v1 import prefill_pb2, prefill_pb2_grpc

Context = grpc.aio.ServicerContext[Any, Any]


class PrefillService(prefill_pb2_grpc.PrefillServicer):
    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._links: dict[str, LinkSpec] = {}

    async def Pair(
        self, request: prefill_pb2.PairRequest, context: Context
    ) -> AsyncIterator[prefill_pb2.PairResponse]:
        engine, theirs = self._engine, request.layout
        if mismatch := _differences(engine.fingerprint, dict(request.fingerprint)):
            await context.abort(grpc.StatusCode.FAILED_PRECONDITION, mismatch)
        if request.link in self._links or not theirs.ranks >= theirs.dp_size * theirs.cp_size > 0:
            await context.abort(grpc.StatusCode.INVALID_ARGUMENT, "a used link id or a bad layout")
        receiver = Layout(theirs.ranks, theirs.dp_size, theirs.cp_size)
        link = LinkSpec(request.link, request.rendezvous, engine.layout, receiver)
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
        try:
            export = Export(self._destination(request), request.first_page)
            sequence = Sequence(self._prompt(request), export=export)
        except RequestError as error:
            await context.abort(grpc.StatusCode.INVALID_ARGUMENT, str(error))
        with self._engine.running(sequence) as changed:
            done = False
            while not done:
                await changed.wait()
                changed.clear()
                done = sequence.phase is Phase.DONE
                yield prefill_pb2.PrefillResponse(
                    pages_sent=export.sent,
                    cached_tokens=sequence.cached_tokens,
                    prompt_logprobs=logprobs_to_wire(sequence.prompt_logprobs if done else []),
                )

    def _destination(self, request: prefill_pb2.PrefillRequest) -> Destination:
        if request.link not in self._links:
            raise RequestError("The link is not open; call Pair first.", "link")
        if request.first_page < 0:
            raise RequestError("first_page must not be negative.", "first_page")
        return Destination(request.link, request.transfer, request.dp_rank)

    def _prompt(self, request: prefill_pb2.PrefillRequest) -> GenerationRequest:
        logprobs = request.prompt_logprobs if request.HasField("prompt_logprobs") else None
        prompt = GenerationRequest(request.link, list(request.prompt), 1, prompt_logprobs=logprobs)
        prompt.check(self._engine.vocab_size, self._engine.context_length)
        return prompt


def _differences(ours: dict[str, str], theirs: dict[str, str]) -> str:
    return "; ".join(
        f"{name} is {ours.get(name)} at prefill and {theirs.get(name)} at decode"
        for name in sorted(ours | theirs)
        if ours.get(name) != theirs.get(name)
    )


async def serve_engine(engine: Engine, endpoint: WorkerEndpoint) -> None:
    prefill_pb2_grpc.add_PrefillServicer_to_server(PrefillService(engine), endpoint.rpc.server)
    await endpoint.serve("baton.v1.Prefill", engine.status)


async def serve(settings: Settings) -> None:
    endpoint = WorkerEndpoint(settings, "prefill")
    await endpoint.check_nats()
    await run_worker(settings, "prefill", lambda engine: serve_engine(engine, endpoint))
