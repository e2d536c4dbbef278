"""The calls of Kimi-K2: an id that carries the tool's name, and JSON, between control tokens.

<|tool_call_begin|>functions.read_file:0<|tool_call_argument_begin|>{"path": "a"}<|tool_call_end|>
"""

import re
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import count
from typing import Any

from baton_gateway import jsontext
from baton_gateway.calls.base import CallCollector, CallFormat, arguments_grammar
from baton_gateway.calls.json_reader import read_value, read_whole_value
from baton_gateway.grammars import schemas
from baton_gateway.grammars.lark import Lark, either, string
from baton_gateway.request import Call, Message, Tool
from baton_gateway.scanner import Markers, Scanner, Steps

OPEN_BLOCK = "<|tool_calls_section_begin|>"
CLOSE_BLOCK = "<|tool_calls_section_end|>"
OPEN_CALL = "<|tool_call_begin|>"
CLOSE_CALL = "<|tool_call_end|>"
OPEN_ARGUMENTS = "<|tool_call_argument_begin|>"

_OPEN_BLOCK = Markers(OPEN_BLOCK)
_CLOSE_BLOCK = Markers(CLOSE_BLOCK)
_OPEN_CALL = Markers(OPEN_CALL)
_CLOSE_CALL = Markers(CLOSE_CALL)
_AFTER_ID = Markers(OPEN_ARGUMENTS, CLOSE_CALL, CLOSE_BLOCK, OPEN_CALL, "{")
_ID = re.compile(r"(?:functions\.)?(\S+):[0-9]+")
_NUMBER = "/[0-9]{1,6}/"
_PUNCTUATION = re.compile(r"[\W_]")


class Kimi(CallFormat):
    name = "kimi_k2"
    openers = (OPEN_BLOCK,)
    malformed_openers = (OPEN_CALL,)
    control_tokens = (OPEN_BLOCK, CLOSE_BLOCK, OPEN_CALL, CLOSE_CALL, OPEN_ARGUMENTS)

    def as_history(self, messages: Sequence[Message]) -> Iterator[Message]:
        """The model imitates the ids that it sees, so it is shown its own and not the client's."""
        numbers = count()
        unanswered: deque[Call] = deque()
        for message in messages:
            if message.role == "tool":
                # The template would put a result's name in place of its role.
                yield replace(message, call_id=unanswered.popleft().id, tool="")
            else:
                calls = [replace(call, id=_id(call.name, next(numbers))) for call in message.calls]
                unanswered += calls
                yield replace(message, calls=calls)

    def read(self, scan: Scanner, calls: CallCollector) -> Steps[bool]:
        yield from scan.accept(_OPEN_BLOCK)
        while (yield from scan.accept_after_space(_OPEN_CALL)):
            if not (yield from _read_call(scan, calls)):
                return False
            yield from scan.accept_after_space(_CLOSE_CALL)
        yield from scan.accept(_CLOSE_BLOCK)
        return calls.count > 0

    def write(self, calls: Sequence[Call]) -> str:
        written = (_write_call(call, number) for number, call in enumerate(calls))
        return OPEN_BLOCK + "".join(written) + CLOSE_BLOCK

    def grammar(self, lark: Lark, tools: Sequence[Tool], *, parallel: bool) -> str:
        options = []
        for tool in tools:
            call_id = f"{string(f'functions.{tool.name}:')} {_NUMBER}"
            head = lark.text(call_id, then=OPEN_ARGUMENTS)
            options.append(f"{head} {arguments_grammar(lark, tool)}")
        call = lark.rule(f"{lark.syntax(OPEN_CALL)} {either(options)} {lark.syntax(CLOSE_CALL)}")
        return f"{call}{'+' if parallel else ''} {lark.syntax(CLOSE_BLOCK)}"


def _id(name: str, number: int) -> str:
    return f"functions.{name}:{number}"


def _write_call(call: Call, number: int) -> str:
    call_id = call.id if _ID.fullmatch(call.id) else _id(call.name, number)
    return OPEN_CALL + call_id + OPEN_ARGUMENTS + jsontext.dumps(call.arguments) + CLOSE_CALL


# Reading


def _read_call(scan: Scanner, calls: CallCollector) -> Steps[bool]:
    text, marker = yield from scan.read(_AFTER_ID)
    if marker != OPEN_ARGUMENTS:
        scan.put_back(marker or "")
    yield from scan.skip_space()
    call_id = text.strip()
    found = _ID.fullmatch(call_id)
    name = found[1] if found else _name_in_altered_id(call_id, calls.tools)
    calls.was_repaired |= found is None
    if (yield from scan.peek()) != "{":
        is_closed = (yield from scan.accept(_CLOSE_CALL)) is not None
        return is_closed and calls.begin(name, marked=True) and calls.end()
    if not name:
        return (yield from _read_nameless_call(scan, calls))
    if not calls.begin(name, marked=True):
        return False
    return (yield from read_value(scan, calls.write)) and calls.end()


def _name_in_altered_id(call_id: str, tools: Mapping[str, Tool]) -> str:
    """Clients drop or replace an id's punctuation, and the model may have learnt that from them."""
    letters = _PUNCTUATION.sub("", call_id)
    spellings = {letters, letters.removeprefix("functions")}

    def fits(name: str) -> bool:
        stem = _PUNCTUATION.sub("", name)
        rests = (each.removeprefix(stem) for each in spellings if each.startswith(stem))
        return any(not rest or rest.isdigit() for rest in rests)

    return max(filter(fits, tools), key=len, default="")


def _read_nameless_call(scan: Scanner, calls: CallCollector) -> Steps[bool]:
    """After an id such as `call_9f2c`. The arguments must name the tool, or fit only one."""
    text = yield from read_whole_value(scan)
    arguments = jsontext.load_object(text or "")
    if arguments is None:
        return False
    fitting = [tool.name for tool in calls.tools.values() if _takes(tool, arguments)]
    if len(fitting) == 1:
        [name] = fitting
    else:
        name = str(arguments.pop("name", ""))
    if name not in calls.tools or not _takes(calls.tools[name], arguments):
        return False
    calls.begin(name, marked=True)
    calls.write(jsontext.dumps(arguments))
    return calls.end()


def _takes(tool: Tool, arguments: Mapping[str, Any]) -> bool:
    declared = schemas.properties(tool.parameters)
    return schemas.required(tool.parameters) <= arguments.keys() <= declared.keys()
