"""OpenAI's chat completions, with the extensions that SGLang, vLLM and DeepSeek share."""

# ruff: noqa: RUF012 (pydantic copies mutable defaults)

import asyncio
from collections import Counter
from typing import Annotated, Any, Literal, Self

from pydantic import (
    Field,
    ModelWrapValidatorHandler,
    ValidationInfo,
    field_validator,
    model_validator,
)

from baton_core.errors import RequestError
from baton_core.generation import MAX_LOGPROBS
from baton_gateway import limits
from baton_gateway.dialects.base import Fields, Frames, Json, Stream, ToolName
from baton_gateway.dialects.content import Content as Content
from baton_gateway.dialects.content import reasoning_of, with_notes
from baton_gateway.dialects.content import text_of as text_of
from baton_gateway.dialects.openai import ChoicesWriter, GenerationBody, finite
from baton_gateway.events import CallStart, Event, Finish, Piece, Reply, Tokens
from baton_gateway.gateway import Gateway
from baton_gateway.planning import Plan
from baton_gateway.request import Call, Conversation, Message, Schema, Tool, ToolChoice
from baton_gateway.visit import Visit


class CalledFunction(Fields):
    name: str
    arguments: str | dict[str, Any] = ""


class ChatCall(Fields):
    id: str = ""
    function: CalledFunction

    def typed(self) -> Call:
        name, arguments = self.function.name, self.function.arguments
        if isinstance(arguments, str):
            return Call.from_json(self.id, name, arguments)
        return Call(self.id, name, arguments)


class ChatMessage(Fields):
    unsupported = {"audio": (), "function_call": ()}

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Content = ""
    name: str = ""
    reasoning_content: str = ""
    reasoning: str = ""
    tool_calls: Annotated[list[ChatCall], Field(fail_fast=True)] = []
    tool_call_id: str = ""

    @field_validator("content", mode="before")
    @classmethod
    def _spare_history(cls, content: Any, info: ValidationInfo) -> Any:
        return with_notes(content) if info.data.get("role") in ("assistant", "tool") else content

    @model_validator(mode="after")
    def _has_content(self) -> Self:
        if self.role == "user" and "content" not in self.model_fields_set:
            raise ValueError("a user message needs content")
        return self

    def typed(self) -> Message:
        return Message(
            # DeepSeek's own `developer` is a user turn for search agents, not OpenAI's role.
            "system" if self.role == "developer" else self.role,
            text_of(self.content),
            self.reasoning_content or self.reasoning or reasoning_of(self.content),
            [call.typed() for call in self.tool_calls],
            self.tool_call_id,
            self.name,
        )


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


class NamedChoice(Fields):
    type: Literal["function"] = "function"
    function: CalledFunction


class JsonSchema(Fields):
    schema_: Schema = Field({}, alias="schema")


class ResponseFormat(Fields):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None

    def output_schema(self) -> Schema | None:
        if self.type != "json_schema":
            return None if self.type == "text" else {"type": "object"}
        if self.json_schema is None or not self.json_schema.model_fields_set:
            raise RequestError("response_format needs json_schema.schema.", "response_format")
        return self.json_schema.schema_


class Thinking(Fields):
    type: Literal["enabled", "adaptive", "disabled"]


class Reasoning(Fields):
    effort: str | None = None
    enabled: bool | None = None

    def switch(self) -> bool | None:
        if self.enabled is not None or self.effort is None:
            return self.enabled
        return self.effort != "none"


class TemplateSwitches(Fields, extra="allow"):
    thinking: bool | None = None
    enable_thinking: bool | None = None


class ChatFields(Fields):
    """The part of a chat request that decides its prompt."""

    messages: Annotated[list[ChatMessage], Field(max_length=limits.MESSAGES, fail_fast=True)]
    tools: Annotated[list[ChatTool], Field(max_length=limits.TOOLS, fail_fast=True)] = []
    tool_choice: Literal["auto", "none", "required"] | NamedChoice = "auto"
    parallel_tool_calls: bool = True
    response_format: ResponseFormat = ResponseFormat(type="text")
    chat_template_kwargs: TemplateSwitches = TemplateSwitches()
    thinking: Thinking | bool | None = None
    enable_thinking: bool | None = None
    reasoning: Reasoning = Reasoning()
    reasoning_effort: str | None = None
    add_generation_prompt: bool = True
    continue_final_message: bool = False

    def conversation(self) -> Conversation:
        if isinstance(self.tool_choice, NamedChoice):
            choice = ToolChoice.named(self.tool_choice.function.name)
        else:
            choice = ToolChoice(self.tool_choice, parallel=self.parallel_tool_calls)
        variables = dict(self.chat_template_kwargs.model_extra or {})
        if effort := self.reasoning_effort or self.reasoning.effort:
            variables.setdefault("reasoning_effort", effort)
        ending: Literal["reply", "closed"] = "reply" if self.add_generation_prompt else "closed"
        return Conversation(
            [message.typed() for message in self.messages],
            [tool.function.typed() for tool in self.tools],
            choice,
            self.response_format.output_schema(),
            self._thinking(),
            variables,
            "continue" if self.continue_final_message else ending,
        )

    def _thinking(self) -> bool | None:
        """The most specific spelling of the switch wins."""
        thinking = self.thinking
        switches = (
            self.chat_template_kwargs.thinking,
            self.chat_template_kwargs.enable_thinking,
            thinking.type != "disabled" if isinstance(thinking, Thinking) else thinking,
            self.enable_thinking,
            Reasoning(effort=self.reasoning_effort).switch(),
            self.reasoning.switch(),
        )
        return next((switch for switch in switches if switch is not None), None)


