"""Sessions in Redis, and what happens to requests while Redis is not there."""

import json
import signal
from urllib.parse import quote

import pytest
import redis

from tests.gateway.harness import HELLO, gateway
from tests.support.waiting import eventually

ALICE = {"authorization": "Bearer alice"}
BOB = {"authorization": "Bearer bob"}


def chat(http, headers=None, **fields):
    return http.post("/v1/chat/completions", json={"messages": HELLO, **fields}, headers=headers)


@pytest.mark.parametrize(("name", "path"), [("s", "s"), ("é/ü:* ?", "%C3%A9%2F%C3%BC:*%20%3F")])
async def test_turns_add_up_across_gateways_under_either_name(worker, redis_url, name, path):
    async with gateway(worker, redis_url=redis_url) as http:
        usage = (await chat(http, {"x-session-id": name.encode()})).json()["usage"]
    async with gateway(worker, redis_url=redis_url) as http:
        await chat(http, prompt_cache_key=name, stream=True)
        await chat(http, prompt_cache_key=name, temperature=-1)
        session = (await http.get(f"/v1/sessions/{path}")).json()
        with redis.Redis.from_url(redis_url) as client:
            (key,) = client.keys()
            assert 0 < client.ttl(key) <= 24 * 3600 and json.loads(client[key])["version"] == 1
        assert (await http.delete(f"/v1/sessions/{path}")).json()["deleted"]
        for method in ("GET", "DELETE"):
            assert (await http.request(method, f"/v1/sessions/{path}")).status_code == 404
    assert (session["id"], session["turns"]) == (name, 2)
    assert session["placement"] == {"decode": "decode-0", "dp_rank": 0, "prefill": None}
    assert session["usage"]["prompt_tokens"] == 2 * usage["prompt_tokens"]
    assert session["usage"]["output_tokens"] == 2 * usage["completion_tokens"]


async def test_records_belong_to_one_key_in_one_mesh(worker, redis_url):
    flags = {"redis_url": redis_url, "api_key": "alice bob"}
    async with gateway(worker, **flags) as http, gateway(worker, mesh_name="b", **flags) as other:
        first = {"input": "Hi", "prompt_cache_key": "s"}
        stored = (await http.post("/v1/responses", json=first, headers=ALICE)).json()
        second = {"input": "More", "previous_response_id": stored["id"]}
        for client, headers, status in [(http, BOB, 404), (other, ALICE, 404), (http, ALICE, 200)]:
            replies = [
                await client.post("/v1/responses", json=second, headers=headers),
                await client.get("/v1/sessions/s", headers=headers),
                await client.delete("/v1/sessions/s", headers=headers),
            ]
            assert [reply.status_code for reply in replies] == [status] * 3
    with redis.Redis.from_url(redis_url) as client:
        assert not any(b"alice" in key + client[key] for key in client.scan_iter())


async def test_records_without_the_later_fields_open_whole(start_worker, redis_url):
    """Version 1 began with these fields alone."""
    said = {
        "role": "assistant",
        "content": "OWL=41",
        "reasoning": "",
        "calls": [],
        "call_id": "",
        "name": "",
    }
    records = {
        "session:s": {"decode": "home", "prefill": None},
        "response:resp_1": {"messages": [said | {"role": "user", "content": "FOX?"}, said]},
    }
    with redis.Redis.from_url(redis_url) as client:
        for key, record in records.items():
            client[f"baton:default:{key}"] = json.dumps({"version": 1, **record})
    home = await start_worker("home")
    idle = await start_worker("idle")
    home.status.running = 5
    async with gateway(home, idle, redis_url=redis_url) as http:
        assert (await http.get("/v1/sessions/s")).json()["placement"]["decode"] == "home"
        body = {"input": "More", "previous_response_id": "resp_1", "prompt_cache_key": "s"}
        assert (await http.post("/v1/responses", json=body)).status_code == 200
        assert (await http.get("/v1/sessions/s")).json()["turns"] == 1
    assert "FOX?" in home.prompt and "OWL=41" in home.prompt


FOREIGN_RECORDS = {
    "a later version": '{"version": 2, "turns": [{"at": 1}]}',
    "no version": '{"turns": 3}',
    "a count that is text": '{"version": 1, "turns": "many"}',
    "a count that is nested": '{"version": 1, "prompt_tokens": {"text": 1}}',
    "a count that is no number": '{"version": 1, "turns": NaN}',
    "another placement": '{"version": 1, "decode": ["a", "b"], "dp_rank": {}}',
    "a rank that is text": '{"version": 1, "dp_rank": "first"}',
    "half a character": '{"version": 1, "decode": "\\ud800"}',
    "an array": "[1]",
    "deep arrays": "[" * 100_000,
    "no JSON": b"\x82\xa7version\x01",
    "a hash": {"version": 1},
}


async def test_a_record_of_another_shape_is_no_session_and_is_left_alone(worker, redis_url):
    with redis.Redis.from_url(redis_url) as client:
        async with gateway(worker, redis_url=redis_url) as http:
            for name, record in FOREIGN_RECORDS.items():
                key = f"baton:default:session:{quote(name)}"
                if isinstance(record, dict):
                    client.hset(key, mapping=record)
                else:
                    client.set(key, record)
                before = client.dump(key)
                assert (await chat(http, prompt_cache_key=name)).status_code == 200, name
                assert (await http.get(f"/v1/sessions/{name}")).status_code == 404, name
                assert (client.dump(key), client.ttl(key)) == (before, -1), name
                assert (await http.delete(f"/v1/sessions/{name}")).json()["deleted"], name


@pytest.mark.parametrize(
    ("added", "turns"),
    [({"tier": "gold", "n": 7}, 2), ({"tags": []}, 1), ({"at": 1798224000.123456}, 1)],
)
async def test_the_fields_that_a_later_release_adds_are_kept(worker, redis_url, added, turns):
    with redis.Redis.from_url(redis_url) as client:
        client[key := "baton:default:session:s"] = json.dumps({"version": 1, "turns": 1, **added})
        async with gateway(worker, redis_url=redis_url) as http:
            await chat(http, prompt_cache_key="s")
            assert (await http.get("/v1/sessions/s")).json()["turns"] == turns
        assert added.items() <= json.loads(client[key]).items()


@pytest.mark.parametrize("outage", ["dead", "frozen"])
async def test_without_redis_only_what_needs_it_fails(worker, redis_server, outage, monkeypatch):
    monkeypatch.undo()  # the gateway's own patience
    async with gateway(worker, redis_url=redis_server.url) as http:
        redis_server.stop() if outage == "dead" else redis_server.process.send_signal(
            signal.SIGSTOP
        )
        assert (await chat(http, prompt_cache_key="s")).status_code == 200
        assert (await http.get("/health")).status_code == 200
        assert (await http.post("/v1/responses", json={"input": "Hi"})).json()["store"] is False
        reply = await http.get("/v1/sessions/s")
        assert reply.status_code == 503 and "cannot use Redis" in reply.text
        redis_server.stop()
        redis_server.start()
        await chat(http, prompt_cache_key="t")

        async def is_recorded():
            return (await http.get("/v1/sessions/t")).status_code == 200

        await eventually(is_recorded)
