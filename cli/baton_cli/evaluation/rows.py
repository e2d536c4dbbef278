"""Reads a data set from JSON Lines, JSON, CSV or Parquet, here or on the hub."""

import csv
import io
import json
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError

from baton_cli.client.files import first_problem, import_extra
from baton_core.errors import StartupError
from baton_core.text_files import decode_text, read_bytes

Row = TypeVar("Row", bound=BaseModel)
_Placed = Iterator[tuple[str, Any]]  # where a row is in its file, and the row

_BETWEEN_VALUES = re.compile(r"[\s,\ufeff]*")
_START_OF_ROWS = re.compile(r'\s*(\[|\{[^\[]*?"(data|rows|examples|questions|items)"\s*:\s*\[)')


def read_rows(path: Path, model: type[Row]) -> list[Row]:
    """The format is told from the content, since names mislead."""
    content = read_bytes(path)
    if content.startswith(b"PAR1"):
        placed = _parquet_rows(content, path)
    elif (text := decode_text(content, path)).lstrip()[:1] in ("{", "[", ""):
        placed = _json_rows(text, path)
    else:
        required = [name for name, field in model.model_fields.items() if field.is_required()]
        placed = _csv_rows(text, path, required)
    if rows := [_validate(row, model, f"{path}, {place}") for place, row in placed]:
        return rows
    raise StartupError(f"{path} has no rows")


def download(repository: str, name: str) -> Path:
    from huggingface_hub import hf_hub_download

    try:
        return Path(hf_hub_download(repository, name, repo_type="dataset"))
    except Exception as error:  # the hub client raises its own, httpx's and the OS's
        cause = str(error).strip().partition("\n")[0] or type(error).__name__
        raise StartupError(
            f"the hub did not supply {name} of {repository}, so give a file with --data: {cause}"
        ) from None


def _validate(row: Any, model: type[Row], place: str) -> Row:
    if not isinstance(row, dict):
        raise StartupError(f"{place}: a row must be an object with named fields")
    filled = {_column(name): value for name, value in row.items() if value not in (None, "")}
    try:
        return model.model_validate(filled)
    except ValidationError as error:
        raise StartupError(f"{place}: {first_problem(error)}") from None


def _column(name: str) -> str:
    return "_".join(name.lower().split())


def _parquet_rows(content: bytes, path: Path) -> _Placed:
    parquet = import_extra("pyarrow.parquet", "tools", "reading Parquet")
    try:
        rows = parquet.ParquetFile(io.BytesIO(content)).read().to_pylist()
    except (OSError, ValueError) as error:
        raise StartupError(f"{path} cannot be read as Parquet: {error}") from None
    return ((f"row {number}", row) for number, row in enumerate(rows, 1))


def _json_rows(text: str, path: Path) -> _Placed:
    """Value by value, which gives each row's line in JSON Lines and in a list alike."""
    opening = _START_OF_ROWS.match(text)
    decoder = json.JSONDecoder()
    line = 1
    previous = 0
    end = opening.end() if opening else 0
    try:
        if opening:
            json.loads(text)  # a list that was cut short would otherwise pass for a shorter one
        while gap := _BETWEEN_VALUES.match(text, end):
            start = gap.end()
            if start == len(text) or (opening and text[start] == "]"):
                break
            line = line + text.count("\n", previous, start)
            previous = start
            row, end = decoder.raw_decode(text, start)
            yield f"line {line}", row
    except json.JSONDecodeError as error:
        at = error.lineno if opening else line
        raise StartupError(f"{path}, line {at}: not JSON: {error.msg}") from None


def _csv_rows(text: str, path: Path, required: list[str]) -> _Placed:
    lines = list(io.StringIO(text))
    skipped, delimiter, header = _find_header(lines, path, required)
    csv.field_size_limit(sys.maxsize)
    reader = csv.reader(lines[skipped:], delimiter=delimiter, skipinitialspace=True, strict=True)
    line = skipped + 1
    try:
        for cells in reader:
            place = f"line {line}"
            line = skipped + reader.line_num + 1
            if any(cell.strip() for cell in cells[len(header) :]):
                raise StartupError(f"{path}, {place}: there are more cells than columns")
            if any(map(str.strip, cells)) and cells != header:
                yield place, dict(zip(header, cells, strict=False))
    except csv.Error as error:
        raise StartupError(f"{path}, line {line}: a quoted cell is broken: {error}") from None


def _find_header(lines: list[str], path: Path, required: list[str]) -> tuple[int, str, list[str]]:
    """Its index, its delimiter and its cells. A title or notes may stand above it."""
    for index, line in enumerate(lines[:50]):
        for delimiter in ",;\t|":
            cells = next(csv.reader([line[:10_000]], delimiter=delimiter, skipinitialspace=True))
            if set(map(_column, cells)).issuperset(required):
                return index, delimiter, cells
    raise StartupError(
        f"{path} is not JSON or Parquet, and no line of it names the columns {', '.join(required)}"
    )