class ChatRequest(ChatFields, GenerationBody):
    """Reply to a conversation."""

    unsupported = {
        **GenerationBody.unsupported,
        "audio": (),
        "chat_template": (),
        "echo": (False,),
        "function_call": ("none",),
        "functions": ([],),
        "modalities": (["text"],),
        "web_search_options": (),
    }
    field_names = {"prompt": "messages"}

    max_tokens: Annotated[int, Field(ge=1)] | None = None
    max_completion_tokens: Annotated[int, Field(ge=1)] | None = None
    logprobs: bool = False
    top_logprobs: Annotated[int, Field(ge=0, le=MAX_LOGPROBS)] = 0
    skip_special_tokens: bool = False

    async def answer(self, gateway: Gateway, visit: Visit) -> Json | Stream:
        if self.top_logprobs and not self.logprobs:
            raise RequestError("top_logprobs needs logprobs to be true.", "top_logprobs")
        request = self.request_for(
            [await asyncio.to_thread(self.conversation)],
            max_tokens=self.max_completion_tokens or self.max_tokens,
            skip_special_tokens=self.skip_special_tokens,
            logprobs=self.top_logprobs if self.logprobs else None,
        )
        writer = _ChatWriter(gateway, await gateway.plan(request), self)
        return await writer.respond(visit, stream=self.stream)


def message_of(reply: Reply) -> Json:
    """`content` is null only beside calls, since harnesses take it for a string."""
    reasoning = reply.joined("reasoning") or None
    message: Json = {
        "role": "assistant",
        "content": reply.joined("text") or (None if reply.calls else ""),
        "reasoning_content": reasoning,
        "reasoning": reasoning,
    }
    if reply.calls:
        message["tool_calls"] = [_call(c.call_id, c.name, c.text) for c in reply.calls]
    return message


def _call(call_id: str, name: str, arguments: str) -> Json:
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}


class _ChatWriter(ChoicesWriter):
    id_prefix = "chatcmpl"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def __init__(self, gateway: Gateway, plan: Plan, body: ChatRequest) -> None:
        super().__init__(gateway, plan, body)
        self._body = body
        self._wants_tokens = body.logprobs or body.return_token_ids
        self._calls_begun: Counter[int] = Counter()

    def whole(self) -> Json:
        return super().whole() | self._prompt_token_ids()

    def whole_choice(self, index: int, reply: Reply) -> Json:
        cause = reply.finish.cause if reply.finish else None
        choice = {"index": index, "message": message_of(reply), "finish_reason": cause}
        return choice | self._token_details(reply)

    def opening(self) -> Frames:
        for index in range(self.plan.size):
            delta = {"role": "assistant", "content": ""}
            choice = {"index": index, "delta": delta, "finish_reason": None}
            yield self.chunk(choice) | self._prompt_token_ids()

    def chunk_choice(self, index: int, events: list[Event]) -> Json | None:
        delta: Json = {}
        choice: Json = {"index": index, "delta": delta, "finish_reason": None, "logprobs": None}
        for event in events:
            if isinstance(event, Piece) and event.text:
                self._grow(delta, index, event)
            elif isinstance(event, CallStart):
                call = {"index": self._calls_begun[index], **_call(event.id, event.name, "")}
                delta.setdefault("tool_calls", []).append(call)
                self._calls_begun[index] += 1
            elif isinstance(event, Finish):
                choice["finish_reason"] = event.cause
        if self._wants_tokens:
            return choice | self._token_details(Reply(e for e in events if isinstance(e, Tokens)))
        return choice if delta or choice["finish_reason"] else None

    def _grow(self, delta: Json, index: int, piece: Piece) -> None:
        if piece.kind == "text":
            delta["content"] = delta.get("content", "") + piece.text
        elif piece.kind == "reasoning":
            delta["reasoning_content"] = delta.get("reasoning", "") + piece.text
            delta["reasoning"] = delta["reasoning_content"]
        else:
            open_call = {"index": self._calls_begun[index] - 1, "function": {"arguments": ""}}
            delta.setdefault("tool_calls", [open_call])[-1]["function"]["arguments"] += piece.text

    def _token_details(self, new: Reply) -> Json:
        details: Json = {"logprobs": None}
        if self._body.logprobs:
            stop_tokens = self.plan.tasks[0].choices[0].stop_tokens
            entries = [
                self._scored(token, score.logprob)
                | {"top_logprobs": list(map(self._scored, score.top_tokens, score.top_logprobs))}
                for token, score in zip(new.tokens, new.logprobs, strict=True)
                if token not in stop_tokens
            ]
            details["logprobs"] = {"content": entries}
        if self._body.return_token_ids:
            details["token_ids"] = new.tokens
        return details

    def _scored(self, token: int, logprob: float) -> Json:
        piece = self.gateway.model.tokenizer.piece(token)
        return {"token": self.label(token), "logprob": finite(logprob), "bytes": list(piece)}

    def _prompt_token_ids(self) -> Json:
        wanted = self._body.return_token_ids
        return {"prompt_token_ids": self.plan.tasks[0].prompt} if wanted else {}
