"""A file of recorded traffic, as requests in their order of arrival."""

import hashlib
import json
import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, fields
from datetime import datetime
from pathlib import Path
from typing import Self

from pydantic import ValidationError

from baton_cli.bench.trace_rows import NotReplayed, TraceRow
from baton_cli.client.files import first_problem
from baton_cli.client.json_rows import json_rows
from baton_cli.client.reply import Json
from baton_cli.client.terminal import note
from baton_core.errors import StartupError
from baton_core.text_files import read_text

_MOONCAKE_BLOCK_SIZE = 512
_BAILIAN_BLOCK_SIZE = 16
_SECONDS_IN = {"ms": 0.001, "s": 1.0}
# From 2001 to 2286 in seconds since 1970. In milliseconds, that is 12 to 116 days.
_UNIX_SECONDS = (1e9, 1e10)

_Rows = dict[str, TraceRow]  # by the row's place in its file


@dataclass(frozen=True, slots=True)
class TraceRequest:
    arrival: float | None  # seconds after the first request
    delay: float  # seconds after the session's previous reply
    session: int | None
    output_length: int | None
    body: Json | None  # or else the prompt is made up, from the next two
    input_length: int
    blocks: Sequence[str]


@dataclass(frozen=True)
class Trace:
    requests: Sequence[TraceRequest]
    block_size: int

    @classmethod
    def read(cls, path: Path, limit: int | None, block_size: int | None, unit: str | None) -> Self:
        """The first `limit` requests. The block size and the unit default to the format's own."""
        rows = _read_rows(path)
        is_bailian = any(row.parent_chat_id is not None for row in rows.values())
        is_size_given = block_size is not None
        block_size = block_size or (_BAILIAN_BLOCK_SIZE if is_bailian else _MOONCAKE_BLOCK_SIZE)
        _check_blocks(rows, block_size, may_cover_part=is_size_given)
        if unit is None and not is_bailian:
            _check_milliseconds(rows)
        unit_seconds = _SECONDS_IN[unit or ("s" if is_bailian else "ms")]
        sessions = _number_sessions(rows)
        arrivals = _arrivals(rows, sessions, unit_seconds)
        requests = [
            TraceRequest(
                arrival=arrivals.get(place),
                delay=row.delay * unit_seconds,
                session=sessions.get(place),
                output_length=row.output_length,
                body=row.body,
                input_length=row.input_length or 0,
                blocks=list(map(str, row.hash_ids)),
            )
            for place, row in rows.items()
        ]
        requests.sort(key=lambda request: request.arrival or 0)
        return cls(requests[:limit], block_size)

    @property
    def seconds(self) -> float | None:
        """From the first arrival to the last, if the trace has timestamps."""
        return self.requests[-1].arrival

    def digest(self) -> str:
        """The same for the same requests, however their file is named or saved."""
        digest = hashlib.sha256()
        for request in self.requests:
            values = [getattr(request, field.name) for field in fields(request)]
            digest.update(json.dumps(values, sort_keys=True).encode())
        return digest.hexdigest()[:16]


def _read_rows(path: Path) -> _Rows:
    rows = {}
    left_out = Counter[str]()
    for number, (line, row) in enumerate(json_rows(read_text(path), path), 1):
        place = f"{path}, line {line}"
        if place in rows:  # a JSON list may stand on one line
            place = f"{place}, row {number}"
        if not isinstance(row, dict):
            raise StartupError(f"{place}: a row must be an object with named fields")
        try:
            rows[place] = TraceRow.read(row)
        except NotReplayed as reason:
            left_out[str(reason)] += 1
        except ValidationError as error:
            raise StartupError(f"{place}: {first_problem(error)}") from None
    for kind, count in left_out.most_common():
        note(f"{path}: left out {kind} ({count})")
    if not rows:
        raise StartupError(f"{path} has no requests to replay")
    return rows


def _check_blocks(rows: _Rows, block_size: int, *, may_cover_part: bool) -> None:
    """A wrong block size would silently change how much the prompts share."""
    for place, row in rows.items():
        if row.body is not None or not row.input_length or not row.hash_ids:
            continue
        count = len(row.hash_ids)
        fewest = 0 if may_cover_part else row.input_length // block_size
        if not fewest <= count <= math.ceil(row.input_length / block_size):
            raise StartupError(
                f"{place}: {count} hash_ids do not fit {row.input_length} tokens in blocks of "
                f"{block_size}; give the trace's --block-size"
            )


def _check_milliseconds(rows: _Rows) -> None:
    place, timestamp = next((place, row.timestamp) for place, row in rows.items())
    if isinstance(timestamp, float) and _UNIX_SECONDS[0] <= timestamp < _UNIX_SECONDS[1]:
        raise StartupError(
            f"{place}: the timestamp {timestamp:.0f} may be Unix time in seconds; "
            "give --timestamp-unit s or ms"
        )


def _number_sessions(rows: _Rows) -> dict[str, int]:
    """By place, for the rows that belong to a session."""
    numbers: dict[str, int] = {}
    by_chat: dict[object, int] = {}
    sessions = {}
    for index, (place, row) in enumerate(rows.items()):
        if row.session_id is not None:
            sessions[place] = numbers.setdefault(str(row.session_id), index)
        elif row.chat_id is not None:
            by_chat[row.chat_id] = by_chat.get(row.parent_chat_id, index)
            sessions[place] = by_chat[row.chat_id]
    return sessions


def _arrivals(rows: _Rows, sessions: dict[str, int], unit_seconds: float) -> dict[str, float]:
    """By place. A turn without a timestamp takes that of its session's previous turn."""
    forms = (type(row.timestamp) for row in rows.values() if row.timestamp is not None)
    if (first_form := next(forms, None)) is None:
        return {}
    times = {}
    latest: dict[int | None, float] = {}  # by session
    for place, row in rows.items():
        session = sessions.get(place)
        if row.timestamp is None:
            if session is None or session not in latest:
                raise StartupError(f"{place}: there is no timestamp, though other rows have one")
            times[place] = latest[session]
        elif not isinstance(row.timestamp, first_form):
            raise StartupError(f"{place}: the timestamps mix numbers and dates")
        elif isinstance(row.timestamp, datetime):
            times[place] = row.timestamp.timestamp()
        else:
            times[place] = row.timestamp * unit_seconds
        latest[session] = times[place]
    start = min(times.values())
    return {place: round(time - start, 6) for place, time in times.items()}
