import asyncio

import grpc
import httpx
import pytest

from baton_core.errors import StartupError
from baton_core.network import LOOPBACK, free_port, listen
from baton_core.process import Drain
from baton_core.rpc import open_channel
from baton_core.settings import Settings
from baton_gateway import service
from baton_proto.v1 import gateway_pb2, gateway_pb2_grpc, generation_pb2
from baton_proto.v1.worker_pb2 import WorkerStatus
from tests.gateway.harness import HELLO, V32, encode, frames, gateway, running
from tests.support.served import baton
from tests.support.waiting import eventually


def ask(http, session=None, **body):
    headers = {"x-session-id": session} if session else {}
    return http.post("/v1/completions", json={"prompt": "Say", **body}, headers=headers)


async def test_the_least_loaded_workers_of_the_right_model_are_chosen(start_worker):
    busy = await start_worker("busy")
    idle = await start_worker("idle")
    stranger = await start_worker("stranger", model="another")
    prefills = [await start_worker(name, role="prefill") for name in ("p-busy", "p-idle", "p-odd")]
    busy.status.running = 5
    idle.status.running = 1
    prefills[0].status.waiting = 5
    prefills[1].status.waiting = 1
    idle.status.refused_peers["p-odd"] = "page size"
    async with gateway(busy, idle, stranger, *prefills) as http:
        for _ in range(4):
            assert (await ask(http)).status_code == 200
    assert idle.prefill_peers == ["p-idle"] * 4


@pytest.mark.parametrize(("loads", "chosen"), [([0, 4, 4], 0), ([4, 4, 0], 2)])
async def test_the_chosen_prefill_replica_is_sent_to_decode(start_worker, worker, loads, chosen):
    prefill = await start_worker("p", role="prefill")
    prefill.status.dp_size = len(loads)
    prefill.status.replica_loads[:] = loads
    async with gateway(worker, prefill) as http:
        assert (await ask(http)).status_code == 200
    [message] = worker.messages
    assert message.prefill.HasField("dp_rank")
    assert (message.prefill.id, message.prefill.dp_rank) == ("p", chosen)


async def test_a_burst_is_spread_before_any_heartbeat_shows_it(start_worker):
    workers = [await start_worker(name) for name in "ab"]
    for worker in workers:
        worker.hang_after = 0
    async with gateway(*workers) as http, running(ask(http, prompt=["x"] * 8)):
        await eventually(lambda: sum(worker.running for worker in workers) == 8)
        assert [worker.running for worker in workers] == [4, 4]


async def test_siblings_follow_the_first_choice_once_it_has_its_prompt(start_worker):
    workers = [await start_worker(name) for name in "ab"]
    for worker in workers:
        worker.hang_after = 0
    async with gateway(*workers) as http:
        async with running(ask(http, n=4)):
            await eventually(lambda: any(worker.running for worker in workers))
            await http.get("/workers")
            assert sum(len(worker.requests) for worker in workers) == 1
        for worker in workers:
            worker.hang_after = None
            worker.requests.clear()
        await ask(http, n=4)
    assert sorted(len(worker.requests) for worker in workers) == [0, 4]


async def test_a_session_returns_to_its_worker_through_nats_and_redis(
    start_worker, nats_url, redis_server
):
    home = await start_worker("home")
    other = await start_worker("other")
    other.status.running = 1
    brokers = {"nats_url": nats_url, "redis_url": redis_server.url, "worker_addresses": None}
    async with (
        running(home.announce(nats_url)),
        running(other.announce(nats_url)),
    ):
        async with gateway(home, other, **brokers) as http:
            await ask(http, "s 1")
        home.status.running = 9
        async with gateway(home, other, **brokers) as http:
            await ask(http, "s 1")
            await ask(http, "s 2")
            assert (len(home.requests), len(other.requests)) == (2, 1)
            redis_server.stop()
            assert (await ask(http, "s 1")).status_code == 200


async def test_a_prompt_larger_than_a_nats_message_is_served(worker, nats_url):
    worker.status.context_length = 1 << 22
    prompt = [300] * 1_000_000
    async with running(worker.announce(nats_url)), gateway(worker, nats_url=nats_url) as http:
        assert (await ask(http, prompt=prompt)).status_code == 200
    assert worker.requests[0].prompt == prompt


async def test_an_unavailable_worker_costs_nothing_before_the_first_token(start_worker):
    broken = await start_worker("broken")
    spare = await start_worker("spare")
    broken.refusal = (grpc.StatusCode.UNAVAILABLE, "going")
    spare.status.running = 5
    async with gateway(broken, spare) as http:
        assert (await ask(http)).json()["choices"][0]["text"] == "Hi there."
        assert len(broken.requests) == 1
        spare.refusal = broken.refusal
        assert (await ask(http, stream=True)).status_code == 503


@pytest.mark.parametrize("stream", [False, True])
async def test_a_worker_that_dies_ends_its_requests_with_an_error(http, worker, stream):
    worker.hang_after = 2
    asking = asyncio.create_task(ask(http, stream=stream, n=2))
    await eventually(lambda: worker.running == 2)
    await worker.stop()
    response = await asking
    error = frames(response)[-1] if stream else response.json()
    assert response.status_code == (200 if stream else 503)
    assert error["error"]["type"] == "server_error"
    assert (await http.get("/health")).status_code == 503
    assert (await http.get("/workers")).json() == []


@pytest.mark.parametrize("path", ["/v1/chat/completions", "/v1/messages", "/v1/responses"])
@pytest.mark.parametrize(("stream", "hang_after"), [(False, 2), (True, 0), (True, 2)])
async def test_a_client_that_leaves_cancels_its_generation(http, worker, path, stream, hang_after):
    worker.hang_after = hang_after
    async with running(http.post(path, json={"messages": HELLO, "input": "a", "stream": stream})):
        await eventually(lambda: worker.running == 1)
    await eventually(lambda: worker.running == 0)


