"""Having a prefill worker fill a sequence's pages. If it cannot, this worker computes them."""

import asyncio
import logging

import grpc

from baton_core.tasks import first_of
from baton_core.wire import logprobs_from_wire
from baton_decode.links import HandoffError, Link
from baton_engine.engine import Engine
from baton_engine.scheduling.sequence import Import, Sequence
from baton_proto.v1.prefill_pb2 import PrefillRequest

log = logging.getLogger(__name__)


async def import_pages(
    engine: Engine, link: Link, sequence: Sequence, incoming: Import, changed: asyncio.Event
) -> None:
    """Returns when the sequence has stopped receiving."""
    try:
        await first_of(link.raise_when_down(), _receive(engine, link, sequence, incoming, changed))
    except HandoffError as error:
        if sequence.incoming is incoming:
            log.warning(
                "computing %r here, since its hand-off failed: %s", sequence.request.id, error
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
        async with asyncio.timeout(engine.settings.watchdog_timeout):
            while sequence.incoming is incoming:
                changed.clear()
                await changed.wait()
    except grpc.aio.AioRpcError as error:
        raise HandoffError(error.details()) from None
    except TimeoutError:
        link.fail("pages were announced, but never arrived")
        await link.raise_when_down()
    finally:
        call.cancel()
