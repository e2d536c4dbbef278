"""Which tokens a request's grammar allows next, by llguidance.

A grammar can crash that library or keep it busy for minutes, so a worker runs this module only in
processes that it can lose.
"""

import re
from collections.abc import Callable, Sequence
from functools import cached_property
from pathlib import Path
from typing import TypeVar

from llguidance import LLMatcher, LLParserLimits, LLTokenizer

from baton_core.checkpoint.tokenizer import TokenizerFiles
from baton_core.errors import RequestError, StartupError

T = TypeVar("T")

# These count work, so they pass or fail a grammar the same way on every machine. They come to some
# tens of milliseconds for a mask. The states must hold a string of 100,000 three-byte characters.
_LIMITS = LLParserLimits(
    step_lexer_fuel=200_000, step_max_items=50_000, max_lexer_states=400_000, verbose_errors=False
)
TOKENS_PER_MASK = 256  # that may be consumed at once: only a mask refills the lexer's fuel
_SCHEMA_ERROR = re.compile(r"at (\d+)\(\d+\): failed to compile JSON schema: ")


class Constraint:
    """One request's place in its grammar."""

    def __init__(self, matcher: LLMatcher, vocab_size: int) -> None:
        self._start = matcher
        self._matcher = matcher.deep_copy()
        self._tokens: list[int] = []
        self._mask_bytes = (vocab_size + 31) // 32 * 4

    @property
    def finished(self) -> bool:
        """Nothing more may follow."""
        return self._matcher.is_stopped()

    def masks(self, drafts: list[int]) -> list[bytes]:
        """A bitmask for the next token, then one after each draft that the grammar goes on from."""
        masks = [self._mask()]
        kept = len(self._tokens)
        for draft in drafts:
            if self.finished or not masks[-1][draft >> 3] >> (draft & 7) & 1:
                break
            self.advance(draft)
            if not self.finished:
                masks.append(self._mask())
        if consumed := len(self._tokens) - kept:
            self._attempt(lambda matcher: matcher.rollback(consumed))
            del self._tokens[kept:]
        return masks

    def advance(self, *tokens: int) -> None:
        self._attempt(lambda matcher: all(map(matcher.consume_token, tokens)))
        self._tokens += tokens

    def _mask(self) -> bytes:
        mask = self._attempt(LLMatcher.compute_bitmask)
        return mask[: self._mask_bytes]  # llguidance may add a spare word

    def _attempt(self, action: Callable[[LLMatcher], T]) -> T:
        """The lexer keeps every state that a mask has tried, and a long string with a bound fills
        it. A matcher that only retraces the tokens has room again."""
        result = action(self._matcher)
        if self._matcher.is_error() and self._tokens:
            self._matcher = self._start.deep_copy()
            _retrace(self._matcher, self._tokens)
            result = action(self._matcher)
        if self._matcher.is_error():
            raise refusal(_cause(self._matcher))
        return result


def refusal(cause: str) -> RequestError:
    return RequestError(f"The output cannot be constrained as asked: {cause}")


def _retrace(matcher: LLMatcher, tokens: Sequence[int]) -> None:
    for start in range(0, len(tokens), TOKENS_PER_MASK):
        matcher.consume_tokens(list(tokens[start : start + TOKENS_PER_MASK]))
        matcher.compute_bitmask()


def _cause(matcher: LLMatcher) -> str:
    """Later lines of an error quote the generated grammar, which the user never saw."""
    return matcher.get_error().strip().partition("\n")[0][:1000]


def _with_subject(cause: str, grammar: str) -> str:
    """A comment after a `%json` schema says whose it is."""
    if found := _SCHEMA_ERROR.match(cause):
        line = grammar.split("\n")[int(found[1]) - 1]
        _, has_comment, subject = line.rpartition("} // ")
        if has_comment:
            return f"{subject} cannot be compiled: {cause[found.end() :]}"
    return cause


class Grammars:
    """Compiles grammars for one model."""

    def __init__(self, folder: Path, vocab_size: int, stop_tokens: frozenset[int]) -> None:
        self._folder = folder
        self._vocab_size = vocab_size
        self._stop_tokens = stop_tokens

    def compile(self, grammar: str) -> Constraint:
        matcher = LLMatcher(self.tokenizer, grammar, log_level=0, limits=_LIMITS)
        if matcher.is_error():
            raise refusal(_with_subject(_cause(matcher), grammar))
        constraint = Constraint(matcher, self._vocab_size)
        constraint.masks([])  # the first mask is the dearest, and the likeliest to fail
        return constraint

    @cached_property
    def tokenizer(self) -> LLTokenizer:
        try:
            return LLTokenizer(
                TokenizerFiles(self._folder).definition(),
                n_vocab=self._vocab_size,
                eos_token=sorted(self._stop_tokens) or None,
            )
        except (StartupError, ValueError) as error:
            raise RequestError(f"This model's tokenizer cannot constrain output: {error}") from None
