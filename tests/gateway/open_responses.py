"""Checks all that a gateway writes on the Responses routes against the Open Responses schema.

OpenAI's API has more than that schema: custom tools, namespaces and items that change the
configuration. Those are checked against the types in OpenAI's SDK instead. Reasoning events differ
only in name.
"""

import json
import os
from functools import cache
from pathlib import Path

import pytest
from jsonschema import Draft202012Validator
from openai.types import responses as sdk
from pydantic import TypeAdapter

from baton_gateway import service

EXTENSIONS = {
    "custom_tool_call": sdk.ResponseItem,
    "custom_tool_call_output": sdk.ResponseItem,
    "additional_tools": sdk.ResponseItem,
    "configuration_update": sdk.ResponseItem,
    "response.custom_tool_call_input.delta": sdk.ResponseStreamEvent,
    "response.custom_tool_call_input.done": sdk.ResponseStreamEvent,
}
OPENAI_NAMES = {
    "response.reasoning_text.delta": "response.reasoning.delta",
    "response.reasoning_text.done": "response.reasoning.done",
}
adapter = cache(TypeAdapter)


class OpenResponses:
    def __init__(self, public_data):
        document = json.loads((public_data / "open-responses" / "openapi.json").read_text())
        self._root = Draft202012Validator(document)
        self._schemas = document["components"]["schemas"]
        self._events = {
            schema["properties"]["type"]["enum"][0]: name
            for name, schema in self._schemas.items()
            if name.endswith("StreamingEvent")
        }

    def check_body(self, body, is_strict):
        """A strict client has asked for Open Responses by its header."""
        if not body.startswith(b"event:"):
            return self.check_json(json.loads(body))
        lines = [line for line in body.split(b"\n") if line.startswith(b"data: {")]
        for number, event in enumerate(json.loads(line[6:]) for line in lines):
            assert event["sequence_number"] == number
            if not is_strict:
                event["type"] = OPENAI_NAMES.get(event["type"], event["type"])
            self.check_event(event)
        return None

    def check_json(self, reply):
        if reply["object"] == "list":
            for item in without_extensions(reply["data"]):
                self._check("ItemField", item)
        elif "deleted" not in reply:
            self._check("ResponseResource", standard_part(reply))

    def check_event(self, event):
        if not without_extensions([event]):
            return
        if "response" in event:
            event = event | {"response": standard_part(event["response"])}
        if "item" in event and not without_extensions([event["item"]]):
            event = event | {"item": None}
        self._check(self._events[event["type"]], event)

    def _check(self, name, value):
        self._root.evolve(schema=self._schemas[name]).validate(value)


def without_extensions(values):
    for value in values:
        if value["type"] in EXTENSIONS:
            adapter(EXTENSIONS[value["type"]]).validate_python(value)
    return [value for value in values if value["type"] not in EXTENSIONS]


def functions_among(tools, sdk_type):
    for tool in tools:
        if tool["type"] != "function":
            assert tool["type"] in ("custom", "namespace")
            adapter(sdk_type).validate_python(tool)
    return [tool for tool in tools if tool["type"] == "function"]


def standard_part(response):
    choice = response["tool_choice"]
    if isinstance(choice, dict) and "tools" in choice:
        choice = choice | {"tools": functions_among(choice["tools"], sdk.ToolChoiceCustom)}
    elif isinstance(choice, dict) and not functions_among([choice], sdk.ToolChoiceCustom):
        choice = "required"
    return response | {
        "output": without_extensions(response["output"]),
        "tools": functions_among(response["tools"], sdk.Tool),
        "tool_choice": choice,
    }


@cache
def schema():
    return OpenResponses(Path(os.environ["BATON_TEST_DATA"]))


@pytest.fixture(autouse=True)
def responses_written(monkeypatch):
    """It taps the gateway's own app, so no test and no client can go round it."""
    written = []
    create_app = service.create_app

    def create_tapped_app(gateway):
        app = create_app(gateway)

        async def tapped(scope, receive, send):
            chunks = []

            async def tap(message):
                if message.get("status") == 200:
                    written.append((chunks, b"openresponses-version" in dict(scope["headers"])))
                chunks.append(message.get("body", b""))
                await send(message)

            await app(scope, receive, tap if scope["path"].startswith("/v1/responses") else send)

        return tapped

    monkeypatch.setattr(service, "create_app", create_tapped_app)
    yield written
    if "BATON_TEST_DATA" in os.environ:
        for chunks, is_strict in written:
            if body := b"".join(chunks):  # or the client left first
                schema().check_body(body, is_strict)
