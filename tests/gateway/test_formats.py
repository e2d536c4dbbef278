"""Each field for an output format, on a real worker whose model would say something else."""

import json
import re

from tests.gateway.harness import HELLO, READ_FILE, gateway, tool
from tests.mesh.local import started

SCHEMA = {"type": "object", "properties": {"a": {"const": 7}}, "required": ["a"]}
SCHEMA |= {"additionalProperties": False}
GRAMMAR = 'root ::= "yes " [0-9] | "no " [0-9]'
JSON = r'\s*\{\s*"a"\s*:\s*7\s*\}'
FORMATS = [
    ({"response_format": {"type": "json_schema", "json_schema": {"schema": SCHEMA}}}, JSON),
    ({"json_schema": json.dumps(SCHEMA)}, JSON),
    ({"guided_json": SCHEMA}, JSON),
    ({"structured_outputs": {"json": SCHEMA}}, JSON),
    *(({name: r"#\d{3}"}, r"#\d{3}") for name in ("regex", "guided_regex")),
    ({"structured_outputs": {"regex": r"#\d{3}"}, "regex": r"#\d{3}"}, r"#\d{3}"),
    *(({name: GRAMMAR}, r"(yes|no) \d") for name in ("ebnf", "guided_grammar")),
    ({"structured_outputs": {"grammar": GRAMMAR}}, r"(yes|no) \d"),
    ({"guided_choice": ["a.b", "größe"]}, r"a\.b|größe"),
    ({"structured_outputs": {"choice": ["a.b", "größe"]}, "ignore_eos": True}, r"a\.b|größe"),
]


async def test_every_spelling_holds_the_reply_on_both_routes():
    async with started("decode") as workers, gateway(*workers) as http:

        async def choice(path, **body):
            response = await http.post(path, json={"max_tokens": 99, "temperature": 0} | body)
            assert response.status_code == 200, response.text
            return response.json()["choices"][0]

        for fields, pattern in FORMATS:
            text = await choice("/v1/completions", prompt="Hello", **fields)
            chat = await choice("/v1/chat/completions", messages=HELLO, **fields)
            assert (text["finish_reason"], chat["finish_reason"]) == ("stop", "stop"), fields
            assert re.fullmatch(pattern, text["text"]), (fields, text)
            assert re.fullmatch(pattern, chat["message"]["content"]), (fields, chat)

        any_object = {"structured_outputs": {"json_object": True}}
        assert (await choice("/v1/completions", prompt="a", **any_object))["text"].lstrip()[
            0
        ] == "{"

        tools = [READ_FILE, tool("wait"), tool("stop")]
        for name in ("wait", "stop"):
            allowed = {"mode": "required", "tools": [{"function": {"name": name}}]}
            tool_choice = {"type": "allowed_tools", "allowed_tools": allowed}
            body = {"messages": HELLO, "tools": tools, "tool_choice": tool_choice}
            reply = await choice("/v1/chat/completions", **body, parallel_tool_calls=False)
            assert [call["function"]["name"] for call in reply["message"]["tool_calls"]] == [name]

        response = await http.post("/v1/completions", json={"prompt": "a", "guided_regex": "("})
        assert (response.status_code, response.json()["error"]["param"]) == (400, "guided_regex")
