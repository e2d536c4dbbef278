"""Questions that the gateway asks of a JSON Schema. Each takes a bounded time on any input."""

from collections.abc import Iterator
from itertools import islice
from typing import Any

from baton_gateway.grammars.budget import Budget
from baton_gateway.grammars.references import follow
from baton_gateway.request import Schema

DEFINITIONS = "#/$defs/"
TYPES = frozenset({"string", "boolean", "integer", "number", "array", "object", "null"})

_ANNOTATIONS = frozenset(
    {"$comment", "$schema", "default", "deprecated", "description", "examples", "title"}
)
_MOST_BRANCHES = 256
_MOST_KEYWORDS = 64  # in a schema that is worth splitting
_JSON_TYPES = {
    str: "string",
    bool: "boolean",
    int: "integer",
    float: "number",
    list: "array",
    dict: "object",
    type(None): "null",
}


def properties(schema: Schema) -> dict[str, Any]:
    declared = schema.get("properties")
    return declared if isinstance(declared, dict) else {}


def required(schema: Schema) -> set[str]:
    names = schema.get("required")
    return {name for name in names if isinstance(name, str)} if isinstance(names, list) else set()


def type_of(value: Any) -> str:
    return _JSON_TYPES[type(value)]


def types_among(values: list[Any]) -> frozenset[str]:
    return frozenset(_JSON_TYPES[kind] for kind in set(map(type, values)))


def branches(schema: Any, root: Schema, budget: Budget | None = None) -> list[Any]:
    """Schemas that together allow just what `schema` does, split by type where that is plain."""
    found: list[Any] = []
    pending = [schema]
    room = _MOST_BRANCHES
    while pending and room > 0:
        current = pending.pop()
        if parts := list(islice(_split(current, root), room)):
            pending += reversed(parts)
            room -= len(parts)
        else:
            found.append(current)
    if budget:
        budget.spend((_MOST_BRANCHES - room) / 2)
    return [schema] if pending else found  # with some left, it refers to itself or is huge


def listed_values(schema: Schema) -> list[Any] | None:
    if "const" in schema:
        return [schema["const"]]
    return schema["enum"] if isinstance(schema.get("enum"), list) else None


def detach(part: Schema, root: Schema) -> Schema:
    """A part of a rewritten schema as a document of its own, with the definitions that it uses."""
    definitions = root.get("$defs", {})
    used: dict[str, Any] = {}
    pending: list[Any] = [part] if definitions else []
    while pending:
        node = pending.pop()
        if isinstance(node, list):
            pending += node
        elif isinstance(node, dict):
            pending += node.values()
        elif isinstance(node, str) and node.startswith(DEFINITIONS):
            name = node.removeprefix(DEFINITIONS)
            if name in definitions and name not in used:
                used[name] = definitions[name]
                pending.append(used[name])
    return part | {"$defs": used} if used else part


def _split(schema: Any, root: Schema) -> Iterator[Any]:
    if not isinstance(schema, dict) or len(schema) > _MOST_KEYWORDS:
        return
    match {key: value for key, value in schema.items() if key not in _ANNOTATIONS}:
        case {"type": list(names)}:
            yield from ({**schema, "type": name} for name in names)
        case {"anyOf": list(options), **others} if not others:
            yield from options
        case {"$ref": str(reference), **others} if not others and reference.startswith("#/"):
            if (target := follow(root, reference)) is not None:
                yield target
