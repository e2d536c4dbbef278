"""Anthropic's Messages API."""

# ruff: noqa: RUF012 (pydantic copies mutable defaults)

import hashlib
from collections.abc import Sequence
from typing import Annotated, Literal

from pydantic import Field, ValidationInfo, field_validator

from baton_gateway import jsontext, limits
from baton_gateway.dialects import hosted
from baton_gateway.dialects.anthropic_input import (
    AnthropicMessage,
    AnyTool,
    ClientTool,
    Effort,
    HostedTool,
    as_messages,
    tools_in_effect,
)
from baton_gateway.dialects.base import (
    Body,
    Budget,
    Fields,
    Frames,
    Generating,
    Json,
    StopStrings,
    Stream,
    join_message,
)
from baton_gateway.dialects.tokens import tokenize
from baton_gateway.dialects.writers import BlockWriter
from baton_gateway.errors import Failure
from baton_gateway.events import ContentBlock, Usage
from baton_gateway.gateway import Gateway
from baton_gateway.request import (
    Conversation,
    Message,
    OutputFormat,
    Request,
    Schema,
    ToolChoice,
)
from baton_gateway.request_context import RequestContext

# Claude Code starts its system prompt with a line that differs in every request, and would cost
# the whole prefix cache.
_BILLING_HEADER = "x-anthropic-billing-header"
_STOP_REASONS = {"stop": "end_turn", "length": "max_tokens", "tool_calls": "tool_use"}
_ERROR_TYPES = {404: "not_found_error", 413: "request_too_large", 503: "overloaded_error"}


class SystemBlock(Fields):
    type: Literal["text"]
    text: str


class AnthropicToolChoice(Fields):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str = ""
    disable_parallel_tool_use: bool = False

    def typed(self, tools: Sequence[AnyTool]) -> ToolChoice:
        candidates = [tool for tool in tools if self.type == "any" or tool.name == self.name]
        is_forced = self.type in ("any", "tool")
        if is_forced and candidates and all(isinstance(each, HostedTool) for each in candidates):
            raise hosted.cannot_force(candidates[0].name or candidates[0].type)
        if self.type == "tool":
            return ToolChoice.named(self.name)
        mode: Literal["auto", "none", "required"] = "required" if self.type == "any" else self.type
        return ToolChoice(mode, parallel=not self.disable_parallel_tool_use)


class Thinking(Fields):
    type: Literal["enabled", "adaptive", "between_tools", "disabled"]
    budget_tokens: Budget | None = None


class JsonFormat(Fields):
    type: Literal["json_schema"]
    schema_: Schema = Field(alias="schema")


class OutputConfig(Effort):
    format: JsonFormat | None = None


class CountTokensRequest(Body):
    """Count the tokens in a Messages request's prompt."""

    field_names = {"prompt": "messages", "response_format": "output_config"}

    model: str | None = None
    system: Annotated[list[SystemBlock], Field(fail_fast=True)] | str = ""
    messages: Annotated[
        list[AnthropicMessage], Field(min_length=1, max_length=limits.MESSAGES, fail_fast=True)
    ]
    tools: Annotated[list[AnyTool], Field(max_length=limits.TOOLS, fail_fast=True)] = []
    tool_choice: AnthropicToolChoice = AnthropicToolChoice()
    thinking: Thinking | None = None
    output_config: OutputConfig = OutputConfig()
    output_format: JsonFormat | None = None

    @staticmethod
    def error_body(failure: Failure) -> Json:
        details = Body.error_body(failure)["error"]
        usual = details["type"] if failure.status < 500 else "api_error"
        return {
            "type": "error",
            "error": details | {"type": _ERROR_TYPES.get(failure.status, usual)},
        }

    @field_validator("system")
    @classmethod
    def _as_text(cls, system: list[SystemBlock] | str, info: ValidationInfo) -> str:
        if isinstance(system, str):
            return system
        texts = (block.text for block in system if not block.text.startswith(_BILLING_HEADER))
        return join_message(texts, info)

    def conversation(self) -> Conversation:
        messages = [Message("system", str(self.system))] if self.system else []
        messages += as_messages(self.messages)
        tools = tools_in_effect(self.tools, self.messages)
        output = self.output_config.format or self.output_format
        return Conversation(
            messages,
            [tool.typed() for tool in tools if isinstance(tool, ClientTool)],
            self.tool_choice.typed(tools),
            output_format=OutputFormat("json", output.schema_) if output else None,
            thinking=self.thinking.type != "disabled" if self.thinking else None,
            effort=self._effort(),
            ending="continue" if messages and messages[-1].role == "assistant" else "reply",
        )

    def _effort(self) -> str | None:
        """The latest that is stated."""
        configs = [self.output_config, *(message.output_config for message in self.messages)]
        return next((each.effort for each in reversed(configs) if each and each.effort), None)

    async def answer(self, gateway: Gateway, context: RequestContext) -> Json | Stream:
        name = gateway.names.resolve(self.model)
        chat = gateway.names.complete_chat(await context.offload(self.conversation), name)
        tokens = await context.offload(tokenize, gateway.model, chat)
        return {"input_tokens": len(tokens)}


