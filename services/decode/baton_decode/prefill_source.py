"""A prefill worker as a source of KV: it computes a prompt, and sends the missing pages."""

import time
from dataclasses import dataclass, field

import grpc
from opentelemetry.trace import Span

from baton_core.generation import MAX_LOGPROBS
from baton_core.rpc import cause_of
from baton_core.tasks import first_of
from baton_core.tracing import Tracing, mark_failed, trace_metadata
from baton_core.wire import caller_to_wire, logprobs_from_wire
from baton_decode.links import Ending, Link
from baton_decode.peers import PrefillPeers
from baton_engine.connector.sources import Announce, KVStalledError, KVTransferError, RecvState
from baton_engine.scheduling.plan import KVRecv, ReplicaPlan
from baton_engine.scheduling.sequence import Sequence
from baton_engine.worker.pacing import Pacer
from baton_proto.v1.decode_pb2 import PrefillPeer
from baton_proto.v1.prefill_pb2 import PrefillRequest, PrefillResponse

_LISTED_SOURCES = 64
_LOGPROBS_PER_TURN = 1024


@dataclass
class HandoffStats:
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


@dataclass(eq=False)
class PrefillSource:
    """The prefill worker that one request names."""

    peer: PrefillPeer
    threshold: int  # the fewest uncached tokens to ask it for
    peers: PrefillPeers
    stats: HandoffStats
    pacer: Pacer
    tracing: Tracing
    parent_span: Span
    computes = True

    def loadable_tokens(self, sequence: Sequence, cached: int, *, roughly: bool = False) -> int:
        if self.peer.id in self.peers.refused or len(sequence.tokens) - cached < self.threshold:
            return 0
        return len(sequence.tokens) - 1  # the last is run here, since its logits are needed

    def begin(self, recv: RecvState, plan: ReplicaPlan) -> None:
        plan.recvs.append(KVRecv(recv.transfer, recv.tables))

    async def fetch(self, recv: RecvState, announce: Announce) -> None:
        started = time.monotonic()
        with self.tracing.call("transfer", self.parent_span) as span:
            span.set_attributes({"baton.prefill_worker": self.peer.id, "baton.pages": recv.pages})
            try:
                await self._fetch_over_link(recv, announce, span)
            except Exception as error:
                if not recv.is_complete:  # a link may end just after its last page
                    mark_failed(span, str(error))
                    self.stats.handoff_failures += 1
                    raise
            finally:
                if recv.is_complete:
                    self.stats.add(self.peer.id, recv.pages, time.monotonic() - started)
                    self.peers.note_success(self.peer)

    async def _fetch_over_link(self, recv: RecvState, announce: Announce, span: Span) -> None:
        with self.peers.connect(self.peer) as link:
            try:
                await first_of(link.raise_when_ended(), self._compute(link, recv, announce, span))
            except KVStalledError as error:
                link.end(Ending.STALLED, str(error))
                raise

    async def _compute(self, link: Link, recv: RecvState, announce: Announce, span: Span) -> None:
        await link.is_paired.wait()
        sequence = recv.load.sequence
        request = PrefillRequest(
            link=link.id,
            transfer=recv.transfer,
            dp_rank=sequence.dp_rank,
            prefill_dp_rank=self.peer.dp_rank if self.peer.HasField("dp_rank") else None,
            prompt=sequence.tokens,
            first_page=recv.first_page,
            prompt_logprobs=sequence.wanted_prompt_logprobs,
            skip_prefix_cache=not sequence.uses_prefix_cache,
            caller=caller_to_wire(sequence.caller),
        )
        call = link.stub.Compute(request, metadata=link.metadata + trace_metadata(span))

        async def read_replies() -> None:
            async for reply in call:
                if not sequence.has_output:
                    await self._read_logprobs(sequence, reply)
                    sequence.cached_tokens = max(sequence.cached_tokens, reply.cached_tokens)
                announce(reply.pages_sent)
            if recv.announced < recv.pages:
                raise KVTransferError(f"it sent {recv.announced} of {recv.pages} pages")
            await recv.until_received()

        try:
            await first_of(read_replies(), recv.until_received())
        except grpc.aio.AioRpcError as error:
            raise KVTransferError(cause_of(error)) from None
        finally:
            call.cancel()

    async def _read_logprobs(self, sequence: Sequence, reply: PrefillResponse) -> None:
        """A whole prompt's come in one message, which may take seconds to convert."""
        for first in range(0, len(reply.prompt_logprobs), _LOGPROBS_PER_TURN):
            entries = reply.prompt_logprobs[first : first + _LOGPROBS_PER_TURN]
            await self.pacer.wait_turn(len(entries) * MAX_LOGPROBS)
            sequence.add_prompt_logprobs(first, logprobs_from_wire(entries))
