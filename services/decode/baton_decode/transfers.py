"""Having a prefill worker fill a sequence's pages. If it cannot, this worker computes them."""

import asyncio
import logging
import time
from dataclasses import dataclass, field
from typing import NoReturn

import grpc
from opentelemetry.trace import Span

from baton_core.generation import MAX_LOGPROBS
from baton_core.rpc import cause_of
from baton_core.tasks import first_of
from baton_core.tracing import Tracing, mark_failed, trace_metadata
from baton_core.wire import logprobs_from_wire
from baton_decode.links import HandoffError, Link, Links
from baton_engine.scheduling.sequence import Import, Sequence
from baton_engine.worker.engine import Engine
from baton_proto.v1.decode_pb2 import PrefillPeer
from baton_proto.v1.prefill_pb2 import PrefillRequest, PrefillResponse

log = logging.getLogger(__name__)

_LANDING_SECONDS = 60  # from the last announcement
_REST_SECONDS = 300  # for a peer that answers calls but whose pages do not arrive
_LISTED_SOURCES = 64
_SCORES_PER_TURN = 1024


@dataclass
class HandoffTotals:
    handoffs: int = 0
    handoff_failures: int = 0
    handoff_seconds: float = 0
    kv_sources: dict[str, int] = field(default_factory=dict)

    def add(self, source: str, pages: int, seconds: float) -> None:
        self.handoffs += 1
        self.handoff_seconds += seconds
        self.kv_sources[source] = self.kv_sources.pop(source, 0) + pages
        if len(self.kv_sources) > _LISTED_SOURCES:
            del self.kv_sources[next(iter(self.kv_sources))]


class Want:
    """Lets a task wait for a sequence's import to begin or end, without waking at every token."""

    def __init__(self, sequence: Sequence) -> None:
        self.sequence = sequence
        self._seen: Import | None = None
        self._changed = asyncio.Event()

    def notice(self) -> None:
        if self.sequence.incoming is not self._seen:
            self._changed.set()

    async def changed_from(self, incoming: Import | None) -> None:
        self._seen = incoming
        while self.sequence.incoming is incoming:
            self._changed.clear()
            await self._changed.wait()


class Importer:
    def __init__(self, engine: Engine, links: Links, tracing: Tracing) -> None:
        self.totals = HandoffTotals()
        self._engine, self._links, self._tracing = engine, links, tracing

    async def supply(self, want: Want, peer: PrefillPeer, parent: Span) -> NoReturn:
        """Fetch pages whenever the sequence waits for some: at first, and after a preemption."""
        while True:
            await want.changed_from(None)
            incoming = want.sequence.incoming
            assert incoming is not None
            with self._tracing.call("transfer", parent) as span:
                span.set_attributes(
                    {"baton.prefill_worker": peer.id, "baton.pages": incoming.pages}
                )
                await self._fetch(want, incoming, peer, span)

    async def _fetch(self, want: Want, incoming: Import, peer: PrefillPeer, span: Span) -> None:
        sequence, started = want.sequence, time.monotonic()
        with self._links.to(peer) as link:
            try:
                await first_of(link.raise_when_down(), self._receive(link, want, incoming, span))
            except (HandoffError, TimeoutError) as error:
                cause = str(error) or "pages were announced, but never arrived"
                if isinstance(error, TimeoutError):
                    link.fail(cause)
                    self._links.rest(peer, _REST_SECONDS)
                if sequence.incoming is incoming:
                    log.warning(
                        "computing %r here; its hand-off failed: %s", sequence.request.id, cause
                    )
                    mark_failed(span, cause)
                    self.totals.handoff_failures += 1
                    self._engine.abandon_import(sequence)
            finally:
                if incoming.landed == incoming.pages:
                    self.totals.add(peer.id, incoming.pages, time.monotonic() - started)

    async def _receive(self, link: Link, want: Want, incoming: Import, span: Span) -> None:
        await link.opened.wait()
        sequence = want.sequence
        request = PrefillRequest(
            link=link.id,
            transfer=incoming.id,
            dp_rank=sequence.stats.dp_rank,
            prompt=sequence.tokens,
            first_page=incoming.first_page,
            prompt_logprobs=sequence.prompt_logprobs_wanted,
            skip_prefix_cache=not sequence.request.switches.prefix_cache,
        )
        call = link.stub.Compute(request, metadata=link.metadata + trace_metadata(span))
        try:
            async for reply in call:
                if not sequence.generated:
                    await self._read_logprobs(sequence, reply)
                    sequence.cached_tokens = max(sequence.cached_tokens, reply.cached_tokens)
                self._engine.expect_pages(sequence, reply.pages_sent)
            async with asyncio.timeout(_LANDING_SECONDS):
                await want.changed_from(incoming)
        except grpc.aio.AioRpcError as error:
            raise HandoffError(cause_of(error)) from None
        finally:
            call.cancel()

    async def _read_logprobs(self, sequence: Sequence, reply: PrefillResponse) -> None:
        """A whole prompt's come in one message, which may take seconds to convert."""
        for first in range(0, len(reply.prompt_logprobs), _SCORES_PER_TURN):
            entries = reply.prompt_logprobs[first : first + _SCORES_PER_TURN]
            await self._engine.pacer.wait_turn(len(entries) * MAX_LOGPROBS)
            sequence.prompt_logprobs += logprobs_from_wire(entries)
