"""Values as SGLang and vLLM write them. Each reader refuses with a ValueError."""

import json
import re
from collections.abc import Callable, Mapping
from decimal import Decimal
from typing import Annotated, Any

from pydantic import Field, NonNegativeInt, PositiveInt, TypeAdapter

from baton_cli.peers.rules import Apply
from baton_cli.peers.translation import Translation

count: Callable[[Any], int] = TypeAdapter(PositiveInt).validate_python
index: Callable[[Any], int] = TypeAdapter(NonNegativeInt).validate_python
boolean: Callable[[Any], bool] = TypeAdapter(bool).validate_python
amount: Callable[[Any], float] = TypeAdapter(
    Annotated[float, Field(ge=0, allow_inf_nan=False)]
).validate_python

# The two disagree about M, G and T. SGLang has no K, which can only mean what it does in vLLM.
_SGLANG_UNITS = {"k": 10**3, "M": 10**6, "G": 10**9, "T": 10**12, "K": 2**10}
_SGLANG_UNITS |= {"Ki": 2**10, "Mi": 2**20, "Gi": 2**30, "Ti": 2**40}
_VLLM_UNITS = {"k": 10**3, "m": 10**6, "g": 10**9, "t": 10**12}
_VLLM_UNITS |= {"K": 2**10, "M": 2**20, "G": 2**30, "T": 2**40}


def sglang_size(text: str) -> int:
    return _size(text, _SGLANG_UNITS)


def vllm_size(text: str) -> int:
    return _size(text, _VLLM_UNITS)


def _size(text: str, units: dict[str, int]) -> int:
    size = re.fullmatch(r"(\d+(?:\.\d+)?)([A-Za-z]+)", text.strip())
    if size is None:
        return count(text)
    if size[2] not in units:
        raise ValueError(f"a size ends in one of {', '.join(units)}")
    return count(int(Decimal(size[1]) * units[size[2]]))


def is_empty(value: object) -> bool:
    """Whether it is one of the ways in which the peers spell "not given"."""
    return value in (None, [], "", "None", "null", "{}", "[]")


def json_value(text: str) -> Any:
    try:
        return json.loads(text)
    except ValueError as error:
        raise ValueError(f"this is not JSON ({error}); a shell needs it in single quotes") from None


def json_object(text: str) -> dict[str, Any]:
    """Without the keys that are null."""
    content = {} if is_empty(text) else json_value(text)
    if not isinstance(content, dict):
        raise ValueError("give a JSON object")
    return {key: value for key, value in content.items() if value is not None}


def nested(config: dict[str, Any], key: str) -> dict[str, Any]:
    return json_object(json.dumps(config.get(key)))


def sets(name: str, read: Callable[[Any], Any] = lambda value: value) -> Apply:
    """For a flag that is one setting under another name."""
    return lambda line, value: line.set(name, read(value))


def chooses(name: str, choices: Mapping[str, Any], advice: str) -> Apply:
    """For a flag whose values have other names here."""

    def apply(line: Translation, value: str) -> None:
        if value.lower() not in choices:
            raise ValueError(advice)
        line.set(name, choices[value.lower()])

    return apply


def note_rest(line: Translation, config: Mapping[str, Any], why: str) -> None:
    """For the keys of a JSON flag that were not translated."""
    if config:
        line.note(f"has keys with no effect ({', '.join(config)}): {why}")
