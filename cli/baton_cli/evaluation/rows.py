"""Reads a data set from JSON Lines, JSON, CSV or Parquet, here or on the hub."""

import csv
import io
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError

from baton_cli.client.files import first_problem, import_extra
from baton_cli.client.json_rows import json_rows, starts_as_json
from baton_cli.client.terminal import note
from baton_core.errors import StartupError
from baton_core.text_files import decode_text, read_bytes

Row = TypeVar("Row", bound=BaseModel)
_Placed = Iterator[tuple[str, Any]]  # where a row is in its file, and the row

_TITLE_LINES = 50
# What spreadsheets write beside a row that sums up the others.
_SUMMARY_LABEL = re.compile(
    r"\W*((grand|sub|overall)\W?)?(totals?|sum|average|avg|mean|count)\W*", re.IGNORECASE
)


def read_rows(path: Path, model: type[Row]) -> list[Row]:
    """The format is told from the content, since names mislead."""
    content = read_bytes(path)
    required = [name for name, field in model.model_fields.items() if field.is_required()]
    if content.startswith(b"PAR1"):
        placed = _parquet_rows(content, path)
    else:
        placed = _text_rows(decode_text(content, path), path, required)
    rows = []
    for place, row in placed:
        where = f"{path}, {place}"
        cells = _filled_cells(row, where)
        if label := _summary_label(cells):
            note(f"{where}: left out, since {label!r} is a summary and not a question")
        else:
            rows.append(_validate(cells, model, where))
    if not rows:
        raise StartupError(f"{path} has no rows")
    return rows


def download(repository: str, name: str) -> Path:
    from huggingface_hub import hf_hub_download

    try:
        return Path(hf_hub_download(repository, name, repo_type="dataset"))
    except Exception as error:  # the hub client raises its own, httpx's and the OS's
        cause = str(error).strip().partition("\n")[0] or type(error).__name__
        raise StartupError(
            f"the hub did not supply {name} of {repository}, so give a file with --data: {cause}"
        ) from None


def _filled_cells(row: Any, place: str) -> dict[str, Any]:
    if not isinstance(row, dict):
        raise StartupError(f"{place}: a row must be an object with named fields")
    return {_column(name): value for name, value in row.items() if value not in (None, "")}


def _summary_label(cells: dict[str, Any]) -> str | None:
    """It stands in place of the question, or in the first cell of a row that has none."""
    label = cells.get("question", next(iter(cells.values()), None))
    return label if isinstance(label, str) and _SUMMARY_LABEL.fullmatch(label) else None


def _validate(cells: dict[str, Any], model: type[Row], place: str) -> Row:
    try:
        return model.model_validate(cells)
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


def _text_rows(text: str, path: Path, required: list[str]) -> _Placed:
    if not starts_as_json(text):
        lines = list(io.StringIO(text))
        if header := _find_header(lines, required):
            return _csv_rows(lines, path, *header)
        if not any(line.lstrip().startswith(("{", "[")) for line in lines[:_TITLE_LINES]):
            raise StartupError(
                f"{path} is not JSON or Parquet, and no line of it names the columns "
                f"{', '.join(required)}"
            )
    return ((f"line {line}", row) for line, row in json_rows(text, path))


def _csv_rows(
    lines: list[str], path: Path, skipped: int, delimiter: str, header: list[str]
) -> _Placed:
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


def _find_header(lines: list[str], required: list[str]) -> tuple[int, str, list[str]] | None:
    """Its index, its delimiter and its cells. A title or notes may stand above it."""
    for index, line in enumerate(lines[:_TITLE_LINES]):
        for delimiter in ",;\t|":
            cells = next(csv.reader([line[:10_000]], delimiter=delimiter, skipinitialspace=True))
            if set(map(_column, cells)).issuperset(required):
                return index, delimiter, cells
    return None
