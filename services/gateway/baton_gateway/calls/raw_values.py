"""Arguments that come one tag at a time, with strings as they are and other values as JSON."""

from contextlib import suppress

from baton_gateway import jsontext
from baton_gateway.calls.base import CallCollector
from baton_gateway.grammars import schemas
from baton_gateway.grammars.value_types import Types

# The characters that JSON of each type can start with.
_INITIALS = {
    "string": '"',
    "boolean": "tf",
    "integer": "-0123456789",
    "number": "-0123456789",
    "array": "[",
    "object": "{",
    "null": "n",
}


def json_types(allowed: Types) -> Types:
    """A text that is JSON of one of these types is read as JSON, and any other as a string."""
    if "string" in allowed and allowed != schemas.TYPES:
        return allowed - {"string"}
    return schemas.TYPES


class RawArguments:
    """Writes the open call's arguments as a JSON object. Strings stream."""

    def __init__(self, calls: CallCollector) -> None:
        self.given: set[str] = set()
        self._calls = calls
        self._json_types: Types = frozenset()
        self._held: list[str] = []  # a value that may be JSON
        self._in_string = False

    @property
    def has_required(self) -> bool:
        return schemas.required(self._calls.schema) <= self.given

    def begin_value(self, name: str, allowed: Types) -> None:
        separator = ", " if self.given else "{"
        self._calls.write(f"{separator}{jsontext.dumps(name)}: ")
        self.given.add(name)
        self._json_types = json_types(allowed)
        self._held = []
        self._in_string = False

    def write(self, text: str) -> None:
        if not (self._in_string or self._held or self._may_start_json(text[0])):
            self._calls.write('"')
            self._in_string = True
        if self._in_string:
            self._calls.write(jsontext.dumps(text)[1:-1])
        else:
            self._held.append(text)

    def end_value(self) -> None:
        self._calls.write('"' if self._in_string else self._as_json("".join(self._held)))

    def close(self) -> None:
        self._calls.write("}" if self.given else "{}")

    def _may_start_json(self, character: str) -> bool:
        return any(character.isspace() or character in _INITIALS[each] for each in self._json_types)

    def _as_json(self, text: str) -> str:
        with suppress(ValueError):
            if schemas.type_of(jsontext.loads(text)) in self._json_types:
                return text.strip()
        return jsontext.dumps(text)
