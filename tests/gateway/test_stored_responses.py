"""Stored responses, in a real Redis."""

import asyncio
import base64
import json
import random
import string
import zlib
from pathlib import Path

import pytest
import redis
from openai import NotFoundError

from baton_gateway import limits
from baton_gateway.dialects.responses import reader, store
from tests.gateway.harness import HELLO, READ_FILE, dsml, gateway, running
from tests.support.waiting import eventually

PATH = "/v1/responses"
ALICE = {"authorization": "Bearer alice"}
BOB = {"authorization": "Bearer bob"}
THINKING = {
    "tools": [{"type": "function", **READ_FILE["function"]}],
    "reasoning": {"effort": "high"},
}
# What release 0.1.0 left in Redis for two turns, with its replies and the prompts that it made.
RELEASED = json.loads((Path(__file__).parent / "data" / "responses-version-1.json").read_text())


@pytest.fixture
async def http(worker, redis_url):
    async with gateway(worker, redis_url=redis_url) as client:
        yield client


@pytest.fixture
def db(redis_url):
    with redis.Redis.from_url(redis_url) as client:
        yield client


@pytest.fixture
def record_per_turn(monkeypatch):
    monkeypatch.setattr(store, "_RECORD_BYTES", 1)


@pytest.fixture(params=["shared records", "record per turn"])
def any_layout(request):
    if request.param == "record per turn":
        request.getfixturevalue("record_per_turn")


async def create(http, given, after=None, headers=None, **options):
    body = {"input": given, "previous_response_id": after and after["id"], **options}
    reply = await http.post(PATH, json=body, headers=headers)
    assert reply.status_code == 200, reply.text
    return reply.json()


async def chain(http, *texts):
    responses = [None]
    for text in texts:
        responses.append(await create(http, text, responses[-1]))
    return responses[1:]


def user(text):
    return {"role": "user", "content": text}


def references(response):
    return [{"type": "item_reference", "id": item["id"]} for item in response["output"]]


def said(worker):
    return [turn.partition("<")[0] for turn in worker.prompt.split("<｜User｜>")[1:]]


def stored_text(db):
    records = [json.loads(db[key]) for key in db.keys("baton:default:response:*")]
    return b"".join(zlib.decompress(base64.b64decode(each["turns"])) for each in records).decode()


async def test_a_response_comes_back_as_it_was_given(http, worker):
    worker.script = f"Look.</think>Reading.{dsml('größe.py')}"
    first = await create(http, "One", instructions="Once.", metadata={"a": "b"}, **THINKING)
    second = await create(http, "Two", first, temperature=0.5, max_output_tokens=3)
    for response in (first, second):
        assert (await http.get(f"{PATH}/{response['id']}")).json() == response


async def test_the_sdk_reads_pages_through_and_deletes(openai):
    first = await openai.responses.create(model="m", input=[user(f"{i}") for i in range(24)])
    twins = [user("24") | {"id": "twin"}, user("25") | {"id": "twin"}]
    second = await openai.responses.create(model="m", input=twins, previous_response_id=first.id)
    assert (await openai.responses.retrieve(second.id)).output_text == "Hi there."
    texts = [*map(str, range(24)), "Hi there.", "24", "25"]
    listing = openai.responses.input_items.list
    items = [item async for item in listing(second.id, order="asc", limit=4)]
    assert [item.content[0].text for item in items] == texts
    assert (items[24].id, items[25].id) == (first.output[0].id, "twin")
    page = await listing(second.id)
    assert (page.data, page.has_more) == (items[::-1][:20], True)
    await openai.responses.delete(second.id)
    for call in (openai.responses.retrieve, openai.responses.delete, listing):
        with pytest.raises(NotFoundError, match="was not stored"):
            await call(second.id)


async def test_a_bad_query_is_named(http):
    path = f"{PATH}/{(await create(http, 'a'))['id']}"
    for query in ("limit=0", "limit=101", "limit=x", "order=up", "after=nothing"):
        reply = await http.get(f"{path}/input_items?{query}")
        assert (reply.status_code, reply.json()["error"]["param"]) == (400, query.split("=")[0])
    assert (await http.get(f"{path}?stream=true")).json()["error"]["param"] == "stream"


