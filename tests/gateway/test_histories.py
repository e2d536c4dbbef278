"""Nothing that a client keeps in its history may wedge the conversation."""

import collections.abc
import json
import re
from base64 import b64encode
from types import NoneType, UnionType
from typing import Any, Literal, Union, get_args, get_origin

import pytest
from anthropic.types import beta
from openai.types.beta import BetaResponseInputItemParam
from openai.types.responses import ToolParam
from typing_extensions import get_type_hints, is_typeddict

from tests.gateway.harness import HELLO, dsml

RESPONSES = "/v1/responses"
MESSAGES = "/v1/messages"
BLOB = "iVBORw0KGgo"
# Every string is "sample", which so pairs calls with results, but for those that hold no prose.
STRINGS = dict.fromkeys(
    ["file_data", "image_url", "audio_url", "encrypted_content", "signature"], BLOB
)
CALL = {"type": "function_call", "call_id": "sample", "name": "read", "arguments": "{}"}
USE = {"type": "tool_use", "id": "sample", "name": "read", "input": {}}
IMAGE = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": BLOB}}
FUNCTION = {"type": "function", "name": "water"}


@pytest.fixture
async def worker(start_worker):
    worker = await start_worker("decode-0")
    worker.status.context_length = 100_000
    worker.script = "A"
    return worker


def examples(kind, name="", within=()):
    """Values of an SDK's type, which between them take every form of every union in it."""
    origin = get_origin(kind)
    arguments = get_args(kind)
    if origin in (Union, UnionType):
        forms = [form for form in arguments if form is not NoneType]
        return [example for form in forms for example in examples(form, name, within)]
    if origin is Literal:
        return list(arguments if name in ("type", "role") else arguments[:1])
    if is_typeddict(kind):
        return [] if kind in within else objects(kind, (*within, kind))
    if origin in (list, collections.abc.Iterable, collections.abc.Sequence):
        return [[each] for each in examples(arguments[0], name, within)]
    if origin is dict or kind in (object, Any):
        return [{}]
    return {str: [STRINGS.get(name, "sample")], int: [1], float: [1.0], bool: [False]}.get(kind, [])


def objects(kind, within):
    fields = {name: examples(each, name, within) for name, each in get_type_hints(kind).items()}
    fields = {name: values for name, values in fields.items() if values}
    most = max(map(len, fields.values()), default=1)
    return [{name: each[i % len(each)] for name, each in fields.items()} for i in range(most)]


async def prompt_of(http, worker, path, **body):
    reply = await http.post(path, json=body)
    assert reply.status_code == 200, reply.text
    return worker.prompt


def by_type(values):
    groups = {}
    for value in values:
        groups.setdefault(value["type"], []).append(value)
    return groups


def has_users_media(message):
    is_text = isinstance(message["content"], str) or "input_text" in str(message["content"])
    return message["role"] != "assistant" and not is_text


async def test_every_item_in_openais_sdk_is_read(http, worker):
    groups = by_type(examples(BetaResponseInputItemParam))
    assert len(groups) > 35
    del groups["item_reference"]
    for message in filter(has_users_media, groups["message"]):
        assert "reads only text" in (await http.post(RESPONSES, json={"input": [message]})).text
    groups["message"] = [each for each in groups["message"] if not has_users_media(each)]
    for kind, items in groups.items():
        history = [each for item in items for each in (CALL, item, *HELLO)]
        reply = await http.post(RESPONSES, json={"input": [*HELLO, *history]})
        assert reply.status_code == 200, (kind, reply.text)
        assert (BLOB in worker.prompt) == (kind == "agent_message"), kind
        assert (await http.get(f"{RESPONSES}/{reply.json()['id']}/input_items")).is_success


async def test_every_block_in_anthropics_sdk_is_read(http, worker):
    groups = by_type(examples(beta.BetaContentBlockParam))
    assert len(groups) > 20
    for kind, blocks in groups.items():
        messages = list(HELLO)
        for block in blocks:
            said, heard = ([USE], [block]) if kind == "tool_result" else ([block], "More")
            messages += [{"role": "assistant", "content": said}, {"role": "user", "content": heard}]
        assert BLOB not in await prompt_of(http, worker, MESSAGES, messages=messages), kind


async def test_every_hosted_tool_in_the_sdks_is_left_out(http, worker):
    own = ("function", "custom", "namespace")
    for path, body, kind in [
        (RESPONSES, {"input": "Hello"}, ToolParam),
        (MESSAGES, {"messages": HELLO}, beta.BetaToolUnionParam),
    ]:
        tools = [tool for tool in examples(kind) if tool["type"] not in own]
        assert len({tool["type"] for tool in tools}) > 10
        without = await prompt_of(http, worker, path, **body)
        assert await prompt_of(http, worker, path, **body, tools=tools) == without


