"""Turns the tokens of one generation into events."""

import codecs
from collections.abc import Sequence
from dataclasses import dataclass

from baton_core.generation import Delta, FinishReason, GenerationRequest
from baton_gateway.events import (
    CallEnd,
    Event,
    Finish,
    FinishCause,
    Piece,
    PromptLogprobs,
    Tokens,
    Usage,
)
from baton_gateway.output.parser import Parser, Syntax
from baton_gateway.output.stops import StopStrings
from baton_gateway.output.thinking import ThinkingBudget
from baton_gateway.tokenizer import Tokenizer


@dataclass(frozen=True, slots=True)
class OutputOptions:
    """How to read the output for one prompt."""

    syntax: Syntax
    stop: StopStrings
    hidden_tokens: frozenset[int] = frozenset()
    single_call: bool = False  # end the reply with its first call
    trims_first_space: bool = False
    prompt_only: bool = False  # a worker always samples a token, but none is wanted
    keeps_stop_string: bool = False
    thinking_budget: ThinkingBudget | None = None


def finish_cause(*, truncated: bool, has_calls: bool) -> FinishCause:
    if truncated:
        return "length"
    return "tool_calls" if has_calls else "stop"


class OutputProcessor:
    def __init__(
        self, request: GenerationRequest, output_options: OutputOptions, tokenizer: Tokenizer
    ) -> None:
        self.finished = False
        self._request = request
        self._options = output_options
        self._piece = tokenizer.piece
        self._decode = codecs.getincrementaldecoder("utf-8")(errors="replace").decode
        self._parser = Parser(output_options.syntax)
        self._events: list[Event] = []
        self._held = ""  # text that may be the start of a stop string
        self._stop_string: str | None = None
        self._has_calls = False
        self._prompt_tokens = 0
        self._cached_tokens = 0
        self._output_tokens = 0
        self._reasoning_tokens = 0

    @property
    def usage(self) -> Usage:
        """So far. The prompt counts once a worker has answered it."""
        reasoning_tokens = self._reasoning_tokens
        if budget := self._options.thinking_budget:  # the closing tag may lie beyond it
            reasoning_tokens = min(reasoning_tokens, budget.tokens)
        return Usage(
            self._prompt_tokens, self._cached_tokens, self._output_tokens, reasoning_tokens
        )

    @property
    def recoveries(self) -> int:
        return self._parser.recoveries

    def feed(self, delta: Delta) -> list[Event]:
        events = self._events = []
        if not self._prompt_tokens:  # what a later worker finds cached was no saving to the caller
            self._prompt_tokens = len(self._request.prompt)
            self._cached_tokens = delta.cached_tokens
        if delta.prompt_logprobs:
            events.append(PromptLogprobs(delta.prompt_logprobs))

        # One token at a time, so that the reply does not depend on how deltas group them.
        used = 0
        wanted = [] if self._options.prompt_only else delta.tokens
        for token in wanted:
            used += 1
            self._read_token(token)
            if self.finished:
                break
        if used:
            events.append(Tokens(delta.tokens[:used], delta.logprobs[:used]))
        if self.finished or delta.finish_reason:
            self._finish(delta.finish_reason is FinishReason.LENGTH or self._options.prompt_only)
        return events

    def _read_token(self, token: int) -> None:
        self._output_tokens += 1
        if token in self._options.hidden_tokens:
            if self._parser.is_reasoning:
                self._reasoning_tokens += 1
            return
        text = self._decode(self._piece(token))
        if self._options.trims_first_space and self._output_tokens == 1:
            text = text.removeprefix(" ")
        was_reasoning = self._parser.is_reasoning
        self._pass_on(self._parser.feed(text))
        if was_reasoning or self._parser.is_reasoning:
            self._reasoning_tokens += 1

    def _finish(self, at_limit: bool) -> None:
        if not self.finished:
            self._pass_on(self._parser.feed(self._decode(b"", True)))
            self._pass_on(self._parser.finish(truncated=at_limit))
            self._release_held()
        cause = finish_cause(truncated=at_limit and not self.finished, has_calls=self._has_calls)
        self._events.append(Finish(cause, self.usage, self._stop_string))
        self.finished = True

    def _pass_on(self, events: Sequence[Event]) -> None:
        for event in events:
            if self.finished:
                return
            if self._options.stop.all and isinstance(event, Piece) and event.kind == "text":
                self._watch_for_stop(event.text)
                continue
            self._release_held()
            self._events.append(event)
            if isinstance(event, CallEnd):
                self._has_calls = True
                self.finished = self._options.single_call

    def _watch_for_stop(self, text: str) -> None:
        stop = self._options.stop
        text = self._held + text
        may_stop = self._output_tokens > self._request.min_tokens
        if may_stop and (found := stop.find(text, len(self._held))):
            end, self._stop_string = found
            if self._options.keeps_stop_string:
                end += len(self._stop_string)
            self.finished = True
            self._held = ""
        else:
            end = stop.undecided(text)
            self._held = text[end:]
        if end:
            self._events.append(Piece("text", text[:end]))

    def _release_held(self) -> None:
        if self._held:
            self._events.append(Piece("text", self._held))
            self._held = ""
