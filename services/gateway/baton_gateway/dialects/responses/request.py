"""The body of `POST /v1/responses`."""

# ruff: noqa: RUF012 (pydantic copies mutable defaults)

from collections.abc import Mapping, Sequence
from itertools import takewhile
from typing import Annotated, Literal

import msgspec
from pydantic import Field, field_validator

from baton_gateway import limits
from baton_gateway.dialects import hosted
from baton_gateway.dialects.base import Generating, Json, Stream
from baton_gateway.dialects.chat import Reasoning
from baton_gateway.dialects.responses.configuration import Configuration, TextOptions
from baton_gateway.dialects.responses.input import AnyItem, ItemReference
from baton_gateway.dialects.responses.items import Item, as_messages
from baton_gateway.dialects.responses.store import History, ResponseStore
from baton_gateway.dialects.responses.tools import (
    Callee,
    HostedTool,
    Mode,
    ToolChoiceField,
    Tools,
    describe_tools,
)
from baton_gateway.dialects.responses.writer import ResponseWriter
from baton_gateway.errors import TooLargeError
from baton_gateway.gateway import Gateway
from baton_gateway.request import Conversation, Message, Request, ToolChoice
from baton_gateway.request_context import RequestContext
from baton_gateway.threads import stop_if_abandoned

_SAMPLING = {"temperature", "top_p", "presence_penalty", "frequency_penalty"}
_ECHOED = {
    *("instructions", "max_output_tokens", "max_tool_calls", "metadata", "parallel_tool_calls"),
    *("previous_response_id", "prompt_cache_key", "safety_identifier", "store", "truncation"),
}
_EFFORTS = ("none", "low", "medium", "high", "xhigh")  # all that a response may name


class ResponseRequest(Generating):
    """Reply to a conversation, as OpenAI's Responses API does."""

    unsupported = {"background": (False,), "conversation": (), "prompt": (), "top_logprobs": (0,)}
    field_names = {
        "prompt": "input",
        "messages": "input",
        "max_tokens": "max_output_tokens",
        "response_format": "text.format",
    }

    instructions: str | None = None
    input: Annotated[list[AnyItem], Field(max_length=limits.MESSAGES, fail_fast=True)] | str = []
    previous_response_id: Annotated[str, Field(max_length=limits.SESSION_ID_LENGTH)] | None = None
    truncation: Literal["auto", "disabled"] = "disabled"
    store: bool = True
    stream: bool = False
    tools: Tools = []
    tool_choice: ToolChoiceField | Mode = "auto"
    parallel_tool_calls: bool = True
    max_tool_calls: int | None = None  # counts only the calls of hosted tools
    text: TextOptions = TextOptions()
    reasoning: Reasoning = Reasoning()
    max_output_tokens: Annotated[int, Field(ge=1)] | None = None
    temperature: float | None = None
    top_p: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    metadata: Annotated[dict[str, str], Field(fail_fast=True)] = {}
    safety_identifier: str | None = None

    @field_validator("input")
    @classmethod
    def _asks_for_a_reply(cls, given: list[AnyItem] | str) -> list[AnyItem] | str:
        if isinstance(given, list) and given and given[-1].type == "compaction_trigger":
            raise ValueError("this server does not compact conversations, so the client must")
        return given

    async def answer(self, gateway: Gateway, context: RequestContext) -> Json | Stream:
        store = ResponseStore(gateway, context)
        history = await self._history(store, context)
        configuration = await context.offload(self._configuration, history.items)
        callees = await context.offload(configuration.callees)
        request = Request(
            [await context.offload(self._conversation, history.items, configuration, callees)],
            max_tokens=self.max_output_tokens,
            truncates=self.truncation == "auto",
            sampling=self.model_dump(include=_SAMPLING, exclude_none=True),
        )
        plan = await self.plan(request, gateway, context)
        sampling = plan.prompts[0].choices[0].sampling
        options = await context.offload(self._describe, configuration)
        options |= {name: getattr(sampling, name) for name in _SAMPLING}
        writer = ResponseWriter(gateway, plan, options, callees, store, history)
        return await writer.respond(context, stream=self.stream)

    def budgets(self) -> list[int | None]:
        return [*super().budgets(), self.reasoning.max_tokens]

    async def _history(self, store: ResponseStore, context: RequestContext) -> History:
        if isinstance(self.input, str):
            items = [Item("message", self.input, role="user")]
        else:
            ids = [each.id for each in self.input if isinstance(each, ItemReference)]
            items = await context.offload(_written_out, self.input, await store.reader.items(ids))
        if self.previous_response_id is not None:
            return await store.continued(self.previous_response_id, items)
        return await store.recognised(items) if self.store else History(items)

    def _configuration(self, items: Sequence[Item]) -> Configuration:
        configuration = Configuration(self.tools, self.reasoning, self.text)
        for item in items:
            stop_if_abandoned()
            configuration.apply(item)
        return configuration

    def _conversation(
        self, items: Sequence[Item], configuration: Configuration, callees: Sequence[Callee]
    ) -> Conversation:
        """Instructions are not history. They and the opening system messages make one message."""
        history = as_messages(items)
        opening = list(takewhile(lambda message: message.role == "system", history))
        system = "\n\n".join(filter(None, [self.instructions, *(each.content for each in opening)]))
        messages = [Message("system", system)] if system else []
        return Conversation(
            messages + history[len(opening) :],
            [callee.tool for callee in callees],
            self._tool_choice(callees),
            output_format=configuration.text.format.typed(),
            thinking=configuration.reasoning.switch(),
            effort=configuration.reasoning.effort,
        )

    def _tool_choice(self, callees: Sequence[Callee]) -> ToolChoice:
        if isinstance(self.tool_choice, ToolChoiceField):
            return self.tool_choice.typed(parallel=self.parallel_tool_calls)
        left_out = [tool.original_type for tool in self.tools if isinstance(tool, HostedTool)]
        if self.tool_choice == "required" and left_out and not callees:
            raise hosted.cannot_force(left_out[0])
        return ToolChoice(self.tool_choice, parallel=self.parallel_tool_calls)

    def _describe(self, configuration: Configuration) -> Json:
        """The options as a response object repeats them."""
        choice = self.tool_choice
        effort = configuration.reasoning.effort
        return self.model_dump(include=_ECHOED) | {
            "tools": describe_tools(self.tools),
            "tool_choice": choice.describe() if isinstance(choice, ToolChoiceField) else choice,
            "text": {"format": configuration.text.format.describe()},
            "reasoning": {"effort": effort if effort in _EFFORTS else None, "summary": None},
            "background": False,
            "service_tier": "default",
            "top_logprobs": 0,
        }


def _written_out(given: Sequence[AnyItem], stored: Mapping[str, Item]) -> list[Item]:
    """References count towards the body's limit, since many may name the same large item."""
    items: list[Item] = []
    referenced_bytes = 0
    for each in given:
        if not isinstance(each, ItemReference):
            items += each.items()
            continue
        items.append(stored[each.id])
        referenced_bytes += len(msgspec.json.encode(items[-1]))
        if referenced_bytes > limits.BODY_BYTES:
            message = f"The referenced items are above the limit of {limits.BODY_BYTES} bytes."
            raise TooLargeError(message, "input")
    return items
