"""Keys, their limits, and what a worker is told of the caller."""

import asyncio
import logging
from contextlib import AsyncExitStack, asynccontextmanager

import grpc
import openai
import pytest

from baton_core.errors import StartupError
from baton_core.network import LOOPBACK, free_port
from baton_core.rpc import open_channel
from baton_core.settings import Settings
from baton_gateway.errors import OverloadedError
from baton_gateway.store.records import RedisStore
from baton_gateway.tenant import Tenant
from baton_gateway.tenants.keys import Keys
from baton_gateway.tenants.meters import Change, LocalMeter, RedisMeter
from baton_gateway.uploads import Uploads
from baton_proto.v1 import gateway_pb2, gateway_pb2_grpc
from tests.gateway.harness import HELLO, gateway, running
from tests.support.waiting import eventually

KEYS = """
keys:
  - {name: search, key: sk-search, weight: 3, max_priority: 5}
  - {name: narrow, key: sk-narrow, max_concurrent_requests: 2}
  - {name: frugal, key: sk-frugal, tokens_per_minute: 60}
"""
BODIES = {
    "/v1/chat/completions": {"messages": HELLO},
    "/v1/completions": {"prompt": "Say"},
    "/v1/responses": {"input": "Hello"},
    "/v1/messages": {"messages": HELLO, "max_tokens": 50},
    "/generate": {"text": "Say"},
}


@pytest.fixture
def keys_file(tmp_path, monkeypatch):
    monkeypatch.setattr("baton_gateway.tenants.keys.RELOAD_SECONDS", 0.01)
    monkeypatch.setattr("baton_gateway.tenants.limiter._TIMEOUT_SECONDS", 30)
    (tmp_path / "keys.yaml").write_text(KEYS)
    return tmp_path / "keys.yaml"


def ask(http, key, path="/v1/completions", headers=None, **body):
    headers = {"authorization": f"Bearer {key}"} | (headers or {})
    return http.post(path, json=BODIES[path] | body, headers=headers)


async def caller_of(worker, reply):
    assert (await reply).status_code == 200
    return worker.requests[-1].caller


@pytest.mark.parametrize("path", BODIES)
async def test_every_api_tells_the_worker_whose_request_it_is(worker, keys_file, path):
    async with gateway(worker, api_keys_file=keys_file, api_key="plain") as http:
        reply = await ask(http, "sk-search", path, priority=9, rid="mine", prompt_cache_key="s")
        caller = worker.requests[-1].caller
        assert (caller.tenant, caller.weight, caller.priority, caller.level) == ("search", 3, 9, 5)
        assert caller.in_session and caller.request_id == reply.headers["x-request-id"] == "mine"
        variants = [("sk-search", {}), ("sk-narrow", {}), ("plain", {})]
        variants += [("plain", {name: "x"}) for name in ("cache_salt", "extra_key")]
        callers = [await caller_of(worker, ask(http, key, path, **body)) for key, body in variants]
    assert len({each.cache_salt for each in callers}) == 5
    assert callers[0].cache_salt == caller.cache_salt and not callers[0].in_session
    assert all(b"sk-" not in message.SerializeToString() for message in worker.messages)


async def test_trusted_keys_share_a_cache_but_not_across_salts(worker):
    async with gateway(worker, api_key="a b", share_prefix_cache=True) as http:
        calls = ask(http, "a"), ask(http, "b"), ask(http, "b", cache_salt="x")
        salts = [(await caller_of(worker, call)).cache_salt for call in calls]
    assert salts[0] == salts[1] == b"" != salts[2]


async def test_an_older_worker_gets_no_prefix_cache_for_a_salted_request(worker):
    worker.status.supports_caller = False
    async with gateway(worker) as http:
        await ask(http, "none")
        await ask(http, "none", cache_salt="x")
    assert [request.switches.prefix_cache for request in worker.requests] == [True, False]


async def test_vllms_sign_makes_a_lower_priority_go_first(worker, keys_file):
    keys_file.write_text("[{name: a, key: a, max_priority: -2}]")
    flags = {"api_keys_file": keys_file, "schedule_low_priority_values_first": True}
    async with gateway(worker, api_key="plain", **flags) as http:
        caller = await caller_of(worker, ask(http, "a", priority=-7))
    assert (caller.priority, caller.level) == (7, 2)


