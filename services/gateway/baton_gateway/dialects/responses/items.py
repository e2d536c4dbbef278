"""The items of a conversation: as they are stored, as clients see them, and as messages."""

from collections.abc import Sequence
from itertools import groupby
from typing import Literal

from msgspec import Struct

from baton_gateway.dialects.base import Json, join_parts
from baton_gateway.request import Call, Message, check_arguments

ItemType = Literal[
    "message",
    "reasoning",
    "function_call",
    "function_call_output",
    "custom_tool_call",
    "custom_tool_call_output",
    "additional_tools",
    "configuration_update",
]
Status = Literal["in_progress", "completed", "incomplete"]


class Item(Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True):
    """This is a stored format."""

    type: ItemType
    text: str = ""  # by type: the content, the call's arguments or input, or the tool's output
    id: str = ""
    status: Status = "completed"
    role: Literal["system", "developer", "user", "assistant"] = "assistant"  # of a message
    call_id: str = ""
    name: str = ""
    namespace: str | None = None
    settings: Json | None = None  # the fields of an item that changes the configuration

    def json(self) -> Json:
        return {"type": self.type, "id": self.id, "status": self.status, **self._details()}

    def _details(self) -> Json:
        call = {"call_id": self.call_id, "name": self.name}
        if self.namespace:
            call["namespace"] = self.namespace
        match self.type:
            case "message" if self.role == "assistant":
                part = {"type": "output_text", "text": self.text, "annotations": [], "logprobs": []}
                return {"role": self.role, "content": [part]}
            case "message":
                return {"role": self.role, "content": [{"type": "input_text", "text": self.text}]}
            case "reasoning":
                return {"summary": [], "content": [{"type": "reasoning_text", "text": self.text}]}
            case "function_call":
                return call | {"arguments": self.text}
            case "custom_tool_call":
                return call | {"input": self.text}
            case "function_call_output" | "custom_tool_call_output":
                return {"call_id": self.call_id, "output": self.text}
            case "additional_tools" | "configuration_update":
                return self.settings or {}


def item_id(response_id: str, place: int | str) -> str:
    """An item's id names its response, so that a reference to it needs no index."""
    return f"item_{response_id.removeprefix('resp_')}_{place}"


def response_id_of(item_id: str) -> str:
    return f"resp_{item_id.removeprefix('item_').rpartition('_')[0]}"


def full_name(namespace: str | None, name: str) -> str:
    """What the model calls a tool."""
    return f"{namespace}.{name}" if namespace else name


def as_messages(items: Sequence[Item]) -> list[Message]:
    """One assistant turn arrives as several items: its reasoning, its text, and each call."""
    check_arguments(item.text for item in items if item.type == "function_call")
    parts = (_as_message(item) for item in items if item.settings is None)
    messages: list[Message] = []
    for role, run in groupby(parts, key=lambda part: part.role):
        same_role = list(run)
        messages += [_merge(same_role)] if role == "assistant" else same_role
    return messages


def _as_message(item: Item) -> Message:
    name = full_name(item.namespace, item.name)
    match item.type:
        case "reasoning":
            return Message("assistant", reasoning=item.text)
        case "function_call":
            return Message("assistant", calls=[Call.from_json(item.call_id, name, item.text)])
        case "custom_tool_call":
            return Message("assistant", calls=[Call(item.call_id, name, {"input": item.text})])
        case "function_call_output" | "custom_tool_call_output":
            return Message("tool", item.text, call_id=item.call_id)
    if item.role == "developer":
        return Message("system", item.text, kind="developer")
    return Message(item.role, item.text)


def _merge(turn: list[Message]) -> Message:
    return Message(
        "assistant",
        "\n\n".join(part.content for part in turn if part.content),
        join_parts(part.reasoning for part in turn if part.reasoning),
        [call for part in turn for call in part.calls],
    )