async def test_a_hosted_tool_cannot_be_forced(http):
    search = {"type": "web_search"}
    allowed = {"type": "allowed_tools", "mode": "required", "tools": [search]}
    named = {"type": "web_search_20250305", "name": "web_search"}
    for path, tool, choice in [
        (RESPONSES, search, search),
        (RESPONSES, search, "required"),
        (RESPONSES, search, allowed),
        (MESSAGES, named, {"type": "tool", "name": "web_search"}),
        (MESSAGES, named, {"type": "any"}),
    ]:
        body = {"input": "a", "messages": HELLO, "tools": [tool], "tool_choice": choice}
        reply = await http.post(path, json=body)
        assert (reply.status_code, reply.json()["error"]["param"]) == (400, "tool_choice")
        assert "'web_search', a hosted tool" in reply.text


async def test_a_tools_image_becomes_a_note_and_its_text_stays(http, worker):
    notes = "data:text/plain;base64," + b64encode("Größe".encode()).decode()
    output = [
        {"type": "input_text", "text": "Before"},
        {"type": "input_image", "image_url": f"data:image/png;base64,{BLOB}"},
        {"type": "input_file", "file_data": notes},
    ]
    result = {"type": "function_call_output", "call_id": "sample", "output": output}
    first = await prompt_of(http, worker, RESPONSES, input=[*HELLO, CALL, result])
    assert "<result>Before\n[An image was left out" in first and "Größe</result>" in first
    document = {"type": "document", "source": {"type": "text", "data": "Größe"}}
    content = [{"type": "text", "text": "Before"}, IMAGE, document]
    result = {"type": "tool_result", "tool_use_id": "sample", "content": content}
    turns = [{"role": "assistant", "content": [USE]}, {"role": "user", "content": [result]}]
    assert await prompt_of(http, worker, MESSAGES, messages=[*HELLO, *turns]) == first


async def test_what_the_messages_api_can_say_in_text_reaches_the_model(http, worker):
    text = [{"type": "text", "text": "FOUND"}]
    search = {"type": "search_result", "source": "SOURCE", "title": "TITLE", "content": text}
    document = {"type": "document", "source": {"type": "text", "data": "DOCUMENT"}}
    reference = {"type": "tool_reference", "tool_name": "WATER"}
    pdf = {"type": "document", "source": {"type": "base64", "data": BLOB}}
    hit = {"type": "web_search_result", "title": "HIT", "encrypted_content": BLOB}
    said = [
        {"type": "server_tool_use", "id": "s", "name": "web_search", "input": {"query": "QUERY"}},
        {"type": "web_search_tool_result", "tool_use_id": "s", "content": [hit]},
        USE,
    ]
    result = {"type": "tool_result", "tool_use_id": "sample", "content": [reference, pdf]}
    messages = [
        {"role": "user", "content": [search, document]},
        {"role": "assistant", "content": said},
        {"role": "user", "content": [result]},
    ]
    prompt = await prompt_of(http, worker, MESSAGES, messages=messages)
    for word in ("FOUND", "SOURCE", "TITLE", "DOCUMENT", "QUERY", "HIT", "WATER", "A file was"):
        assert word in prompt
    assert BLOB not in prompt
    for own in (IMAGE, pdf):
        beside = {"role": "user", "content": [result, own]}
        reply = await http.post(MESSAGES, json={"messages": [*messages[:2], beside]})
        assert reply.status_code == 400 and "reads only text" in reply.text


async def test_hosted_calls_in_a_responses_history_are_told_to_the_model(http, worker):
    history = [
        {"type": "web_search_call", "id": "ws", "action": {"type": "search", "query": "QUERY"}},
        {"type": "image_generation_call", "id": "ig", "result": BLOB},
        {"type": "shell_call", "call_id": "c", "action": {"commands": ["COMMAND"]}},
        {"type": "shell_call_output", "call_id": "c", "output": [{"stdout": "STDOUT"}]},
        {"type": "function_call_output", "name": "timer", "output": "RANG"},
    ]
    prompt = await prompt_of(http, worker, RESPONSES, input=[*HELLO, *history])
    _, asked, answered = prompt.split("<｜User｜>")
    assert "QUERY" in asked and "COMMAND" in asked and "An image was left out" in asked
    assert "STDOUT" in answered and "timer:\nRANG" in answered