async def test_the_file_is_reloaded_and_a_faulty_one_changes_nothing(worker, keys_file, caplog):
    async def status_is(key, status):
        return (await ask(http, key)).status_code == status

    async with gateway(worker, api_keys_file=keys_file, api_key="plain") as http:
        assert await status_is("sk-new", 401)
        keys_file.write_text("keys: [{name: new, key: sk-new}]")
        await eventually(lambda: status_is("sk-new", 200))
        assert await status_is("sk-search", 401)
        keys_file.write_text("keys: [{name: new, key: sk-secret")
        await eventually(lambda: "the keys stay as they were" in caplog.text)
        assert await status_is("sk-new", 200) and "sk-secret" not in caplog.text
        keys_file.write_text("keys:")
        await eventually(lambda: status_is("sk-new", 401))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_a_file_opens_as_people_save_it(keys_file, encoding):
    text = "# ours\r\nkeys:\r\n- name: équipe\r\n  key: 0123\r\n  tokens_per_minute:\r\n"
    keys_file.write_bytes(text.encode(encoding))
    tenant = Keys(Settings.load(api_keys_file=keys_file)).identify(["Bearer 0123"])
    assert (tenant.name, tenant.tokens_per_minute) == ("équipe", None)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "must hold `keys:`"),
        ("sk-secret", "must hold `keys:`"),
        ("- sk-secret", "entry 1 may have only these fields"),
        ("- {name: a, key: b, sk-secret: 1}", "entry 1 may have only these fields"),
        ("- {name: a}", "entry 1, key: Field required"),
        ("- {name: a, key: sk-secret, weight: 0}", "entry 1, weight"),
        ("- {name: a, key: sk-secret x}", "entry 1, key"),
        ("[{name: a, key: sk-secret}, {name: b, key: sk-secret}]", "entries 1, 2 repeat a key"),
        ("- {name: a, key: root}", "has the admin key"),
        ("a:\n\tsk-secret", "not valid YAML near line 2"),
    ],
)
def test_a_faulty_file_is_refused_without_quoting_it(keys_file, text, cause):
    keys_file.write_text(text)
    with pytest.raises(StartupError, match=cause) as refusal:
        Keys(Settings.load(api_keys_file=keys_file, admin_api_key="root"))
    assert "sk-secret" not in str(refusal.value)


@asynccontextmanager
async def two_gateways(worker, **flags):
    async with AsyncExitStack() as stack:
        yield [
            await stack.enter_async_context(gateway(worker, api_key="plain", **flags))
            for _ in range(2)
        ]


async def test_concurrent_requests_are_limited_across_gateways_and_without_redis(
    worker, keys_file, redis_server
):
    worker.hang_after = 1
    async with two_gateways(worker, api_keys_file=keys_file, redis_url=redis_server.url) as both:
        one, other = both
        async with running(ask(one, "sk-narrow")), running(ask(other, "sk-narrow")):
            await eventually(lambda: worker.running == 2)
            worker.hang_after = None
            for http in both:
                refused = await ask(http, "sk-narrow")
                assert refused.status_code == 429 and "2 requests at once" in refused.text
                assert refused.headers["retry-after"] == "1"
                assert refused.headers["x-ratelimit-remaining-requests"] == "0"
            assert (await ask(one, "sk-search")).status_code == 200

            redis_server.stop()
            served = await ask(one, "sk-narrow")  # this gateway knows only of its own
            assert served.status_code == 200
            assert served.headers["x-ratelimit-remaining-requests"] == "0"


async def test_a_caller_at_its_limit_can_always_send_its_next_request(worker, keys_file, redis_url):
    keys_file.write_text("[{name: one, key: one, max_concurrent_requests: 1}]")
    async with two_gateways(worker, api_keys_file=keys_file, redis_url=redis_url) as both:
        for number in range(12):
            assert (await ask(both[number % 2], "one", stream=number % 3 == 0)).status_code == 200
        assert (await ask(both[0], "one", max_tokens=10**6)).status_code == 400
        await eventually(lambda: ask_is_served(both[1]))


async def ask_is_served(http):
    return (await ask(http, "one")).status_code == 200


async def test_tokens_are_limited_across_gateways_by_what_was_used(worker, keys_file, redis_url):
    async with two_gateways(worker, api_keys_file=keys_file, redis_url=redis_url) as (one, other):
        used = (await ask(one, "sk-frugal", prompt=[5] * 30)).json()["usage"]["total_tokens"]
        client = openai.AsyncOpenAI(
            base_url=str(other.base_url.join("/v1")), api_key="sk-frugal", max_retries=0
        )
        async with client:
            with pytest.raises(openai.RateLimitError, match="60 tokens per minute") as refusal:
                await client.completions.create(model="", prompt=[5] * 40)
        headers = refusal.value.response.headers
        remaining = int(headers["x-ratelimit-remaining-tokens"])
        assert 60 - used <= remaining < 50 and headers["x-ratelimit-limit-tokens"] == "60"
        assert int(headers["retry-after"]) == 40 + 16 - remaining  # a token comes each second
        assert (await ask(other, "sk-frugal", max_tokens=2)).status_code == 200


