"""How far the gateway goes to finish a reply, and where it stops."""

import asyncio

import grpc
import pytest

from tests.gateway.harness import HELLO, READ_FILE, dsml, encode, frames, gateway
from tests.support.waiting import eventually


async def test_a_request_that_kills_workers_gets_two_and_no_more(start_worker):
    workers = [await start_worker(name) for name in "abcd"]
    for worker in workers:
        worker.fail_after = 0
    async with gateway(*workers) as http:
        reply = await http.post("/v1/completions", json={"prompt": "Die"})
    assert reply.status_code == 503 and "may be the cause" in reply.text
    assert sorted(len(worker.requests) for worker in workers) == [0, 0, 1, 1]


async def test_so_does_one_that_kills_them_before_they_accept_it(start_worker, monkeypatch):
    deaths = {}

    async def die(worker, message, context):
        deaths[worker] = asyncio.create_task(worker.stop())
        await asyncio.Event().wait()

    monkeypatch.setattr("tests.gateway.harness.ScriptedWorker.Generate", die)
    workers = [await start_worker(name) for name in "abcd"]
    async with gateway(*workers) as http:
        reply = await http.post("/v1/completions", json={"prompt": "Die"})
        assert (await http.get("/health")).status_code == 200
    assert reply.status_code == 503 and "may be the cause" in reply.text
    assert len(deaths) == 2


async def test_a_worker_that_only_refuses_is_no_loss(start_worker):
    *refusing, last = [await start_worker(name) for name in "abcd"]
    last.status.running = 5
    for worker in refusing:
        worker.refusal = grpc.StatusCode.UNAVAILABLE, "it is draining"
    async with gateway(*refusing, last, max_failovers=0) as http:
        assert (await http.post("/v1/completions", json={"prompt": "Go"})).status_code == 200
    assert [len(worker.requests) for worker in refusing] == [1, 1, 1]


@pytest.mark.parametrize("has_successor", [True, False])
@pytest.mark.parametrize(
    ("field", "value", "cause"),
    [
        ("context_length", 99, "unfit holds 99 tokens, and the reply may need 100"),
        ("weights_digest", "edited", "unfit has other weights"),
    ],
)
async def test_a_reply_passes_over_a_worker_that_cannot_finish_it(
    start_worker, field, value, cause, has_successor
):
    first, unfit, successor = [await start_worker(name) for name in ("first", "unfit", "successor")]
    for load, worker in enumerate([first, unfit, successor]):
        worker.status.running = load
        worker.status.weights_digest = "original"
    first.hang_after = 2
    async with gateway(first, unfit, *([successor] if has_successor else [])) as http:
        body = {"prompt": [5], "max_tokens": 99, "stream": True}
        async with http.stream("POST", "/v1/completions", json=body) as reply:
            text = await anext(pieces := reply.aiter_text())
            unfit.status.context_length = (
                100  # just enough; it also shows when the heartbeat has come
            )
            setattr(unfit.status, field, value)

            async def has_new_status():
                [model] = (await http.get("/v1/models")).json()["data"]
                return model["max_model_len"] == unfit.status.context_length

            await eventually(has_new_status)
            await first.stop()
            text += "".join([piece async for piece in pieces])
    assert not unfit.requests and len(successor.requests) == has_successor
    assert ('"finish_reason":"stop"' if has_successor else cause) in text


@pytest.mark.parametrize(("max_failovers", "status"), [(2, 503), (3, 200)])
async def test_a_reply_that_makes_progress_moves_up_to_max_failovers(
    start_worker, max_failovers, status
):
    workers = [await start_worker(name) for name in "abcd"]
    for load, worker in enumerate(workers):
        worker.script = [10, 11, 12, 13]
        worker.status.running = load
        worker.fail_after = load + 1 if load < 3 else None
    async with gateway(*workers, max_failovers=max_failovers) as http:
        reply = await http.post("/v1/completions", json={"prompt": "Go"})
    attempts = [request for worker in workers for request in worker.requests]
    assert reply.status_code == status
    assert [len(attempt.output) for attempt in attempts] == list(range(max_failovers + 1))
    assert len({attempt.id for attempt in attempts}) == len(attempts)
    assert len({attempt.sampling.seed for attempt in attempts}) == 1


async def test_the_parser_never_learns_of_the_move(start_worker):
    first = await start_worker("a")
    second = await start_worker("b")
    first.script = second.script = "Héllo ☃</think>" + dsml("a.txt")
    second.status.running = 9
    body = {"messages": HELLO, "tools": [READ_FILE], "reasoning_effort": "high", "stream": True}

    async def deltas():
        chunks = frames(await http.post("/v1/chat/completions", json=body))
        pieces = [chunk["choices"][0]["delta"] for chunk in chunks]
        calls = [call["function"] for piece in pieces for call in piece.get("tool_calls", [])]
        reasoning = "".join(piece.get("reasoning") or "" for piece in pieces)
        return reasoning, "".join(call.get("arguments", "") for call in calls)

    async with gateway(first, second) as http:
        expected = await deltas()
        assert expected == ("Héllo ☃", '{"path": "a.txt"}')
        for tokens in range(1, len(encode(first.script)) + 1):
            first.fail_after = tokens
            assert await deltas() == expected
    assert len(second.requests) == len(encode(first.script))
