"""The grammar of GLM's calls.

Nothing marks a value as a string, so the grammar allows only what the parser reads back with the
type that it was meant to have. For example, a string that may also be null is never `null`.
"""

import re
from collections.abc import Iterator, Sequence
from contextlib import suppress

from baton_gateway.calls.base import arguments_schema, origin_of
from baton_gateway.calls.glm_tags import CLOSE_CALL, CLOSE_KEY, CLOSE_VALUE, OPEN_KEY, OPEN_VALUE
from baton_gateway.calls.raw_value_grammar import (
    Parameter,
    raw_text,
    tagged_parameters,
    undeclared_name,
)
from baton_gateway.calls.raw_values import json_types
from baton_gateway.grammars import schemas
from baton_gateway.grammars.lark import Lark, either, regex, string
from baton_gateway.grammars.value_types import Types, property_types, value_types
from baton_gateway.request import Schema, Tool

_UNFIT_FOR_A_TAG = re.compile(r"^$|</?arg_(key|value)>")
_ANY_NAME = r"/[^<\n]+/"
_NO_TEXT = "(/a/ & /b/)"  # what follows it is compiled, but can never be written
_SPACE = r"[ \t\r\n]*"
_INTEGER = "-?(?:0|[1-9][0-9]*)"
# All the JSON of each type, and more. The lexer never backs up, so it must know from the first
# character if a value is a raw string or JSON of several lexemes.
_JSON_PATTERNS = {
    "string": '"(?s:.*)',
    "boolean": f"(?:true|false){_SPACE}",
    "integer": _INTEGER + _SPACE,
    "number": rf"{_INTEGER}(?:\.[0-9]+)?(?:[eE][+-]?[0-9]+)?{_SPACE}",
    "array": r"\[(?s:.*)",
    "object": r"\{(?s:.*)",
    "null": f"null{_SPACE}",
}


def call_grammar(lark: Lark, tools: Sequence[Tool]) -> str:
    """One call, after its opening tag."""
    bodies = (f"{string(tool.name)} {_Arguments(lark, tool).grammar()}" for tool in tools)
    return lark.rule(f"{either(bodies)} {lark.syntax(CLOSE_CALL)}")


class _NeedsQuotes(Exception):
    """Some strings of a schema can be told only in JSON."""


class _Arguments:
    def __init__(self, lark: Lark, tool: Tool) -> None:
        self._lark = lark
        self._tool = tool
        self._document = arguments_schema(lark, tool)
        self._parameters = tagged_parameters(self._document, _UNFIT_FOR_A_TAG)

    def grammar(self) -> str:
        """Tags in the schema's order; or JSON, where tags cannot keep to the schema."""
        if self._parameters is not None:
            with suppress(_NeedsQuotes):
                possible = (each for each in self._parameters if each.schema is not False)
                return " ".join(map(self._tags, possible))
        return self._lark.json(self._document, origin_of(self._tool))

    def _tags(self, parameter: Parameter) -> str:
        lark = self._lark
        if parameter.name is None:
            name = undeclared_name(_ANY_NAME, self._parameters or ())
        else:
            name = string(parameter.name)
        key = f"{lark.syntax(OPEN_KEY)} {lark.text(name, then=CLOSE_KEY)}"
        values = either(dict.fromkeys(self._values(parameter)))
        return lark.rule(f"{key} {lark.syntax(OPEN_VALUE)} {values}") + parameter.count

    def _values(self, parameter: Parameter) -> Iterator[str]:
        """The ways to write a value, with its closing tag."""
        budget = self._lark.budget
        allowed = property_types(self._tool.parameters, parameter.name, budget)
        read_as_json = json_types(allowed)
        as_json = []
        for branch in schemas.branches(parameter.schema, self._document, budget):
            if branch is False:
                continue
            branch = {} if branch is True else branch
            text = raw_text(branch, without=CLOSE_VALUE)
            if text and not branch and allowed == schemas.TYPES:  # any text is read as some value
                yield self._lark.text(text, then=CLOSE_VALUE)
                continue
            if text and "string" in allowed:
                yield self._raw_string(text, branch, read_as_json)
            has_strings = "string" in value_types(branch, self._document, budget)
            if "string" in read_as_json or not has_strings:
                as_json.append(branch)
            elif not text:
                raise _NeedsQuotes
            elif others := [each for each in branch.get("enum", ()) if not isinstance(each, str)]:
                as_json.append({"enum": others})
        if as_json:
            yield f"{self._json({'anyOf': as_json})} {self._lark.syntax(CLOSE_VALUE)}"

    def _raw_string(self, text: str, schema: Schema, read_as_json: Types) -> str:
        if read_as_json:
            any_json = "|".join(_JSON_PATTERNS[each] for each in sorted(read_as_json))
            text = f"({text} & ~{regex(f'{_SPACE}(?:{any_json})')})"
        written = self._lark.text(text, then=CLOSE_VALUE)
        if "allOf" not in schema:
            return written
        # Only in JSON does llguidance notice a string that cannot fit all of its patterns.
        return either([written, f"{self._lark.text(_NO_TEXT)} {self._json(schema)}"])

    def _json(self, schema: Schema) -> str:
        return self._lark.json(schemas.detach(schema, self._document), origin_of(self._tool))
