"""Finds the parts of a rewritten schema that no value fits.

llguidance passes over an optional property like that, but only within its object. It fails on one
that is a definition, or a parameter of its own as in DSML.
"""

import math
from typing import Any

from baton_gateway.grammars import keywords, schemas
from baton_gateway.request import Schema


def types_within_bounds(schema: Schema, types: frozenset[str]) -> frozenset[str]:
    """`types`, without those whose bounds leave no value."""
    fewest_items = schema.get("minItems", 0)
    first_items = [*schema.get("prefixItems", ()), schema.get("items")][:fewest_items]
    fewest_properties = max(schema.get("minProperties", 0), len(schemas.required(schema)))
    is_possible = {
        "string": _has_size(schema, "Length", schema.get("minLength", 0)),
        "array": _has_size(schema, "Items", fewest_items) and False not in first_items,
        "object": _has_size(schema, "Properties", fewest_properties),
        "integer": _has_integer(schema),
        "number": _has_number(schema),
    }
    return frozenset(name for name in types if is_possible.get(name, True))


def listed_types(schema: Schema) -> frozenset[str]:
    """The types of those values of its `enum` that are within its bounds."""
    fitting = (value for value in schema["enum"] if _is_within_bounds(value, schema))
    return frozenset(map(keywords.value_type, fitting))


def unfit_requirements(schema: Schema) -> list[str]:
    """The required properties that no value fits."""
    declared = schemas.properties(schema)
    others = "patternProperties" in schema or schema.get("additionalProperties", True)
    return [name for name in schema.get("required", ()) if declared.get(name, others) is False]


def _is_within_bounds(value: Any, schema: Schema) -> bool:
    if isinstance(value, str):
        return _has_size(schema, "Length", len(value))
    return not keywords.is_number(value) or _is_in_range(value, schema)


def _has_size(schema: Schema, unit: str, size: int) -> bool:
    return bool(schema.get(f"min{unit}", 0) <= size <= schema.get(f"max{unit}", math.inf))


def _is_in_range(number: float, schema: Schema) -> bool:
    is_above = schema.get("exclusiveMinimum", -math.inf) < number >= schema.get("minimum", number)
    is_below = schema.get("exclusiveMaximum", math.inf) > number <= schema.get("maximum", number)
    return bool(is_above and is_below)


def _lower_bound(schema: Schema) -> float:
    return float(max(schema.get(each, -math.inf) for each in ("minimum", "exclusiveMinimum")))


def _has_integer(schema: Schema) -> bool:
    if math.isinf(bound := _lower_bound(schema)):
        return True
    return any(_is_in_range(math.ceil(bound) + step, schema) for step in (0, 1))


def _has_number(schema: Schema) -> bool:
    if math.isinf(bound := _lower_bound(schema)):
        return True
    return any(_is_in_range(each, schema) for each in (bound, math.nextafter(bound, math.inf)))
