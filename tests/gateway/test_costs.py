"""What one request can cost the gateway, judged by counts. tests/abuse has the clock."""

import asyncio
import gc
import json
import threading
import time
import tracemalloc
from contextlib import AsyncExitStack, asynccontextmanager

import grpc
import pytest

from baton_core.network import LOOPBACK, free_port
from baton_gateway import limits, planning, uploads
from baton_gateway.threads import Threads, stop_if_abandoned
from baton_proto.v1.gateway_pb2 import GenerateRequest
from baton_proto.v1.gateway_pb2_grpc import GatewayStub
from tests.gateway.harness import gateway, running
from tests.support.waiting import eventually

TEXT = "/v1/completions"
POST = b"POST /v1/completions HTTP/1.1\r\nhost: a\r\n"


@asynccontextmanager
async def sent(http, data):
    reader, writer = await asyncio.open_connection(LOOPBACK, http.base_url.port)
    try:
        writer.write(data)
        yield reader, writer
    finally:
        writer.transport.abort()


async def refusal(reader):
    """The status and the message."""
    head = await reader.readuntil(b"\r\n\r\n")
    body = json.loads(await reader.readuntil(b"}}"))
    return int(head.split()[1]), body["error"]["message"]


def unfinished(size):
    return POST + b"content-length: %d\r\n\r\n" % (size + 1) + b" " * size


@pytest.mark.parametrize("start", [POST + b"cookie: ", b"GET /", POST + b"a: b\r\n" * 30_000])
async def test_endless_headers_are_refused_before_the_key_is_looked_at(worker, start):
    async with gateway(worker, api_key="secret") as http:
        async with sent(http, start + b"a" * (8 << 20)) as (reader, writer):
            await writer.drain()  # as a client does that reads only once it has sent everything
            status, message = await refusal(reader)
        assert status == 431 and str(limits.HEADER_BYTES) in message
        for _ in range(3):  # on one connection
            cookie = {"cookie": "a" * (limits.HEADER_BYTES - 1000)}
            assert (await http.post(TEXT, json={"prompt": "a"}, headers=cookie)).status_code == 200


async def test_endless_trailers_and_pipelines_lose_their_connection(http, worker):
    worker.hang_after = 0
    trailer = POST + b"transfer-encoding: chunked\r\n\r\n1\r\n{\r\n0\r\na: " + b"a" * (1 << 20)
    request = POST + b'content-length: 15\r\n\r\n{"prompt": "a"}'
    for data in (trailer, request * 2 * limits.PIPELINED_REQUESTS):
        async with sent(http, data) as (reader, _):
            [ending] = await asyncio.gather(reader.read(), return_exceptions=True)
            assert ending == b"" or isinstance(ending, ConnectionError)


async def test_a_client_that_falls_silent_is_told_so(http, monkeypatch):
    monkeypatch.setattr(limits, "SILENCE_SECONDS", 0.05)
    for data in (POST, unfinished(10)):
        async with sent(http, data) as (reader, _):
            status, message = await refusal(reader)
        assert status == 408 and "0.05 s" in message


async def test_unfinished_bodies_share_a_budget_and_the_longest_silent_loses(http, monkeypatch):
    monkeypatch.setattr(limits, "UPLOAD_BYTES", 2500)
    monkeypatch.setattr(uploads, "_SMALL_BYTES", 100)
    async with AsyncExitStack() as stack:
        clients = []
        for _ in range(3):
            clients.append(await stack.enter_async_context(sent(http, unfinished(1000))))
            await http.get("/health")  # by now the gateway has read it
        status, message = await refusal(clients[0][0])
        assert status == 429 and "2500 bytes" in message
        assert (await http.post(TEXT, json={"prompt": "a", "user": "a" * 900})).status_code == 200
        assert (await refusal(clients[1][0]))[0] == 429
        reader, writer = clients[2]
        writer.write(b" ")
        assert (await refusal(reader))[0] == 400  # it was read to its end
    for size, status in ((2400, 200), (2600, 429), (2400, 200)):  # and nothing is still counted
        body = {"prompt": "a", "user": "a" * size}
        assert (await http.post(TEXT, json=body)).status_code == status


async def test_large_jobs_keep_no_small_one_waiting_and_stop_with_their_clients():
    threads = Threads()
    begun = threading.Event()
    over = threading.Event()

    def endless():
        begun.set()
        while not over.wait(0.001):
            stop_if_abandoned()

    large = asyncio.gather(*(threads.run(8 << 20, endless) for _ in range(40)))
    try:
        await eventually(begun.is_set)
        assert await threads.run(100, lambda: "served") == "served"
        large.cancel()
        await asyncio.gather(large, return_exceptions=True)
        assert await asyncio.wait_for(threads.run(8 << 20, lambda: "free"), 60) == "free"
    finally:
        over.set()
        threads.close()


async def test_a_thread_rests_between_long_jobs_so_that_the_event_loop_catches_up():
    threads = Threads()

    def busy():
        begun = time.monotonic()
        until = time.thread_time() + 0.06
        while time.thread_time() < until:
            pass
        return begun, time.monotonic()

    (_, ended), (begun, _) = await asyncio.gather(*(threads.run(8 << 20, busy) for _ in range(2)))
    threads.close()
    assert begun - ended >= 0.06


