import json
import re

import grpc

from baton_gateway import limits
from tests.gateway.harness import CONTEXT, HELLO, READ_FILE
from tests.gateway.samples import function

CHAT = "/v1/chat/completions"
TEXT = "/v1/completions"
RESPONSES = "/v1/responses"
MESSAGES = "/v1/messages"
GOOD = {
    CHAT: {"messages": HELLO},
    TEXT: {"prompt": "a"},
    RESPONSES: {"input": "a"},
    MESSAGES: {"messages": HELLO},
}
IMAGE = [{"role": "user", "content": [{"type": "image", "source": {}}]}]
HUGE = {"description": "x" * limits.SCHEMA_BYTES}

BAD_FIELDS = [
    (CHAT, {"messages": None}, "messages"),
    (CHAT, {"messages": []}, "messages"),
    (CHAT, {"messages": [{"role": "wizard", "content": "a"}]}, "messages[0].role"),
    (CHAT, {"messages": [{"role": "user"}]}, "messages[0]"),
    (CHAT, {"messages": IMAGE}, "messages[0].content[0].type"),
    (CHAT, {"temperature": -1}, "temperature"),
    (CHAT, {"top_p": "high"}, "top_p"),
    (CHAT, {"max_completion_tokens": 0}, "max_completion_tokens"),
    (CHAT, {"n": limits.CHOICES + 1}, "n"),
    (CHAT, {"logit_bias": {"99999": 1}}, "logit_bias"),
    (CHAT, {"top_logprobs": 2}, "top_logprobs"),
    (CHAT, {"stop": ["a"] * (limits.STOP_STRINGS + 1)}, "stop"),
    (CHAT, {"functions": [{"name": "a"}]}, "functions"),
    (CHAT, {"min_tokens": 3, "max_tokens": 2}, "min_tokens"),
    (CHAT, {"prompt_logprobs": 1}, "prompt_logprobs"),
    (CHAT, {"logit_bias": {str(2**61): 1}}, f"logit_bias.{2**61}"),
    (CHAT, {"regex": "a", "guided_choice": ["a"]}, "guided_choice"),
    (CHAT, {"guided_choice": []}, "guided_choice"),
    (CHAT, {"guided_json": "{"}, "guided_json"),
    (CHAT, {"tools": [{"type": "custom", "custom": {"name": "a"}}]}, "tools[0].type"),
    (CHAT, {"tools": [{"type": "function", "name": "a"}]}, "tools[0].function"),
    (
        CHAT,
        {"tools": [{"type": "web_search"}], "tool_choice": {"type": "web_search"}},
        "tool_choice",
    ),
    (CHAT, {"tools": [READ_FILE] * 2}, "tools"),
    (CHAT, {"tools": [function(f"f{i}", {}) for i in range(limits.TOOLS + 1)]}, "tools"),
    (CHAT, {"tools": [function("f", HUGE)]}, "tools"),
    (CHAT, {"tools": [function('a">', {})]}, "tools[0].function.name"),
    (CHAT, {"tool_choice": "required"}, "tool_choice"),
    (CHAT, {"tools": [READ_FILE], "tool_choice": {"function": {"name": "f"}}}, "tool_choice"),
    (CHAT, {"response_format": {"type": "json_schema"}}, "response_format"),
    (CHAT, {"continue_final_message": True}, "messages"),
    (TEXT, {"prompt": ""}, "prompt"),
    (TEXT, {"prompt": []}, "prompt"),
    (TEXT, {"prompt": [1, 2**40]}, "prompt"),
    (TEXT, {"prompt": [[1], []]}, "prompt"),
    (TEXT, {"prompt": ["a"] * 9, "n": 128}, "prompt"),
    (TEXT, {"logprobs": 21}, "logprobs"),
    (TEXT, {"suffix": "a"}, "suffix"),
    (TEXT, {"stop_token_ids": [-1]}, "stop_token_ids"),
    (RESPONSES, {"input": []}, "input"),
    (RESPONSES, {"background": True}, "background"),
    (RESPONSES, {"tools": [{"type": "funtion", "name": "f"}]}, "tools[0]"),
    (RESPONSES, {"input": [{"type": "mesage"}]}, "input[0]"),
    (RESPONSES, {"input": IMAGE}, "input[0].content[0].type"),
    (MESSAGES, {"messages": IMAGE}, "messages[0].content[0].type"),
    (MESSAGES, {"tools": [{"type": "function", "name": "f"}]}, "tools[0].type"),
    (MESSAGES, {"top_k": 2**40}, "top_k"),
]


async def refusal(http, path, status=400, **request):
    response = await http.post(path, **request)
    assert response.status_code == status, response.text
    assert (response.json().get("type") == "error") == (path == MESSAGES)
    return response.json()["error"]


