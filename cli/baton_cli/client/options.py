"""The flags that name a server and shape its requests."""

import json
from enum import StrEnum
from typing import Annotated, Any

import typer

from baton_core.errors import StartupError
from baton_core.network import LOOPBACK
from baton_core.settings import GATEWAY_PORT

DEFAULT_URL = f"http://{LOOPBACK}:{GATEWAY_PORT}"
DEFAULT_TIMEOUT = 1800.0

Url = Annotated[str, typer.Option(envvar="BATON_URL", help="The server's root, without /v1.")]
ApiKey = Annotated[str | None, typer.Option(envvar="BATON_API_KEY", help="Sent as a bearer token.")]
Model = Annotated[
    str | None, typer.Option(help="The name in the API. Default: the first that the server lists.")
]
Timeout = Annotated[float, typer.Option(min=0.1, help="Seconds that the server may stay silent.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]
Thinking = Annotated[
    bool | None,
    typer.Option("--thinking/--no-thinking", help="Switch reasoning. Default: the server's way."),
]
ExtraBody = Annotated[
    str, typer.Option(metavar="JSON", help="Fields to add to every request.", show_default=False)
]


class Api(StrEnum):
    CHAT = "chat"
    COMPLETIONS = "completions"


def extra_fields(extra_body: str) -> dict[str, Any]:
    try:
        fields = json.loads(extra_body)
    except ValueError as error:
        raise StartupError(f"--extra-body is not JSON: {error}") from None
    if not isinstance(fields, dict):
        raise StartupError("--extra-body must be a JSON object")
    return fields


def thinking_fields(thinking: bool | None) -> dict[str, Any]:
    """Chat templates read the switch under either name."""
    if thinking is None:
        return {}
    return {"chat_template_kwargs": {"thinking": thinking, "enable_thinking": thinking}}
