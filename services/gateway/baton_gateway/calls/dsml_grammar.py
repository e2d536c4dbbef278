"""The grammar of DSML calls, whose strings are written as they are and other values as JSON."""

import re
from collections.abc import Iterator, Sequence
from typing import Any

from baton_gateway.calls.base import arguments_schema, origin_of
from baton_gateway.calls.dsml_tags import (
    CLOSE_INVOKE,
    CLOSE_PARAMETER,
    MARK,
    OPEN_INVOKE,
    OPEN_PARAMETER,
)
from baton_gateway.calls.raw_value_grammar import (
    Parameter,
    raw_text,
    tagged_parameters,
    undeclared_name,
)
from baton_gateway.grammars import schemas
from baton_gateway.grammars.lark import Lark, Origin, either, string
from baton_gateway.request import Schema, Tool

_UNFIT_FOR_A_TAG = re.compile(f'["\n]|{MARK}')
_ANY_NAME = r'/[^"\n｜]+/'
_START_OF_MARK = MARK[:-1]  # unlike the whole mark, it has its first character only once


def invokes_grammar(lark: Lark, tools: Sequence[Tool], *, parallel: bool) -> str:
    bodies = (string(f'name="{tool.name}">\n') + " " + _body(lark, tool) for tool in tools)
    invoke = f"{lark.syntax(OPEN_INVOKE)} {either(bodies)} {lark.syntax(CLOSE_INVOKE)}"
    return lark.rule(rf'{invoke} "\n"') + ("+" if parallel else "")


def _body(lark: Lark, tool: Tool) -> str:
    """Parameter tags in the schema's order; or JSON, where tags cannot keep to the schema."""
    document = arguments_schema(lark, tool)
    origin = origin_of(tool)
    parameters = tagged_parameters(document, _UNFIT_FOR_A_TAG)
    if parameters is None:
        return rf'{lark.json(document, origin)} "\n"'
    return _tags(lark, parameters, document, origin)


def _tags(lark: Lark, parameters: list[Parameter], document: Schema, origin: Origin) -> str:
    def head(name: str | None) -> str:
        if name is not None:
            return string(f'name="{name}" string="')
        any_other = undeclared_name(_ANY_NAME, parameters)
        return lark.text(" ".join([string('name="'), any_other]), then='" string="')

    def tag(parameter: Parameter) -> str:
        values = either(dict.fromkeys(_values(lark, parameter.schema, document, origin)))
        line = rf'{lark.syntax(OPEN_PARAMETER)} {head(parameter.name)} {values} "\n"'
        return lark.rule(line) + parameter.count

    tags = " ".join(tag(each) for each in parameters if each.schema is not False)
    if any(not each.count for each in parameters):
        return tags
    return either([tags or '""', r'"\n"'])  # V3.2 leaves a blank line for no arguments


def _values(lark: Lark, schema: Any, document: Schema, origin: Origin) -> Iterator[str]:
    """The ways to go on from `string="`, up to the closing tag."""
    as_json = []
    for branch in schemas.branches(schema, document, lark.budget):
        if branch is False:
            continue
        branch = {} if branch is True else branch
        if text := raw_text(branch, without=_START_OF_MARK):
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
