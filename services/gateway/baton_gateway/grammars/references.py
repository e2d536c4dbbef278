"""Finds what a `$ref` names within its own schema. Nothing is ever fetched."""

from functools import cached_property
from typing import Any
from urllib.parse import unquote, urljoin

from baton_gateway.grammars.budget import Budget
from baton_gateway.request import Schema


class References:
    def __init__(self, root: Any, budget: Budget) -> None:
        self._root = root
        self._budget = budget

    def target(self, schema: Schema) -> Any:
        """What `schema["$ref"]` names, or None."""
        resources, bases = self._index
        location, _, fragment = str(schema["$ref"]).partition("#")
        base = self._join(bases.get(id(schema), ""), location)
        if fragment and not fragment.startswith("/"):
            return resources.get(f"{base}#{fragment}")
        return follow(resources.get(base), unquote(fragment))

    def to(self, target: Schema) -> Schema:
        """A reference to a schema that is no part of the root."""
        resources, _ = self._index
        resources[f"#{id(target)}"] = target
        return {"$ref": f"#{id(target)}"}

    @cached_property
    def _index(self) -> tuple[dict[str, Any], dict[int, str]]:
        """Schemas by their `$id` or `$anchor`, and the base URI of each reference."""
        resources = {"": self._root}
        bases = {}
        pending = [(self._root, "")]
        while pending:
            self._budget.spend(0.1)
            node, base = pending.pop()
            if isinstance(node, dict):
                location, _, anchor = _text(node, "$id").partition("#")
                if location:
                    base = self._join(base, location)
                    resources.setdefault(base, node)
                if anchor := anchor or _text(node, "$anchor"):
                    resources.setdefault(f"{base}#{anchor}", node)
                bases[id(node)] = base
            members = node.values() if isinstance(node, dict) else node
            pending += [(each, base) for each in members if isinstance(each, dict | list)]
        return resources, bases

    def _join(self, base: str, location: str) -> str:
        if not location:
            return base
        self._budget.spend(1 + len(base + location) / 64)
        try:
            return urljoin(base, location)
        except ValueError:
            return location


def follow(root: Any, pointer: str) -> Any:
    """The part of `root` at a JSON pointer, or None."""
    for step in pointer.split("/")[1:]:
        key = step.replace("~1", "/").replace("~0", "~")
        try:
            root = root[int(key) if isinstance(root, list) else key]
        except (LookupError, TypeError, ValueError):
            return None
    return root


def _text(schema: Schema, keyword: str) -> str:
    return value if isinstance(value := schema.get(keyword), str) else ""
