"""DSML, the calls of DeepSeek-V3.2 and V4: XML-like tags that a control token marks.

<｜DSML｜function_calls>
<｜DSML｜invoke name="read_file">
<｜DSML｜parameter name="path" string="true">a.py</｜DSML｜parameter>
<｜DSML｜parameter name="limit" string="false">40</｜DSML｜parameter>
</｜DSML｜invoke>
</｜DSML｜function_calls>

V4 names the outer block `tool_calls`.
"""

from collections.abc import Sequence
from typing import Any

from baton_gateway import jsontext
from baton_gateway.calls.base import CallCollector, CallFormat
from baton_gateway.calls.dsml_grammar import invokes_grammar
from baton_gateway.calls.dsml_reader import read_block
from baton_gateway.calls.dsml_tags import (
    ANY_CLOSER,
    ANY_OPENER,
    CLOSE_INVOKE,
    CLOSE_PARAMETER,
    CLOSE_V4_BLOCK,
    CLOSE_V32_BLOCK,
    MARK,
    OPEN_INVOKE,
    OPEN_PARAMETER,
    OPEN_V4_BLOCK,
    OPEN_V32_BLOCK,
    bare,
)
from baton_gateway.grammars.lark import Lark
from baton_gateway.request import Call, Tool
from baton_gateway.scanner import Scanner, Steps

_V32_DESCRIPTION = f"""\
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
_V4_DESCRIPTION = f"""\
## Tools

You have access to a set of tools to help answer the user's question. You can invoke tools by \
writing a "<{MARK}tool_calls>" block like the following:

<{MARK}tool_calls>
<{MARK}invoke name="$TOOL_NAME">
<{MARK}parameter name="$PARAMETER_NAME" string="true|false">$PARAMETER_VALUE</{MARK}parameter>
...
</{MARK}invoke>
<{MARK}invoke name="$TOOL_NAME2">
...
</{MARK}invoke>
</{MARK}tool_calls>

String parameters should be specified as is and set `string="true"`. For all other types \
(numbers, booleans, arrays, objects), pass the value in JSON format and set `string="false"`.

If thinking_mode is enabled (triggered by <think>), you MUST output your complete reasoning \
inside <think>...</think> BEFORE any tool calls or final response.

Otherwise, output directly after </think> with tool calls or final response.

### Available Tool Schemas

{{}}

You MUST strictly follow the above defined tool name and parameter schemas to invoke tool calls.
"""


class _Dsml(CallFormat):
    """Either generation reads the other's blocks."""

    malformed_openers = (
        ANY_OPENER,
        ANY_CLOSER,
        *map(bare, (OPEN_V32_BLOCK, OPEN_V4_BLOCK, OPEN_INVOKE)),
    )
    after_opener = "\n"
    control_tokens = (MARK,)
    closer: str
    no_arguments: tuple[str, ...]  # the lines of an invoke that has no parameters

    def read(self, scan: Scanner, calls: CallCollector) -> Steps[bool]:
        return read_block(scan, calls)

    def write(self, calls: Sequence[Call]) -> str:
        lines = []
        for call in calls:
            lines.append(f'{OPEN_INVOKE}name="{call.name}">')
            parameters = [_write_parameter(*each) for each in call.arguments.items()]
            lines += parameters or self.no_arguments
            lines.append(CLOSE_INVOKE)
        return "\n\n" + self.opening + "\n".join([*lines, self.closer])

    def grammar(self, lark: Lark, tools: Sequence[Tool], *, parallel: bool) -> str:
        return f"{invokes_grammar(lark, tools, parallel=parallel)} {lark.syntax(self.closer)}"


class DsmlV32(_Dsml):
    name = "deepseekv32"
    aliases = ("deepseek_v32",)
    openers = (OPEN_V32_BLOCK,)
    closer = CLOSE_V32_BLOCK
    no_arguments = ("",)

    def appears_in(self, template: str) -> bool:
        return MARK in template and "tool_calls>" not in template

    def describe(self, tools: Sequence[Tool]) -> str:
        return _V32_DESCRIPTION.format("\n".join(jsontext.dumps(tool.definition) for tool in tools))


class DsmlV4(_Dsml):
    name = "deepseekv4"
    aliases = ("deepseek_v4",)
    openers = (OPEN_V4_BLOCK,)
    closer = CLOSE_V4_BLOCK
    no_arguments = ()

    def describe(self, tools: Sequence[Tool]) -> str:
        return _V4_DESCRIPTION.format("\n".join(map(_as_v4_lists_it, tools)))


def _as_v4_lists_it(tool: Tool) -> str:
    """Always these three keys, in this order."""
    description = tool.definition.get("description", "")
    parameters = tool.definition.get("parameters", {})
    return jsontext.dumps({"name": tool.name, "description": description, "parameters": parameters})


def _write_parameter(name: str, value: Any) -> str:
    is_string = isinstance(value, str)
    head = f'{OPEN_PARAMETER}name="{name}" string="{jsontext.dumps(is_string)}">'
    return head + (value if is_string else jsontext.dumps(value)) + CLOSE_PARAMETER