async def test_a_bad_field_is_named_before_any_stream_starts(http, worker):
    for path, change, field in BAD_FIELDS:
        error = await refusal(http, path, json=GOOD[path] | {"stream": True} | change)
        assert (error["type"], error["param"]) == ("invalid_request_error", field), error
    assert not worker.requests


async def test_a_field_with_two_forms_is_told_the_limit_of_the_one_it_used(http):
    for stop, limit in (["a"] * 65, limits.STOP_STRINGS), ("a" * 1025, limits.STOP_LENGTH):
        error = await refusal(http, CHAT, json=GOOD[CHAT] | {"stop": stop})
        assert f"at most {limit}" in error["message"]


async def test_a_body_that_is_no_request_is_refused_in_each_dialect(http):
    deep = b'{"a":' * limits.NESTING + b"[]" + b"}" * limits.NESTING
    for path in GOOD:
        for content, cause in [
            (b"", "JSON"),
            (b"[]", "JSON object"),
            (b'{"a": "\xff"}', "utf-8"),
            (b'{"temperature": NaN}', "NaN"),
            (deep, "deeper"),
            (b"[" * 100_000, "deeper"),
            (b"[" + b"1," * limits.VALUES + b"1]", "values"),
            (b"[" + b"{}," * limits.CONTAINERS + b"1]", "arrays and objects"),
            (b"{" + b'"a":1,' * limits.KEYS + b'"a":1}', f"{limits.KEYS} keys"),
        ]:
            assert cause in (await refusal(http, path, content=content))["message"]


async def test_an_oversized_body_is_refused_with_or_without_a_length(http):
    async def chunks():
        for _ in range(17):
            yield b" " * (1 << 20)

    for path, content in ((CHAT, b" " * (limits.BODY_BYTES + 1)), (MESSAGES, chunks())):
        error = await refusal(http, path, 413, content=content)
        assert str(limits.BODY_BYTES) in error["message"]


async def test_an_overlong_prompt_is_refused_with_both_numbers(http):
    for body, count in [
        ({"prompt": [5] * 5000}, "5000"),
        ({"prompt": [5] * 4000, "max_tokens": 200}, "4000"),
        ({"prompt": '\\"{,' * limits.VALUES}, "more than"),
    ]:
        error = await refusal(http, TEXT, json=body)
        assert error["code"] == "context_length_exceeded"
        assert str(CONTEXT) in error["message"]
        assert count in error["message"]
        assert error["message"].startswith("This model's maximum context length is")
    long_chat = {"messages": [{"role": "user", "content": "Z" * CONTEXT}]}
    error = await refusal(http, CHAT, json=long_chat)
    assert (error["code"], error["param"]) == ("context_length_exceeded", "messages")
    error = await refusal(http, MESSAGES, json=long_chat)
    assert re.search(rf"prompt is too long: \d+ tokens > {CONTEXT - 1} maximum", error["message"])


async def test_what_real_clients_send_is_tolerated(http, worker):
    message = {"role": "user", "content": "cut \ud83d, whole 🚀, \\ud83d", "type": "text"}
    body = {"messages": [message], "model": "any", "tools": None, "store": False, "best_of": 1}
    for encoding in ("utf-8", "utf-8-sig", "utf-16"):
        response = await http.post(CHAT, content=json.dumps(body).encode(encoding))
        assert response.status_code == 200
        assert "cut \ufffd, whole 🚀, \\ud83d" in worker.prompt


async def test_a_grammar_that_the_worker_refuses_is_a_400_even_when_streaming(http, worker):
    worker.refusal = (grpc.StatusCode.INVALID_ARGUMENT, "too complex")
    body = {"messages": HELLO, "stream": True, "response_format": {"type": "json_object"}}
    error = await refusal(http, CHAT, json=body)
    assert (error["message"], error["param"]) == ("too complex", "response_format")


async def test_wrong_routes_and_headers_get_the_error_shape(http):
    assert "/v1/embeddings" in (await refusal(http, "/v1/embeddings", 404))["message"]
    assert (await http.get(MESSAGES)).json()["type"] == "error"
    error = await refusal(http, TEXT, json=GOOD[TEXT], headers={"x-session-id": "s" * 999})
    assert error["param"] == "x-session-id"


async def test_the_openapi_spec_describes_every_body(http):
    spec = (await http.get("/openapi.json")).json()
    for path in GOOD:
        schema = spec["paths"][path]["post"]["requestBody"]["content"]["application/json"]["schema"]
        fields = spec["components"]["schemas"][schema["$ref"].rpartition("/")[2]]["properties"]
        assert GOOD[path].keys() <= fields.keys()
