"""Reads --api-keys-file. No message quotes the file, since any part of it may be a key."""

from collections import Counter
from pathlib import Path
from typing import Annotated, Any

import yaml
from pydantic import BaseModel, ConfigDict, Field, TypeAdapter, ValidationError, model_validator

from baton_core.errors import StartupError
from baton_core.generation import MAX_PRIORITY, MAX_WEIGHT
from baton_core.text_files import decode_text

_NULLS = ("", "~", "null")
_Limit = Annotated[int, Field(ge=1, le=10**12)]


class KeyEntry(BaseModel):
    model_config = ConfigDict(extra="forbid")

    name: Annotated[str, Field(max_length=128)]
    key: Annotated[str, Field(pattern=r"^[!-~]+$")]
    weight: Annotated[float, Field(ge=1 / MAX_WEIGHT, le=MAX_WEIGHT)] = 1
    max_priority: Annotated[int, Field(ge=-MAX_PRIORITY, le=MAX_PRIORITY)] = 0
    max_concurrent_requests: _Limit | None = None
    tokens_per_minute: _Limit | None = None

    @model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        return {name: value for name, value in given.items() if value not in _NULLS}


_ENTRIES = TypeAdapter(list[KeyEntry])


def parse_keys(content: bytes, path: Path) -> list[KeyEntry]:
    try:
        # This loader keeps every value as text, so a key such as 0123 or no stays as it is.
        document = yaml.load(decode_text(content, path), yaml.BaseLoader)
    except yaml.YAMLError as error:
        mark = getattr(error, "problem_mark", None)
        place = f" near line {mark.line + 1}" if mark else ""
        raise StartupError(f"{path} is not valid YAML{place}") from None
    entries = document.get("keys") if isinstance(document, dict) else document
    if entries in _NULLS:  # the last entry was deleted
        entries = []
    if not isinstance(entries, list):
        raise StartupError(f"{path} must hold `keys:`, a list of entries with a name and a key")
    try:
        keys = _ENTRIES.validate_python(entries)
    except ValidationError as error:
        raise StartupError(f"{path}: {_describe(error)}") from None
    for field in "name", "key":
        counts = Counter(getattr(entry, field) for entry in keys)
        repeats = [str(i) for i, entry in enumerate(keys, 1) if counts[getattr(entry, field)] > 1]
        if repeats:
            raise StartupError(f"{path}: entries {', '.join(repeats)} repeat a {field}")
    return keys


def _describe(error: ValidationError) -> str:
    first = error.errors()[0]
    index, *fields = first["loc"]
    entry = f"entry {int(index) + 1}"
    if first["type"] in ("extra_forbidden", "model_type"):
        return f"{entry} may have only these fields: {', '.join(KeyEntry.model_fields)}"
    return f"{entry}, {fields[0]}: {first['msg']}"
