"""The messages and tools of a chat completion."""

# ruff: noqa: RUF012 (pydantic copies mutable defaults)

from collections.abc import Sequence
from typing import Annotated, Any, Literal, Self

from pydantic import (
    Field,
    ModelWrapValidatorHandler,
    ValidationInfo,
    field_validator,
    model_validator,
)

from baton_gateway import jsontext, limits
from baton_gateway.dialects.base import Fields, Json, ToolName
from baton_gateway.dialects.content import Content, reasoning_of, text_of, with_notes
from baton_gateway.request import (
    Call,
    Message,
    Role,
    Schema,
    SystemKind,
    Tool,
    ToolChoice,
    check_arguments,
)

_SYSTEM_KINDS: dict[str, SystemKind] = {
    "system": "system",
    "developer": "developer",
    "latest_reminder": "latest_reminder",
}
_ROLES: dict[str, Role] = {
    **dict.fromkeys(_SYSTEM_KINDS, "system"),
    "user": "user",
    "assistant": "assistant",
    "tool": "tool",
    "function": "tool",
}
# Some frameworks keep another API's form of each call in the content, beside `tool_calls`.
_CALL_PARTS = ("tool_use", "tool_call", "tool-call", "function_call")


class Function(Fields):
    name: ToolName
    description: str = ""
    parameters: Schema = {}
    strict: bool = False
    _given: Json

    @model_validator(mode="wrap")
    @classmethod
    def _keep_as_given(cls, given: Any, validate: ModelWrapValidatorHandler[Self]) -> Self:
        """The prompt shows the caller's keys, in the caller's order."""
        function = validate(given)
        function._given = {name: value for name, value in given.items() if value is not None}
        return function

    def typed(self) -> Tool:
        return Tool(self._given | {"strict": True} if self.strict else self._given)


class ChatTool(Fields):
    type: Literal["function"] = "function"
    function: Function


class CalledFunction(Fields):
    name: str
    arguments: Any = ""

    def typed(self, call_id: str) -> Call:
        if isinstance(self.arguments, dict):
            return Call(call_id, self.name, self.arguments)
        text = self.arguments if isinstance(self.arguments, str) else jsontext.dumps(self.arguments)
        return Call.from_json(call_id, self.name, text)


class ChatCall(Fields):
    id: str = ""
    function: CalledFunction

    @model_validator(mode="before")
    @classmethod
    def _custom_as_function(cls, given: Any) -> Any:
        match given:
            case {"type": "custom", "custom": {"name": name, "input": text}}:
                return given | {"function": {"name": name, "arguments": {"input": text}}}
        return given


class ChatMessage(Fields):
    role: Literal["system", "developer", "user", "assistant", "tool", "function", "latest_reminder"]
    content: Content = ""
    name: str = ""
    refusal: str = ""
    reasoning_content: str = ""
    reasoning: str = ""
    tool_calls: Annotated[list[ChatCall], Field(fail_fast=True)] = []
    function_call: CalledFunction | None = None  # the older form of one call
    tool_call_id: str = ""
    # DeepSeek's
    prefix: bool = False  # the reply continues this message, if it is the last
    task: str = ""
    tools: Annotated[list[ChatTool], Field(max_length=limits.TOOLS, fail_fast=True)] = []

    @model_validator(mode="before")
    @classmethod
    def _accept_any_history(cls, given: Any) -> Any:
        if not isinstance(given, dict) or given.get("role") not in (
            "assistant",
            "tool",
            "function",
        ):
            return given
        content = given.get("content")
        if content is None and given.get("audio"):
            content = [{"type": "audio"}]
        if isinstance(content, list) and given.get("tool_calls"):
            content = [part for part in content if not _is_call(part)]
        return given if content is None else given | {"content": with_notes(content)}

    @field_validator("reasoning", "reasoning_content", "task", mode="before")
    @classmethod
    def _only_text(cls, given: Any) -> str:
        """Another server's reasoning may be an encrypted object, of no use to this model."""
        return given if isinstance(given, str) else ""

    @field_validator("tools", mode="before")
    @classmethod
    def _only_a_developers(cls, tools: Any, info: ValidationInfo) -> Any:
        return tools if info.data.get("role") == "developer" else []

    @model_validator(mode="after")
    def _has_content(self) -> Self:
        if self.role == "user" and "content" not in self.model_fields_set:
            raise ValueError("a user message needs content")
        return self

    @property
    def calls(self) -> list[ChatCall]:
        if self.function_call and not self.tool_calls:
            return [ChatCall(function=self.function_call)]
        return self.tool_calls

    def typed(self) -> Message:
        return Message(
            _ROLES[self.role],
            text_of(self.content) or self.refusal,
            self.reasoning_content or self.reasoning or reasoning_of(self.content),
            [call.function.typed(call.id) for call in self.calls],
            self.tool_call_id,
            name=self.name,
            kind=_SYSTEM_KINDS.get(self.role, "system"),
            lists_tools=bool(self.tools),
            task=self.task,
        )


def as_messages(messages: Sequence[ChatMessage]) -> list[Message]:
    arguments = (call.function.arguments for message in messages for call in message.calls)
    check_arguments(each for each in arguments if isinstance(each, str))
    return [message.typed() for message in messages]


def _is_call(part: Any) -> bool:
    return isinstance(part, dict) and part.get("type") in _CALL_PARTS


class HostedTool(Fields):
    """One that a provider would run itself, such as `web_search`. The model is not shown it."""

    type: str

    @model_validator(mode="before")
    @classmethod
    def _is_hosted(cls, given: Any) -> Any:
        match given:
            case {"type": "function" | "custom"} | {"function": dict()}:
                raise ValueError("only function tools are supported")
        return given


AnyTool = Annotated[ChatTool | HostedTool, Field(union_mode="left_to_right")]


class FunctionName(Fields):
    name: str


class NamedFunction(Fields):
    type: Literal["function"] = "function"
    function: FunctionName


class AllowedTools(Fields):
    mode: Literal["auto", "required"] = "auto"
    tools: Annotated[
        list[NamedFunction | HostedTool], Field(max_length=limits.TOOLS, fail_fast=True)
    ]


class ChatToolChoice(Fields):
    """One function that must be called, or those that may be."""

    type: str = "function"
    function: FunctionName | None = None
    allowed_tools: AllowedTools | None = None

    @model_validator(mode="after")
    def _is_whole(self) -> Self:
        if self.type not in ("function", "allowed_tools"):
            raise ValueError(f"only a function can be forced, and not a {self.type[:64]!r} tool")
        if getattr(self, self.type) is None:
            raise ValueError(f"the field {self.type} is missing")
        return self

    def typed(self, *, parallel: bool) -> ToolChoice:
        if self.type == "allowed_tools" and (allowed := self.allowed_tools):
            names = [t.function.name for t in allowed.tools if isinstance(t, NamedFunction)]
            return ToolChoice(allowed.mode, parallel, allowed=names)
        assert self.function is not None
        return ToolChoice.named(self.function.name)
