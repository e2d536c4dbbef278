"""A reply that changes workers half-way is the reply that one worker would have given."""

import asyncio

import pytest

from baton_core.process import Drain
from tests.gateway.harness import frames, gateway
from tests.mesh.chaos import SCHEMA
from tests.mesh.local import Brake, loaded, started
from tests.support.waiting import eventually
from tools.recall_model.task import draw_case

CASE = draw_case(0, thinking=True)
SEEDED = {"seed": 7, "temperature": 2, "max_tokens": 48, "return_token_ids": True, "baton": {}}
TEXT = SEEDED | {"prompt": CASE.prompt, "ignore_eos": True}
CHAT = SEEDED | {"messages": CASE.messages, "logprobs": True}
JSON = {"type": "json_schema", "json_schema": {"name": "words", "schema": SCHEMA}}
BODIES = {
    "penalties": TEXT | {"presence_penalty": 1, "frequency_penalty": 1, "repetition_penalty": 1.3},
    "prompt scores": TEXT | {"echo": True, "logprobs": 2},
    "grammar": CHAT | {"response_format": JSON, "reasoning_effort": "none"},
    "call": CHAT | {"tools": CASE.tools, "reasoning_effort": "high", "temperature": 0},
}


async def ask(http, body):
    """The choice without its call ids, and its account."""
    reply = await http.post(f"/v1/{'chat/' * ('messages' in body)}completions", json=body)
    assert reply.status_code == 200, reply.text
    (choice,) = reply.json()["choices"]
    for call in choice.get("message", {}).get("tool_calls", []):
        del call["id"]
    return choice, choice.pop("baton")


@pytest.mark.parametrize("kind", BODIES)
async def test_another_worker_continues_to_the_token(kind):
    async with (
        started("decode", "decode", "prefill", speculative_algorithm="EAGLE") as workers,
        gateway(*workers) as http,
    ):
        undisturbed, _ = await ask(http, BODIES[kind] | {"baton": {"prefix_cache": False}})
        brake = Brake(workers[:2], len(undisturbed["token_ids"]) // 2)
        asking = asyncio.create_task(ask(http, BODIES[kind]))
        await (await brake.stopped).stop()
        choice, account = await asking
    assert choice == undisturbed
    assert account["failovers"] == 1 and account["handed_off_tokens"]


@pytest.mark.parametrize(("drain_timeout", "moves"), [(60, 0), (0.1, 1)])
async def test_a_draining_worker_takes_nothing_new_and_finishes_or_hands_over(drain_timeout, moves):
    async with (
        started("decode", "decode", drain_timeout=drain_timeout) as workers,
        gateway(*workers, max_failovers=0) as http,  # a drain is nobody's fault
    ):
        brake = Brake(workers, 5)
        asking = asyncio.create_task(ask(http, TEXT))
        leaving = await brake.stopped
        leaving.drain.begin()
        undisturbed, account = await ask(http, TEXT)
        assert account["worker"] != leaving.status.id
        if not moves:
            brake.released.set()
        await leaving.task
        choice, account = await asking
    assert (choice, account["failovers"]) == (undisturbed, moves)


async def test_a_draining_gateway_finishes_its_streams_and_refuses_the_rest():
    drain = Drain(60)
    async with started("decode") as workers, gateway(*workers, drain=drain) as http:
        brake = Brake(workers, 5)
        asking = asyncio.create_task(http.post("/v1/completions", json=TEXT | {"stream": True}))
        await brake.stopped
        drain.begin()
        assert (await http.get("/health")).status_code == 503
        refusal = await http.post("/v1/completions", json=TEXT)
        assert (refusal.status_code, refusal.headers["retry-after"]) == (503, "1")
        brake.released.set()
        assert frames(await asking)[-1]["choices"][0]["finish_reason"] == "length"


async def test_a_reply_waits_for_a_worker_that_joins_and_ignores_another_checkpoint(nats_url):
    async with (
        started("decode", nats_url=nats_url) as first,
        gateway(*first, nats_url=nats_url, failover_timeout=60) as http,
    ):
        brake = Brake(first, 5)
        asking = asyncio.create_task(ask(http, TEXT))
        await brake.stopped
        stranger = loaded("decode", nats_url=nats_url)
        stranger.engine.description.weights_digest = "other weights"
        async with stranger:
            await eventually(lambda: _hears(http, "other weights"))
            await first[0].stop()
            async with started("decode", nats_url=nats_url) as (heir,):
                choice, account = await asking
                assert account["worker"] == heir.status.id
                assert choice == (await ask(http, TEXT))[0]


async def _hears(http, digest):
    return any(w["weights_digest"] == digest for w in (await http.get("/workers")).json())


async def test_a_request_can_switch_each_part_off():
    async with (
        started("decode", "prefill", speculative_algorithm="EAGLE") as workers,
        gateway(*workers) as http,
    ):
        plain = {"prefix_cache": False, "handoff": False, "speculation": False}
        expected, account = await ask(http, TEXT | {"baton": plain})
        assert (account["handed_off_tokens"], account["draft_tokens"]) == (0, 0)
        for switches in ({}, {"prefix_cache": False}):  # nothing is cached, then nothing is used
            choice, account = await ask(http, TEXT | {"baton": switches})
            assert choice == expected and account["accepted_tokens"]
            assert account["handed_off_tokens"] == len(choice["prompt_token_ids"]) - 1
