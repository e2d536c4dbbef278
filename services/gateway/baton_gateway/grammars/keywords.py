"""Rewrites the keywords of a schema that hold no further schema: values, bounds and patterns."""

import math
import re
from decimal import Decimal
from typing import Any

from baton_gateway.grammars import patterns, schemas
from baton_gateway.grammars.formats import FORMATS
from baton_gateway.request import Schema

# llguidance counts a string's characters in its lexer's states, which take memory.
_LONGEST_STRICT_STRING = 100_000
_LONGEST_STRING = 10_000
_LARGEST_COUNT = 2**31
# It holds a bound as a float, and turns that into a 64-bit integer.
_LARGEST_NUMBER = 9 * 10**18
_LARGEST_NEAR_BOUND = 10**17  # on the side of zero: with more digits, it finds no pattern
_LITERAL_START = re.compile(r"\(\?:(\w*)(?![*+?{])", re.ASCII)


class Unenforceable(Exception):
    """Says why a keyword cannot be enforced."""

    def __init__(self, cause: str = "its value is not valid") -> None:
        super().__init__(cause)


def declared_types(value: Any) -> frozenset[str]:
    names = value if isinstance(value, list) else [value]
    if not all(isinstance(name, str) and name in schemas.TYPES for name in names):
        raise Unenforceable("it names a type that JSON does not have")
    return frozenset([*names, "integer"] if "number" in names else names)


def fitting_values(values: list[Any], types: frozenset[str]) -> list[Any]:
    """The values of an `enum` that have one of the schema's types."""
    pending = list(values)
    while pending:
        value = pending.pop()
        if isinstance(value, dict | list):
            pending += value.values() if isinstance(value, dict) else value
        elif is_number(value) and not (abs(value) < _LARGEST_NUMBER and float(value) == value):
            raise Unenforceable("it lists a number that is too large to be matched exactly")
    return [value for value in values if value_type(value) in types]


def value_type(value: Any) -> str:
    return "integer" if isinstance(value, float) and value.is_integer() else schemas.type_of(value)


def is_number(value: Any) -> bool:
    return type(value) in (int, float)


def count(keyword: str, value: Any, *, strict: bool) -> Schema:
    """A bound on a length. One that is too far off to count to is narrowed, or else left out."""
    if not is_number(value) or value < 0 or value_type(value) != "integer":
        raise Unenforceable
    longest = _LONGEST_STRICT_STRING if strict else _LONGEST_STRING
    largest = longest if keyword.endswith("Length") else _LARGEST_COUNT
    if value > largest and (keyword.startswith("min") or not strict):
        raise Unenforceable(f"it is above the limit of {largest}")
    return {keyword: min(int(value), largest)}


def bound(keyword: str, value: Any, *, strict: bool) -> Schema:
    """A bound on a number, narrowed to one that llguidance can hold."""
    if not is_number(value):
        raise Unenforceable
    outward = 1 if keyword.endswith("aximum") else -1
    reach = value * outward
    if reach < -_LARGEST_NEAR_BOUND or (reach > _LARGEST_NUMBER and not strict):
        raise Unenforceable("it is too far from zero")
    nearest = float(min(reach, _LARGEST_NUMBER))
    if nearest > reach:
        nearest = math.nextafter(nearest, -math.inf)
    return {keyword: value if nearest == reach else nearest * outward}


def multiple(value: Any) -> Schema:
    if not is_number(value) or not 0 < value < 2**32:
        raise Unenforceable("it is not between 0 and 2^32")
    if len(Decimal(str(value)).normalize().as_tuple().digits) > 9:
        raise Unenforceable("it has more than 9 digits")
    return {"multipleOf": value}


def pattern(value: str, *, strict: bool) -> Schema:
    """llguidance may fail to intersect several patterns, so only a strict schema risks that."""
    conditions = patterns.without_lookaheads(value) if strict else [value]
    return {"allOf": [{"pattern": anchored(each)} for each in conditions]}


def string_format(name: str) -> Schema:
    return {"allOf": [{"pattern": f"^(?:{FORMATS[name]})$"}]} if name in FORMATS else {}


def anchored(search: str) -> str:
    try:
        return f"^{patterns.anywhere(search)}$"
    except patterns.PatternError as error:
        raise Unenforceable(str(error)) from None


def plain_patterns(schema: Schema) -> list[str] | None:
    """A rewritten string schema's patterns. None if it says more than those and its lengths."""
    parts = [schema] if "pattern" in schema else schema.get("allOf", [])
    if not schema.keys() <= {"type", "minLength", "maxLength", "allOf", "pattern"}:
        return None
    if not all(isinstance(part, dict) and part.keys() == {"pattern"} for part in parts):
        return None
    return [part["pattern"][1:-1] for part in parts]


def length_pattern(schema: Schema) -> str | None:
    """For strings of the lengths that `schema` allows, if it bounds them."""
    if not schema.keys() & {"minLength", "maxLength"}:
        return None
    return f"(?s:.{{{schema.get('minLength', 0)},{schema.get('maxLength', '')}}})"


def names_pattern(names: Schema) -> str:
    """The one pattern that says what the rewritten schema of `propertyNames` does."""
    listed = [name for name in names.get("enum", ()) if isinstance(name, str)]
    if listed and names.keys() == {"enum"}:
        return f"^(?:{'|'.join(map(patterns.literal, listed))})$"
    match plain_patterns(names), length_pattern(names):
        case [], str(lengths):
            return f"^{lengths}$"
        case [*formats, last], None if all(each[3:-1] in FORMATS.values() for each in formats):
            return f"^{last}$"  # zod follows a format with its own pattern for it
    raise Unenforceable("it is more than a list, a pattern or a length")


def start_differently(searches: list[str]) -> bool:
    """Whether no text can match two of these patterns, by the letters that each starts with."""
    starts = sorted(_literal_start(search) for search in searches)
    return not any(map(str.startswith, starts[1:], starts))


def _literal_start(search: str) -> str:
    found = _LITERAL_START.match(anchored(search), 1)
    return found[1] if found and "|" not in search else ""
