"""JSON that comes from outside, from a client or from the model."""

import json
import re
from typing import Any, NoReturn

from baton_gateway import limits
from baton_gateway.threads import stop_if_abandoned

# Matches each escape whole, so that an escaped backslash cannot start one. Group 1 is half a pair.
_ESCAPE = re.compile(r"\\(?:\\|ud[89ab]\w\w\\ud[c-f]\w\w|(ud[89a-f][0-9a-f]{2}))", re.IGNORECASE)
_SURROGATE_ESCAPE = re.compile(r"\\u[dD][89a-fA-F]")
_TOO_DEEP = f"it nests deeper than the limit of {limits.NESTING} levels"
_CONTAINERS = {dict, list}


def loads(source: str | bytes) -> Any:
    """Parse strict JSON of bounded size and depth, in any UTF encoding, or raise ValueError.

    Half a surrogate pair, which JavaScript leaves when it cuts a string, becomes U+FFFD.
    """
    stop_if_abandoned()
    text = source if isinstance(source, str) else source.decode(json.detect_encoding(source))
    _check_size(text)
    if _SURROGATE_ESCAPE.search(text):
        text = _ESCAPE.sub(lambda escape: r"\ufffd" if escape[1] else escape[0], text)
    try:
        value = json.loads(text, parse_constant=_refuse_constant)
    except RecursionError:
        raise ValueError(_TOO_DEEP) from None
    level = [value]
    for _ in range(limits.NESTING + 1):
        stop_if_abandoned()
        containers = [each for each in level if type(each) in _CONTAINERS]
        if not containers:
            return value
        level = [
            member
            for container in containers
            for member in (container.values() if isinstance(container, dict) else container)
        ]
    raise ValueError(_TOO_DEEP)


def load_object(text: str) -> dict[str, Any] | None:
    """The object that `text` holds, even if it was encoded twice, or None."""
    try:
        value = loads(text)
        value = loads(value) if isinstance(value, str) else value
    except ValueError:
        return None
    return value if isinstance(value, dict) else None


def dumps(value: Any) -> str:
    """JSON as models were trained on it: one line, spaced, and with no needless escapes."""
    return json.dumps(value, ensure_ascii=False)


def _check_size(text: str) -> None:
    """Parsing holds the GIL, and megabytes of tiny values would stall every stream."""
    if len(text) <= limits.CONTAINERS:
        return
    unescaped = text.replace("\\\\", "").replace('\\"', "")
    # Each string is a key or a value, so whatever is left unsplit is past a limit anyway.
    structure = "".join(unescaped.split('"', 2 * (limits.KEYS + limits.VALUES) + 4)[::2])
    if structure.count(",") >= limits.VALUES:
        raise ValueError(f"it holds more than the limit of {limits.VALUES} values")
    if structure.count("[") + structure.count("{") > limits.CONTAINERS:
        raise ValueError(f"it holds more than the limit of {limits.CONTAINERS} arrays and objects")
    if structure.count(":") > limits.KEYS:
        raise ValueError(f"it holds more than the limit of {limits.KEYS} keys")


def _refuse_constant(name: str) -> NoReturn:
    raise ValueError(f"{name} is not a JSON number")