async def test_a_reference_gives_the_prompt_of_the_item_written_out(http, worker):
    worker.script = f"Look.</think>Reading.{dsml('a')}"
    first = await create(http, "Hello", **THINKING)
    call_id = first["output"][-1]["call_id"]
    result = {"type": "function_call_output", "call_id": call_id, "output": "Done"}
    await create(http, [*HELLO, *first["output"], result], **THINKING)
    expected = worker.prompt
    [asked] = (await http.get(f"{PATH}/{first['id']}/input_items")).json()["data"]
    await create(http, [{"id": asked["id"]}, *references(first), result], **THINKING)
    assert worker.prompt == expected
    for unknown in ("msg_1", first["output"][0]["id"] + "0"):
        reply = await http.post(PATH, json={"input": [{"type": "item_reference", "id": unknown}]})
        assert reply.status_code == 404 and unknown in reply.text


async def test_items_of_an_interrupted_stream_can_be_referred_to(http, worker):
    worker.script = "Z" * 50
    worker.hang_after = 5
    async with http.stream("POST", PATH, json={"input": "a", "stream": True}) as reply:
        async for line in reply.aiter_lines():
            if line.startswith('data: {"type":"response.output_item.added"'):
                break
    worker.hang_after = None
    body = {"input": [user("a"), {"id": json.loads(line[6:])["item"]["id"]}, user("b")]}

    async def is_found():
        return (await http.post(PATH, json=body)).is_success

    await eventually(is_found)
    assert "</think>Z" in worker.prompt


async def test_everything_is_scoped_to_the_key(worker, redis_url):
    async with gateway(worker, redis_url=redis_url, api_key="alice bob") as http:
        first = await create(http, "Hello", headers=ALICE)
        path = f"{PATH}/{first['id']}"
        for headers, status in [(BOB, 404), (ALICE, 200)]:
            replies = [
                await http.get(path, headers=headers),
                await http.get(f"{path}/input_items", headers=headers),
                await http.post(PATH, json={"input": references(first)}, headers=headers),
                await http.delete(path, headers=headers),
            ]
            assert [reply.status_code for reply in replies] == [status] * 4


async def test_a_key_may_continue_an_open_response_and_keeps_its_own_turn(http, worker, redis_url):
    first = await create(http, "Open")
    async with gateway(worker, redis_url=redis_url, api_key="alice") as guarded:
        second = await create(guarded, "Closed", first)
        assert said(worker) == ["Open", "Closed"]
    assert (await http.get(f"{PATH}/{second['id']}")).status_code == 404


async def test_the_same_opening_does_not_reveal_anothers_response(http):
    first = await create(http, "Hello", instructions="SECRET")
    second = await create(http, [*HELLO, user("More")])
    path = f"{PATH}/{second['id']}"
    seen = (await http.get(path)).text + (await http.get(f"{path}/input_items")).text
    assert first["id"][-24:] not in seen and "SECRET" not in seen


@pytest.mark.parametrize(
    ("client", "turns", "letters"),
    [("chains", 100, 250), ("resends", 12, 1000), ("resends text", 12, 1000), ("refers", 12, 1000)],
)
async def test_turns_take_at_most_half_as_much_again_as_their_text(
    start_worker, redis_url, db, client, turns, letters
):
    """Short turns of random letters: the overhead counts most, and compression helps least."""
    draw = random.Random(0)
    worker = await start_worker("long")
    worker.status.context_length = 100_000
    worker.tokens_per_delta = 1000
    response = None
    history = []
    rules = "Be brief. " * 20
    async with gateway(worker, redis_url=redis_url) as http:
        for _ in range(turns):
            asked = "".join(draw.choices(string.ascii_letters, k=letters))
            worker.script = "".join(draw.choices(string.ascii_letters, k=letters))
            history.append(user(asked))
            turn = (asked, response) if client == "chains" else (history,)
            response = await create(http, *turn, instructions=rules)
            as_text = [{"role": "assistant", "content": worker.script}]
            forms = {"resends": response["output"], "refers": references(response)}
            history += forms.get(client, as_text)
        whole = worker.prompt
        await create(http, "Last", response, instructions=rules, store=False)
    assert len(said(worker)) == turns + 1 and worker.prompt.startswith(whole)
    ratio = sum(map(db.memory_usage, db.scan_iter())) / (turns * 2 * letters)
    print(f"{client}: {ratio:.2f} times the text, in {db.dbsize()} keys")
    assert ratio <= 1.5


