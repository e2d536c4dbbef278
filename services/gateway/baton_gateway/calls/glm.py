"""The calls of GLM-4.7 and GLM-5. A string is written as it is, so only the schema gives its type.

<tool_call>read_file<arg_key>path</arg_key><arg_value>a.py</arg_value></tool_call>
"""

from collections.abc import Mapping, Sequence
from typing import Any

from baton_gateway import jsontext
from baton_gateway.calls.base import CallCollector, CallFormat, one_or_more
from baton_gateway.calls.glm_grammar import call_grammar
from baton_gateway.calls.glm_tags import (
    CLOSE_CALL,
    CLOSE_KEY,
    CLOSE_VALUE,
    OPEN_CALL,
    OPEN_KEY,
    OPEN_VALUE,
)
from baton_gateway.calls.json_reader import read_value
from baton_gateway.calls.raw_values import RawArguments
from baton_gateway.grammars import schemas
from baton_gateway.grammars.lark import Lark
from baton_gateway.grammars.value_types import property_types
from baton_gateway.request import Call, Tool
from baton_gateway.scanner import Markers, Scanner, Steps

_DESCRIPTION = f"""\
# Tools

You may call one or more functions to assist with the user query.

You are provided with function signatures within <tools></tools> XML tags:
<tools>
%s
</tools>

For each function call, output the function name and arguments within the following XML format:
{OPEN_CALL}{{function-name}}\
{OPEN_KEY}{{arg-key-1}}{CLOSE_KEY}{OPEN_VALUE}{{arg-value-1}}{CLOSE_VALUE}\
{OPEN_KEY}{{arg-key-2}}{CLOSE_KEY}{OPEN_VALUE}{{arg-value-2}}{CLOSE_VALUE}...{CLOSE_CALL}"""

_OPEN_CALL = Markers(OPEN_CALL)
_CLOSE_CALL = Markers(CLOSE_CALL)
_AFTER_NAME = Markers("<", "{", "\n")
_START_OF_TAG = Markers("<")
_BETWEEN_ARGUMENTS = Markers(OPEN_KEY, CLOSE_KEY, CLOSE_CALL, OPEN_CALL)
_AFTER_KEY = Markers(CLOSE_KEY, OPEN_KEY, OPEN_VALUE)
# GLM-4.5 breaks the line there, and the later models sometimes repeat the key's closer.
_BEFORE_VALUE = Markers(*(gap + OPEN_VALUE for gap in ("", "\n", " ", CLOSE_KEY)))
_CLOSE_VALUE = Markers(CLOSE_VALUE)
_AFTER_VALUE = Markers(CLOSE_VALUE, OPEN_KEY, CLOSE_CALL)

# What comes after a name or a value: a tag, and the key before it if that tag closes one.
_Next = tuple[str, str | None]


class Glm(CallFormat):
    name = "glm47"
    aliases = ("glm", "glm45")
    openers = (OPEN_CALL,)
    control_tokens = (OPEN_KEY, CLOSE_KEY, OPEN_VALUE, CLOSE_VALUE, OPEN_CALL, CLOSE_CALL)

    def describe(self, tools: Sequence[Tool]) -> str:
        return _DESCRIPTION % "\n".join(map(_describe_tool, tools))

    def read(self, scan: Scanner, calls: CallCollector) -> Steps[bool]:
        yield from scan.accept(_OPEN_CALL)
        yield from scan.skip_space()
        name, end = yield from scan.read(_AFTER_NAME)
        scan.put_back(end or "")
        tag = yield from scan.accept_after_space(_BETWEEN_ARGUMENTS)
        if tag is None:
            return (yield from _read_json_body(scan, calls, name.strip()))
        key = ""
        if tag == CLOSE_KEY:
            name, key = _split_off_key(name.strip(), calls.tools)
        if not calls.begin(name.strip(), marked=False):
            scan.put_back(tag)
            return False
        return (yield from _read_arguments(scan, calls, key, tag))

    def write(self, calls: Sequence[Call]) -> str:
        return "".join(map(_write_call, calls))

    def grammar(self, lark: Lark, tools: Sequence[Tool], *, parallel: bool) -> str:
        return one_or_more(call_grammar(lark, tools), lark.syntax(OPEN_CALL), parallel=parallel)


