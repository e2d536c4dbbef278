"""One row of a trace, in any of the forms in which traffic is recorded."""

import json
from datetime import UTC, datetime, timedelta
from http import HTTPStatus
from typing import Annotated, Any, Self

from pydantic import BaseModel, Field, StrictFloat, field_validator, model_validator

from baton_cli.client.reply import Json

_ROUTES = ("/chat/completions", "/completions")
_CLIENT_LEFT = 499

_Name = int | str


class NotReplayed(Exception):
    """The row is valid, but is no request to send. The message says what such rows are."""


class TraceRow(BaseModel, allow_inf_nan=False):
    """A request: either its body, or only its lengths and the names of its prompt's blocks."""

    timestamp: StrictFloat | datetime | None = None
    delay: Annotated[float, Field(ge=0)] = 0  # after the session's previous reply
    session_id: _Name | None = None
    output_length: Annotated[int, Field(ge=0)] | None = None
    body: Json | None = None
    input_length: Annotated[int, Field(ge=1)] | None = None
    hash_ids: list[_Name] = []
    # Bailian's traces link each turn to the one before.
    chat_id: _Name | None = None
    parent_chat_id: _Name | None = None

    @classmethod
    def read(cls, row: Json) -> Self:
        """Raises NotReplayed, or ValueError."""
        row = {name: value for name, value in row.items() if value is not None}
        if {"time", "level", "service", "message"} <= row.keys():
            return cls.model_validate(_from_log(row))
        if "body" in row:
            _check_route(str(row.get("url", _ROUTES[0])))
            return cls.model_validate(row)
        if "text_input" in row:
            message = {"role": "user", "content": row["text_input"]}
            return cls.model_validate(row | {"body": {"messages": [message]}})
        if "messages" in row or "prompt" in row:
            body = {name: value for name, value in row.items() if name not in cls.model_fields}
            return cls.model_validate(row | {"body": body})
        return cls.model_validate(row)

    @field_validator("timestamp", mode="before")
    @classmethod
    def _from_text(cls, timestamp: Any) -> Any:
        """Pydantic would read a number in quotes as a date, and guess its unit."""
        if not isinstance(timestamp, str):
            return timestamp
        if timestamp.replace(".", "", 1).isdecimal():
            return float(timestamp)
        try:
            moment = datetime.fromisoformat(timestamp)
        except ValueError:
            raise ValueError(f"must be a number or an ISO 8601 time, not {timestamp!r}") from None
        return moment if moment.tzinfo else moment.replace(tzinfo=UTC)

    @field_validator("body", mode="before")
    @classmethod
    def _from_json(cls, body: Any) -> Any:
        return json.loads(body) if isinstance(body, str) else body

    @field_validator("body")
    @classmethod
    def _has_a_prompt(cls, body: Json) -> Json:
        if not (body.get("messages") or body.get("prompt")):
            raise ValueError("has neither messages nor a prompt")
        return body

    @model_validator(mode="after")
    def _is_a_request(self) -> Self:
        if self.body is None and self.input_length is None:
            raise ValueError("a request needs input_length, messages, prompt or body")
        return self


class _LoggedRequest(BaseModel):
    time: datetime  # at which it ended
    seconds: Annotated[float, Field(ge=0, lt=1e9)]
    route: str
    status: int
    output_tokens: int
    body: str | None = None


def _from_log(row: Json) -> Json:
    if row["message"] != "request":
        raise NotReplayed("log lines of other kinds")
    logged = _LoggedRequest.model_validate(row)
    _check_route(logged.route)
    if logged.status not in (HTTPStatus.OK, _CLIENT_LEFT):  # a retry has a line of its own
        raise NotReplayed("requests that had failed")
    if logged.body is None:
        raise NotReplayed("requests that were logged without --log-requests")
    try:
        body = json.loads(logged.body)
        choices = int(body.get("n") or 1)
    except (ValueError, TypeError, AttributeError):  # its client left before it could be refused
        raise NotReplayed("requests that had failed") from None
    return {
        "timestamp": logged.time - timedelta(seconds=logged.seconds),
        "output_length": logged.output_tokens // max(choices, 1),
        "body": body,
    }


def _check_route(route: str) -> None:
    if not route.partition("?")[0].endswith(_ROUTES):
        raise NotReplayed(f"requests to {route}")
