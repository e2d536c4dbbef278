"""OpenAI's chat completions, with the extensions that SGLang, vLLM and DeepSeek share."""

# ruff: noqa: RUF012 (pydantic copies mutable defaults)

from collections import Counter
from typing import Annotated, Literal

from pydantic import Field

from baton_core.errors import RequestError
from baton_gateway import limits
from baton_gateway.dialects.base import Budget, Fields, Frames, Json, Stream
from baton_gateway.dialects.chat_input import (
    AnyTool,
    ChatMessage,
    ChatTool,
    ChatToolChoice,
    as_messages,
)
from baton_gateway.dialects.formats import FormatFields
from baton_gateway.dialects.openai import (
    Alternatives,
    ChoicesWriter,
    GenerationBody,
    scores_per_token,
)
from baton_gateway.events import CallStart, Event, Finish, Piece, Reply, Tokens
from baton_gateway.gateway import Gateway
from baton_gateway.planning import RequestPlan
from baton_gateway.request import Conversation, ToolChoice
from baton_gateway.request_context import RequestContext


class Thinking(Fields):
    type: Literal["enabled", "adaptive", "disabled"]
    clear_thinking: bool | None = None  # GLM's: False keeps past reasoning in the prompt
    budget_tokens: Budget | None = None


class Reasoning(Fields):
    effort: str | None = None
    enabled: bool | None = None
    max_tokens: Budget | None = None  # OpenRouter's, which also turns thinking on

    def switch(self) -> bool | None:
        if self.enabled is not None:
            return self.enabled
        if self.effort is not None:
            return self.effort != "none"
        return True if self.max_tokens else None


class TemplateSwitches(Fields, extra="allow"):
    thinking: bool | None = None
    enable_thinking: bool | None = None


class ChatFields(FormatFields):
    """The part of a chat request that decides its prompt."""

    messages: Annotated[list[ChatMessage], Field(max_length=limits.MESSAGES, fail_fast=True)]
    tools: Annotated[list[AnyTool], Field(max_length=limits.TOOLS, fail_fast=True)] = []
    tool_choice: Literal["auto", "none", "required"] | ChatToolChoice = "auto"
    parallel_tool_calls: bool = True
    chat_template_kwargs: TemplateSwitches = TemplateSwitches()
    thinking: Thinking | bool | None = None
    enable_thinking: bool | None = None
    reasoning: Reasoning = Reasoning()
    reasoning_effort: str | None = None
    add_generation_prompt: bool = True
    continue_final_message: bool = False

    def conversation(self) -> Conversation:
        if isinstance(self.tool_choice, ChatToolChoice):
            choice = self.tool_choice.typed(parallel=self.parallel_tool_calls)
        else:
            choice = ToolChoice(self.tool_choice, parallel=self.parallel_tool_calls)
        return Conversation(
            as_messages(self.messages),
            [tool.function.typed() for tool in self._tools()],
            choice,
            output_format=self.output_format(),
            thinking=self._thinking(),
            effort=self._effort(),
            template_variables=self._template_variables(),
            ending=self._ending(),
        )

    def _tools(self) -> list[ChatTool]:
        """DeepSeek's search agents declare theirs in a developer's message."""
        own = [tool for tool in self.tools if isinstance(tool, ChatTool)]
        declaring = [message for message in self.messages if message.tools]
        if len(declaring) > (0 if own else 1):
            raise RequestError("Declare tools in the request, or in one of its messages.", "tools")
        return declaring[0].tools if declaring else own

    def _template_variables(self) -> Json:
        variables = dict(self.chat_template_kwargs.model_extra or {})
        if isinstance(self.thinking, Thinking) and self.thinking.clear_thinking is not None:
            variables.setdefault("clear_thinking", self.thinking.clear_thinking)
        return variables

    def _effort(self) -> str | None:
        for_template = self._template_variables().get("reasoning_effort")
        if isinstance(for_template, str):
            return for_template
        return self.reasoning_effort or self.reasoning.effort or None

    def _ending(self) -> Literal["reply", "continue", "closed"]:
        last = self.messages[-1] if self.messages else None
        is_prefix = last is not None and last.prefix and last.role == "assistant"
        if self.continue_final_message or is_prefix:
            return "continue"
        return "reply" if self.add_generation_prompt else "closed"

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
    top_logprobs: Alternatives = 0
    skip_special_tokens: bool = False

    def budgets(self) -> list[int | None]:
        anthropic = self.thinking.budget_tokens if isinstance(self.thinking, Thinking) else None
        for_template = self._template_variables().get("thinking_budget")
        for_template = for_template if type(for_template) is int else None
        return [*super().budgets(), anthropic, self.reasoning.max_tokens, for_template]

    async def answer(self, gateway: Gateway, context: RequestContext) -> Json | Stream:
        if self.top_logprobs and not self.logprobs:
            raise RequestError("top_logprobs needs logprobs to be true.", "top_logprobs")
        request = self.request_for(
            [await context.offload(self.conversation)],
            max_tokens=self.max_completion_tokens or self.max_tokens,
            skip_special_tokens=self.skip_special_tokens,
            logprobs=self.top_logprobs if self.logprobs else None,
            prompt_logprobs=self.prompt_logprobs,
        )
        writer = _ChatWriter(gateway, await self.plan(request, gateway, context), self)
        values_per_token = scores_per_token(self.prompt_logprobs)
        if self.return_token_ids:  # a stream repeats the prompt for each choice
            values_per_token += self.n if self.stream else 1
        writer.check_echo(values_per_token)
        return await writer.respond(context, stream=self.stream)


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

    def __init__(self, gateway: Gateway, plan: RequestPlan, body: ChatRequest) -> None:
        super().__init__(gateway, plan, body)
        self._body = body
        self._wants_tokens = body.logprobs or body.return_token_ids
        self._calls_begun: Counter[int] = Counter()

    def whole(self) -> Json:
        whole = super().whole() | self._prompt_token_ids()
        if self._body.prompt_logprobs is not None:
            whole["prompt_logprobs"] = self.prompt_logprobs[0]
        return whole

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
            stop_tokens = self.plan.prompts[0].choices[0].stop_tokens
            scored = zip(new.tokens, new.logprobs, strict=True)
            shown = ((token, score) for token, score in scored if token not in stop_tokens)
            details["logprobs"] = {"content": self.logprobs.for_chat(shown)}
        if self._body.return_token_ids:
            details["token_ids"] = new.tokens
        return details

    def _prompt_token_ids(self) -> Json:
        wanted = self._body.return_token_ids
        return {"prompt_token_ids": self.plan.prompts[0].tokens} if wanted else {}
