"""The input items and tools of the Responses API, as messages and plain functions."""

# ruff: noqa: RUF012 (pydantic copies mutable defaults)

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from baton_gateway import limits
from baton_gateway.dialects.base import Fields, ToolName, join_parts
from baton_gateway.dialects.chat import Content, text_of
from baton_gateway.request import Call, Message, Schema, Tool


def _full_name(namespace: str | None, name: str) -> str:
    return f"{namespace}.{name}" if namespace else name


class MessageItem(Fields):
    type: Literal["message"]
    role: Literal["system", "developer", "user", "assistant"]
    content: Content

    def typed(self) -> Message:
        return Message("system" if self.role == "developer" else self.role, text_of(self.content))


class ReasoningPart(Fields):
    text: str


class ReasoningItem(Fields):
    type: Literal["reasoning"]
    content: Annotated[list[ReasoningPart], Field(fail_fast=True)] = []
    summary: Annotated[list[ReasoningPart], Field(fail_fast=True)] = []

    def typed(self) -> Message:
        parts = self.content or self.summary
        return Message("assistant", reasoning=join_parts(part.text for part in parts))


class CallItem(Fields):
    type: Literal["function_call", "custom_tool_call"]
    call_id: str
    name: str
    namespace: str | None = None
    arguments: str = ""
    input: str = ""

    def typed(self) -> Message:
        name = _full_name(self.namespace, self.name)
        if self.type == "custom_tool_call":
            return Message("assistant", calls=[Call(self.call_id, name, {"input": self.input})])
        return Message("assistant", calls=[Call.from_json(self.call_id, name, self.arguments)])


class OutputItem(Fields):
    type: Literal["function_call_output", "custom_tool_call_output"]
    call_id: str
    output: Content

    def typed(self) -> Message:
        return Message("tool", text_of(self.output), call_id=self.call_id)


def _default_to_message(item: Any) -> Any:
    return item | {"type": item.get("type") or "message"} if isinstance(item, dict) else item


AnyItem = Annotated[
    MessageItem | ReasoningItem | CallItem | OutputItem,
    Field(discriminator="type"),
    BeforeValidator(_default_to_message),
]


def as_messages(items: Sequence[AnyItem] | str) -> list[Message]:
    """One assistant turn arrives as several items: its reasoning, its text, and each call."""
    if isinstance(items, str):
        return [Message("user", items)]
    messages: list[Message] = []
    for role, run in groupby((item.typed() for item in items), key=lambda each: each.role):
        parts = list(run)
        messages += [_merge(parts)] if role == "assistant" else parts
    return messages


def _merge(turn: list[Message]) -> Message:
    return Message(
        "assistant",
        "\n\n".join(part.content for part in turn if part.content),
        join_parts(part.reasoning for part in turn if part.reasoning),
        [call for part in turn for call in part.calls],
    )


class FunctionTool(Fields):
    type: Literal["function"]
    name: ToolName
    description: str | None = None
    parameters: Schema | None = None
    strict: bool | None = None

    def definition(self) -> dict[str, Any]:
        left_out = {"type"} if self.strict else {"type", "strict"}
        return self.model_dump(exclude=left_out, exclude_none=True)


class CustomFormat(Fields):
    type: Literal["text", "grammar"] = "text"
    syntax: str | None = None
    definition: str | None = None


class CustomTool(Fields):
    """Takes free text. The model sees a function with one string parameter."""

    type: Literal["custom"]
    name: ToolName
    description: str = ""
    format: CustomFormat = CustomFormat()

    def definition(self) -> dict[str, Any]:
        text = {"type": "string"}
        if self.format.definition:
            syntax, grammar = self.format.syntax, self.format.definition
            text["description"] = f"Text that matches this {syntax} grammar:\n{grammar}"
        parameters = {"type": "object", "properties": {"input": text}, "required": ["input"]}
        return {"name": self.name, "description": self.description, "parameters": parameters}


class NamespaceTool(Fields):
    type: Literal["namespace"]
    name: ToolName
    description: str = ""
    tools: Annotated[
        list[Annotated[FunctionTool | CustomTool, Field(discriminator="type")]],
        Field(max_length=limits.TOOLS, fail_fast=True),
    ]


AnyTool = Annotated[FunctionTool | CustomTool | NamespaceTool, Field(discriminator="type")]


class NamedTool(Fields):
    type: Literal["function", "custom"]
    name: str
    namespace: str | None = None

    @property
    def full_name(self) -> str:
        return _full_name(self.namespace, self.name)


@dataclass(frozen=True, slots=True)
class Callee:
    """A tool as the model sees it, and as the client knows it."""

    tool: Tool
    name: str
    namespace: str | None
    is_custom: bool


def callees_of(tools: Sequence[AnyTool]) -> list[Callee]:
    return [callee for tool in tools for callee in _callees(tool)]


def _callees(tool: AnyTool) -> Iterator[Callee]:
    if not isinstance(tool, NamespaceTool):
        yield Callee(Tool(tool.definition()), tool.name, None, tool.type == "custom")
        return
    for position, member in enumerate(tool.tools):
        definition = member.definition() | {"name": _full_name(tool.name, member.name)}
        if position == 0 and tool.description:  # prompts have no place for a namespace's own
            definition["description"] = join_parts([tool.description, member.description or ""])
        yield Callee(Tool(definition), member.name, tool.name, member.type == "custom")