async def test_redis_and_a_lone_gateway_count_alike(redis_url):
    store = RedisStore(Settings.load(redis_url=redis_url))
    shared, local = RedisMeter(store), LocalMeter()
    tenant = Tenant("t", "t", max_concurrent_requests=2, tokens_per_minute=6)
    steps = [
        (Change(("a",), tokens=9, may_refuse=True), (False, 1, -3)),  # more than it holds
        (Change(("b",), may_refuse=True), (True, 1, -3)),
        (Change(("a",), tokens=-8), (False, 1, 5)),
        (Change(("b",), tokens=2, may_refuse=True), (False, 2, 3)),
        (Change(("c",), may_refuse=True), (True, 2, 3)),
        (Change(("b",), tokens=1, may_refuse=True), (False, 2, 2)),
        (Change(released=("a", "b"), tokens=-99), (False, 0, 6)),
    ]
    for change, expected in steps:
        for reading in await shared.apply(tenant, change), local.apply(tenant, change):
            assert (reading.is_refused, reading.running, reading.tokens) == expected
    await store.close()


async def test_a_dead_gateways_requests_stop_counting_and_a_live_ones_do_not(
    worker, keys_file, redis_url, monkeypatch
):
    monkeypatch.setattr("baton_gateway.tenants.meters.LEASE_SECONDS", 1)
    monkeypatch.setattr("baton_gateway.tenants.limiter.RENEW_SECONDS", 0.1)
    store = RedisStore(Settings.load(redis_url=redis_url))
    meter = RedisMeter(store)
    tenant = Keys(Settings.load(api_keys_file=keys_file)).identify(["sk-narrow"])
    worker.hang_after = 1
    async with (
        gateway(worker, api_key="plain", api_keys_file=keys_file, redis_url=redis_url) as http,
        running(ask(http, "sk-narrow")),
    ):
        await eventually(lambda: worker.running)
        assert (await meter.apply(tenant, Change(("of a dead gateway",)))).running == 2
        await asyncio.sleep(1.2)
        assert (await meter.apply(tenant, Change())).running == 1
    await store.close()


async def test_a_key_that_fills_the_queue_shuts_no_other_out(worker):
    worker.status.max_running = 4
    worker.hang_after = 1
    async with gateway(worker, api_key="heavy light") as http, AsyncExitStack() as stack:
        for _ in range(4):
            await stack.enter_async_context(running(ask(http, "heavy")))
        await eventually(lambda: worker.running == 4)
        worker.hang_after = None
        assert (await ask(http, "heavy")).status_code == 429
        assert (await ask(http, "light")).status_code == 200


async def test_one_keys_uploads_cost_another_no_refusal(monkeypatch):
    monkeypatch.setattr("baton_gateway.limits.UPLOAD_BYTES", 8 << 20)
    uploads = Uploads()
    with uploads.open("heavy") as first, uploads.open("light") as light:
        uploads.count_whole(7 << 20, first)
        uploads.count_whole(2 << 20, light)
        with uploads.open("heavy") as second, pytest.raises(OverloadedError):
            uploads.count_whole(2 << 20, second)


async def test_logs_and_metrics_name_the_tenant_and_never_its_key(worker, keys_file, caplog):
    caplog.set_level(logging.INFO, "baton_gateway")
    async with gateway(worker, api_keys_file=keys_file, api_key="plain", log_requests=True) as http:
        reply = await ask(http, "sk-search", headers={"x-request-id": "from a proxy"})
        metrics = (await http.get("/metrics")).text
    usage = reply.json()["usage"]
    [line] = [record.fields for record in caplog.records if record.message == "request"]
    assert (line["tenant"], line["request_id"]) == ("search", "from a proxy")
    assert line["output_tokens"] == usage["completion_tokens"]
    assert 'baton_tenant_requests_total{status="200",tenant="search"} 1.0' in metrics
    for kind, name in ("prompt", "prompt_tokens"), ("output", "completion_tokens"):
        assert f'tenant_tokens_total{{kind="{kind}",tenant="search"}} {usage[name]}.0' in metrics
    assert "sk-search" not in f"{metrics} {line} {caplog.text}"


async def test_grpc_takes_the_files_keys_and_their_limits(worker, keys_file):
    port = free_port()
    request = gateway_pb2.GenerateRequest(text="Say", priority=9, cache_salt="x", max_tokens=99)
    async with (
        gateway(worker, api_keys_file=keys_file, api_key="plain", grpc_port=port),
        open_channel(f"{LOOPBACK}:{port}") as channel,
    ):

        async def call(key):
            metadata = ("authorization", f"Bearer {key}"), ("x-request-id", "mine")
            metadata += (("authorization", "a second value must not make it anonymous"),)
            stream = gateway_pb2_grpc.GatewayStub(channel).Generate(request, metadata=metadata)
            assert [response async for response in stream]
            return await stream.trailing_metadata()

        assert (await call("sk-search"))["x-request-id"] == "mine"
        caller = worker.requests[-1].caller
        assert (caller.tenant, caller.level, caller.request_id) == ("search", 5, "mine")
        await call("sk-frugal")
        refusals = {"sk-frugal": "RESOURCE_EXHAUSTED", "wrong": "UNAUTHENTICATED"}
        for key, code in refusals.items():
            with pytest.raises(grpc.aio.AioRpcError, match=code):
                await call(key)
