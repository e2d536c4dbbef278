"""`baton bench --trace`."""

import asyncio
import json
import logging

import pytest

from baton_core.logs import _Json
from tests.gateway.harness import CONTEXT, HELLO, ScriptedWorker, encode, gateway
from tests.support.checkpoints import RECALL
from tests.support.served import baton, served
from tests.support.waiting import eventually


@pytest.fixture
def replay(tmp_path):
    def run(server, rows, *flags):
        path = tmp_path / "trace.jsonl"
        path.write_text("".join(json.dumps(row) + "\n" for row in rows))
        return baton("bench", "--url", server.url, "--trace", path, *flags)

    return run


def point(ran):
    [only] = ran.json["servers"][-1]["points"]
    return only


def blocks(length, *hash_ids, **fields):
    return {"input_length": length, "output_length": 2, "hash_ids": hash_ids, **fields}


def chat(text, **fields):
    return {"messages": [{"role": "user", "content": text}], **fields}


def common_length(one, other):
    return next(n for n, (a, b) in enumerate(zip(one, other, strict=False)) if a != b)


def test_prompts_share_what_their_hash_ids_share(scripted, replay):
    rows = [blocks(1100, 0, 1, 2), blocks(1030, 0, 1, 3), blocks(700, 0, 4), blocks(40, 5)]
    ran = replay(scripted, rows, "--json", "--seed", 1)
    first, *others = (request.prompt for request in scripted.requests[-4:])
    assert [len(prompt) for prompt in (first, *others)] == [1100, 1030, 700, 40]
    assert [common_length(first, prompt) for prompt in others] == [1024, 512, 0]
    assert all(r.max_tokens == 2 and not r.stop_tokens for r in scripted.requests[-4:])
    assert (point(ran)["prompt_tokens"], point(ran)["reusable_tokens"]) == (2870, 1536)

    for seed, is_same in ((1, True), (2, False)):
        replay(scripted, rows, "--requests", 1, "--seed", seed)
        assert (scripted.requests[-1].prompt == first) == is_same


def test_requests_start_at_their_scaled_times_without_waiting(foreign, replay, monkeypatch):
    waits = []
    sleep = asyncio.sleep

    def record(seconds):
        waits.append(round(seconds / 1000))
        return sleep(0)

    monkeypatch.setattr(asyncio, "sleep", record)
    foreign.gather = 3
    rows = [blocks(5, timestamp=ms) for ms in (1_000_000, 9_000_000, 5_000_000)]
    ran = replay(foreign, rows, "--time-scale", 0.5, "--json")
    assert [wait for wait in waits if wait] == [2, 4]
    assert foreign.most_open == 3 and point(ran)["level"]["time_scale"] == 0.5


def test_the_turns_of_a_session_wait_for_each_other(foreign, replay):
    foreign.gather = 2
    rows = [blocks(5 + n, timestamp=0, session_id="ab"[n // 3]) for n in range(6)]
    assert replay(foreign, rows).status == 0
    lengths = [len(body["prompt"]) for body in foreign.bodies[1:]]
    assert foreign.most_open == 2 and sorted(lengths[:2]) == [5, 8]
    assert [n for n in lengths if n < 8] == [5, 6, 7]


def test_what_exceeds_the_context_is_left_out_or_truncated_aloud(scripted, replay):
    rows = [blocks(10), blocks(CONTEXT - 1), chat("word " * CONTEXT)]
    ran = replay(scripted, rows)
    assert ran.status == 0 and "2 of 3 requests were left out, too long" in ran.out
    ran = replay(scripted, rows, "--too-long", "truncate", "--json")
    assert (point(ran)["truncated"], point(ran)["too_long"]) == (1, 1)
    assert len(scripted.requests[-1].prompt) == CONTEXT - 2 and "1 of 3 requests were tr" in ran.err
    assert replay(scripted, rows[1:]).status == 1


def test_chat_requests_are_sent_as_they_were_recorded(foreign, replay):
    rows = [
        chat("One", model="theirs", temperature=0.5, max_completion_tokens=3, session_id="a"),
        {"custom_id": "2", "method": "POST", "url": "/v1/chat/completions", "body": chat("Two")},
        chat("Three", max_tokens=500, output_length=4),
    ]
    ran = replay(foreign, rows, "--output-tokens", 9)
    ours = {"model": "foreign", "stream": True, "stream_options": {"include_usage": True}}
    ours["return_token_ids"] = True
    assert foreign.bodies[1:] == [
        chat("One", temperature=0.5, max_tokens=3, **ours),
        chat("Two", max_tokens=9, **ours),
        chat("Three", max_tokens=4, ignore_eos=True, **ours),
    ]
    assert "the reusable share is unknown" in ran.out


async def test_the_gateways_own_log_is_a_trace(tmp_path, caplog):
    caplog.set_level(logging.INFO, "baton_gateway")
    worker = await ScriptedWorker("decode-0").start()
    try:
        async with gateway(worker, log_requests=True) as http:
            await http.post("/v1/chat/completions", json={"messages": HELLO})
            await http.post("/v1/completions", json={"prompt": "Once", "max_tokens": 2})
            await http.post("/v1/completions", json={"prompt": ""})
            await http.post("/v1/messages", json={"messages": HELLO})
            await eventually(lambda: caplog.messages.count("request") == 4)
            log = tmp_path / "gateway.log"
            log.write_text("\n".join(map(_Json("gateway").format, caplog.records)))
            ran = await asyncio.to_thread(baton, "bench", "--url", http.base_url, "--trace", log)
    finally:
        await worker.stop()
    recorded = worker.requests[:2]
    replayed = sorted(worker.requests[-2:], key=lambda request: -request.max_tokens)
    assert [request.prompt for request in replayed] == [request.prompt for request in recorded]
    assert [request.max_tokens for request in replayed] == [len(encode(worker.script)) + 1, 2]
    assert "requests to /v1/messages (1)" in ran.err and "requests that had failed (1)" in ran.err


def test_runs_of_one_trace_stand_side_by_side(foreign, replay, tmp_path):
    rows = [blocks(600, 0, 1), blocks(600, 0, 2)]
    replay(foreign, rows, "--output", tmp_path / "before.json")
    ran = replay(foreign, rows, "--beside", tmp_path / "before.json", "--plot", tmp_path / "a.svg")
    assert ran.out.count("0%       43%") == 2 and "reported no cache hit" in ran.out
    assert "other work" in replay(foreign, rows[::-1], "--beside", tmp_path / "before.json").err
    assert "--time-scale needs timestamps" in replay(foreign, rows, "--time-scale", 2).err


def test_a_cache_that_holds_everything_gets_the_reusable_share(replay):
    table = "".join(f"CAT={number}\n" for number in range(40))
    with served(RECALL) as mesh:
        rows = [blocks(100, 0, 1, 2, 3), blocks(100, 0, 1, 4, 5), blocks(70, 0, 6, 7)]
        made_up = point(replay(mesh, rows, "--block-size", 32, "--json"))
        rows = [chat(f"{table}What is {key}?", output_length=2) for key in ("CAT", "DOG", "EEL")]
        recorded = point(replay(mesh, rows, "--json"))
        again = replay(mesh, rows)
    assert made_up["cached_tokens"] == 64 + 32
    assert made_up["reusable_tokens"] == 64 + 32
    page_size = 16
    assert 0 <= recorded["reusable_tokens"] - recorded["cached_tokens"] < 2 * page_size
    assert recorded["cached_tokens"] > recorded["prompt_tokens"] / 2
    assert "the cache was already warm" in again.out
