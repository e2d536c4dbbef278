"""The server's tokenizer, in vLLM's shapes, which lm-eval speaks."""

# ruff: noqa: RUF012 (pydantic copies mutable defaults)

from typing import Annotated

from pydantic import Field

from baton_core.errors import RequestError
from baton_core.generation import check_tokens
from baton_gateway import limits, planning
from baton_gateway.dialects.base import Body, Json
from baton_gateway.dialects.chat import ChatFields
from baton_gateway.dialects.chat_input import ChatMessage
from baton_gateway.dialects.completions import TokenIds
from baton_gateway.gateway import Gateway
from baton_gateway.model import Model
from baton_gateway.request import Conversation
from baton_gateway.request_context import RequestContext


def tokenize(model: Model, prompt: Conversation | str, *, add_special: bool = False) -> list[int]:
    """Also past the context length, since callers count tokens in order to cut a prompt down."""
    text = prompt if isinstance(prompt, str) else model.render(prompt).prompt
    return planning.encode(text, model, limits.COUNTED_TOKENS, add_special_tokens=add_special)


class TokenizeRequest(ChatFields, Body):
    """The tokens of a text, or of a chat request's prompt."""

    model: str | None = None
    prompt: str | None = None
    add_special_tokens: bool | None = None
    messages: Annotated[list[ChatMessage], Field(max_length=limits.MESSAGES, fail_fast=True)] = []

    async def answer(self, gateway: Gateway, context: RequestContext) -> Json:
        if (self.prompt is None) == (not self.messages):
            raise RequestError("Give either prompt or messages.", "prompt")
        tokens = await context.offload(self._tokenize, gateway)
        limit = gateway.router.context_length()
        return {"tokens": tokens, "count": len(tokens), "max_model_len": limit}

    def _tokenize(self, gateway: Gateway) -> list[int]:
        model = gateway.model
        name = gateway.names.resolve(self.model)
        if self.prompt is None:
            chat = gateway.names.complete_chat(self.conversation(), name)
            return tokenize(model, chat, add_special=bool(self.add_special_tokens))
        return tokenize(model, self.prompt, add_special=self.add_special_tokens is not False)


class DetokenizeRequest(Body):
    """The text of some tokens."""

    tokens: Annotated[TokenIds, Field(max_length=limits.COUNTED_TOKENS)]

    async def answer(self, gateway: Gateway, context: RequestContext) -> Json:
        model = gateway.model
        check_tokens("tokens", self.tokens, model.vocab_size)
        text = await context.offload(model.tokenizer.decode, self.tokens)
        return {"prompt": text.removeprefix(" ") if model.tokenizer.pads_first_word else text}
