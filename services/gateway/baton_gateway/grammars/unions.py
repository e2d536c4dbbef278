"""Tells the objects of a `oneOf` apart by a tag, as in pydantic's discriminated unions.

llguidance takes a `oneOf` only if it sees that the options exclude each other, and it does not look
behind a reference for that.
"""

from typing import Any

from baton_gateway.grammars import schemas
from baton_gateway.grammars.budget import Budget
from baton_gateway.grammars.references import References
from baton_gateway.request import Schema

_Tags = dict[str, set[Any]]  # the plain values that each required property may have


class Unions:
    def __init__(self, references: References, budget: Budget) -> None:
        self._references = references
        self._budget = budget
        self._variants: dict[tuple[int, str], Schema] = {}

    def options(self, schema: Schema) -> list[Any]:
        """Those of its `oneOf`, each requiring the `discriminator`. A tag with a default is
        optional in pydantic's schema, although pydantic cannot do without it."""
        match schema:
            case {"discriminator": {"propertyName": str(tag)}}:
                return [self._requiring(tag, option) for option in schema["oneOf"]]
        return list(schema["oneOf"])

    def are_tagged(self, options: list[Any]) -> bool:
        return any(
            sum(map(len, listings)) == len(set().union(*listings))
            for listings in self._common_tags(options).values()
        )

    def _requiring(self, tag: str, option: Any) -> Any:
        target = self._target(option)
        if target is option and "oneOf" in target and isinstance(target["oneOf"], list):
            return target | {"oneOf": [self._requiring(tag, each) for each in target["oneOf"]]}
        if tag not in schemas.properties(target) or tag in schemas.required(target):
            return option
        variant = target | {"required": [*sorted(schemas.required(target)), tag]}
        variant = self._variants.setdefault((id(target), tag), variant)
        return variant if target is option else option | self._references.to(variant)

    def _common_tags(self, options: list[Any]) -> dict[str, list[set[Any]]]:
        tags = [self._tags(option) for option in options]
        names = set(tags[0]).intersection(*tags) if tags else set()
        return {name: [each[name] for each in tags] for name in names}

    def _tags(self, option: Any) -> _Tags:
        match option:
            case {"oneOf": list(inner)}:
                return {name: set().union(*each) for name, each in self._common_tags(inner).items()}
        target = self._target(option)
        required = schemas.required(target) if target.get("type") == "object" else set()
        listings = {
            name: schemas.listed_values(part)
            for name, part in schemas.properties(target).items()
            if name in required and isinstance(part, dict)
        }
        return {
            name: set(values)
            for name, values in listings.items()
            if values and not any(isinstance(value, dict | list) for value in values)
        }

    def _target(self, option: Any) -> Schema:
        if isinstance(option, dict) and "$ref" in option:
            option = self._references.target(option)
        self._budget.spend(1 + len(str(option)) / 256)
        return option if isinstance(option, dict) else {}
