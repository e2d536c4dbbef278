"""Tools that a provider defines, such as web search. Baton cannot offer them to the model, but a
conversation that began elsewhere holds their calls and results."""

import re
from typing import Any

from baton_core.errors import RequestError
from baton_gateway import jsontext
from baton_gateway.dialects.base import Json
from baton_gateway.dialects.content import with_notes

_MEDIA = re.compile("image|screenshot|audio|video|document|input_file")
# Fields that mean something only to the provider.
_OPAQUE = re.compile("(call_|tool_use_)?id|encrypted_.*|signature|fingerprint|cache_control|caller")


def as_note(entry: Json) -> str:
    """A hosted tool's call or result, as text for the model."""
    details = {name: value for name, value in entry.items() if name != "type"}
    return f"[{entry['type']}: {jsontext.dumps(_readable(details))}]"


def cannot_force(tool: str) -> RequestError:
    return RequestError(
        f"tool_choice asks for {tool[:64]!r}, a hosted tool, which this server does not have.",
        "tool_choice",
        "unsupported_parameter",
    )


def _readable(value: Any) -> Any:
    match value:
        case {"type": str(kind)} if _MEDIA.search(kind):
            return with_notes(value)
        case {"frames": _} | {"audio": _}:  # a clip of a video, which has no type
            return with_notes({"type": "video"})
        case dict():
            return {
                name: _readable(member)
                for name, member in value.items()
                if member is not None and not _OPAQUE.fullmatch(name)
            }
        case list():
            return [_readable(member) for member in value]
    return value
