"""The official clients against real models, through the whole mesh."""

import json
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import jsonschema
import pytest
from anthropic import Anthropic
from openai import BadRequestError, OpenAI

from tests.gateway.samples import SCHEMAS, function
from tests.support.checkpoints import GRANITE, RECALL
from tests.support.mesh import serve
from tools.recall_model.task import draw_case

pytestmark = pytest.mark.slow

QUESTION = [{"role": "user", "content": "What is the weather in Paris?"}]
NAME, ABOUT = "get_weather", "Get the current weather in a city."
CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
WEATHER = '{"temperature": 17, "sky": "cloudy"}'


def openai_client(mesh):
    return OpenAI(base_url=f"{mesh.url}/v1", api_key="none", max_retries=0)


def chat(client, stream, **options):
    if not stream:
        return client.chat.completions.create(model="any", **options).choices[0]
    with client.chat.completions.stream(model="any", **options) as events:
        events.until_done()
        return events.current_completion_snapshot.choices[0]


def chat_loop(mesh, stream):
    client = openai_client(mesh)
    options = {"tools": [function(NAME, CITY, description=ABOUT)], "temperature": 0}
    first = chat(client, stream, messages=QUESTION, **options)
    [call] = first.message.tool_calls
    assert first.finish_reason == "tool_calls"
    result = {"role": "tool", "tool_call_id": call.id, "content": WEATHER}
    second = chat(client, stream, messages=[*QUESTION, first.message, result], **options)
    return call.function.name, json.loads(call.function.arguments), second.message.content


def responses_loop(mesh, stream):
    def respond(**options):
        tools = [{"type": "function", "name": NAME, "parameters": CITY, "description": ABOUT}]
        options |= {"model": "any", "tools": tools, "temperature": 0}
        if not stream:
            return openai_client(mesh).responses.create(**options)
        with openai_client(mesh).responses.stream(**options) as events:
            return events.get_final_response()

    first = respond(input=QUESTION)
    [call] = first.output
    result = {"type": "function_call_output", "call_id": call.call_id, "output": WEATHER}
    second = respond(input=[result], previous_response_id=first.id)
    return call.name, json.loads(call.arguments), second.output_text


def anthropic_loop(mesh, stream):
    client = Anthropic(base_url=mesh.url, api_key="none", max_retries=0)

    def send(*messages):
        options = {
            "model": "any",
            "messages": messages,
            "tools": [{"name": NAME, "description": ABOUT, "input_schema": CITY}],
            "max_tokens": 100,
            "extra_body": {"temperature": 0},
        }
        if not stream:
            return client.messages.create(**options)
        with client.messages.stream(**options) as events:
            return events.get_final_message()

    first = send(*QUESTION)
    [call] = first.content
    assert first.stop_reason == "tool_use"
    result = {"type": "tool_result", "tool_use_id": call.id, "content": WEATHER}
    turns = [{"role": "assistant", "content": first.content}, {"role": "user", "content": [result]}]
    return call.name, call.input, send(*QUESTION, *turns).content[0].text


def test_each_client_completes_a_tool_loop_on_granite():
    with serve(GRANITE, "--prefill-workers", 0) as mesh:
        complete_tool_loops(mesh)


def complete_tool_loops(mesh):
    loops = [chat_loop, responses_loop, anthropic_loop]
    with ThreadPoolExecutor(6) as pool:
        runs = [pool.submit(loop, mesh, stream) for loop in loops for stream in (False, True)]
        for name, arguments, answer in (run.result() for run in runs):
            assert (name, arguments) == (NAME, {"city": "Paris"})
            assert "17" in answer


def constrained_sample(client, seed, max_tokens):
    """One sampled reply, checked against its schema unless it was cut. Returns how it ended."""
    name = list(SCHEMAS)[seed % len(SCHEMAS)]
    offered = {name, "free_text"}
    tools = [function(each, SCHEMAS[each], strict=seed % 7 > 1) for each in sorted(offered)]
    constraint = [
        {"response_format": {"type": "json_schema", "json_schema": {"schema": SCHEMAS[name]}}},
        {"tools": tools, "tool_choice": {"type": "function", "function": {"name": name}}},
        {"tools": tools, "tool_choice": "required", "parallel_tool_calls": seed % 2 == 0},
    ][seed % 3]
    choice = client.chat.completions.create(
        model="any",
        messages=[{"role": "user", "content": f"Make up a short example of {name}."}],
        temperature=1,
        seed=seed,
        max_tokens=max_tokens,
        reasoning_effort="low" if seed % 4 == 0 else "none",
        **constraint,
    ).choices[0]
    for call in choice.message.tool_calls or ():
        assert call.function.name in ({name} if seed % 3 == 1 else offered)
        jsonschema.validate(json.loads(call.function.arguments), SCHEMAS[call.function.name])
    if choice.finish_reason != "length":
        assert choice.finish_reason == ("tool_calls" if seed % 3 else "stop"), choice
    if choice.finish_reason == "stop":
        jsonschema.validate(json.loads(choice.message.content), SCHEMAS[name])
    return choice.finish_reason


@pytest.fixture(scope="module")
def mesh():
    flags = ("--speculative-algorithm", "EAGLE", "--min-handoff-tokens", 64, "--cpu-threads", 1)
    with serve(RECALL, *flags) as mesh:
        yield mesh


def test_reasoning_and_a_call_come_back_from_a_batch_with_plain_requests(mesh):
    client = openai_client(mesh)
    cases = [draw_case(seed, thinking=seed % 4 > 0) for seed in range(8)]

    def ask(number, case):
        effort = "high" if case.thinking else "none"
        options = {"messages": case.messages, "tools": case.tools, "reasoning_effort": effort}
        choice = "required" if number > 4 else "auto"
        return chat(client, number % 2, temperature=0, tool_choice=choice, **options)

    with ThreadPoolExecutor(16) as pool:
        plain = [pool.submit(mesh.complete, case.content, 200, ignore_eos=True) for case in cases]
        choices = list(pool.map(ask, range(8), cases))
        assert [run.result()["usage"]["completion_tokens"] for run in plain] == [200] * 8
    for case, choice in zip(cases, choices, strict=True):
        [call] = choice.message.tool_calls
        assert getattr(choice.message, "reasoning_content", None) == case.reasoning
        assert (call.function.name, choice.finish_reason) == (case.call_name, "tool_calls")
        assert json.loads(call.function.arguments) == case.arguments
    assert mesh.total("kv_bytes_received") > 0
    assert mesh.total("accepted_tokens") > 0


def test_constrained_samples_are_valid_or_cut_under_speculation(mesh):
    client = openai_client(mesh)
    with ThreadPoolExecutor(16) as pool:
        endings = Counter(pool.map(lambda s: constrained_sample(client, s, 200), range(60)))
    assert endings["stop"] and endings["tool_calls"], endings


def test_a_schema_that_cannot_be_enforced_is_refused_by_name(mesh):
    schema = {"type": "array", "uniqueItems": True}
    with pytest.raises(BadRequestError, match="uniqueItems") as refused:
        chat(
            openai_client(mesh),
            True,
            messages=QUESTION,
            response_format={"type": "json_schema", "json_schema": {"schema": schema}},
        )
    assert refused.value.param == "response_format"