async def test_planning_stops_when_its_client_leaves(http, monkeypatch):
    encoded = []
    left = threading.Event()
    ended = threading.Event()

    def encode(text, *_, **__):
        encoded.append(text)
        left.wait()
        return [5]

    def plan(*arguments, plan=planning.plan):
        try:
            return plan(*arguments)
        finally:
            ended.set()

    async def is_idle():
        return "baton_requests_in_flight 0" in (await http.get("/metrics")).text

    monkeypatch.setattr(planning, "encode", encode)
    monkeypatch.setattr(planning, "plan", plan)
    async with running(http.post(TEXT, json={"prompt": ["a"] * 64})):
        await eventually(lambda: encoded)
    await eventually(is_idle)
    left.set()
    await eventually(ended.is_set)
    assert len(encoded) == 1


async def test_repeated_stop_tokens_reach_a_worker_once(http, worker):
    body = {"prompt": ["a"] * 8, "stop_token_ids": [7] * 100_000, "ignore_eos": True}
    assert (await http.post(TEXT, json=body | {"max_tokens": 1})).status_code == 200
    assert [list(message.stop_tokens) for message in worker.messages] == [[7]] * 8


async def test_heavy_choices_are_served_a_few_at_a_time(http, worker, monkeypatch):
    monkeypatch.setattr(limits, "RUNNING_WEIGHT", 25_000)
    at_once = []
    worker.script = lambda request: at_once.append(worker.running) or "Hi"
    body = {"prompt": "a", "n": 32, "logit_bias": dict.fromkeys(range(1000), 1)}
    assert len((await http.post(TEXT, json=body)).json()["choices"]) == 32
    assert max(at_once) <= 3
    assert all(len(request.sampling.logit_bias) == 1000 for request in worker.requests)


async def test_the_prompts_that_run_at_once_take_half_of_the_kv_cache(worker):
    worker.status.pages_total = 40
    worker.status.page_size = 16
    worker.hang_after = 1
    async with gateway(worker) as http, running(http.post(TEXT, json={"prompt": [[5] * 100] * 9})):
        await eventually(lambda: worker.running == 3)
        await http.get("/workers")  # time for a fourth to start
        assert len(worker.requests) == 3


async def test_json_in_the_arguments_of_calls_has_a_limit_in_every_dialect(http):
    text = json.dumps({"a": [[]] * 100_000})
    made = {"name": "f", "arguments": text}
    used = {"type": "tool_use", "id": "c", "name": "f", "input": text}
    for path, body in {
        "/v1/chat/completions": {"messages": [{"role": "assistant", "function_call": made}] * 6},
        "/v1/responses": {"input": [{"type": "function_call", "call_id": "c", **made}] * 6},
        "/v1/messages": {"messages": [{"role": "assistant", "content": [used] * 6}]},
    }.items():
        error = (await http.post(path, json=body)).json()["error"]
        assert f"limit of {limits.ARGUMENT_BRACKETS}" in error["message"]


async def test_a_reply_that_would_be_too_large_is_refused_by_its_limit(http, worker, monkeypatch):
    body = {"prompt": [5] * 2000, "n": 128, "echo": True, "logprobs": 20}
    error = (await http.post(TEXT, json=body)).json()["error"]
    assert str(limits.ECHOED_VALUES) in error["message"] and not worker.requests
    monkeypatch.setattr(limits, "ECHOED_BYTES", 99)
    body = {"prompt": "a" * 50, "n": 2, "echo": True}
    assert "limit of 99" in (await http.post(TEXT, json=body)).json()["error"]["message"]
    monkeypatch.setattr(limits, "HELD_LOGPROBS", 50)
    body = {"prompt": "a", "logprobs": 20}
    assert "limit of 50" in (await http.post(TEXT, json=body)).json()["error"]["message"]
    assert "error" not in (await http.post(TEXT, json=body | {"stream": True})).text


async def test_long_runs_of_tokens_and_scores_are_written_whole(http, worker):
    """They take the way through a thread, and are encoded in several runs."""
    worker.script = [70] * 1500
    worker.tokens_per_delta = 1000
    body = {"prompt": [71] * 1500, "max_tokens": 1500, "echo": True, "logprobs": 1, "n": 2}
    for choice in (await http.post(TEXT, json=body)).json()["choices"]:
        assert choice["logprobs"]["text_offset"] == list(range(3000))
        assert "".join(choice["logprobs"]["tokens"]) == choice["text"]


async def test_grpc_has_the_same_limits(worker):
    port = free_port()
    messages = [{"role": "user"}] * (limits.MESSAGES + 1)
    async with (
        gateway(worker, grpc_port=port),
        grpc.aio.insecure_channel(f"{LOOPBACK}:{port}") as channel,
    ):
        for request, limit in [
            (GenerateRequest(chat={"messages": messages}), limits.MESSAGES),
            (GenerateRequest(tokens={"ids": [5] * (limits.VALUES + 1)}), limits.VALUES),
            (GenerateRequest(text="a" * limits.BODY_BYTES), limits.BODY_BYTES),
        ]:
            with pytest.raises(grpc.aio.AioRpcError, match=str(limit)):
                await GatewayStub(channel).Generate(request).read()
    assert not worker.requests


async def test_a_refused_grpc_request_is_not_kept(worker):
    port, size = free_port(), 8 << 20
    request = GenerateRequest(text="a" * size, max_tokens=-1)

    def is_released():
        gc.collect()
        return tracemalloc.get_traced_memory()[0] < size

    async with gateway(worker, grpc_port=port):
        tracemalloc.start()
        try:
            async with grpc.aio.insecure_channel(f"{LOOPBACK}:{port}") as channel:
                with pytest.raises(grpc.aio.AioRpcError, match="max_tokens"):
                    await GatewayStub(channel).Generate(request).read()
            assert tracemalloc.get_traced_memory()[1] > size
            await eventually(is_released, 10)
        finally:
            tracemalloc.stop()