class MessagesRequest(CountTokensRequest, Generating):
    """Reply to a conversation, as Anthropic's Messages API does."""

    max_tokens: Annotated[int, Field(ge=0)] | None = None  # 0 only fills the prefix cache
    stream: bool = False
    stop_sequences: StopStrings = []
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None

    def budgets(self) -> list[int | None]:
        return [*super().budgets(), self.thinking.budget_tokens if self.thinking else None]

    async def answer(self, gateway: Gateway, context: RequestContext) -> Json | Stream:
        request = Request(
            [await context.offload(self.conversation)],
            max_tokens=self.max_tokens,
            clamps_max_tokens=True,
            sampling=self.model_dump(include={"temperature", "top_k", "top_p"}, exclude_none=True),
            stop=self.stop_sequences,
        )
        writer = _MessageWriter(gateway, await self.plan(request, gateway, context))
        return await writer.respond(context, stream=self.stream)


class _MessageWriter(BlockWriter):
    @property
    def response_id(self) -> str:
        return f"msg_{self.plan.id}"

    def whole(self) -> Json:
        content = [_content(block) for block in self.reply.blocks if block.whole]
        usage = _describe_usage(self.reply.usage)
        return self._message() | {"content": content, **self._ending(), "usage": usage}

    def opening(self) -> Frames:
        usage = _describe_usage(self.opening_usage) | {"output_tokens": 0}
        message: Json = {"content": [], "stop_reason": None, "stop_sequence": None, "usage": usage}
        return [{"type": "message_start", "message": self._message() | message}]

    def open_block(self, index: int, block: ContentBlock) -> Frames:
        empty = _content(ContentBlock(block.kind, block.call_id, block.name))
        return [{"type": "content_block_start", "index": index, "content_block": empty}]

    def grow_block(self, index: int, block: ContentBlock, text: str) -> Frames:
        match block.kind:
            case "text":
                return [_delta(index, type="text_delta", text=text)]
            case "reasoning":
                return [_delta(index, type="thinking_delta", thinking=text)]
            case "call":
                return [_delta(index, type="input_json_delta", partial_json=text)]

    def close_block(self, index: int, block: ContentBlock) -> Frames:
        if block.kind == "reasoning":
            yield _delta(index, type="signature_delta", signature=_signature(block.text))
        yield {"type": "content_block_stop", "index": index}

    def closing(self) -> Frames:
        usage = _describe_usage(self.reply.usage)
        yield {"type": "message_delta", "delta": self._ending(), "usage": usage}
        yield {"type": "message_stop"}

    def failure(self, failure: Failure) -> Frames:
        return [MessagesRequest.error_body(failure)]

    def _message(self) -> Json:
        name = self.plan.model_name
        return {"id": self.response_id, "type": "message", "role": "assistant", "model": name}

    def _ending(self) -> Json:
        finish = self.reply.finish
        assert finish is not None
        if finish.stop_string and finish.cause == "stop":
            return {"stop_reason": "stop_sequence", "stop_sequence": finish.stop_string}
        if finish.cause == "length" and self.plan.prompts[0].fills_context:
            return {"stop_reason": "model_context_window_exceeded", "stop_sequence": None}
        return {"stop_reason": _STOP_REASONS[finish.cause], "stop_sequence": None}


def _describe_usage(usage: Usage) -> Json:
    """Here the input counts add up to the prompt; they do not overlap."""
    return {
        "input_tokens": usage.prompt_tokens - usage.cached_tokens,
        "cache_read_input_tokens": usage.cached_tokens,
        "cache_creation_input_tokens": 0,
        "output_tokens": usage.output_tokens,
    }


def _content(block: ContentBlock) -> Json:
    text = block.text
    match block.kind:
        case "text":
            return {"type": "text", "text": text}
        case "reasoning":
            return {"type": "thinking", "thinking": text, "signature": text and _signature(text)}
        case "call":
            arguments = jsontext.load_object(text) or {}
            return {"type": "tool_use", "id": block.call_id, "name": block.name, "input": arguments}


def _delta(index: int, **delta: str) -> Json:
    return {"type": "content_block_delta", "index": index, "delta": delta}


def _signature(thinking: str) -> str:
    """Clients drop a thinking block that has no signature. It is never checked."""
    return hashlib.sha256(thinking.encode()).hexdigest()
