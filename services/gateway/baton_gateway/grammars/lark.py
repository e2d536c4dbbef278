"""Writes grammars in llguidance's dialect of Lark."""

import json
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from llguidance import regex_to_lark

from baton_core.errors import RequestError
from baton_gateway.grammars.budget import Budget
from baton_gateway.grammars.rewriting import SchemaError, rewrite
from baton_gateway.request import Schema
from baton_gateway.scanner import Markers

ANY_TEXT = "/(?s:.*)/"
# Room to indent, but not to write blanks until the token limit.
_JSON_SPACE = r"[\x20\x0A\x09]{1,40}"


@dataclass(frozen=True, slots=True)
class Origin:
    """Where in the request a schema comes from."""

    subject: str  # to begin an error's sentence
    field: str
    strict: bool


def string(text: str) -> str:
    """Exactly `text`, spelt with ordinary tokens."""
    return json.dumps(text, ensure_ascii=False).replace("\x7f", r"\u007f")


def regex(pattern: str) -> str:
    """A pattern in Rust's syntax. Its digits and word characters are ASCII, as in JSON Schema."""
    return f"/{regex_to_lark(pattern, 'dw')}/"


def either(options: Iterable[str]) -> str:
    return f"({' | '.join(options)})"


class Lark:
    """Collects definitions. Each method returns an expression to use in further ones."""

    def __init__(self, control_tokens: Mapping[str, int]) -> None:
        """llguidance matches `control_tokens` only by id, and never within a terminal."""
        self.budget = Budget()
        self._ids = control_tokens
        self._control = re.compile(f"({Markers(*control_tokens).pattern.pattern})")
        self._names: dict[str, str] = {}  # by definition
        self._lines: list[str] = []

    def grammar(self, start: str) -> str:
        return "\n".join([*self._lines, f"start: {start}"])

    def syntax(self, text: str) -> str:
        """Exactly `text`, with control tokens wherever it spells one."""
        parts = filter(None, self._control.split(text))
        return " ".join(
            f"<[{self._ids[part]}]>" if part in self._ids else string(part) for part in parts
        )

    def text(self, pattern: str = ANY_TEXT, *, without: Iterable[str] = (), then: str = "") -> str:
        """Text that matches `pattern` and holds none of `without`, followed by the syntax `then`.

        The lexer is greedy and never backs up, so free text would swallow a delimiter that came
        as a terminal of its own. The two are made one terminal, up to the first control token.
        """
        if banned := [string(each) for each in without]:
            pattern = f"({pattern} & ~({ANY_TEXT} {either(banned)} {ANY_TEXT}))"
        head = self._control.split(then)[0]
        terminal = self._define("TEXT", f"{pattern} {string(head)}" if head else pattern)
        return f"{terminal} {self.syntax(then.removeprefix(head))}"

    def enforceable(self, schema: Any, origin: Origin) -> Schema:
        """`schema` as `json` takes it."""
        try:
            return rewrite(schema, self.budget, strict=origin.strict)
        except SchemaError as error:
            raise RequestError(f"{origin.subject} {error}.", origin.field) from None

    def json(self, schema: Schema, origin: Origin) -> str:
        """A JSON value. If a worker cannot compile it, its error quotes the comment."""
        options = {"whitespace_pattern": _JSON_SPACE, "lenient": not origin.strict}
        document = json.dumps({**schema, "x-guidance": options})
        return self._define("json", f"%json {document}", comment=origin.subject)

    def nested(self, grammar: str) -> str:
        """A whole grammar, with names of its own."""
        return self._define("nested", f"%lark {{ {grammar}\n}}")

    def rule(self, body: str) -> str:
        return self._define("rule", body)

    def _define(self, prefix: str, body: str, comment: str = "") -> str:
        self.budget.write(len(body))
        if body not in self._names:
            name = self._names[body] = f"{prefix}_{len(self._names)}"
            self._lines.append(f"{name}: {body} // {comment}" if comment else f"{name}: {body}")
        return self._names[body]
