"""The input items that clients send. Any that a conversation can hold is read, as text at worst."""

# ruff: noqa: RUF012 (pydantic copies mutable defaults)

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, field_validator, model_validator

from baton_gateway import limits
from baton_gateway.dialects import hosted
from baton_gateway.dialects.base import Fields, Json, join_parts
from baton_gateway.dialects.content import (
    Content,
    HistoryContent,
    reasoning_of,
    text_of,
    with_notes,
)
from baton_gateway.dialects.responses.configuration import Addition, Update
from baton_gateway.dialects.responses.items import Item
from baton_gateway.dialects.responses.tools import describe_tools

# Items of hosted tools whose types do not end in `_call` or `_output`, by who speaks in them.
_HOSTED_ROLES = {
    "program": "assistant",
    "mcp_list_tools": "assistant",
    "mcp_approval_request": "assistant",
    "mcp_approval_response": "user",
    "current_time_reminder": "user",
}
_COMPACTION_NOTE = "[An earlier part of this conversation was left out here.]"


class Identified(Fields):
    id: str = ""


class MessageItem(Identified):
    type: Literal["message"]
    role: Literal["system", "developer", "user", "assistant"]
    content: Content

    @model_validator(mode="before")
    @classmethod
    def _accept_any_reply(cls, given: Any) -> Any:
        match given:
            case {"role": "assistant"}:
                return given | {"content": with_notes(given.get("content") or "")}
        return given

    def items(self) -> list[Item]:
        message = Item("message", text_of(self.content), self.id, role=self.role)
        if self.role == "assistant" and (reasoning := reasoning_of(self.content)):
            return [Item("reasoning", reasoning), message]
        return [message]


class ReasoningPart(Fields):
    text: str = ""


class ReasoningItem(Identified):
    type: Literal["reasoning"]
    content: Annotated[list[ReasoningPart], Field(fail_fast=True)] = []
    summary: Annotated[list[ReasoningPart], Field(fail_fast=True)] = []

    def items(self) -> list[Item]:
        parts = self.content or self.summary
        return [Item("reasoning", join_parts(part.text for part in parts), self.id)]


class CallItem(Identified):
    type: Literal["function_call", "custom_tool_call"]
    call_id: str
    name: str
    namespace: str | None = None
    arguments: str = ""
    input: str = ""

    def items(self) -> list[Item]:
        text = self.arguments if self.type == "function_call" else self.input
        callee: Json = {"name": self.name, "namespace": self.namespace}
        return [Item(self.type, text, self.id, call_id=self.call_id, **callee)]


class OutputItem(Identified):
    type: Literal["function_call_output", "custom_tool_call_output"]
    call_id: str | None = None
    name: str = "a tool"
    output: HistoryContent = ""

    def items(self) -> list[Item]:
        text = text_of(self.output)
        if self.call_id is None:  # it answers no call of the model's
            return [Item("message", f"Output of {self.name}:\n{text}", self.id, role="user")]
        return [Item(self.type, text, self.id, call_id=self.call_id)]


class ToolsItem(Identified, Addition):
    """Tools that the model may call from here on, beside the request's own."""

    type: Literal["additional_tools", "tool_search_output"]

    def items(self) -> list[Item]:
        settings = {"role": "developer", "tools": describe_tools(self.tools)}
        return [Item("additional_tools", id=self.id, settings=settings)]


class UpdateItem(Identified, Update):
    type: Literal["configuration_update"]

    def items(self) -> list[Item]:
        settings = self.model_dump(exclude={"type", "id"}, exclude_unset=True, by_alias=True)
        return [Item("configuration_update", id=self.id, settings=settings)]


class AgentMessageItem(Identified):
    """What one agent has written to another."""

    type: Literal["agent_message"]
    content: HistoryContent

    @field_validator("content", mode="before")
    @classmethod
    def _as_written(cls, content: Any) -> Any:
        """OpenAI would have encrypted what its model wrote. Here it comes back as plain text."""
        if not isinstance(content, list):
            return content
        return [
            part.get("encrypted_content", part) if isinstance(part, dict) else part
            for part in content
        ]

    def items(self) -> list[Item]:
        return [Item("message", text_of(self.content), self.id, role="user")]


class CompactionItem(Identified):
    """A summary that only the provider who encrypted it can read."""

    type: Literal["compaction", "compaction_summary", "context_compaction"]

    def items(self) -> list[Item]:
        return [Item("message", _COMPACTION_NOTE, self.id, role="user")]


class ControlItem(Fields):
    """Steers OpenAI's servers, and says nothing to a model."""

    type: Literal["compaction_trigger", "reasoning_deadline"]

    def items(self) -> list[Item]:
        return []


class ItemReference(Fields):
    type: Literal["item_reference"]
    id: Annotated[str, Field(max_length=limits.SESSION_ID_LENGTH)]


def _with_known_type(item: Any) -> Any:
    if not isinstance(item, dict):
        return item
    if not item.get("type"):
        is_reference = "id" in item and "role" not in item
        return item | {"type": "item_reference" if is_reference else "message"}
    if role := _hosted_role(str(item["type"])):
        return {"type": "message", "id": item.get("id"), "role": role, "content": _note(item)}
    return item


def _hosted_role(kind: str) -> str | None:
    if kind.startswith(("function_call", "custom_tool_call", "tool_search_output")):
        return None
    if kind.endswith("_call"):
        return "assistant"
    return "user" if kind.endswith("_output") else _HOSTED_ROLES.get(kind)


def _note(item: Json) -> str:
    if item["type"] == "image_generation_call":  # its result is an image in bare base64
        item = item | {"result": {"type": "image"}}
    return hosted.as_note(item)


AnyItem = Annotated[
    MessageItem
    | ReasoningItem
    | CallItem
    | OutputItem
    | ToolsItem
    | UpdateItem
    | AgentMessageItem
    | CompactionItem
    | ControlItem
    | ItemReference,
    Field(discriminator="type"),
    BeforeValidator(_with_known_type),
]
