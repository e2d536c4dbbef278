"""Having a prefill worker fill a sequence's pages. If it cannot, this worker computes them."""

import asyncio
import logging
from typing import NoReturn

import grpc

from baton_core.tasks import first_of
from baton_core.wire import logprobs_from_wire
from baton_decode.links import HandoffError, Link, Links
from baton_engine.engine import Engine
from baton_engine.scheduling.sequence import Import, Sequence
from baton_proto.v1.decode_pb2 import PrefillPeer
from baton_proto.v1.prefill_pb2 import PrefillRequest

log = logging.getLogger(__name__)

_LANDING_SECONDS = 60  # from the last announcement
_REST_SECONDS = 300  # for a peer that answers calls but whose pages do not arrive


async def import_pages(
    engine: Engine, links: Links, peer: PrefillPeer, sequence: Sequence, changed: asyncio.Event
) -> NoReturn:
    """Fetch pages whenever the sequence waits for some: at first, and after a preemption."""
    while True:
        while (incoming := sequence.incoming) is None:
            changed.clear()
            await changed.wait()
        with links.to(peer) as link:
            try:
                receiving = _receive(engine, link, sequence, incoming, changed)
                await first_of(link.raise_when_down(), receiving)
            except (HandoffError, TimeoutError) as error:
                cause = str(error) or "pages were announced, but never arrived"
                if isinstance(error, TimeoutError):
                    link.fail(cause)
                    links.rest(peer, _REST_SECONDS)
                if sequence.incoming is incoming:
                    log.warning(
                        "computing %r here; its hand-off failed: %s", sequence.request.id, cause
                    )
                    engine.abandon_import(sequence)


async def _receive(
    engine: Engine, link: Link, sequence: Sequence, incoming: Import, changed: asyncio.Event
) -> None:
    await link.opened.wait()
    call = link.stub.Compute(
        PrefillRequest(
            link=link.id,
            transfer=incoming.id,
            dp_rank=sequence.replica,
            prompt=sequence.tokens,
            first_page=incoming.first_page,
            prompt_logprobs=sequence.prompt_logprobs_wanted,
        )
    )
    try:
        async for reply in call:
            if not sequence.generated:
                sequence.prompt_logprobs += logprobs_from_wire(reply.prompt_logprobs)
                sequence.cached_tokens = max(sequence.cached_tokens, reply.cached_tokens)
            engine.expect_pages(sequence, reply.pages_sent)
        async with asyncio.timeout(_LANDING_SECONDS):
            while sequence.incoming is incoming:
                changed.clear()
                await changed.wait()
    except grpc.aio.AioRpcError as error:
        raise HandoffError(error.details() or error.code().name) from None
    finally:
        call.cancel()
