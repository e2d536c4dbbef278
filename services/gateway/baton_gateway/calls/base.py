"""What a call format provides, and the collector of the calls that its reader finds."""

import re
import secrets
import time
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence

from baton_gateway import jsontext
from baton_gateway.events import CallEnd, CallStart, Event, Piece
from baton_gateway.grammars import schemas
from baton_gateway.grammars.lark import Lark, Origin
from baton_gateway.request import Call, Message, Schema, Tool
from baton_gateway.scanner import Scanner, Steps

# Names under which models wrap all of a call's arguments by mistake.
_WRAPPERS = ("arguments", "args", "input", "parameters", "params")
_FIRST_KEY = re.compile(r'\s*\{\s*"([^"]*)"')
_FIRST_KEY_WITHIN = 64


class CallCollector:
    """Turns the calls of one block into events."""

    def __init__(
        self, tools: Mapping[str, Tool], scan: Scanner, events: list[Event], *, repair: bool
    ) -> None:
        self.quoted = False  # the block stands in Markdown code
        self.starts_line = True
        self.count = 0
        self.was_repaired = False
        self.consumed: list[str] = []  # the output that whole calls account for
        self.schema: Schema = {}  # of the open call
        self.tools = tools
        self.repairs = repair  # no grammar rules out slips
        self._scan = scan
        self._events = events
        self._fragments: list[str] = []
        self._streams: bool | None = None  # unknown until the first key is in

    def begin(self, name: str, *, marked: bool) -> bool:
        """Open a call, unless this is more likely prose about one.

        Two of three signs must agree: a control token marks it, the request declared the tool,
        and it does not stand in Markdown code.
        """
        tool = self.tools.get(name)
        signs = [marked, tool is not None, not self.quoted]
        if not name or signs.count(True) < 2:
            return False
        self.schema = tool.parameters if tool else {}
        self._fragments = []
        self._streams = None
        self._events.append(CallStart(_new_call_id(), name))
        return True

    def write(self, fragment: str) -> None:
        """More of the open call's arguments, as JSON text."""
        self._fragments.append(fragment)
        if self._streams is None:
            fragment = "".join(self._fragments)
            key = _FIRST_KEY.match(fragment, 0, _FIRST_KEY_WITHIN)
            if key or len(fragment) >= _FIRST_KEY_WITHIN:
                self._streams = not (key and self._may_be_wrapper(key[1]))
        if self._streams:
            self._events.append(Piece("call", fragment))

    def end(self) -> bool:
        """Close the open call, if its arguments are a JSON object."""
        text = "".join(self._fragments) or "{}"
        arguments = jsontext.load_object(text)
        if arguments is None:
            return False
        if not self._streams:
            inner = self._unwrap(arguments)
            self.was_repaired |= inner is not None
            self._events.append(Piece("call", text if inner is None else jsontext.dumps(inner)))
        self._events.append(CallEnd())
        self.count += 1
        self.consumed.append(self._scan.release())
        self._scan.mark()
        return True

    def _may_be_wrapper(self, key: str) -> bool:
        declared = self.schema.get("properties")
        return (
            self.repairs and key in _WRAPPERS and isinstance(declared, dict) and key not in declared
        )

    def _unwrap(self, arguments: dict[str, object]) -> dict[str, object] | None:
        """The content of a lone wrapper, if it holds only fields that the tool declares."""
        if len(arguments) != 1:
            return None
        [(key, value)] = arguments.items()
        inner = jsontext.load_object(value) if isinstance(value, str) else value
        if self._may_be_wrapper(key) and isinstance(inner, dict):
            return inner if inner.keys() <= schemas.properties(self.schema).keys() else None
        return None


def _new_call_id() -> str:
    """V4's prompts list past calls by id, so ids sort in the order that the model wrote them."""
    return f"call_{time.time_ns():016x}{secrets.token_hex(4)}"


class CallFormat(ABC):
    name: str
    aliases: tuple[str, ...] = ()  # other names that --tool-call-parser takes
    openers: tuple[str, ...]  # what starts a block of calls
    malformed_openers: tuple[str, ...] = ()  # what models write for an opener by mistake
    after_opener = ""  # what always follows an opener
    control_tokens: tuple[str, ...]  # never hidden from the reader, even if flagged as special

    @property
    def opening(self) -> str:
        """A prompt that ends with this has the model start inside a block."""
        return self.openers[0] + self.after_opener

    def appears_in(self, template: str) -> bool:
        return self.control_tokens[0] in template

    def describe(self, tools: Sequence[Tool]) -> str:
        """What teaches the model its tools and this syntax, to follow the system prompt.

        The wording is what the model was published with, so not a byte of it may change.
        Empty if only the model's template has a place for tools.
        """
        return ""

    def as_history(self, messages: Sequence[Message]) -> Iterable[Message]:
        """Past calls and their results, as a template should be given them."""
        return messages

    @abstractmethod
    def read(self, scan: Scanner, calls: CallCollector) -> Steps[bool]:
        """Read a block, from its opener on. False if what was consumed last is text."""

    @abstractmethod
    def write(self, calls: Sequence[Call]) -> str:
        """The block as the model writes it, to follow the turn's text."""

    @abstractmethod
    def grammar(self, lark: Lark, tools: Sequence[Tool], *, parallel: bool) -> str:
        """What may follow an opener and `after_opener`."""


def as_declared(tool: Tool) -> dict[str, object]:
    """The tool as OpenAI's clients send it, which is how templates are given it."""
    return {"type": "function", "function": tool.definition}


def origin_of(tool: Tool) -> Origin:
    return Origin(f"The schema of the tool {tool.name!r}", "tools", tool.strict)


def arguments_schema(lark: Lark, tool: Tool) -> Schema:
    """Arguments are an object, whatever the tool says."""
    any_object = {"type": "object"}
    return lark.enforceable(tool.parameters | any_object, origin_of(tool)) or any_object


def arguments_grammar(lark: Lark, tool: Tool) -> str:
    return lark.json(arguments_schema(lark, tool), origin_of(tool))


def one_or_more(item: str, separator: str, *, parallel: bool) -> str:
    return f"{item} ({separator} {item})*" if parallel else item
