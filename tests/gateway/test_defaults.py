"""Served names and their defaults, limits on length and time, request ids, and CORS."""

import json

import pytest

from baton_core.errors import StartupError
from baton_core.settings import Settings
from tests.gateway.harness import CONTEXT, HELLO, MODEL, frames, gateway
from tests.gateway.test_tenants import BODIES
from tests.support.waiting import eventually

CHATS = ["/v1/chat/completions", "/v1/responses", "/v1/messages"]
ALIASES = {
    "deepseek-chat": {"thinking": False},
    "deepseek-reasoner": {"thinking": True, "temperature": 0.25, "max_tokens": 77},
}


def ask(http, path="/v1/chat/completions", **body):
    return http.post(path, json=BODIES[path] | body)


@pytest.mark.parametrize("path", CHATS)
async def test_each_served_name_has_its_own_defaults(worker, path):
    flags = {"model_aliases": json.dumps(ALIASES), "request_defaults": '{"top_k": 7}'}
    async with gateway(worker, **flags) as http:
        for name, thinks in ("deepseek-chat", False), ("deepseek-reasoner", True):
            assert (await ask(http, path, model=name)).json()["model"] == name
            assert worker.prompt.endswith("<think>") == thinks
        sampling = worker.requests[-1].sampling
        assert (sampling.temperature, sampling.top_k) == (0.25, 7)
        assert worker.requests[-1].max_tokens == BODIES[path].get("max_tokens", 77)

        off = {"thinking": {"type": "disabled"}, "reasoning": {"effort": "none"}}
        await ask(http, path, model="deepseek-reasoner", temperature=1, **off)
        assert worker.prompt.endswith("</think>") and worker.requests[-1].sampling.temperature == 1
        assert (await ask(http, path, model="another")).json()["model"] == MODEL
        listed = [each["id"] for each in (await http.get("/v1/models")).json()["data"]]
        assert listed == [MODEL, *ALIASES]


@pytest.mark.parametrize(
    "flags",
    [
        {"default_thinking": True},
        {"default_chat_template_kwargs": '{"enable_thinking": true}'},
        {"request_defaults": '{"reasoning_effort": "high"}'},
    ],
)
async def test_the_servers_default_for_thinking_also_decides_a_count(worker, flags):
    async with gateway(worker, **flags) as http:
        await ask(http)
        assert worker.prompt.endswith("<think>")
        counted = (await http.post("/tokenize", json={"messages": HELLO})).json()["tokens"]
        assert counted == worker.requests[-1].prompt
        await ask(http, chat_template_kwargs={"thinking": False})
        assert worker.prompt.endswith("</think>")


@pytest.mark.parametrize("path", BODIES)
async def test_a_strict_server_refuses_another_name(worker, path):
    async with gateway(worker, strict_model_name=True, model_aliases='{"second": {}}') as http:
        refused = await ask(http, path, model="gpt-4")
        assert refused.status_code == 404 and f"'{MODEL}', 'second'" in refused.text
        for named in {"model": "second"}, {}:
            assert (await ask(http, path, **named)).status_code == 200


async def test_a_default_and_a_cap_bound_the_output(worker):
    async def limit(path, **body):
        assert (await ask(http, path, **body)).status_code == 200
        return worker.requests[-1].max_tokens

    async with gateway(worker, default_max_tokens=40, max_output_tokens=100) as http:
        for path in BODIES.keys() - {"/v1/messages"}:
            assert await limit(path) == 40
        assert await limit("/v1/completions", max_tokens=10**6) == 100
        assert await limit("/v1/completions", max_tokens=7) == 7
        assert await limit("/v1/completions", prompt=[5] * (CONTEXT - 3)) == 3
    async with gateway(worker, max_output_tokens=2) as http:
        assert (await ask(http)).json()["choices"][0]["finish_reason"] == "length"


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ({"model_aliases": '{"a": {"thinking": "maybe"}}'}, "--model-aliases .*a: thinking"),
        ({"request_defaults": '{"temprature": 1}'}, "temprature"),
        ({"default_chat_template_kwargs": "[]"}, "should be an object"),
    ],
)
def test_faulty_defaults_are_refused_at_start_up(flags, cause):
    with pytest.raises(StartupError, match=cause):
        Settings.load(**flags)


async def test_a_request_fails_at_its_deadline_and_its_worker_stops(worker):
    worker.hang_after = 1
    async with gateway(worker, request_timeout=0.5) as http:
        late = await ask(http)
        assert (late.status_code, late.json()["error"]["code"]) == (504, "timeout")
        assert frames(await ask(http, stream=True))[-1]["error"]["code"] == "timeout"
        await eventually(lambda: not worker.running)


async def test_prompts_sample_apart_and_a_servers_seed_repeats_the_series(worker):
    series = []
    for _ in range(2):
        worker.requests.clear()
        async with gateway(worker, random_seed=42) as http:
            await ask(http, "/v1/completions", prompt=["Say", "Say"])
            await ask(http)
        series.append({request.sampling.seed for request in worker.requests})
    assert series[0] == series[1] and len(series[0]) == 3


async def test_every_reply_has_an_id_which_the_caller_may_supply(worker):
    async with gateway(worker, api_key="key") as http:
        wrong_key = {"authorization": "Bearer wrong"}
        replies = [await ask(http), await ask(http, stream=True), await ask(http, n=0)]
        replies += [await http.get(path) for path in ("/health", "/missing", "/v1/responses/x")]
        replies.append(await http.get("/workers", headers=wrong_key))
        ids = [reply.headers["x-request-id"] for reply in replies]
        assert len(set(ids)) == len(ids) and replies[0].json()["id"] == f"chatcmpl-{ids[0]}"

        http.headers["x-request-id"] = "mine"
        for reply in await ask(http), await http.get("/health"):
            assert reply.headers["x-request-id"] == "mine"
        assert (await ask(http, "/generate")).json()["meta_info"]["id"] == "mine"
        odd = await ask(http, request_id="é\r\nset-cookie: x")
        assert odd.headers["x-request-id"] == "%C3%A9%0D%0Aset-cookie:%20x"


async def test_cors_is_off_unless_origins_are_given(worker):
    async def allowed(http, origin):
        asking = {"origin": origin, "access-control-request-method": "POST"}
        asking["access-control-request-headers"] = "authorization"
        preflight = await http.options("/v1/completions", headers=asking | {"authorization": ""})
        reply = await http.post("/v1/completions", json={"prompt": "a"}, headers={"origin": origin})
        return {each.headers.get("access-control-allow-origin") for each in (preflight, reply)}

    async with gateway(worker, api_key="key") as http:
        assert await allowed(http, "https://a.example") == {None}
    async with gateway(worker, api_key="key", allowed_origins="https://a.example/") as http:
        assert await allowed(http, "https://a.example") == {"https://a.example"}
        assert await allowed(http, "https://b.example") == {None}