async def test_a_long_chain_is_read_in_one_round_trip_for_each_record(http, db):
    *_, last = await chain(http, *"a" * 30)
    db.config_resetstat()
    await create(http, "b", last, store=False)
    assert db.info("commandstats")["cmdstat_mget"]["calls"] == 2  # the id's two names, pipelined


async def test_branches_do_not_see_each_other(http, worker, any_layout):
    first, _ = await chain(http, "root", "trunk")
    names = ["a", "b", "c"]
    branches = await asyncio.gather(*(create(http, name, first) for name in names))
    twigs = await asyncio.gather(*(create(http, name, branches[0]) for name in names))
    for name, branch, twig in zip(names, branches, twigs, strict=True):
        await create(http, "end", branch)
        assert said(worker) == ["root", name, "end"]
        await create(http, "end", twig)
        assert said(worker) == ["root", "a", name, "end"]


async def test_deleting_erases_a_turn_unless_another_continues_it(http, worker, db, any_layout):
    first, second, third = await chain(http, "FIRST", "SECOND", "THIRD")
    for response in (first, third):
        assert (await http.delete(f"{PATH}/{response['id']}")).json()["deleted"]
        body = {"input": "a", "previous_response_id": response["id"]}
        assert (await http.post(PATH, json=body)).status_code == 404
    assert "SECOND" in stored_text(db) and "THIRD" not in stored_text(db)
    await create(http, "FOURTH", second)
    assert said(worker) == ["FIRST", "SECOND", "FOURTH"]


async def test_deleting_every_turn_leaves_no_text(http, db):
    for response in await chain(http, "a", "b", "c"):
        await http.delete(f"{PATH}/{response['id']}")
    assert not stored_text(db)


async def test_a_new_turn_renews_all_before_it(http, db, any_layout):
    *_, last = await chain(http, "a", "b", "c")
    for key in db.scan_iter("*:response:*"):
        db.expire(key, 100)
    await create(http, "d", last)
    assert all(86_000 < db.ttl(key) <= 86_400 for key in db.scan_iter())


@pytest.mark.parametrize("loss", ["evicted", "deleted"])
async def test_a_turn_whose_parent_goes_meanwhile_is_stored_whole(
    http, worker, db, loss, monkeypatch
):
    [first] = await chain(http, "a")
    save = store.ResponseStore.save

    async def lose_then_save(*arguments):
        db.flushall() if loss == "evicted" else await http.delete(f"{PATH}/{first['id']}")
        await save(*arguments)

    with monkeypatch.context() as patch:
        patch.setattr(store.ResponseStore, "save", lose_then_save)
        second = await create(http, "b", first)
    await create(http, "c", second)
    assert said(worker) == ["a", "b", "c"]


async def test_a_chain_with_an_evicted_turn_is_refused_not_shortened(http, db, record_per_turn):
    [first] = await chain(http, "a")
    [key] = db.keys("*:response:*")
    second = await create(http, "b", first)
    db.delete(key)
    reply = await http.post(PATH, json={"input": "c", "previous_response_id": second["id"]})
    assert reply.status_code == 404 and "no longer stored" in reply.text


@pytest.mark.parametrize("limit", ["READ_BYTES", "READ_ITEMS", "READ_RECORDS"])
async def test_what_a_request_reads_is_limited(http, record_per_turn, monkeypatch, limit):
    *_, last = await chain(http, "a", "b", "c")
    monkeypatch.setattr(reader, limit, 2)
    reply = await http.post(PATH, json={"input": "d", "previous_response_id": last["id"]})
    assert reply.status_code == 400 and f"2 {limit[5:].lower()}" in reply.text


