"""Rewrites a JSON Schema, as people and generators write it, into what llguidance can enforce.

The result has no annotations, every format is a pattern, every pattern is anchored, and every
reference names one of the root's `$defs`. A part that no value fits becomes `False`.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from baton_gateway.grammars import keywords, schemas
from baton_gateway.grammars.budget import Budget
from baton_gateway.grammars.formats import FORMATS
from baton_gateway.grammars.keywords import Unenforceable
from baton_gateway.grammars.references import References
from baton_gateway.request import Schema

_MOST_PATTERN_PROPERTIES = 200  # llguidance compares every pair, at a cost that grows with all
_EAGER_DEPTH = 32  # below this, a reference is followed later, so that no chain fills the stack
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
        self._names: dict[int, str] = {}  # of the references' targets, by identity
        self._pending: dict[str, Any] = {}
        self._definitions: dict[str, Rewritten] = {}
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
        types = keywords.possible_types(result, types)
        for name in _unfit_requirements(result):
            if self._strict:
                types -= {"object"}
                self._unfit_property = name
            else:
                result.setdefault("properties", {})[name] = True
        if self._allows_nothing(result, types):
            return False
        is_implied = "enum" in result or ("$ref" in result and self._repeats_type(schema))
        if types != schemas.TYPES and not is_implied:
            names = sorted(types - {"integer"} if "number" in types else types)
            result["type"] = names if names[1:] else names[0]
        match result:
            case {"allOf": [dict(only)], **others} if not others:
                return only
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
            case "anyOf" | "oneOf", list():
                return self._union(keyword, value, is_alone="anyOf" not in schema)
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
        name = self._names[id(target)]
        if self._definitions.get(name) is False:
            return {"allOf": [False]}
        return {"$ref": schemas.DEFINITIONS + name}

    def _repeats_type(self, schema: Schema) -> bool:
        """llguidance cannot follow a recursive reference that has any keyword beside it."""
        target = self._references.target(schema)
        return isinstance(target, dict) and target.get("type", ()) == schema.get("type")

    def _define(self, name: str) -> None:
        self._definitions[name] = self._part(self._pending.pop(name), "$ref")

    def _resolved(self, schema: Rewritten) -> Schema:
        """What a plain reference stands for. Empty if that is not known yet."""
        if isinstance(schema, dict) and schema.keys() == {"$ref"}:
            schema = self._definitions.get(schema["$ref"].removeprefix(schemas.DEFINITIONS), True)
        return schema if isinstance(schema, dict) else {}

    def _union(self, keyword: str, given: list[Any], *, is_alone: bool) -> Schema:
        options = [option for option in self._parts(given, keyword) if option is not False]
        if keyword == "oneOf" and self._strict and options and not self._are_tagged(given):
            return {"oneOf": options}  # llguidance takes it if it can tell the options apart
        if keyword == "oneOf" and not is_alone:
            return {"allOf": [{"anyOf": options} if options else False]}
        return {"anyOf": options}

    def _are_tagged(self, options: list[Any]) -> bool:
        """Whether these are objects that a required property tells apart, as in pydantic's
        discriminated unions. llguidance does not look behind a reference for that."""
        tags = [self._tags(option) for option in options]
        for name in set(tags[0]).intersection(*tags):
            values = [value for each in tags for value in each[name]]
            if len(set(values)) == len(values):
                return True
        return False

    def _tags(self, option: Any) -> dict[str, list[Any]]:
        """The values of each required property that lists plain ones."""
        if isinstance(option, dict) and "$ref" in option:
            option = self._references.target(option)
        if not isinstance(option, dict) or option.get("type") != "object":
            return {}
        self._budget.spend(len(str(option)) / 256)
        required = schemas.required(option)
        listings = {
            name: schemas.listed_values(part)
            for name, part in schemas.properties(option).items()
            if name in required and isinstance(part, dict)
        }
        return {
            name: values
            for name, values in listings.items()
            if values and not any(isinstance(value, dict | list) for value in values)
        }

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

    def _allows_nothing(self, schema: Schema, types: frozenset[str]) -> bool:
        """llguidance passes over an optional property like that, but only within its object."""
        parts = schema.get("allOf", [])
        for part in map(self._resolved, parts):
            types &= keywords.declared_types(part.get("type", list(types)))
        return not types or False in parts or [] in (schema.get("enum"), schema.get("anyOf"))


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


def _unfit_requirements(schema: Schema) -> list[str]:
    """The required properties that no value fits."""
    declared = schemas.properties(schema)
    others = "patternProperties" in schema or schema.get("additionalProperties", True)
    return [name for name in schema.get("required", ()) if declared.get(name, others) is False]
