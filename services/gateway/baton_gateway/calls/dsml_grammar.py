"""The grammar of DSML calls, whose strings are written as they are and other values as JSON."""

import re
from collections.abc import Iterator, Sequence
from typing import Any

from baton_gateway.calls.base import arguments_schema, origin_of
from baton_gateway.calls.dsml_tags import (
    CLOSE_BLOCK,
    CLOSE_INVOKE,
    CLOSE_PARAMETER,
    MARK,
    OPEN_INVOKE,
    OPEN_PARAMETER,
)
from baton_gateway.grammars import keywords, schemas
from baton_gateway.grammars.lark import Lark, Origin, either, regex, string
from baton_gateway.request import Schema, Tool

_PLAIN_OBJECT = {"type", "properties", "required", "additionalProperties"}
_UNFIT_FOR_A_TAG = re.compile(f'["\n]|{MARK}')
_ANY_NAME = r'/[^"\n｜]+/'
# Text without "｜DSML". As a negation beside a length, this would exhaust llguidance's lexer.
_FALSE_STARTS = "｜(?:｜|D｜|DS｜|DSM｜)*"
_UNMARKED = (
    f"(?:[^｜]|{_FALSE_STARTS}(?:[^｜D]|D[^S｜]|DS[^M｜]|DSM[^L｜]))*"
    f"(?:{_FALSE_STARTS}(?:D|DS|DSM)?)?"
)
_LONGEST_MINIMUM = 1000  # the lexer searches for a text of that length; JSON needs no search


def block_grammar(lark: Lark, tools: Sequence[Tool], *, parallel: bool) -> str:
    bodies = (string(f'name="{tool.name}">\n') + " " + _body(lark, tool) for tool in tools)
    invoke = f"{lark.syntax(OPEN_INVOKE)} {either(bodies)} {lark.syntax(CLOSE_INVOKE)}"
    invokes = lark.rule(rf'{invoke} "\n"') + ("+" if parallel else "")
    return rf'"\n" {invokes} {lark.syntax(CLOSE_BLOCK)}'


def _body(lark: Lark, tool: Tool) -> str:
    """Parameter tags in the schema's order; or JSON, where tags cannot keep to the schema."""
    document = arguments_schema(lark, tool)
    origin = origin_of(tool)
    root = {keyword: value for keyword, value in document.items() if keyword != "$defs"}
    match schemas.branches(root, document):
        case [dict(schema)] if _fits_tags(schema):
            return _tags(lark, schema, document, origin)
    return rf'{lark.json(document, origin)} "\n"'


def _fits_tags(schema: Schema) -> bool:
    declared = schemas.properties(schema)
    return (
        schema.keys() <= _PLAIN_OBJECT
        and schemas.required(schema) <= declared.keys()
        and not any(map(_UNFIT_FOR_A_TAG.search, declared))
    )


def _tags(lark: Lark, schema: Schema, document: Schema, origin: Origin) -> str:
    def tag(head: str, value: Any) -> str:
        values = either(dict.fromkeys(_values(lark, value, document, origin)))
        return lark.rule(rf'{lark.syntax(OPEN_PARAMETER)} {head} {values} "\n"')

    declared = schemas.properties(schema)
    required = schemas.required(schema)
    tags = [
        tag(string(f'name="{name}" string="'), value) + ("" if name in required else "?")
        for name, value in declared.items()
        if value is not False
    ]
    if (others := schema.get("additionalProperties", "properties" not in schema)) is not False:
        name = f"({_ANY_NAME} & ~{either(map(string, declared))})" if declared else _ANY_NAME
        head = lark.text(" ".join([string('name="'), name]), then='" string="')
        tags.append(tag(head, others) + "*")
    body = " ".join(tags) or r'"\n"'
    return body if required else either([body, r'"\n"'])


def _values(lark: Lark, schema: Any, document: Schema, origin: Origin) -> Iterator[str]:
    """The ways to go on from `string="`, up to the closing tag."""
    as_json = []
    for branch in schemas.branches(schema, document, lark.budget):
        if branch is False:
            continue
        branch = {} if branch is True else branch
        if text := _raw_text(branch):
            yield string('true">') + " " + lark.text(text, then=CLOSE_PARAMETER)
        # Only in JSON does llguidance notice a string that cannot fit all of its patterns.
        if not (text and _has_only_strings(branch)) or "allOf" in branch:
            as_json.append(branch)
    if as_json:
        value = lark.json(schemas.detach({"anyOf": as_json}, document), origin)
        yield " ".join([string('false">'), value, lark.syntax(CLOSE_PARAMETER)])


def _has_only_strings(schema: Schema) -> bool:
    if "enum" in schema:
        return all(isinstance(value, str) for value in schema["enum"])
    return schema.get("type") == "string"


def _raw_text(schema: Schema) -> str | None:
    """The strings of `schema`, unquoted, if it has any and they can be told without JSON."""
    if schema.get("type", "string") != "string":
        return None
    if schema.keys() == {"enum"}:
        texts = [each for each in schema["enum"] if isinstance(each, str) and MARK not in each]
        return either(map(string, texts)) if texts else None
    conditions = keywords.plain_patterns(schema)
    if conditions is None or schema.get("minLength", 0) > _LONGEST_MINIMUM:
        return None
    conditions += filter(None, [keywords.length_pattern(schema), _UNMARKED])
    return f"({' & '.join(map(regex, conditions))})"
