"""The one typed request that every API is translated into."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, Self

from baton_core.errors import RequestError
from baton_core.generation import Switches
from baton_gateway import jsontext, limits

Role = Literal["system", "user", "assistant", "tool"]
# What a system message was in its request. A reminder is one among Anthropic's messages.
SystemKind = Literal["system", "developer", "reminder", "latest_reminder"]
Schema = dict[str, Any]


@dataclass(frozen=True, slots=True)
class Tool:
    # OpenAI's `function` object, with its keys in the caller's order, which the model will see.
    definition: dict[str, Any]

    @property
    def name(self) -> str:
        return str(self.definition["name"])

    @property
    def parameters(self) -> Schema:
        return self.definition.get("parameters") or {"type": "object", "properties": {}}

    @property
    def strict(self) -> bool:
        return self.definition.get("strict") is True


@dataclass(frozen=True, slots=True)
class Call:
    """A call that the model made earlier in the conversation."""

    id: str
    name: str
    arguments: dict[str, Any]

    @classmethod
    def from_json(cls, id: str, name: str, arguments: str) -> Self:
        """Broken arguments are kept as text: refusing them would fail every later turn too."""
        parsed = jsontext.load_object(arguments.strip() or "{}")
        return cls(id, name, {"arguments": arguments} if parsed is None else parsed)


def check_arguments(texts: Iterable[str]) -> None:
    """Before `Call.from_json`. A body's strings can hold far more JSON than the body itself may."""
    brackets = sum(text.count("[") + text.count("{") for text in texts)
    if brackets > limits.ARGUMENT_BRACKETS:
        raise RequestError(
            f"The arguments of the earlier calls hold {brackets} opening brackets, above the "
            f"limit of {limits.ARGUMENT_BRACKETS}.",
            "messages",
        )


@dataclass(frozen=True, slots=True)
class Message:
    role: Role
    content: str = ""
    reasoning: str = ""
    calls: Sequence[Call] = ()
    call_id: str = ""  # the call that a tool message answers
    tool: str = ""  # the tool of that call
    name: str = ""
    # Only DeepSeek-V4's prompts depend on the rest.
    kind: SystemKind = "system"
    lists_tools: bool = False  # the conversation's tools came with this message
    task: str = ""  # a kind of short answer that is wanted after this message


@dataclass(frozen=True, slots=True)
class ToolChoice:
    mode: Literal["auto", "none", "required"] = "auto"
    parallel: bool = True
    name: str | None = None  # the only tool that may be called
    allowed: Sequence[str] | None = None  # the only tools that may be called; all are still shown

    @classmethod
    def named(cls, name: str) -> Self:
        return cls("required", parallel=False, name=name)

    def permits(self, tool: Tool) -> bool:
        is_allowed = self.allowed is None or tool.name in self.allowed
        return is_allowed and self.name in (None, tool.name)


@dataclass(frozen=True, slots=True)
class OutputFormat:
    """What a whole reply must fit, its reasoning aside."""

    kind: Literal["json", "regex", "ebnf", "choice"]
    value: Any  # by kind: a JSON schema, a pattern, a grammar's text, or a list of strings
    field: str = "response_format"  # the request field that errors name
    strict: bool = True  # what cannot be enforced is refused, and not relaxed
    has_schema: bool = True  # False if the caller asked only for a JSON object

    @classmethod
    def json_object(cls, field: str = "response_format") -> Self:
        return cls("json", {"type": "object"}, field, has_schema=False)


@dataclass(frozen=True, slots=True)
class Conversation:
    messages: Sequence[Message]
    tools: Sequence[Tool] = ()
    tool_choice: ToolChoice = ToolChoice()
    output_format: OutputFormat | None = None
    thinking: bool | None = None  # None leaves it to the prompt format
    effort: str | None = None  # how hard to think, in the caller's word
    template_variables: Mapping[str, Any] = field(default_factory=dict)
    # Whether the prompt opens a new assistant turn, leaves the last one open, or does neither.
    ending: Literal["reply", "continue", "closed"] = "reply"


Prompt = Conversation | str | list[int]


@dataclass(frozen=True, slots=True)
class Request:
    prompts: Sequence[Prompt]
    n: int = 1
    max_tokens: int | None = None  # None may fill the context
    sets_max_tokens: bool = True  # False if that is only its API's default
    clamps_max_tokens: bool = False  # lower it to what the context has room for, and do not refuse
    min_tokens: int = 0  # no stop token or stop string ends the reply before it has so many
    truncates: bool = False  # drop a conversation's oldest turns until its prompt fits
    add_special_tokens: bool | None = None  # None adds them to a text, and not to a conversation
    output_format: OutputFormat | None = None  # for text and token ids; a conversation has its own
    sampling: Mapping[str, Any] = field(default_factory=dict)  # the `Sampling` fields that were set
    sampling_defaults: Mapping[str, Any] | None = None  # its API's, in place of the checkpoint's
    thinking_budget: int | None = None  # below 0 for none, whatever the server's default
    stop: Sequence[str] = ()
    keeps_stop_string: bool = False
    stop_tokens: Sequence[int] = ()
    ignore_eos: bool = False
    skip_special_tokens: bool = False
    logprobs: int | None = None
    prompt_logprobs: int | None = None
    switches: Switches = field(default_factory=Switches)
