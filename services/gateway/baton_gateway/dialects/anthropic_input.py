"""The messages and tools of Anthropic's API. Any block that a conversation can hold is read."""

# ruff: noqa: RUF012 (pydantic copies mutable defaults)

from collections.abc import Iterator, Sequence
from typing import Annotated, Any, Literal, TypeVar

from pydantic import Discriminator, Field, Tag, ValidationInfo, field_validator, model_validator

from baton_core.errors import RequestError
from baton_gateway.dialects import hosted
from baton_gateway.dialects.base import Fields, ToolName, join_message
from baton_gateway.dialects.content import (
    ContentPart,
    HistoryContent,
    reasoning_of,
    text_of,
    with_notes,
)
from baton_gateway.request import Call, Message, Schema, SystemKind, Tool, check_arguments

B = TypeVar("B")

_HOSTED_BLOCKS = ("_tool_use", "_tool_result", "mcp_tool_listing", "container_upload")  # endings


class ClientTool(Fields):
    type: Literal["custom"] = "custom"
    name: ToolName
    description: str | None = None
    input_schema: Schema
    strict: bool = False

    def typed(self) -> Tool:
        definition = {
            "name": self.name,
            "description": self.description,
            "parameters": self.input_schema,
            "strict": self.strict or None,
        }
        return Tool({key: value for key, value in definition.items() if value is not None})


class HostedTool(Fields):
    """Anthropic runs it, or only Anthropic's models know its schema. The model is not shown it."""

    type: str
    name: str = ""


def _field(given: Any, name: str) -> Any:
    return given.get(name) if isinstance(given, dict) else None


def _tool_tag(tool: Any) -> str:
    is_hosted = _field(tool, "type") not in (None, "custom", "function")
    return "hosted" if is_hosted and _field(tool, "input_schema") is None else "client"


AnyTool = Annotated[
    Annotated[ClientTool, Tag("client")] | Annotated[HostedTool, Tag("hosted")],
    Discriminator(_tool_tag),
]


class ToolUseBlock(Fields):
    type: Literal["tool_use"]
    id: str
    name: str
    input: dict[str, Any] | str = {}

    def typed(self) -> Call:
        if isinstance(self.input, str):
            return Call.from_json(self.id, self.name, self.input)
        return Call(self.id, self.name, self.input)


class ToolResultBlock(Fields):
    type: Literal["tool_result"]
    tool_use_id: str
    content: HistoryContent = ""
    is_error: bool = False

    def typed(self) -> Message:
        text = ("Error: " if self.is_error else "") + text_of(self.content)
        return Message("tool", text, call_id=self.tool_use_id)


class ChangedTool(Fields):
    name: str = ""
    definition: AnyTool | None = None


class ToolChangeBlock(Fields):
    type: Literal["tool_addition", "tool_removal"]
    tool: ChangedTool


class CompactionBlock(Fields):
    """A summary that replaces all before it. Without content, the attempt failed."""

    type: Literal["compaction"]
    content: str = ""
    tool_changes: Annotated[list[ToolChangeBlock], Field(fail_fast=True)] = []


class FallbackBlock(Fields):
    """Marks where another of Anthropic's models took over."""

    type: Literal["fallback"]


_OWN_BLOCKS = ("tool_use", "tool_result", "tool_addition", "tool_removal", "compaction", "fallback")
OwnBlock = Annotated[
    ToolUseBlock | ToolResultBlock | ToolChangeBlock | CompactionBlock | FallbackBlock,
    Field(discriminator="type"),
]
AnyBlock = Annotated[
    Annotated[OwnBlock, Tag("own")] | Annotated[ContentPart, Tag("part")],
    Discriminator(lambda block: "own" if _field(block, "type") in _OWN_BLOCKS else "part"),
]


class Effort(Fields):
    effort: str | None = None


class AnthropicMessage(Fields):
    role: Literal["user", "assistant", "system"]
    content: Annotated[list[AnyBlock], Field(fail_fast=True)] | str
    clear_at: Literal["next_user_message", "never"] = "never"
    output_config: Effort | None = None  # of a system message, for the turns after it

    @model_validator(mode="before")
    @classmethod
    def _as_readable(cls, given: Any) -> Any:
        match given:
            case {"content": list(blocks)}:
                is_reply = given.get("role") == "assistant"
                return given | {"content": [_readable(block, is_reply) for block in blocks]}
            case {"role": "system", "output_config": _} if given.get("content") is None:
                return given | {"content": []}
        return given

    @field_validator("content")
    @classmethod
    def _with_one_text(cls, content: list[Any] | str, info: ValidationInfo) -> list[Any] | str:
        if isinstance(content, str):
            return content
        texts = [block.text for block in content if _is_text(block)]
        if len(texts) < 2:
            return content
        others = [block for block in content if not _is_text(block)]
        return [*others, ContentPart(text=join_message(texts, info))]

    def blocks(self, kind: type[B]) -> list[B]:
        blocks = [] if isinstance(self.content, str) else self.content
        return [block for block in blocks if isinstance(block, kind)]

    def typed(self) -> Iterator[Message]:
        kind: SystemKind = "reminder" if self.role == "system" else "system"
        if isinstance(self.content, str):
            yield Message(self.role, self.content, kind=kind)
            return
        parts = self.blocks(ContentPart)
        calls = [block.typed() for block in self.blocks(ToolUseBlock)]
        if calls and self.role != "assistant":
            raise RequestError("Only an assistant message may hold tool_use.", "messages")
        yield from (block.typed() for block in self.blocks(ToolResultBlock))
        is_blank = not self.content and self.role != "system"
        if parts or calls or is_blank:
            yield Message(self.role, text_of(parts), reasoning_of(parts), calls, kind=kind)


def _is_text(block: Any) -> bool:
    return isinstance(block, ContentPart) and block.type != "reasoning"


def _readable(block: Any, is_reply: bool) -> Any:
    kind = _field(block, "type")
    if str(kind).endswith(_HOSTED_BLOCKS):
        return hosted.as_note(block)
    return with_notes([block])[0] if is_reply and kind not in _OWN_BLOCKS else block


def as_messages(turns: Sequence[AnthropicMessage]) -> list[Message]:
    inputs = (call.input for turn in turns for call in turn.blocks(ToolUseBlock))
    check_arguments(each for each in inputs if isinstance(each, str))
    last_user = max((i for i, turn in enumerate(turns) if turn.role == "user"), default=0)
    messages: list[Message] = []
    for index, turn in enumerate(turns):
        for compaction in turn.blocks(CompactionBlock):
            if compaction.content:
                messages = [Message("user", compaction.content)]
        if turn.clear_at == "never" or index > last_user:
            messages += turn.typed()
    return messages


def tools_in_effect(tools: Sequence[AnyTool], turns: Sequence[AnthropicMessage]) -> list[AnyTool]:
    """The request's tools, after the changes that its messages make."""
    defined: dict[str, AnyTool] = {}
    removed: set[str] = set()
    for change in _tool_changes(turns):
        definition = change.tool.definition
        name = definition.name if definition else change.tool.name
        if definition:
            defined[name] = definition
        if change.type == "tool_removal":
            removed.add(name)
        else:
            removed.discard(name)
    known = [*(tool for tool in tools if tool.name not in defined), *defined.values()]
    return [tool for tool in known if tool.name not in removed]


def _tool_changes(turns: Sequence[AnthropicMessage]) -> Iterator[ToolChangeBlock]:
    for turn in turns:
        for compaction in turn.blocks(CompactionBlock):
            yield from compaction.tool_changes
        yield from turn.blocks(ToolChangeBlock)
