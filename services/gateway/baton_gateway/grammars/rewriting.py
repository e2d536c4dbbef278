"""Rewrites a JSON Schema, as people and generators write it, into what llguidance can enforce.

The result has no annotations, every format is a pattern, every pattern is anchored, and every
reference names one of the root's `$defs`. A part that no value fits becomes `False`.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from baton_gateway.grammars import contradictions, keywords, schemas
from baton_gateway.grammars.budget import Budget
from baton_gateway.grammars.formats import FORMATS
from baton_gateway.grammars.keywords import Unenforceable
from baton_gateway.grammars.references import References
from baton_gateway.grammars.unions import Unions
from baton_gateway.request import Schema

_MOST_PATTERN_PROPERTIES = 200  # llguidance compares every pair, at a cost that grows with all
_EAGER_DEPTH = 32  # deeper, a reference is followed later, so that no chain fills the stack
_MOST_ALIASES = 64

_KEYWORDS_BY_TYPE = {
    "string": "minLength maxLength pattern format",
    "integer": "minimum maximum exclusiveMinimum exclusiveMaximum multipleOf",
    "array": "items prefixItems minItems maxItems uniqueItems contains unevaluatedItems",
    "object": "properties required additionalProperties patternProperties propertyNames "
    "minProperties maxProperties dependencies dependentRequired dependentSchemas "
    "unevaluatedProperties",
}
_TYPE_OF_KEYWORD = {
    keyword: name for name, words in _KEYWORDS_BY_TYPE.items() for keyword in words.split()
}
_UNSUPPORTED = (
    *("uniqueItems", "contains", "unevaluatedItems", "unevaluatedProperties", "not", "if"),
    *("dependencies", "dependentRequired", "dependentSchemas", "$dynamicRef", "$recursiveRef"),
)
_KEYWORDS = {*_TYPE_OF_KEYWORD, *_UNSUPPORTED, "const", "enum", "allOf", "anyOf", "oneOf", "$ref"}

Rewritten = Schema | bool


class SchemaError(Exception):
    """Completes a sentence about the schema."""


def rewrite(schema: Any, budget: Budget, *, strict: bool) -> Schema:
    """What cannot be enforced raises `SchemaError` if `strict`, and is otherwise left out."""
    return _Rewriter(schema, budget, strict).document()


class _Rewriter:
    def __init__(self, root: Any, budget: Budget, strict: bool) -> None:
        self._root = root
        self._budget = budget
        self._strict = strict
        self._references = References(root, budget)
        self._unions = Unions(self._references, budget)
        self._names: dict[int, str] = {}  # of the references' targets, by identity
        self._pending: dict[str, Any] = {}
        self._definitions: dict[str, Rewritten] = {}
        self._possible_types: dict[int, tuple[Schema, frozenset[str]]] = {}  # by identity
        self._path: list[str] = []
        self._unfit_property: str | None = None

    def document(self) -> Schema:
        root = self._part(self._root)
        while self._pending:
            self._define(next(iter(self._pending)))
        if root is False:
            name = self._unfit_property
            cause = "" if name is None else f": nothing fits its 'required' property {name!r}"
            self._give_up(f"allows no value at all{cause}")
        definitions = {"$defs": self._definitions}
        return schemas.detach(root, definitions) if isinstance(root, dict) else {}

    def _give_up(self, predicate: str) -> None:
        """Returns if the schema may be relaxed here."""
        if self._strict:
            place = f"at {'/'.join(self._path)!r} " if self._path else ""
            raise SchemaError(f"{place}{predicate}")

    @contextmanager
    def _enforcing(self, keyword: str) -> Iterator[None]:
        try:
            yield
        except Unenforceable as error:
            self._give_up(f"has the keyword {keyword!r}, which cannot be enforced: {error}")

    def _part(self, schema: Any, *path: str) -> Rewritten:
        self._budget.spend(1)
        self._path += path
        if isinstance(schema, dict):
            schema = self._schema(schema)
        elif not isinstance(schema, bool):
            self._give_up("is not a schema")
            schema = True
        del self._path[len(self._path) - len(path) :]
        return schema  # type: ignore[no-any-return]

    def _schema(self, schema: Schema) -> Rewritten:
        types = schemas.TYPES
        if "type" in schema:
            with self._enforcing("type"):
                types = keywords.declared_types(schema["type"])
        result: Schema = {}
        for keyword, value in schema.items():
            self._budget.spend(_cost(keyword, value))
            if keyword in _KEYWORDS and _applies(keyword, types):
                with self._enforcing(keyword):
                    _merge(result, self._keyword(keyword, value, schema, types))
        if "patternProperties" in schema and "patternProperties" not in result:
            result.pop("additionalProperties", None)  # it would bind what the patterns match
        if "$ref" in result and not self._strict and _name_in(result) not in self._definitions:
            return {"$ref": result["$ref"]}  # it recurses, so it can have no keyword beside it
        types = contradictions.types_within_bounds(result, types)
        for name in contradictions.unfit_requirements(result):
            if self._strict:
                types -= {"object"}
                self._unfit_property = name
            else:
                result.setdefault("properties", {})[name] = True
        if not (possible := types & self._types_of_parts(result)):
            return False
        is_implied = "enum" in result or ("$ref" in result and self._repeats_type(schema))
        if types != schemas.TYPES and not is_implied:
            names = sorted(types - {"integer"} if "number" in types else types)
            result["type"] = names if names[1:] else names[0]
        match result:
            case {"allOf": [dict(only)], **others} if not others:
                return only
        self._possible_types[id(result)] = (result, possible)
        return result or True

    def _keyword(self, keyword: str, value: Any, schema: Schema, types: frozenset[str]) -> Schema:
        match keyword, value:
            case "const", _:
                return {"enum": keywords.fitting_values([value], types)}
            case "enum", list():
                listing = {"enum": keywords.fitting_values(value, types)}
                return {"allOf": [listing]} if "const" in schema else listing
            case "$ref", str():
                return self._reference(schema)
            case "allOf", list():
                return {"allOf": self._parts(value, keyword)}
            case "anyOf", list():
                return {"anyOf": self._options(value, keyword)}
            case "oneOf", list():
                return self._one_of(schema)
            case "not", True | dict() if value in (True, {}):
                return {"allOf": [False]}
            case (("not" | "uniqueItems"), False) | ("unevaluatedProperties", True):
                return {}
            case _ if keyword in _UNSUPPORTED:
                raise Unenforceable("it is not supported")
            case "pattern", str():
                return keywords.pattern(value, strict=self._strict)
            case "format", _:
                return keywords.string_format(str(value))
            case "multipleOf", _:
                return keywords.multiple(value)
            case "exclusiveMinimum" | "exclusiveMaximum", bool():  # as in draft 4
                inclusive = schema.get(keyword.removeprefix("exclusive").lower())
                return keywords.bound(keyword, inclusive, strict=self._strict) if value else {}
            case _ if keyword.endswith(("inimum", "aximum")):
                return keywords.bound(keyword, value, strict=self._strict)
            case _ if keyword.startswith(("min", "max")):
                return keywords.count(keyword, value, strict=self._strict)
            case "prefixItems", list():
                return {keyword: self._parts(value, keyword)}
            case "items", list():  # a tuple, as in draft 7
                rest = self._part(schema.get("additionalItems", True), "additionalItems")
                return {"prefixItems": self._parts(value, keyword), "items": rest}
            case "items" | "additionalProperties", _:
                return {keyword: self._part(value, keyword)}
            case "properties", dict():
                return {keyword: {name: self._part(part, name) for name, part in value.items()}}
            case "required", list() if all(isinstance(name, str) for name in value):
                return {keyword: value}
            case "patternProperties", dict():
                return self._pattern_properties(value)
            case "propertyNames", _:
                return self._property_names(value, schema)
        raise Unenforceable

    def _parts(self, parts: list[Any], keyword: str) -> list[Rewritten]:
        return [self._part(part, keyword, str(index)) for index, part in enumerate(parts)]

    def _reference(self, schema: Schema) -> Schema:
        target = end = self._references.target(schema)
        for _ in range(_MOST_ALIASES):
            if not (isinstance(end, dict) and "$ref" in end):
                break
            self._budget.spend(1 + _cost("$ref", end["$ref"]))
            end = self._references.target(end)
        else:
            raise Unenforceable(f"it leads to itself, or through more than {_MOST_ALIASES} others")
        if not isinstance(target, dict | bool):
            raise Unenforceable("it names no part of the schema")
        if id(target) not in self._names:
            name = self._names[id(target)] = str(len(self._names))
            self._pending[name] = target
            if len(self._path) < _EAGER_DEPTH:
                self._define(name)
        return {"$ref": schemas.DEFINITIONS + self._names[id(target)]}

    def _repeats_type(self, schema: Schema) -> bool:
        """llguidance cannot follow a recursive reference that has any keyword beside it."""
        target = self._references.target(schema)
        return isinstance(target, dict) and target.get("type", ()) == schema.get("type")

    def _define(self, name: str) -> None:
        self._definitions[name] = self._part(self._pending.pop(name), "$ref")

    def _resolved(self, schema: Rewritten) -> Schema:
        """What a plain reference stands for. Empty if that is not known yet."""
        if isinstance(schema, dict) and schema.keys() == {"$ref"}:
            schema = self._definitions.get(_name_in(schema), True)
        return schema if isinstance(schema, dict) else {}

    def _one_of(self, schema: Schema) -> Schema:
        given = self._unions.options(schema)
        options = self._options(given, "oneOf")
        types = [self._types_of(option) for option in options]
        differ_in_type = sum(map(len, types)) == len(frozenset().union(*types))
        if self._strict and not (differ_in_type or self._unions.are_tagged(given)):
            return {"oneOf": options}  # llguidance may see a difference that this does not
        return {"allOf": [{"anyOf": options}]} if "anyOf" in schema else {"anyOf": options}

    def _options(self, given: list[Any], keyword: str) -> list[Rewritten]:
        return [option for option in self._parts(given, keyword) if option is not False]

    def _pattern_properties(self, parts: dict[str, Any]) -> Schema:
        if len(parts) > _MOST_PATTERN_PROPERTIES:
            raise Unenforceable(
                f"it has more than the limit of {_MOST_PATTERN_PROPERTIES} patterns"
            )
        self._budget.spend(sum(map(len, parts)) / 2)
        if not (self._strict or keywords.start_differently(list(parts))):
            raise Unenforceable("its patterns may overlap")
        rewritten = {keywords.anchored(key): self._part(part, key) for key, part in parts.items()}
        return {"patternProperties": rewritten}

    def _property_names(self, given: Any, schema: Schema) -> Schema:
        """llguidance has no such keyword, so the names become the one pattern that is allowed."""
        rewritten = self._part(given, "propertyNames")
        if rewritten is False:
            return {"allOf": [{"additionalProperties": False}]}
        names = self._resolved(rewritten)
        if rewritten is True or names == {"type": "string"}:
            return {}
        if not names or "patternProperties" in schema:
            raise Unenforceable("it is recursive, or stands beside 'patternProperties'")
        allowed = keywords.names_pattern(names)
        self._budget.spend(len(allowed) / 16)
        return {"allOf": [{"patternProperties": {allowed: True}, "additionalProperties": False}]}

    def _types_of_parts(self, schema: Schema) -> frozenset[str]:
        """The types that the values, references and subschemas of a rewritten schema all allow."""
        types = contradictions.listed_types(schema) if "enum" in schema else schemas.TYPES
        if "$ref" in schema:
            types &= self._types_of(self._definitions.get(_name_in(schema), True))
        for part in schema.get("allOf", ()):
            types &= self._types_of(part)
        for keyword in ("anyOf", "oneOf"):
            if keyword in schema:
                types &= frozenset().union(*map(self._types_of, schema[keyword]))
        return types

    def _types_of(self, part: Rewritten) -> frozenset[str]:
        _, types = self._possible_types.get(id(part), (part, schemas.TYPES))
        return frozenset() if part is False else types


def _applies(keyword: str, types: frozenset[str]) -> bool:
    return keyword not in _TYPE_OF_KEYWORD or _TYPE_OF_KEYWORD[keyword] in types


def _cost(keyword: str, value: Any) -> float:
    """In parts, for the time that a keyword takes here and the room that it takes in a grammar."""
    match keyword, value:
        case "pattern", str():
            return len(value) / 4
        case "format", str():
            return len(FORMATS.get(value, "")) / 128
        case "const" | "enum" | "required" | "type" | "$ref", _:
            return len(str(value)) / 32
    return 0.1


def _merge(schema: Schema, more: Schema) -> None:
    if "allOf" in more:
        more = more | {"allOf": schema.get("allOf", []) + more["allOf"]}
    schema |= more


def _name_in(reference: Schema) -> str:
    return str(reference["$ref"]).removeprefix(schemas.DEFINITIONS)
