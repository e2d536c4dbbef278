"""The official clients, with their own response validation on, against scripted V3.2 output."""

import json

import anthropic as anthropic_sdk
import openai as openai_sdk
import pytest
from jsonschema import ValidationError

from tests.gateway.harness import CONTEXT, HELLO, MODEL, READ_FILE, dsml, encode, frames, gateway
from tests.gateway.open_responses import schema

TURN = f"Look first.</think>Reading.{dsml('größe.py', 'b')}"
LOOP = (
    f"<think>{TURN}<｜end▁of▁sentence｜>\n\n<function_results>\n"
    "<result>größe.py!</result>\n<result>b!</result>\n</function_results>\n\n<think>"
)
ARGUMENTS = [{"path": "größe.py"}, {"path": "b"}]
SCHEMA = READ_FILE["function"]["parameters"]
RESPONSES_TOOL = {"type": "function", "name": "read_file", "parameters": SCHEMA, "strict": False}
ANTHROPIC_TOOL = {"name": "read_file", "input_schema": SCHEMA}

both_ways = pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])


async def chat(client, stream, messages=HELLO, **options):
    if not stream:
        return await client.chat.completions.create(model=MODEL, messages=messages, **options)
    async with client.chat.completions.stream(
        model=MODEL, messages=messages, stream_options={"include_usage": True}, **options
    ) as events:
        await events.until_done()
        return events.current_completion_snapshot


async def respond(client, stream, **options):
    if not stream:
        return await client.responses.create(model=MODEL, **options)
    async with client.responses.stream(model=MODEL, **options) as events:
        seen = [event async for event in events]
    assert [event.sequence_number for event in seen] == list(range(len(seen)))
    response = seen[-1].response
    deltas = "".join(event.delta for event in seen if event.type == "response.output_text.delta")
    assert deltas == response.output_text
    done = [event.item.id for event in seen if event.type == "response.output_item.done"]
    assert done == [item.id for item in response.output]
    return response


async def message(client, stream, messages=HELLO, max_tokens=999, **options):
    options |= {"model": MODEL, "messages": messages, "max_tokens": max_tokens}
    if not stream:
        return await client.messages.create(**options)
    async with client.messages.stream(**options) as events:
        return await events.get_final_message()


@both_ways
@pytest.mark.parametrize("tokens_per_delta", [1, 7])
async def test_chat_tool_loop(openai, worker, stream, tokens_per_delta):
    worker.script = TURN
    worker.tokens_per_delta = tokens_per_delta
    options = {"tools": [READ_FILE], "reasoning_effort": "high"}
    reply = await chat(openai, stream, **options)
    [choice] = reply.choices
    said = choice.message
    assert (said.reasoning_content, said.reasoning) == ("Look first.", "Look first.")
    assert (said.content, choice.finish_reason) == ("Reading.", "tool_calls")
    assert [json.loads(call.function.arguments) for call in said.tool_calls] == ARGUMENTS
    assert reply.usage.completion_tokens_details.reasoning_tokens == len(encode("Look first.")) + 1
    results = [
        {"role": "tool", "tool_call_id": call.id, "content": arguments["path"] + "!"}
        for call, arguments in zip(said.tool_calls, ARGUMENTS, strict=True)
    ]
    await chat(openai, stream, [*HELLO, said.model_dump(), *reversed(results)], **options)
    assert worker.prompt.endswith(LOOP)


@both_ways
@pytest.mark.parametrize("stored", [False, True])
async def test_responses_tool_loop(openai, worker, stream, stored):
    worker.script = TURN
    options = {"tools": [RESPONSES_TOOL], "reasoning": {"effort": "high"}}
    first = await respond(openai, stream, input="Hello", instructions="Once.", **options)
    reasoning, _, *calls = first.output
    assert (reasoning.content[0].text, first.output_text) == ("Look first.", "Reading.")
    assert [json.loads(call.arguments) for call in calls] == ARGUMENTS
    assert first.usage.input_tokens == len(worker.requests[0].prompt)
    results = [
        {"type": "function_call_output", "call_id": call.call_id, "output": each["path"] + "!"}
        for call, each in zip(calls, ARGUMENTS, strict=True)
    ]
    if stored:
        await respond(openai, stream, input=results, previous_response_id=first.id, **options)
    else:
        await respond(openai, stream, input=[*HELLO, *first.output, *results], **options)
    assert worker.prompt.endswith("<｜User｜>Hello<｜Assistant｜>" + LOOP)
    assert "Once." not in worker.prompt


