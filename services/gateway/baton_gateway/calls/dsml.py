"""DSML, the calls of DeepSeek-V3.2: XML-like tags that a control token marks.

<｜DSML｜function_calls>
<｜DSML｜invoke name="read_file">
<｜DSML｜parameter name="path" string="true">a.py</｜DSML｜parameter>
<｜DSML｜parameter name="limit" string="false">40</｜DSML｜parameter>
</｜DSML｜invoke>
</｜DSML｜function_calls>
"""

import re
from collections.abc import Sequence
from typing import Any

from baton_gateway import jsontext
from baton_gateway.calls.base import CallCollector, CallFormat
from baton_gateway.calls.dsml_grammar import block_grammar
from baton_gateway.calls.dsml_tags import (
    CLOSE_BLOCK,
    CLOSE_INVOKE,
    CLOSE_PARAMETER,
    MARK,
    OPEN_BLOCK,
    OPEN_INVOKE,
    OPEN_PARAMETER,
)
from baton_gateway.calls.json_reader import read_value
from baton_gateway.grammars import schemas
from baton_gateway.grammars.lark import Lark
from baton_gateway.request import Call, Tool
from baton_gateway.scanner import Markers, Scanner, Sink, Steps

_DESCRIPTION = f"""\
## Tools

You have access to a set of tools you can use to answer the user's question.
You can invoke functions by writing a "<{MARK}function_calls>" block like the following as part \
of your reply to the user:
<{MARK}function_calls>
<{MARK}invoke name="$FUNCTION_NAME">
<{MARK}parameter name="$PARAMETER_NAME" string="true|false">$PARAMETER_VALUE</{MARK}parameter>
...
</{MARK}invoke>
<{MARK}invoke name="$FUNCTION_NAME2">
...
</{MARK}invoke>
</{MARK}function_calls>

String and scalar parameters should be specified as is without any escaping or quotes, while \
lists and objects should use JSON format. The "string" attribute should be set to "true" for \
string type parameters and "false" for other types (numbers, booleans, arrays, objects).

If the thinking_mode is enabled, then after function results you should strongly consider \
outputting a thinking block. Here is an example:

<{MARK}function_calls>
...
</{MARK}function_calls>

<function_results>
...
</function_results>

<think>...thinking about results</think>

Here are the functions available in JSONSchema format:
<functions>
{{}}
</functions>
"""


def _bare(tag: str) -> str:
    return tag.replace(MARK, "")


def _marked_or_bare(*tags: str) -> Markers:
    return Markers(*tags, *map(_bare, tags))


_OPEN_BLOCK = _marked_or_bare(OPEN_BLOCK)
_CLOSE_BLOCK = _marked_or_bare(CLOSE_BLOCK)
_OPEN_INVOKE = _marked_or_bare(OPEN_INVOKE)
_STRUCTURE = (OPEN_PARAMETER, CLOSE_INVOKE, OPEN_INVOKE, CLOSE_BLOCK)
_IN_INVOKE = _marked_or_bare(*_STRUCTURE)
# A value cannot hold a marked tag, so one ends it even if the closer is missing or bare.
_GAPS = ("", "\n", "</parameter>", "</parameter>\n", "</parameter>\n</invoke>\n")
_NEXT_TAG = {gap + tag: tag for gap in _GAPS for tag in _STRUCTURE}
# Bare closers are text within a marked value, unless the output ends with them.
_BARE_ENDINGS = ("</parameter>\n</invoke>", "</parameter>\n</invoke>\n</function_calls>")
_AFTER_MARKED_VALUE = Markers(CLOSE_PARAMETER, *_NEXT_TAG, *_BARE_ENDINGS)
_AFTER_BARE_VALUE = Markers(CLOSE_PARAMETER, _bare(CLOSE_PARAMETER), *_NEXT_TAG)
_IN_TAG = Markers(">", "\n", '"')
_IN_ATTRIBUTE = Markers('"', "\n", MARK)
_ATTRIBUTE = re.compile(r"""\b(name|string)\s*=\s*(?:"([^"]*)"|'([^']*)'|([\w.-]+))""")


class Dsml(CallFormat):
    name = "deepseekv32"
    openers = (OPEN_BLOCK,)
    malformed_openers = (OPEN_INVOKE, _bare(OPEN_BLOCK), _bare(OPEN_INVOKE))
    control_tokens = (MARK,)

    def describe(self, tools: Sequence[Tool]) -> str:
        return _DESCRIPTION.format("\n".join(jsontext.dumps(tool.definition) for tool in tools))

    def read(self, scan: Scanner, calls: CallCollector) -> Steps[bool]:
        block = (yield from scan.accept(_OPEN_BLOCK)) or ""
        on_own_line = calls.starts_line or (block and (yield from scan.peek()) == "\n")
        while invoke := (yield from scan.accept_after_space(_OPEN_INVOKE)):
            marked = MARK in block + invoke
            if not (marked or on_own_line):
                return False
            if not (yield from _read_invoke(scan, calls, marked=marked)):
                return False
        yield from scan.accept(_CLOSE_BLOCK)
        return calls.count > 0

    def write(self, calls: Sequence[Call]) -> str:
        lines = [OPEN_BLOCK]
        for call in calls:
            parameters = "\n".join(_write_parameter(*each) for each in call.arguments.items())
            lines += [f'{OPEN_INVOKE}name="{call.name}">', parameters, CLOSE_INVOKE]
        return "\n\n" + "\n".join([*lines, CLOSE_BLOCK])

    def grammar(self, lark: Lark, tools: Sequence[Tool], *, parallel: bool) -> str:
        return block_grammar(lark, tools, parallel=parallel)


