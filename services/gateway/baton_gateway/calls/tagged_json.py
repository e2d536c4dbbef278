"""Calls as JSON objects with a `name` and `arguments`, after a tag: Hermes and granite."""

import json
from collections.abc import Sequence

from baton_gateway import jsontext
from baton_gateway.calls.base import (
    CallCollector,
    CallFormat,
    arguments_grammar,
    as_declared,
    one_or_more,
)
from baton_gateway.calls.json_reader import read_value, read_whole_value
from baton_gateway.grammars.lark import Lark, either, string
from baton_gateway.request import Call, Tool
from baton_gateway.scanner import Markers, Scanner, Steps

OPEN = "<tool_call>"
CLOSE = "</tool_call>"
GRANITE_OPEN = "<|tool_call|>"

_OPENERS = Markers(OPEN, GRANITE_OPEN)
_CLOSE = Markers(CLOSE)
_OPEN_LIST = Markers("[")
_CLOSE_LIST = Markers("]")
_OPEN_OBJECT = Markers("{")
_CLOSE_OBJECT = Markers("}")
_COMMA = Markers(",")
_COLON = Markers(":")
_ARGUMENT_KEYS = ('"arguments"', '"parameters"')

_HERMES_DESCRIPTION = f"""\
# Tools

You may call one or more functions to assist with the user query.

You are provided with function signatures within <tools></tools> XML tags:
<tools>
%s
</tools>

For each function call, return a json object with function name and arguments within \
{OPEN}{CLOSE} XML tags:
{OPEN}
{{"name": <function-name>, "arguments": <args-json-object>}}
{CLOSE}"""
_GRANITE_INSTRUCTIONS = f"""\
You are a helpful AI assistant with access to the following tools. When a tool is required to \
answer the user's query, respond with {GRANITE_OPEN} followed by a JSON list of tools used. If a \
tool does not exist in the provided list of tools, notify the user that you do not have the \
ability to fulfill the request."""


class _TaggedJson(CallFormat):
    """Each family strays into the other's form, so both read an object or a list, closed or not."""

    def read(self, scan: Scanner, calls: CallCollector) -> Steps[bool]:
        marked = (yield from scan.accept(_OPENERS)) == GRANITE_OPEN
        listed = yield from scan.accept_after_space(_OPEN_LIST)
        while (yield from scan.accept_after_space(_OPEN_OBJECT)):
            if not (yield from _read_call(scan, calls, marked=marked)):
                return False
            yield from scan.accept_after_space(_CLOSE_OBJECT)
            yield from scan.accept_after_space(_COMMA)
        if not calls.count:
            return False
        if listed:
            yield from scan.accept(_CLOSE_LIST)
        yield from scan.accept_after_space(_CLOSE)
        return True


def _read_call(scan: Scanner, calls: CallCollector, *, marked: bool) -> Steps[bool]:
    """Read an object's members. The arguments stream if the name came before them."""
    name = ""
    arguments = None
    streamed = False
    while True:
        yield from scan.skip_space()
        key = yield from read_whole_value(scan)
        if key is None or not (yield from scan.accept_after_space(_COLON)):
            return False
        yield from scan.skip_space()
        if key in _ARGUMENT_KEYS and name and not streamed and (yield from scan.peek()) == "{":
            streamed = calls.begin(name, marked=marked)
            if not (streamed and (yield from read_value(scan, calls.write))):
                return False
        elif (value := (yield from read_whole_value(scan))) is None:
            return False
        elif key == '"name"':
            name = _as_string(value)
        elif key in _ARGUMENT_KEYS:
            arguments = value
        if not (yield from scan.accept_after_space(_COMMA)):
            break
    if streamed:
        return calls.end()
    if arguments is None and (yield from scan.peek()) != "}":
        return False  # they may have been still to come
    parsed = jsontext.load_object("{}" if arguments in (None, "null") else arguments)
    if parsed is None or not calls.begin(name, marked=marked):
        return False
    calls.write(arguments if arguments and arguments[0] == "{" else jsontext.dumps(parsed))
    return calls.end()


def _as_string(value: str) -> str:
    try:
        parsed = jsontext.loads(value)
    except ValueError:
        return ""
    return parsed if isinstance(parsed, str) else ""


def _as_object(call: Call) -> dict[str, object]:
    return {"name": call.name, "arguments": call.arguments}


def _name_first(lark: Lark, tool: Tool) -> str:
    head = f'{{"name": {jsontext.dumps(tool.name)}, "arguments": '
    return f'{string(head)} {arguments_grammar(lark, tool)} "}}"'


class Hermes(_TaggedJson):
    name = "hermes"
    aliases = ("qwen", "qwen25")
    openers = (OPEN,)
    control_tokens = (OPEN, CLOSE)

    def appears_in(self, template: str) -> bool:
        """Other families put XML in the same tags."""
        return super().appears_in(template) and '"arguments":' in template.replace("\\", "")

    def describe(self, tools: Sequence[Tool]) -> str:
        return _HERMES_DESCRIPTION % "\n".join(jsontext.dumps(as_declared(tool)) for tool in tools)

    def write(self, calls: Sequence[Call]) -> str:
        return "\n".join(f"{OPEN}\n{jsontext.dumps(_as_object(call))}\n{CLOSE}" for call in calls)

    def grammar(self, lark: Lark, tools: Sequence[Tool], *, parallel: bool) -> str:
        body = either(_name_first(lark, tool) for tool in tools)
        call = lark.rule(rf'"\n" {body} "\n" {lark.syntax(CLOSE)}')
        return one_or_more(call, lark.syntax(f"\n{OPEN}"), parallel=parallel)


class Granite(_TaggedJson):
    name = "granite"
    openers = (GRANITE_OPEN, OPEN)  # the template asks for the first; granite 3.1 writes the second
    control_tokens = (GRANITE_OPEN,)

    def describe(self, tools: Sequence[Tool]) -> str:
        listed = json.dumps([as_declared(tool) for tool in tools], ensure_ascii=False, indent=4)
        return f"{_GRANITE_INSTRUCTIONS}\n\n{listed}"

    def write(self, calls: Sequence[Call]) -> str:
        return GRANITE_OPEN + jsontext.dumps([_as_object(call) for call in calls])

    def grammar(self, lark: Lark, tools: Sequence[Tool], *, parallel: bool) -> str:
        call = lark.rule(either(_name_first(lark, tool) for tool in tools))
        return f'"[" {one_or_more(call, string(", "), parallel=parallel)} "]"'
