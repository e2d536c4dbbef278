"""Reads the rows of JSON Lines or of a JSON list, each with its line number."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from baton_core.errors import StartupError

_COMMENT = r"(?:#|//)[^\n]*+|/\*(?s:.*?)\*/"
_BEFORE_VALUES = re.compile(rf"(?:[\s\ufeff]++|{_COMMENT})*+")
_BETWEEN_VALUES = re.compile(rf"(?:[\s,\ufeff]++|{_COMMENT})*+")
_START_OF_ROWS = re.compile(r'\[|\{[^\[]*?"(data|rows|examples|questions|items)"\s*:\s*\[')


def starts_as_json(text: str) -> bool:
    """Comments aside. An empty text counts."""
    start = _skip(_BEFORE_VALUES, text, 0)
    return text[start : start + 1] in ("{", "[", "")


def json_rows(text: str, path: Path) -> Iterator[tuple[int, Any]]:
    """Value by value, which gives each row's line in JSON Lines and in a list alike."""
    first = _skip(_BEFORE_VALUES, text, 0)
    opening = _START_OF_ROWS.match(text, first)
    decoder = json.JSONDecoder()
    line = 1
    previous = 0
    end = opening.end() if opening else first
    try:
        if opening:  # a list that was cut short would otherwise pass for a shorter one
            _, after = decoder.raw_decode(text, first)
            if (extra := _skip(_BEFORE_VALUES, text, after)) < len(text):
                raise json.JSONDecodeError("Extra data", text, extra)
        while (start := _skip(_BETWEEN_VALUES, text, end)) < len(text):
            if opening and text[start] == "]":
                break
            line += text.count("\n", previous, start)
            previous = start
            row, end = decoder.raw_decode(text, start)
            yield line, row
    except json.JSONDecodeError as error:
        at = error.lineno if opening else line
        raise StartupError(f"{path}, line {at}: not JSON: {error.msg}") from None


def _skip(pattern: re.Pattern[str], text: str, start: int) -> int:
    skipped = pattern.match(text, start)
    return skipped.end() if skipped else start