async def test_tools_that_a_history_adds_can_be_called_in_later_turns(http, worker):
    patch = {"type": "custom", "name": "patch"}
    added = {"type": "additional_tools", "role": "developer", "tools": [patch, FUNCTION]}
    first = (await http.post(RESPONSES, json={"input": [added, *HELLO]})).json()
    worker.script = dsml("diff", name="patch", key="input")
    body = {"input": "Go", "previous_response_id": first["id"], "tools": [FUNCTION]}
    [call] = (await http.post(RESPONSES, json=body)).json()["output"]
    assert (call["type"], call["input"]) == ("custom_tool_call", "diff")
    assert worker.prompt.count('"name": "water"') == 1


async def test_an_update_stays_in_effect_until_another_changes_it(http, worker):
    def update(**settings):
        return {"type": "configuration_update", **settings}

    garden = {"type": "namespace", "name": "garden", "tools": [FUNCTION]}
    feed = {"type": "function", "name": "feed"}
    body = {"tools": [FUNCTION, garden]}
    for item, names, thinks in [
        (update(reasoning={"effort": "low"}), ["water", "garden.water"], True),
        (update(tools={"remove": [garden]}), ["water"], True),
        (update(tools={"replace": [{"definition": feed}]}), ["feed"], True),
        (update(tools={"add": [{"reference": garden}]}), ["garden.water", "feed"], True),
        (update(reasoning={"effort": "none"}), ["garden.water", "feed"], False),
    ]:
        reply = await http.post(RESPONSES, json=body | {"input": [*HELLO, item]})
        body["previous_response_id"] = reply.json()["id"]
        assert re.findall(r'{"name": "(.*?)"', worker.prompt) == names
        assert worker.prompt.endswith("<think>") == thinks
    as_json = update(text={"format": {"type": "json_schema", "schema": {"title": "TITLE"}}})
    assert "TITLE" in await prompt_of(http, worker, RESPONSES, input=[*HELLO, as_json])


async def test_a_request_to_compact_is_refused_and_not_answered(http):
    reply = await http.post(RESPONSES, json={"input": [*HELLO, {"type": "compaction_trigger"}]})
    assert reply.status_code == 400 and "does not compact" in reply.text


async def test_messages_may_change_tools_expire_and_replace_what_came_before(http, worker):
    def tool(name):
        return {"name": name, "input_schema": {"type": "object"}}

    changes = [
        {"type": "tool_addition", "tool": {"type": "tool_definition", "definition": tool("ADDED")}},
        {"type": "tool_removal", "tool": {"type": "tool_reference", "name": "REMOVED"}},
    ]
    summary = [{"type": "compaction", "content": "SUMMARY"}, {"type": "text", "text": "SAID"}]
    messages = [
        {"role": "user", "content": "COMPACTED"},
        {"role": "assistant", "content": summary},
        {"role": "system", "content": "EXPIRED", "clear_at": "next_user_message"},
        {"role": "system", "output_config": {"effort": "low"}},
        *HELLO,
        {"role": "system", "content": changes},
        {"role": "system", "content": "CURRENT", "clear_at": "next_user_message"},
    ]
    tools = [tool("KEPT"), tool("REMOVED")]
    prompt = await prompt_of(http, worker, MESSAGES, messages=messages, tools=tools, system="RULES")
    assert all(word in prompt for word in ("RULES", "ADDED", "KEPT", "SUMMARY", "SAID", "CURRENT"))
    assert not any(word in prompt for word in ("REMOVED", "COMPACTED", "EXPIRED"))


async def test_a_late_or_second_result_is_read(http, worker):
    def result(text):
        return {"type": "function_call_output", "call_id": "sample", "output": text}

    said = {"role": "assistant", "content": "Waiting."}
    history = [*HELLO, CALL, result("FIRST"), result("SECOND"), said, result("THIRD")]
    prompt = await prompt_of(http, worker, RESPONSES, input=history)
    assert prompt.index("FIRST") < prompt.index("SECOND") < prompt.index("THIRD")


async def test_every_item_in_the_open_responses_schema_is_read(http, worker, public_data):
    document = json.loads((public_data / "open-responses" / "openapi.json").read_text())
    schemas = document["components"]["schemas"]
    kinds = {item["type"] for item in examples(BetaResponseInputItemParam)}
    for form in schemas["ItemParam"]["oneOf"]:
        kind = schemas[form["$ref"].rpartition("/")[2]]["properties"]["type"]
        assert kind.get("anyOf", [kind])[0]["enum"][0] in kinds  # which the first test sends
    output = [{"type": "input_video", "video_url": BLOB}]  # the one part that the SDK lacks
    result = {"type": "function_call_output", "call_id": "sample", "output": output}
    assert "A video was" in await prompt_of(http, worker, RESPONSES, input=[*HELLO, CALL, result])