@both_ways
async def test_anthropic_tool_loop(anthropic, worker, stream):
    worker.script = TURN
    system = [{"type": "text", "text": text} for text in ("x-anthropic-billing-header: 1", "Rules")]
    options = {"tools": [ANTHROPIC_TOOL], "thinking": {"type": "adaptive"}, "system": system}
    first = await message(anthropic, stream, **options)
    thinking, text, *calls = first.content
    assert (thinking.thinking, text.text) == ("Look first.", "Reading.")
    assert thinking.signature
    assert ([call.input for call in calls], first.stop_reason) == (ARGUMENTS, "tool_use")
    counted = await anthropic.messages.count_tokens(model=MODEL, messages=HELLO, **options)
    assert counted.input_tokens == len(worker.requests[0].prompt)
    assert counted.input_tokens == first.usage.input_tokens + first.usage.cache_read_input_tokens
    results = [
        {"type": "tool_result", "tool_use_id": call.id, "content": call.input["path"] + "!"}
        for call in calls
    ]
    turns = [{"role": "assistant", "content": first.content}, {"role": "user", "content": results}]
    await message(anthropic, stream, [*HELLO, *turns], **options)
    assert worker.prompt.startswith("<｜begin▁of▁sentence｜>Rules\n\n## Tools")
    assert worker.prompt.endswith(LOOP)


@both_ways
async def test_length_wins_and_a_cut_call_is_not_offered(openai, anthropic, worker, stream):
    worker.script = dsml("a", "z" * 50)
    limit = len(encode(worker.script)) - 30
    [choice] = (await chat(openai, stream, tools=[READ_FILE], max_completion_tokens=limit)).choices
    assert (choice.finish_reason, len(choice.message.tool_calls)) == ("length", 1 + stream)
    response = await respond(
        openai, stream, input="a", tools=[RESPONSES_TOOL], max_output_tokens=limit
    )
    assert (response.status, len(response.output)) == ("incomplete", 1)
    reply = await message(anthropic, stream, max_tokens=limit, tools=[ANTHROPIC_TOOL])
    assert (reply.stop_reason, len(reply.content)) == ("max_tokens", 1 + stream)


@both_ways
async def test_stop_strings_apply_to_the_answer_alone(openai, anthropic, worker, stream):
    worker.script = "Is END near?</think>Yes END no"
    reply = await chat(openai, stream, stop="END", reasoning_effort="low")
    said = reply.choices[0].message
    assert (said.reasoning_content, said.content) == ("Is END near?", "Yes ")
    reply = await message(anthropic, stream, stop_sequences=["END"], thinking={"type": "adaptive"})
    assert (reply.stop_reason, reply.stop_sequence) == ("stop_sequence", "END")
    worker.script = dsml("END")
    reply = await chat(openai, stream, stop=["END", "\n"], tools=[READ_FILE])
    assert reply.choices[0].message.tool_calls[0].function.arguments == '{"path": "END"}'


@both_ways
async def test_each_choice_has_its_own_parser_and_logprobs(openai, worker, stream):
    worker.script = lambda request: dsml("a") if request.id.endswith("-1") else "é!"
    reply = await chat(openai, stream, n=3, tools=[READ_FILE], logprobs=True, top_logprobs=2)
    assert [choice.finish_reason for choice in reply.choices] == ["stop", "tool_calls", "stop"]
    entries = reply.choices[2].logprobs.content
    assert bytes(byte for entry in entries for byte in entry.bytes).decode() == "é!"
    assert {len(entry.top_logprobs) for entry in entries} == {2}
    assert reply.usage.prompt_tokens == len(worker.requests[0].prompt)


async def test_eos_as_a_stop_string_stays_out_of_reasoning(openai, worker):
    worker.script = "Unfinished"
    reply = await chat(openai, False, stop="<｜end▁of▁sentence｜>", reasoning_effort="low")
    assert reply.choices[0].message.reasoning_content == "Unfinished"


async def test_without_parallel_calls_the_first_ends_the_reply(openai, worker):
    worker.script = dsml("a", "b")
    [choice] = (await chat(openai, False, tools=[READ_FILE], parallel_tool_calls=False)).choices
    assert (len(choice.message.tool_calls), choice.finish_reason) == (1, "tool_calls")


async def test_without_a_limit_output_may_fill_the_context(openai, worker):
    await chat(openai, False)
    assert len(worker.requests[0].prompt) + worker.requests[0].max_tokens == CONTEXT


async def test_a_final_assistant_message_is_a_prefill_for_anthropic(anthropic, worker):
    await message(anthropic, False, [*HELLO, {"role": "assistant", "content": "It is"}])
    assert worker.prompt.endswith("</think>It is")


