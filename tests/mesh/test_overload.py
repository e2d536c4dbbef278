import asyncio
from contextlib import AsyncExitStack

from baton_gateway.api.route_handler import RouteHandler
from tests.gateway.harness import frames, gateway, running
from tests.mesh.local import Brake, started
from tests.support.checkpoints import random_prompt
from tests.support.waiting import eventually

SMALL = {"max_running_requests": 2, "max_queued_requests": 2}


def ask(http, seed, **fields):
    body = {"prompt": random_prompt(41, seed), "max_tokens": 8, "ignore_eos": True} | fields
    return http.post("/v1/completions", json=body)


async def test_the_excess_is_refused_at_once_and_before_any_prefill():
    async with (
        started("decode", "prefill", **SMALL) as (decode, prefill),
        gateway(decode, prefill) as one,
        gateway(decode, prefill) as other,  # which knows nothing of the first one's queue
    ):
        brake = Brake([decode], 1)
        taken = [asyncio.create_task(ask(one, seed)) for seed in range(4)]
        await brake.stopped
        await eventually(lambda: decode.engine.request_count == 4)
        for http in (one, other):
            for reply in await asyncio.gather(*(ask(http, s, stream=True) for s in range(4, 22))):
                assert (reply.status_code, reply.headers["retry-after"]) == (429, "1")
                assert reply.json()["error"]["code"] == "overloaded"
        brake.released.set()
        for reply in await asyncio.gather(*taken):
            assert reply.json()["usage"]["completion_tokens"] == 8
        assert prefill.status.kv_bytes_sent == 4 * 10 * prefill.ranks[0].cache.page_bytes[0]
        assert (await ask(other, 22)).status_code == 200


async def test_a_request_that_is_taken_gets_all_its_choices():
    async with started("decode", **SMALL) as workers, gateway(*workers) as http:
        reply = await ask(http, 0, n=9)
    assert reply.json()["usage"]["completion_tokens"] == 9 * 8


async def test_requests_with_many_choices_leave_places_for_others():
    flags = {"max_running_requests": 8, "max_queued_requests": 0}
    async with started("decode", **flags) as (decode,), gateway(decode) as http:
        many = {"prompt": [[5]] * 8, "n": 128, "max_tokens": 2000}
        async with running(ask(http, 0, **many)), running(ask(http, 1, **many)):
            await eventually(lambda: decode.engine.request_count == 2 + 3)
            replies = await asyncio.gather(*(ask(http, seed) for seed in range(3)))
            assert [reply.status_code for reply in replies] == [200] * 3


async def test_a_client_that_leaves_the_queue_makes_room():
    async with started("decode", **SMALL) as (decode,), gateway(decode) as http:
        brake = Brake([decode], 1)
        async with AsyncExitStack() as clients:
            for seed in range(4):
                await clients.enter_async_context(running(ask(http, seed)))
            await brake.stopped
            await eventually(lambda: decode.engine.request_count == 4)
            assert (await ask(http, 1)).status_code == 429
        await eventually(lambda: decode.engine.request_count == 0)
        brake.released.set()
        assert (await ask(http, 1)).status_code == 200


async def test_a_reader_that_stalls_holds_neither_pages_nor_a_place(monkeypatch):
    """Its `send` blocks, as uvicorn's does when a socket is full."""
    stalled, thawed, handle = asyncio.Event(), asyncio.Event(), RouteHandler.__call__

    async def handle_with_a_full_socket(handler, scope, receive, send):
        async def stall(message):
            if message.get("more_body"):
                stalled.set()
                await thawed.wait()
            await send(message)

        await handle(handler, scope, receive, stall)

    monkeypatch.setattr(RouteHandler, "__call__", handle_with_a_full_socket)
    flags = {"max_running_requests": 1, "max_queued_requests": 0}
    async with started("decode", **flags) as (decode,), gateway(decode) as http:
        slow = asyncio.create_task(ask(http, 0, max_tokens=60, stream=True, return_token_ids=True))
        await stalled.wait()

        async def is_served():
            return (await ask(http, 1)).status_code == 200

        await eventually(is_served)
        assert decode.status.pages_in_use == 0
        thawed.set()
        assert sum(len(frame["choices"][0]["token_ids"]) for frame in frames(await slow)) == 60