def _write_parameter(name: str, value: Any) -> str:
    is_string = isinstance(value, str)
    head = f'{OPEN_PARAMETER}name="{name}" string="{jsontext.dumps(is_string)}">'
    return head + (value if is_string else jsontext.dumps(value)) + CLOSE_PARAMETER


# Reading


def _read_invoke(scan: Scanner, calls: CallCollector, *, marked: bool) -> Steps[bool]:
    attributes = yield from _read_attributes(scan)
    if attributes is None:
        return False
    name = attributes["name"]
    if "/" in attributes:
        return calls.begin(name, marked=marked) and calls.end()
    tag = yield from scan.accept_after_space(_IN_INVOKE)
    has_json_body = tag is None and (yield from scan.peek()) == "{"
    if not (tag or has_json_body) or not calls.begin(name, marked=marked):
        return False
    if has_json_body:
        if not (yield from read_value(scan, calls.write)):
            return False
        tag = yield from scan.accept_after_space(_IN_INVOKE)
        return _close_invoke(scan, calls, tag)
    given: set[str] = set()
    while tag and tag.endswith("parameter "):
        attributes = yield from _read_attributes(scan)
        if attributes is None:
            return False
        calls.write(f"{', ' if given else '{'}{jsontext.dumps(attributes['name'])}: ")
        given.add(attributes["name"])
        if not (yield from _read_parameter(scan, calls, attributes, marked=MARK in tag)):
            return False
        tag = yield from scan.accept_after_space(_IN_INVOKE)
    # With no tag to end it, a call is whole only if the model meant to stop and gave all it must.
    if tag is None and not (
        scan.ran_out and not scan.truncated and schemas.required(calls.schema) <= given
    ):
        return False
    calls.write("}" if given else "{}")
    return _close_invoke(scan, calls, tag)


def _close_invoke(scan: Scanner, calls: CallCollector, tag: str | None) -> bool:
    if tag and not tag.endswith("invoke>"):
        scan.put_back(tag)  # the closer was left out
    calls.was_repaired |= tag != CLOSE_INVOKE
    return calls.end()


def _read_attributes(scan: Scanner) -> Steps[dict[str, str] | None]:
    """The rest of an opening tag, which must have a name. The key "/" says it closes itself."""
    pieces: list[str] = []
    while (marker := (yield from scan.until(_IN_TAG, pieces.append))) == '"':
        value, marker = yield from scan.read(_IN_ATTRIBUTE)
        if marker != '"':
            return None
        pieces.append(f'"{value}"')
    text = "".join(pieces)
    attributes = {key: "".join(forms) for key, *forms in _ATTRIBUTE.findall(text)}
    if text.rstrip().endswith("/"):
        attributes["/"] = ""
    return attributes if marker == ">" and "name" in attributes else None


def _read_parameter(
    scan: Scanner, calls: CallCollector, attributes: dict[str, str], *, marked: bool
) -> Steps[bool]:
    """Write a value as JSON. Strings stream; anything else is checked first."""
    declared = schemas.properties(calls.schema).get(attributes["name"])
    is_string = attributes.get("string", "").lower()
    types = set() if is_string in ("true", "false") else schemas.types(declared, calls.schema)
    if is_string == "true" or types == {"string"}:
        calls.write('"')
        closed = yield from _read_raw_value(
            scan, lambda text: calls.write(jsontext.dumps(text)[1:-1]), marked=marked
        )
        if closed:
            calls.write('"')
        return closed
    pieces: list[str] = []
    closed = yield from _read_raw_value(scan, pieces.append, marked=marked)
    if closed:
        calls.write(_as_json("".join(pieces), types))
    return closed


def _read_raw_value(scan: Scanner, sink: Sink, *, marked: bool) -> Steps[bool]:
    ends = _AFTER_MARKED_VALUE if marked else _AFTER_BARE_VALUE
    while True:
        end = yield from scan.until(ends, sink)
        if end not in _BARE_ENDINGS or not (yield from scan.peek()):
            break
        sink(end)
    scan.put_back(_NEXT_TAG.get(end or "", ""))
    return end is not None


def _as_json(text: str, types: set[str]) -> str:
    """`text` itself if it is JSON, unless only a string would fit the schema's `types`."""
    try:
        found = schemas.type_of(jsontext.loads(text))
    except ValueError:
        return jsontext.dumps(text)
    if "string" in types and (found == "string" or found not in types):
        return jsontext.dumps(text)
    return text.strip()