def _describe_tool(tool: Tool) -> str:
    return jsontext.dumps({key: each for key, each in tool.definition.items() if key != "strict"})


def _write_call(call: Call) -> str:
    arguments = "".join(_write_argument(*each) for each in call.arguments.items())
    return OPEN_CALL + call.name + arguments + CLOSE_CALL


def _write_argument(key: str, value: Any) -> str:
    text = value if isinstance(value, str) else jsontext.dumps(value)
    return OPEN_KEY + key + CLOSE_KEY + OPEN_VALUE + text + CLOSE_VALUE


# Reading


def _split_off_key(text: str, tools: Mapping[str, Tool]) -> tuple[str, str]:
    """A name and a key with no tag between them. A tool that declares the key wins."""
    splits = [(name, text.removeprefix(name).strip()) for name in tools if text.startswith(name)]

    def likelihood(split: tuple[str, str]) -> tuple[bool, int]:
        name, key = split
        return key in schemas.properties(tools[name].parameters), len(name)

    return max(splits, key=likelihood, default=("", ""))


def _read_json_body(scan: Scanner, calls: CallCollector, name: str) -> Steps[bool]:
    """What the grammar asks for where tags cannot keep to the schema."""
    if (yield from scan.peek()) != "{" or not calls.begin(name, marked=False):
        return False
    if not (yield from read_value(scan, calls.write)):
        return False
    yield from scan.accept_after_space(_CLOSE_CALL)
    return calls.end()


def _read_arguments(scan: Scanner, calls: CallCollector, key: str, tag: str | None) -> Steps[bool]:
    arguments = RawArguments(calls)
    while tag in (OPEN_KEY, CLOSE_KEY):
        calls.was_repaired |= tag != OPEN_KEY
        while tag == OPEN_KEY:
            key, tag = yield from scan.read(_AFTER_KEY)
        if tag is None:
            return False
        is_intact = tag == CLOSE_KEY and (yield from scan.accept(_BEFORE_VALUE)) is not None
        calls.was_repaired |= not is_intact
        arguments.begin_value(key, property_types(calls.schema, key))
        following = yield from _read_raw_value(scan, calls, arguments)
        if following is None:
            return False
        arguments.end_value()
        key, tag = following
    if tag != CLOSE_CALL:
        scan.put_back(tag or "")
        calls.was_repaired = True
        if not arguments.has_required:
            return False
    arguments.close()
    return calls.end()


def _read_raw_value(
    scan: Scanner, calls: CallCollector, arguments: RawArguments
) -> Steps[_Next | None]:
    """A value may quote any tag, or lack its closer. What follows a tag says if it ends there."""
    declared = schemas.properties(calls.schema)
    ends = _AFTER_VALUE if calls.repairs else _CLOSE_VALUE
    while end := (yield from scan.until(ends, arguments.write)):
        between, start_of_tag = yield from scan.read(_START_OF_TAG)
        scan.put_back(start_of_tag or "")
        tag = yield from scan.accept(_BETWEEN_ARGUMENTS)
        if scan.truncated and scan.ran_out:
            return None
        word = between.strip()
        is_key = tag == CLOSE_KEY and word in declared and word not in arguments.given
        at_tag = not word and tag not in (None, CLOSE_KEY)
        at_end = not word and start_of_tag is None
        if is_key and end != CLOSE_CALL:
            return word, tag
        if end == CLOSE_VALUE and (at_tag or at_end):
            return "", tag
        if end == CLOSE_CALL and (at_end or (at_tag and tag == OPEN_CALL)):
            scan.put_back(tag or "")
            calls.was_repaired = True
            return "", CLOSE_CALL
        scan.put_back(tag or "")
        arguments.write(end + between)
    return None
