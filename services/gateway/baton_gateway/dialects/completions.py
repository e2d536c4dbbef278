"""OpenAI's text completions, as evaluation harnesses use them."""

# ruff: noqa: RUF012 (pydantic copies mutable defaults)

from bisect import bisect_right
from dataclasses import dataclass, field
from typing import Annotated

from pydantic import Field, StrictInt

from baton_core.errors import RequestError
from baton_core.generation import TokenLogprobs
from baton_gateway import limits
from baton_gateway.dialects.base import Json, Stream
from baton_gateway.dialects.logprobs import Encoded, Offsets
from baton_gateway.dialects.openai import (
    Alternatives,
    ChoicesWriter,
    GenerationBody,
    scores_per_token,
)
from baton_gateway.events import Event, Reply
from baton_gateway.gateway import Gateway
from baton_gateway.planning import RequestPlan
from baton_gateway.request import Prompt
from baton_gateway.request_context import RequestContext
from baton_gateway.tokenizer import Tokenizer

# Failing fast keeps a long list of the wrong form from costing an error for each item.
TokenIds = Annotated[list[StrictInt], Field(fail_fast=True)]


class CompletionRequest(GenerationBody):
    """Continue one or more prompts, given as text or as token ids."""

    unsupported = {**GenerationBody.unsupported, "suffix": ("",)}

    prompt: (
        str
        | TokenIds
        | Annotated[list[str], Field(fail_fast=True)]
        | Annotated[list[TokenIds], Field(fail_fast=True)]
    )
    max_tokens: Annotated[int, Field(ge=0)] = 16
    echo: bool = False
    logprobs: Alternatives | None = None
    skip_special_tokens: bool = True

    @property
    def prompts(self) -> list[Prompt]:
        match self.prompt:
            case [str() | list(), *_]:
                return self.prompt  # type: ignore[return-value]
        return [self.prompt]  # type: ignore[list-item]

    async def answer(self, gateway: Gateway, context: RequestContext) -> Json | Stream:
        wanted = (self.prompt_logprobs, self.logprobs if self.echo else None)
        request = self.request_for(
            self.prompts,
            max_tokens=self.max_tokens,
            sets_max_tokens="max_tokens" in self.model_fields_set,
            output_format=self.output_format(),
            skip_special_tokens=self.skip_special_tokens,
            logprobs=self.logprobs,
            prompt_logprobs=max((count for count in wanted if count is not None), default=None),
        )
        writer = _CompletionWriter(gateway, await self.plan(request, gateway, context), self)
        values_per_token = sum(map(scores_per_token, wanted))
        if self.echo:
            values_per_token += 1
        if self.return_token_ids:
            values_per_token += 1
        writer.check_echo(self.n * values_per_token)
        if self.echo and self.n > 1:
            await context.offload(_check_echoed_text, writer.plan, gateway.model.tokenizer)
        return await writer.respond(context, stream=self.stream)


def _check_echoed_text(plan: RequestPlan, tokenizer: Tokenizer) -> None:
    """A token may stand for over a hundred bytes."""
    size = plan.n * sum(
        len(tokenizer.piece(token)) for prompt_plan in plan.prompts for token in prompt_plan.tokens
    )
    if size > limits.ECHOED_BYTES:
        raise RequestError(
            f"The choices would echo {size} bytes, above the limit of {limits.ECHOED_BYTES}.", "n"
        )


@dataclass(frozen=True, slots=True)
class _Echo:
    """What stands before the output of each of a prompt's choices."""

    text: str = ""
    logprobs: dict[str, Encoded] = field(default_factory=dict)


_NO_ECHO = _Echo()


