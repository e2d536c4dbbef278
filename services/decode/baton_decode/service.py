"""The decode worker's gRPC service."""

import asyncio
from collections.abc import AsyncIterator
from typing import Any

import grpc

from baton_core.checkpoint import eos_tokens, locate
from baton_core.endpoint import WorkerEndpoint
from baton_core.errors import RequestError
from baton_core.generation import Delta, GenerationRequest
from baton_core.settings import Settings
from baton_core.wire import delta_to_wire, request_from_wire
from baton_decode.imports import import_pages
from baton_decode.links import Links
from baton_engine.engine import Engine
from baton_engine.grammar import Grammars
from baton_engine.scheduling.ngram import NgramDrafter
from baton_engine.scheduling.sequence import Sequence
from baton_engine.worker import run_worker
from baton_proto.v1 import decode_pb2, decode_pb2_grpc
from baton_proto.v1.worker_pb2 import WorkerStatus

_SCORES_PER_DELTA = 1024  # converting more at once would hold up an event loop


class DecodeService(decode_pb2_grpc.DecodeServicer):
    def __init__(self, engine: Engine, links: Links) -> None:
        folder = locate(engine.settings.model_path, weights=False)
        self._engine, self._links = engine, links
        self._grammars = Grammars(folder, engine.vocab_size, eos_tokens(folder))
        self._grammars.prepare()

    def status(self) -> WorkerStatus:
        status = self._engine.status()
        status.refused_peers.update(self._links.refused)
        return status

    async def Generate(
        self, request: decode_pb2.DecodeRequest, context: grpc.aio.ServicerContext[Any, Any]
    ) -> AsyncIterator[decode_pb2.DecodeResponse]:
        try:
            sequence = await self._sequence(request_from_wire(request), request.prefill)
            with self._engine.running(sequence) as changed:
                # Beside the stream, since a reader that stalls must not leave pages half fetched.
                importer = asyncio.create_task(
                    import_pages(self._engine, self._links, request.prefill, sequence, changed)
                )
                try:
                    async for delta in _deltas(sequence, changed):
                        yield delta_to_wire(delta)
                finally:
                    importer.cancel()
        except RequestError as error:
            await context.abort(grpc.StatusCode.INVALID_ARGUMENT, str(error))

    async def _sequence(self, request: GenerationRequest, peer: decode_pb2.PrefillPeer) -> Sequence:
        settings = self._engine.settings
        request.check(self._engine.vocab_size, self._engine.context_length)
        sequence = Sequence(request)
        if request.grammar is not None:
            sequence.constraint = await asyncio.to_thread(self._grammars.compile, request.grammar)
        if settings.speculative_algorithm == "NGRAM":
            sequence.drafter = NgramDrafter(settings.draft_length)
        if self._links.may_use(peer):
            sequence.import_threshold = settings.min_handoff_tokens
        return sequence


async def _deltas(sequence: Sequence, changed: asyncio.Event) -> AsyncIterator[Delta]:
    """A slow reader gets several steps' tokens at once."""
    sent, finish_reason = 0, None
    while finish_reason is None:
        while sequence.generated == sent and not sequence.error:
            changed.clear()
            await changed.wait()
        if sequence.error:
            raise sequence.error
        if not sent:
            scores = sequence.prompt_logprobs
            for start in range(0, len(scores), _SCORES_PER_DELTA):
                yield Delta(prompt_logprobs=scores[start : start + _SCORES_PER_DELTA])
        # The sequence moves on at every yield, so it is read in one go.
        delta = Delta(
            tokens=sequence.tokens[len(sequence.request.prompt) + sent :],
            logprobs=sequence.logprobs[sent:],
            cached_tokens=sequence.cached_tokens,
            finish_reason=sequence.finish_reason,
        )
        sent, finish_reason = sent + len(delta.tokens), delta.finish_reason
        yield delta


async def serve_engine(engine: Engine, endpoint: WorkerEndpoint) -> None:
    links = Links(engine)
    service = DecodeService(engine, links)
    decode_pb2_grpc.add_DecodeServicer_to_server(service, endpoint.rpc.server)
    try:
        await endpoint.serve("baton.v1.Decode", service.status)
    finally:
        await links.close()


async def serve(settings: Settings) -> None:
    endpoint = WorkerEndpoint(settings, "decode")
    await endpoint.check_nats()
    await run_worker(settings, "decode", lambda engine: serve_engine(engine, endpoint))
