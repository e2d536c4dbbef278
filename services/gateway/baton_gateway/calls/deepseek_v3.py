"""The calls of DeepSeek-V3, R1 and V3.1: a name and JSON arguments between control tokens."""

from abc import abstractmethod
from collections.abc import Sequence

from baton_gateway import jsontext
from baton_gateway.calls.base import (
    CallCollector,
    CallFormat,
    arguments_grammar,
    as_declared,
    one_or_more,
)
from baton_gateway.calls.json_reader import read_value
from baton_gateway.grammars.lark import Lark, either
from baton_gateway.request import Call, Tool
from baton_gateway.scanner import Markers, Scanner, Steps

OPEN_BLOCK = "<｜tool▁calls▁begin｜>"
CLOSE_BLOCK = "<｜tool▁calls▁end｜>"
OPEN_CALL = "<｜tool▁call▁begin｜>"
CLOSE_CALL = "<｜tool▁call▁end｜>"
SEPARATOR = "<｜tool▁sep｜>"

_OPEN_BLOCK = Markers(OPEN_BLOCK)
_CLOSE_BLOCK = Markers(CLOSE_BLOCK)
_OPEN_CALL = Markers(OPEN_CALL)
_CLOSE_CALL = Markers(CLOSE_CALL)
_AFTER_NAME = Markers(SEPARATOR, CLOSE_CALL, CLOSE_BLOCK, OPEN_CALL, "\n", "`", "{")
_FENCE = Markers("```json", "```")

_V3_DESCRIPTION = f"""\
You are a helpful assistant with tool calling capabilities. When a tool call is needed, you MUST \
use the following format to issue the call:
{OPEN_BLOCK}{OPEN_CALL}function{SEPARATOR}FUNCTION_NAME
```json
{{"param1": "value1", "param2": "value2"}}
```{CLOSE_CALL}{CLOSE_BLOCK}

Make sure the JSON is valid.## Tools

### Function

You have the following functions available:

"""
_V31_INSTRUCTIONS = f"""\
IMPORTANT: ALWAYS adhere to this exact format for tool use:
{OPEN_BLOCK}{OPEN_CALL}tool_call_name{SEPARATOR}tool_call_arguments{CLOSE_CALL}\
{{additional_tool_calls}}{CLOSE_BLOCK}

Where:
- `tool_call_name` must be an exact match to one of the available tools
- `tool_call_arguments` must be valid JSON that strictly follows the tool's Parameters Schema
- For multiple tool calls, chain them directly without separators or spaces"""


class _TokenDelimited(CallFormat):
    """The two generations differ only within a call, and either reads both."""

    openers = (OPEN_BLOCK,)
    malformed_openers = (OPEN_CALL,)
    control_tokens = (OPEN_BLOCK, CLOSE_BLOCK, OPEN_CALL, CLOSE_CALL, SEPARATOR)
    between_calls: str

    @abstractmethod
    def around_arguments(self, name: str) -> tuple[str, str]: ...

    def read(self, scan: Scanner, calls: CallCollector) -> Steps[bool]:
        yield from scan.accept(_OPEN_BLOCK)
        while (yield from scan.accept_after_space(_OPEN_CALL)):
            if not (yield from _read_call(scan, calls)):
                return False
            yield from scan.accept_after_space(_FENCE)
            yield from scan.accept_after_space(_CLOSE_CALL)
        yield from scan.accept(_CLOSE_BLOCK)
        return calls.count > 0

    def write(self, calls: Sequence[Call]) -> str:
        written = (
            jsontext.dumps(call.arguments).join(self.around_arguments(call.name)) for call in calls
        )
        return OPEN_BLOCK + self.between_calls.join(written) + CLOSE_BLOCK

    def grammar(self, lark: Lark, tools: Sequence[Tool], *, parallel: bool) -> str:
        options = []
        for tool in tools:
            before, after = map(lark.syntax, self.around_arguments(tool.name))
            options.append(f"{before} {arguments_grammar(lark, tool)} {after}")
        call = lark.rule(either(options))
        calls = one_or_more(call, lark.syntax(self.between_calls), parallel=parallel)
        return f"{calls} {lark.syntax(CLOSE_BLOCK)}"


def _read_call(scan: Scanner, calls: CallCollector) -> Steps[bool]:
    name, marker = yield from scan.read(_AFTER_NAME)
    if marker == SEPARATOR:
        second, marker = yield from scan.read(_AFTER_NAME)
        name = second if second.strip() else name  # V3 puts the call's type first
    scan.put_back(marker or "")
    yield from scan.accept_after_space(_FENCE)
    yield from scan.skip_space()
    has_arguments = (yield from scan.peek()) == "{"
    if not has_arguments:
        yield from scan.accept(_FENCE)
        if not (yield from scan.accept_after_space(_CLOSE_CALL)):
            return False
    if not calls.begin(name.strip(), marked=True):
        return False
    if has_arguments and not (yield from read_value(scan, calls.write)):
        return False
    return calls.end()


class DeepSeekV3(_TokenDelimited):
    name = "deepseekv3"
    aliases = ("deepseek_v3",)
    between_calls = "\n"

    def appears_in(self, template: str) -> bool:
        return super().appears_in(template) and "```json" in template

    def describe(self, tools: Sequence[Tool]) -> str:
        listed = (f"\n```json\n{jsontext.dumps(as_declared(tool))}\n```\n" for tool in tools)
        return _V3_DESCRIPTION + "".join(listed)

    def around_arguments(self, name: str) -> tuple[str, str]:
        return f"{OPEN_CALL}function{SEPARATOR}{name}\n```json\n", f"\n```{CLOSE_CALL}"


class DeepSeekV31(_TokenDelimited):
    name = "deepseekv31"
    aliases = ("deepseek_v31",)
    between_calls = ""

    def describe(self, tools: Sequence[Tool]) -> str:
        sections = (
            f"### {tool.name}\nDescription: {tool.definition.get('description') or ''}\n\n"
            f"Parameters: {jsontext.dumps(tool.parameters)}"
            for tool in tools
        )
        heading = "## Tools\nYou have access to the following tools:"
        return "\n\n".join([heading, *sections, _V31_INSTRUCTIONS])

    def around_arguments(self, name: str) -> tuple[str, str]:
        return f"{OPEN_CALL}{name}{SEPARATOR}", CLOSE_CALL