@both_ways
async def test_custom_tools_and_namespaces(openai, worker, stream):
    patch = '*** Begin\n"é"\n'
    grammar = {"type": "grammar", "syntax": "regex", "definition": "PATTERN"}
    custom = {"type": "custom", "name": "patch", "format": grammar}
    tools = [{"type": "namespace", "name": "fs", "description": "Files.", "tools": [custom]}]
    worker.script = dsml(patch, name="fs.patch", key="input")
    [call] = (await respond(openai, stream, input="Fix", tools=tools)).output
    assert (call.type, call.namespace, call.name) == ("custom_tool_call", "fs", "patch")
    assert call.input == patch
    assert "PATTERN" in worker.prompt
    output = [{"type": "input_text", "text": "Done"}]
    result = {"type": "custom_tool_call_output", "call_id": call.call_id, "output": output}
    await respond(openai, stream, input=[*HELLO, call, result], tools=tools)
    assert worker.script in worker.prompt
    assert "<result>Done</result>" in worker.prompt


async def test_a_response_that_was_not_stored_cannot_be_continued(openai):
    first = await respond(openai, False, input="a", store=False)
    with pytest.raises(openai_sdk.NotFoundError, match="was not stored"):
        await respond(openai, False, input="b", previous_response_id=first.id)


async def test_responses_outlive_a_gateway_and_say_when_redis_is_down(worker, redis_server):
    async with gateway(worker, redis_url=redis_server.url) as http:
        first = (await http.post("/v1/responses", json={"input": "First"})).json()
    async with gateway(worker, redis_url=redis_server.url) as http:
        follow_up = {"input": "Second", "previous_response_id": first["id"]}
        await http.post("/v1/responses", json=follow_up)
        assert "First<｜Assistant｜></think>Hi there." in worker.prompt
        redis_server.stop()
        assert (await http.post("/v1/responses", json=follow_up)).status_code == 503
        assert (await http.post("/v1/responses", json={"input": "a"})).json()["store"] is False


async def test_a_worker_lost_mid_stream_is_an_error_in_each_dialect(http, anthropic, worker):
    worker.script = "ZZZ"
    worker.fail_after = 1
    with pytest.raises(anthropic_sdk.APIStatusError, match="decode-0"):
        await message(anthropic, True)
    events = frames(await http.post("/v1/responses", json={"input": "a", "stream": True}))
    assert events[-1]["type"] == "response.failed"
    assert "decode-0" in events[-1]["response"]["error"]["message"]


@both_ways
async def test_the_item_that_a_limit_cuts_is_incomplete(openai, worker, stream):
    worker.script = "ZZZ</think>ZZZ"
    for limit, statuses in [
        (2, ["incomplete"]),
        (5, ["completed", "incomplete"]),
        (99, ["completed", "completed"]),
    ]:
        options = {"input": "a", "reasoning": {"effort": "low"}, "max_output_tokens": limit}
        response = await respond(openai, stream, **options)
        assert [item.status for item in response.output] == statuses
        assert response.status == statuses[-1]
        assert (response.completed_at is None) == (response.status == "incomplete")


async def test_truncation_drops_the_oldest_turns_only_if_it_must(openai, worker):
    said = {"role": "assistant", "content": "Yes."}
    old = {"role": "user", "content": "Z" * CONTEXT}
    options = {"instructions": "Rules", "truncation": "auto"}
    await respond(openai, False, input=[*HELLO, said, *HELLO], **options)
    assert worker.prompt.count("Hello") == 2
    response = await respond(openai, False, input=[old, said, *HELLO], **options)
    assert "Z" not in worker.prompt and "Rules" in worker.prompt and "Hello" in worker.prompt
    assert response.truncation == "auto"
    with pytest.raises(openai_sdk.BadRequestError, match="This model's maximum context length is"):
        await respond(openai, False, input=[old, said, *HELLO])


async def test_allowed_tools_bind_the_calls_and_leave_the_prompt(openai, worker):
    tools = [RESPONSES_TOOL, {"type": "custom", "name": "patch"}, {"type": "web_search"}]
    await respond(openai, False, input="a", tools=tools)
    unrestricted = worker.prompt
    allowed = [{"type": "custom", "name": "patch"}, {"type": "web_search"}]
    for mode in ("auto", "required"):
        choice = {"type": "allowed_tools", "mode": mode, "tools": allowed}
        response = await respond(openai, False, input="a", tools=tools, tool_choice=choice)
        grammar = worker.requests[-1].grammar
        assert "patch" in grammar and "read_file" not in grammar
        assert worker.prompt == unrestricted
        assert [tool.type for tool in response.tools] == ["function", "custom"]
    choice = {"type": "allowed_tools", "tools": [{"type": "function", "name": "absent"}]}
    with pytest.raises(openai_sdk.BadRequestError, match="absent"):
        await respond(openai, False, input="a", tools=tools, tool_choice=choice)