class _Progress:
    """Holds a choice's tokens back until the text in which they start has been returned, since a
    stop string may yet cut it."""

    def __init__(self, tokenizer: Tokenizer, hidden: frozenset[int], start: int) -> None:
        self._tokenizer = tokenizer
        self._hidden = hidden
        self._offsets = Offsets(start)
        self._returned = start
        self._tokens: list[int] = []
        self._scores: list[TokenLogprobs] = []
        self._starts: list[int] = []

    def advance(self, new: Reply) -> tuple[list[int], list[TokenLogprobs], list[int]]:
        """The tokens that can be reported now, their scores and their offsets."""
        self._returned += len(new.joined("text"))
        self._tokens += new.tokens
        self._scores += new.logprobs
        for token in new.tokens:
            piece = b"" if token in self._hidden else self._tokenizer.piece(token)
            self._starts.append(self._offsets.advance(piece))
        ready = len(self._starts) if new.finish else bisect_right(self._starts, self._returned)
        starts = [min(start, self._returned) for start in self._starts[:ready]]
        reported = self._tokens[:ready], self._scores[:ready], starts
        del self._tokens[:ready], self._scores[:ready], self._starts[:ready]
        return reported


class _CompletionWriter(ChoicesWriter):
    id_prefix = "cmpl"
    whole_object = chunk_object = "text_completion"

    def __init__(self, gateway: Gateway, plan: RequestPlan, body: CompletionRequest) -> None:
        super().__init__(gateway, plan, body)
        self._body = body
        self._tokenizer = gateway.model.tokenizer
        self._echoes = [_NO_ECHO] * len(plan.prompts)
        self._progress: dict[int, _Progress] = {}  # of the choices that have begun

    def begin_prompt(self, number: int, scores: list[TokenLogprobs | None]) -> None:
        super().begin_prompt(number, scores)
        if not self._body.echo:
            return
        given = self._body.prompts[number]
        tokens = self.plan.prompts[number].tokens
        text = given if isinstance(given, str) else self._tokenizer.decode(tokens)
        logprobs = {}
        if (alternatives := self._body.logprobs) is not None:
            offsets = self._prompt_offsets(given, tokens)
            logprobs = self.logprobs.for_text(tokens, scores, offsets, alternatives)
        self._echoes[number] = _Echo(text, logprobs)

    def whole_choice(self, index: int, reply: Reply) -> Json:
        choice = self._choice(index, reply)
        if self._body.prompt_logprobs is not None:
            choice["prompt_logprobs"] = self.prompt_logprobs[index // self.plan.n]
        return choice

    def chunk_choice(self, index: int, events: list[Event]) -> Json | None:
        choice = self._choice(index, Reply(events))
        has_content = choice["text"] or choice["finish_reason"] or choice["logprobs"]
        return choice if has_content or self._body.return_token_ids else None

    def _choice(self, index: int, new: Reply) -> Json:
        """What is `new` in a choice, after its prompt if this is the first of it and echo is on."""
        prompt_plan = self.plan.prompt_of(index)
        is_first = index not in self._progress
        echo = self._echoes[index // self.plan.n] if is_first else _NO_ECHO
        if is_first:
            hidden = prompt_plan.output_options.hidden_tokens
            self._progress[index] = _Progress(self._tokenizer, hidden, len(echo.text))
        choice: Json = {
            "index": index,
            "text": echo.text + new.joined("text"),
            "logprobs": None,
            "finish_reason": new.finish.cause if new.finish else None,
        }
        if (alternatives := self._body.logprobs) is not None:
            own = self.logprobs.for_text(*self._progress[index].advance(new), alternatives)
            choice["logprobs"] = {name: echo.logprobs.get(name, []) + own[name] for name in own}
        if self._body.return_token_ids:
            choice["token_ids"] = new.tokens
            choice["prompt_token_ids"] = prompt_plan.tokens if is_first else None
        return choice

    def _prompt_offsets(self, given: Prompt, tokens: list[int]) -> list[int]:
        if not isinstance(given, str):
            return list(map(Offsets().advance, map(self._tokenizer.piece, tokens)))
        adds = self._body.add_special_tokens is not False
        starts = self._tokenizer.starts(given, add_special_tokens=adds)
        return [0] * (len(tokens) - len(starts)) + starts
