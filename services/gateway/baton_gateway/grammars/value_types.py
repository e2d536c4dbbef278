"""Which JSON types a schema allows. The answer may name too many, and never too few."""

from collections.abc import Callable
from functools import partial
from typing import Any
from urllib.parse import unquote

from baton_gateway.grammars.budget import Budget
from baton_gateway.grammars.references import follow
from baton_gateway.grammars.schemas import TYPES, listed_values, properties, types_among
from baton_gateway.request import Schema

Types = frozenset[str]

_MOST_STEPS = 128  # the parser asks on the event loop, and a schema may refer to itself
_VALUES_PER_STEP = 256


def value_types(schema: Any, root: Schema, budget: Budget | None = None) -> Types:
    return _Search(root, budget).of_value(schema)


def property_types(root: Schema, name: str | None, budget: Budget | None = None) -> Types:
    """Those of one property of the object `root`. None stands for any that it does not declare."""
    return _Search(root, budget).of_property(root, name)


class _Search:
    def __init__(self, root: Schema, budget: Budget | None) -> None:
        self._root = root
        self._budget = budget
        self._steps_left = _MOST_STEPS

    def of_value(self, schema: Any) -> Types:
        return self._combined(schema, self._stated)

    def of_property(self, schema: Any, name: str | None) -> Types:
        return self._combined(schema, partial(self._stated_for, name))

    def _combined(self, schema: Any, stated: Callable[[Schema], Types]) -> Types:
        """What a schema states itself, narrowed by its references and subschemas."""
        self._steps_left -= 1
        if schema is False:
            return frozenset()
        if not isinstance(schema, dict) or self._steps_left < 0:
            return TYPES
        if self._budget:
            self._budget.spend(0.5)
        types = stated(schema)
        if (reference := str(schema.get("$ref"))).startswith("#/"):
            types &= self._combined(follow(self._root, unquote(reference)), stated)
        for part in self._subschemas(schema, "allOf"):
            types &= self._combined(part, stated)
        for keyword in ("anyOf", "oneOf"):
            if options := self._subschemas(schema, keyword):
                types &= frozenset().union(*[self._combined(each, stated) for each in options])
        return types

    def _subschemas(self, schema: Schema, keyword: str) -> list[Any]:
        parts = schema.get(keyword)
        return parts if isinstance(parts, list) and len(parts) <= self._steps_left else []

    def _stated(self, schema: Schema) -> Types:
        types = _named_types(schema.get("type"))
        if (values := listed_values(schema)) is not None:
            self._steps_left -= len(values) // _VALUES_PER_STEP
            types &= _with_integers(types_among(values))
        return types

    def _stated_for(self, name: str | None, schema: Schema) -> Types:
        if name is not None and name in properties(schema):
            return self.of_value(properties(schema)[name])
        if "patternProperties" in schema:
            return TYPES
        return self.of_value(schema.get("additionalProperties"))


def _named_types(given: Any) -> Types:
    names = given if isinstance(given, list) else [given]
    if len(names) > len(TYPES):
        return TYPES
    types = frozenset(map(str, names))
    return _with_integers(types) if types <= TYPES else TYPES


def _with_integers(types: Types) -> Types:
    return types | {"integer"} if "number" in types else types