async def test_a_response_repeats_the_options_that_took_effect(http, worker):
    text = {"format": {"type": "json_schema", "name": "path", "schema": SCHEMA}}
    options = {"presence_penalty": 0.5, "frequency_penalty": 0.25, "temperature": 0.75}
    body = {"input": "a", "text": text, "reasoning": {"effort": "minimal"}, **options}
    response = (await http.post("/v1/responses", json=body)).json()
    [request] = worker.requests
    for name, value in options.items():
        assert response[name] == getattr(request.sampling, name) == value
    assert response["text"]["format"]["name"] == "path" and "limit" in request.grammar


async def test_a_client_of_open_responses_gets_that_schemas_events(http, worker):
    worker.script = TURN
    body = {"input": "a", "stream": True, "tools": [RESPONSES_TOOL], "reasoning": {"effort": "low"}}
    for headers, name in [
        ({}, "reasoning_text"),
        ({"OpenResponses-Version": "latest"}, "reasoning"),
    ]:
        reply = await http.post("/v1/responses", json=body, headers=headers)
        deltas = [e["delta"] for e in frames(reply) if e["type"] == f"response.{name}.delta"]
        assert "".join(deltas) == "Look first."
        assert reply.text.endswith("data: [DONE]\n\n") == bool(headers)


async def test_the_schema_check_sees_every_reply_and_finds_faults(
    openai, responses_written, public_data
):
    await respond(openai, False, input="a")
    await respond(openai, True, input="a")
    assert len(responses_written) == 2
    for chunks, _ in responses_written:
        for field in (b'"completed_at"', b'"annotations"'):
            with pytest.raises(ValidationError):
                schema().check_body(b"".join(chunks).replace(field, b'"other"'), is_strict=True)


@both_ways
async def test_max_tokens_beyond_the_window_is_clamped(anthropic, worker, stream):
    client = anthropic.with_options(timeout=60)  # or it insists on streaming
    assert (await message(client, stream, max_tokens=128_000)).stop_reason == "end_turn"
    worker.script = "Z" * CONTEXT
    worker.tokens_per_delta = 1000
    reply = await message(client, stream, max_tokens=128_000)
    assert reply.stop_reason == "model_context_window_exceeded"
    assert len(worker.requests[-1].prompt) + reply.usage.output_tokens == CONTEXT
    with pytest.raises(anthropic_sdk.BadRequestError, match=r"prompt is too long: \d+ tokens > "):
        await message(client, stream, [{"role": "user", "content": worker.script}])


@both_ways
async def test_max_tokens_of_zero_computes_the_prompt_and_says_nothing(anthropic, worker, stream):
    reply = await message(anthropic, stream, max_tokens=0)
    assert (reply.content, reply.stop_reason, reply.usage.output_tokens) == ([], "max_tokens", 0)
    assert "Hello" in worker.prompt


async def test_message_start_has_the_cache_counts(http):
    start, *_, delta, _ = frames(
        await http.post("/v1/messages", json={"messages": HELLO, "stream": True})
    )
    assert delta["usage"]["cache_read_input_tokens"] == 1
    assert start["message"]["usage"] == delta["usage"] | {"output_tokens": 0}


async def test_the_model_is_found_by_name_and_health_answers_head(start_worker):
    name = "deepseek-ai/DeepSeek-V3.2"
    worker = await start_worker("named", model=name)
    async with gateway(worker, served_model_name=name) as http:
        assert (await http.head("/health")).status_code == 200
        [listed] = (await http.get("/v1/models")).json()["data"]
        for path in (name, name.replace("/", "%2F")):
            assert (await http.get(f"/v1/models/{path}")).json() == listed
        assert (listed["id"], listed["max_model_len"]) == (name, CONTEXT)
        reply = await http.get("/v1/models/gpt")
        assert reply.status_code == 404 and name in reply.text


async def test_a_websocket_is_refused_with_the_status_that_codex_knows(http):
    upgrade = {"connection": "Upgrade", "upgrade": "websocket"}
    assert (await http.get("/v1/responses", headers=upgrade)).status_code == 426
    assert (await http.get("/v1/responses")).status_code == 405
