"""Closes the reasoning at its budget.

The tokens past the budget are dropped, and a worker goes on from the closing tag as it would after
a failover. So the cut depends only on the tokens, whatever drafts or workers they came by.
"""

import codecs
from collections.abc import AsyncGenerator
from contextlib import aclosing
from dataclasses import dataclass, replace
from typing import Protocol

from baton_core.generation import Delta, FinishReason, GenerationRequest, TokenLogprobs
from baton_gateway.output.parser import Parser, Syntax
from baton_gateway.tokenizer import Tokenizer


@dataclass(frozen=True, slots=True)
class ThinkingBudget:
    tokens: int
    syntax: Syntax  # of the reply, with its reasoning format
    closing: tuple[int, ...]


class Resumable(Protocol):
    def deltas(self) -> AsyncGenerator[Delta]: ...
    def rewrite(self, output: list[int]) -> None: ...


async def within_budget(
    stream: Resumable, request: GenerationRequest, budget: ThinkingBudget, tokenizer: Tokenizer
) -> AsyncGenerator[Delta]:
    reasoning = _Reasoning(budget, tokenizer)
    async with aclosing(stream.deltas()) as deltas:
        async for delta in deltas:
            allowed = reasoning.filter(delta)
            if reasoning.is_over_budget:
                break
            yield allowed
        else:
            return
    closing = list(budget.closing[: request.max_tokens - len(reasoning.output)])
    output = reasoning.output + closing
    allowed.tokens += closing
    if request.logprobs is not None:
        allowed.logprobs += [_certain(token, request.logprobs) for token in closing]
    allowed.finish_reason = None
    if closing[-1] in request.stop_tokens:
        allowed.finish_reason = FinishReason.STOP
    elif len(output) == request.max_tokens:
        allowed.finish_reason = FinishReason.LENGTH
    yield allowed
    if allowed.finish_reason is None:
        stream.rewrite(output)
        async with aclosing(stream.deltas()) as deltas:
            async for delta in deltas:
                yield delta


class _Reasoning:
    """Follows a reply's reasoning. Tokens within a character, a tag or a call wait until that is
    whole, so that the closing tag never lands in one."""

    def __init__(self, budget: ThinkingBudget, tokenizer: Tokenizer) -> None:
        self.output: list[int] = []  # that has been let through while it was following
        self.is_over_budget = False
        self._budget = budget
        self._piece = tokenizer.piece
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._parser = Parser(budget.syntax)
        self._spent = 0
        self._held = Delta()

    def filter(self, delta: Delta) -> Delta:
        if self._parser.is_answering:
            return delta
        allowed = replace(delta, tokens=[], logprobs=[])
        for index, token in enumerate(delta.tokens):
            self._read(token)
            if self.is_over_budget:
                return allowed
            self._held.tokens.append(token)
            self._held.logprobs += delta.logprobs[index : index + 1]
            if self._may_close_here():
                self._release(allowed)
        if delta.finish_reason:
            self._release(allowed)
        return allowed

    def _read(self, token: int) -> None:
        parser = self._parser
        if parser.is_answering:
            return
        was_reasoning = parser.is_reasoning
        if was_reasoning and self._spent >= self._budget.tokens:
            self.is_over_budget = self._budget.closing != (token,) or not self._may_close_here()
        parser.feed(self._decoder.decode(self._piece(token)))
        self._spent += was_reasoning or parser.is_reasoning

    def _may_close_here(self) -> bool:
        partial_character, _ = self._decoder.getstate()
        is_within = partial_character or self._parser.is_within_markup
        return self._parser.is_answering or not is_within

    def _release(self, allowed: Delta) -> None:
        self.output += self._held.tokens
        allowed.tokens += self._held.tokens
        allowed.logprobs += self._held.logprobs
        self._held = Delta()


def _certain(token: int, alternatives: int) -> TokenLogprobs:
    """The model had no choice there."""
    count = min(alternatives, 1)
    return TokenLogprobs(0, [token] * count, [0.0] * count)
