"""What the grammars share of formats that give each argument a tag, and strings no quotes."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cache
from typing import Any

from baton_gateway.grammars import keywords, patterns, schemas
from baton_gateway.grammars.lark import either, regex, string
from baton_gateway.request import Schema

_PLAIN_OBJECT = {"type", "properties", "required", "additionalProperties"}
_LONGEST_MINIMUM = 1000  # the lexer searches for a text of that length; JSON needs no search


@dataclass(frozen=True, slots=True)
class Parameter:
    name: str | None  # None stands for all those that the schema does not declare
    schema: Any
    count: str  # how often its tag comes, as Lark says it


def tagged_parameters(document: Schema, unfit_name: re.Pattern[str]) -> list[Parameter] | None:
    """In the schema's order. None if a tag for each cannot keep to the schema."""
    root = {keyword: value for keyword, value in document.items() if keyword != "$defs"}
    match schemas.branches(root, document):
        case [dict(schema)] if _fits_tags(schema, unfit_name):
            return list(_parameters(schema))
    return None


def undeclared_name(pattern: str, parameters: Iterable[Parameter]) -> str:
    """The names that match `pattern`, other than those of `parameters`."""
    declared = [string(each.name) for each in parameters if each.name is not None]
    return f"({pattern} & ~{either(declared)})" if declared else pattern


def raw_text(schema: Schema, *, without: str) -> str | None:
    """The strings of `schema`, unquoted, if it has any and they can be told without JSON."""
    if schema.get("type", "string") != "string":
        return None
    if schema.keys() == {"enum"}:
        texts = [each for each in schema["enum"] if isinstance(each, str) and without not in each]
        return either(map(string, texts)) if texts else None
    conditions = keywords.plain_patterns(schema)
    if conditions is None or schema.get("minLength", 0) > _LONGEST_MINIMUM:
        return None
    conditions += filter(None, [keywords.length_pattern(schema), _text_without(without)])
    return f"({' & '.join(map(regex, conditions))})"


def _fits_tags(schema: Schema, unfit_name: re.Pattern[str]) -> bool:
    declared = schemas.properties(schema)
    return (
        schema.keys() <= _PLAIN_OBJECT
        and schemas.required(schema) <= declared.keys()
        and not any(map(unfit_name.search, declared))
    )


def _parameters(schema: Schema) -> Iterator[Parameter]:
    required = schemas.required(schema)
    for name, value in schemas.properties(schema).items():
        yield Parameter(name, value, "" if name in required else "?")
    yield Parameter(None, schema.get("additionalProperties", "properties" not in schema), "*")


@cache
def _text_without(tag: str) -> str:
    """For a tag whose first character does not recur in it.

    As a negation beside a length, this would exhaust llguidance's lexer.
    """
    first, *rest = map(patterns.literal, tag)
    starts = ["".join(rest[:length]) for length in range(len(rest))]  # what follows `first`
    any_start = f"(?:{'|'.join(starts)})"
    false_starts = f"{first}(?:{any_start}{first})*"
    turns_off = "|".join(
        f"{start}[^{following}{first}]" for start, following in zip(starts, rest, strict=True)
    )
    return f"(?:[^{first}]|{false_starts}(?:{turns_off}))*(?:{false_starts}{any_start})?"