async def test_a_stop_string_cancels_the_generation(http, worker):
    worker.script = "ZZZZ"
    worker.hang_after = 2
    assert (await ask(http, stop="Z")).json()["choices"][0]["finish_reason"] == "stop"
    await eventually(lambda: worker.running == 0)


async def test_workers_gives_every_field_fresh_and_as_plain_json(http, worker):
    worker.status.kv_bytes_received = 2**40
    [listed] = (await http.get("/workers")).json()
    assert list(listed) == list(WorkerStatus.DESCRIPTOR.fields_by_name)
    assert (listed["kv_bytes_received"], listed["running"], listed["refused_peers"]) == (
        2**40,
        0,
        {},
    )
    assert (await http.get("/health")).status_code == 200


async def test_status_names_only_the_refused_peers_that_are_in_the_mesh(start_worker, worker):
    prefill = await start_worker("p", role="prefill")
    worker.status.refused_peers.update({"p": "no route to it", "departed": "it hung up"})
    async with gateway(worker, prefill) as http:
        ran = await asyncio.to_thread(baton, "status", "--url", http.base_url)
    assert "decode-0 takes no pages from p: no route to it" in ran.out
    assert "departed" not in ran.out


async def test_a_post_route_is_documented_and_refuses_other_methods(http):
    spec = (await http.get("/openapi.json")).json()
    posts = {path: item["post"] for path, item in spec["paths"].items() if list(item) == ["post"]}
    assert {"/v1/chat/completions", "/v1/messages", "/tokenize"} < posts.keys()
    for path, operation in posts.items():
        if path not in ("/reset_prefix_cache", "/hicache/storage-backend/clear"):  # with no body
            schema = operation["requestBody"]["content"]["application/json"]["schema"]
            named = spec["components"]["schemas"].get(schema.get("$ref", "").rpartition("/")[2])
            assert (named or schema)["properties"]
        refused = await http.put(path)
        assert (refused.status_code, refused.headers["allow"]) == (405, "POST")


async def test_a_prefill_worker_alone_is_not_healthy(start_worker):
    async with gateway(await start_worker("p", role="prefill")) as http:
        assert (await http.get("/health")).status_code == 503
        assert "No decode worker" in (await ask(http)).json()["error"]["message"]


async def test_health_waits_for_the_whole_mesh_only_at_start_up(start_worker):
    decode = await start_worker("d")
    prefill = await start_worker("p", role="prefill")
    async with gateway(decode, await_workers=2) as http:
        assert "1 of 2 workers" in (await http.get("/health")).json()["error"]["message"]
    async with gateway(decode, prefill, await_workers=2) as http:
        assert (await http.get("/health")).status_code == 200
        await prefill.stop()
        await http.get("/workers")
        assert (await http.get("/health")).status_code == 200


async def test_grpc_offers_the_same_generation(worker):
    port = free_port()
    worker.script = "Hmm.</think>Yes. No."
    chat = gateway_pb2.Chat(messages=HELLO, thinking=True)
    sampling = generation_pb2.Sampling(temperature=0, seed=3)
    request = gateway_pb2.GenerateRequest(chat=chat, sampling=sampling, stop=[" No"], logprobs=0)
    async with gateway(worker, grpc_port=port), open_channel(f"{LOOPBACK}:{port}") as channel:
        stub = gateway_pb2_grpc.GatewayStub(channel)
        replies = [reply async for reply in stub.Generate(request)]
        with pytest.raises(grpc.aio.AioRpcError, match="token id -1") as refused:
            await stub.Generate(gateway_pb2.GenerateRequest(tokens={"ids": [-1]})).read()
    assert refused.value.code() is grpc.StatusCode.INVALID_ARGUMENT
    assert "".join(reply.reasoning for reply in replies) == "Hmm."
    assert "".join(reply.text for reply in replies) == "Yes."
    assert replies[-1].finish_reason == generation_pb2.FINISH_REASON_STOP
    assert replies[-1].usage.reasoning_tokens == len(encode("Hmm.</think>"))
    assert sum(len(reply.logprobs) for reply in replies) == replies[-1].usage.output_tokens
    assert (worker.requests[0].sampling.temperature, worker.requests[0].sampling.seed) == (0, 3)


async def test_stopping_the_gateway_ends_its_streams_and_frees_its_port(worker):
    worker.hang_after = 1
    async with httpx.AsyncClient(trust_env=False) as outsider:
        async with gateway(worker) as http:
            url = http.base_url.join("/v1/completions")
            asking = asyncio.create_task(outsider.post(url, json={"prompt": "a", "stream": True}))
            await eventually(lambda: worker.running == 1)
        with pytest.raises(httpx.TransportError):
            await asking
    await eventually(lambda: worker.running == 0)
    listen(LOOPBACK, url.port).close()


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ({}, "--nats-url or --worker-addresses"),
        ({"worker_addresses": "nowhere"}, "expected HOST:PORT"),
        ({"worker_addresses": f"{LOOPBACK}:1", "redis_url": "ftp://x"}, "--redis-url"),
    ],
)
async def test_a_wrong_mesh_flag_ends_start_up(flags, cause):
    with pytest.raises(StartupError, match=cause):
        await service.serve(Settings.load(model_path=str(V32), port=0, **flags), Drain(0))


async def test_a_port_in_use_ends_start_up():
    with listen(LOOPBACK, 0) as taken, pytest.raises(StartupError, match="already in use"):
        settings = Settings.load(model_path=str(V32), port=taken.getsockname()[1])
        await service.serve(settings, Drain(0))