async def test_large_histories_share_a_budget_that_small_ones_pass(http, worker, monkeypatch):
    monkeypatch.setattr(reader, "LARGE_BYTES", 10_000)
    monkeypatch.setattr(reader, "SHARED_BYTES", 30_000)
    thought = {"type": "reasoning", "content": [{"text": "x" * 20_000}]}
    large = await create(http, [*HELLO, thought, *HELLO])
    small = await create(http, "a")
    worker.hang_after = 0
    async with running(create(http, "b", large, store=False)):
        await eventually(lambda: worker.running)
        refused = await http.get(f"{PATH}/{large['id']}")
        assert refused.status_code == 503 and "30000 bytes" in refused.text
        assert (await http.get(f"{PATH}/{small['id']}")).is_success
    await eventually(lambda: not worker.running)

    async def is_served():
        return (await http.get(f"{PATH}/{large['id']}")).is_success

    await eventually(is_served)


async def test_references_cannot_multiply_a_large_item(http):
    thought = {"type": "reasoning", "content": [{"text": "x" * (1 << 20)}]}
    response = await create(http, [*HELLO, thought, *HELLO])
    listed = (await http.get(f"{PATH}/{response['id']}/input_items")).json()["data"]
    reply = await http.post(PATH, json={"input": [{"id": listed[1]["id"]}] * 1000})
    assert reply.status_code == 413 and str(limits.BODY_BYTES) in reply.text


async def test_released_records_open_whole_on_every_route(worker, redis_url, db):
    db.mset(RELEASED["records"])
    first, second = RELEASED["responses"]
    async with gateway(worker, redis_url=redis_url, api_key="alice bob") as http:
        for response in (first, second):
            output = (await http.get(f"{PATH}/{response['id']}", headers=ALICE)).json()["output"]
            assert (
                json.loads(json.dumps(output).replace(', "logprobs": []', "")) == response["output"]
            )
        path = f"{PATH}/{second['id']}"
        listed = (await http.get(f"{path}/input_items?order=asc", headers=ALICE)).json()["data"]
        kinds = ["message"] * 2 + [item["type"] for item in first["output"] + RELEASED["results"]]
        assert [item["type"] for item in listed] == kinds

        opening = [{"role": "developer", "content": "Rules"}, *HELLO]
        for given, after, prompt in [
            (RELEASED["results"], first, RELEASED["prompts"][0]),
            ([*opening, *references(first), *RELEASED["results"]], None, RELEASED["prompts"][0]),
            ("More", second, RELEASED["prompts"][1]),
        ]:
            third = await create(http, given, after, ALICE, **THINKING)
            assert "Rules" in worker.prompt and worker.prompt.endswith(prompt)
        assert all(db[key].decode() == value for key, value in RELEASED["records"].items())

        assert (await http.delete(path, headers=BOB)).status_code == 404
        assert (await http.delete(path, headers=ALICE)).status_code == 200
        assert not db.keys(f"*{second['id']}")
        await create(http, "Last", third, ALICE)
        assert said(worker) == ["Hello", "More", "Last"]


async def test_a_record_of_another_shape_is_a_clear_error_and_is_left_alone(http, db):
    message = json.loads(next(iter(RELEASED["records"].values())))["messages"][0]
    envelope = {"version": 2, "tenant": None, "parent": None}
    shapes = [
        {"version": 1},
        {"version": 1, "messages": []},
        {"version": 1, "messages": "text"},
        {"version": 1, "messages": [message | {"images": []}]},
        envelope | {"turns": "AAAA"},
        envelope | {"turns": base64.b64encode(zlib.compress(b'[{"id": 1}]')).decode()},
        envelope | {"version": 3, "turns": ""},
        [],
    ]
    key = "baton:default:response:resp_1"
    for stored in [*(json.dumps(shape).encode() for shape in shapes), b"\xff", b"[" * 100_000]:
        db[key] = stored
        for reply in [
            await http.post(PATH, json={"input": "a", "previous_response_id": "resp_1"}),
            await http.post(PATH, json={"input": [{"id": "item_1_0"}]}),
            await http.get(f"{PATH}/resp_1"),
            await http.get(f"{PATH}/resp_1/input_items"),
            await http.delete(f"{PATH}/resp_1"),
        ]:
            assert reply.status_code == 404 and "unknown format" in reply.text, stored
        assert db[key] == stored
