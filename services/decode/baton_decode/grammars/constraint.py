"""Which tokens a request's grammar allows next, by llguidance.

A grammar can crash that library or keep it busy for minutes, so a worker runs this module only in
processes that it can lose.
"""

import re
from functools import cached_property
from pathlib import Path

from llguidance import LLMatcher, LLParserLimits, LLTokenizer

from baton_core.checkpoint.tokenizer import TokenizerFiles
from baton_core.errors import RequestError, StartupError

# These count work, so they pass or fail a grammar the same way on every machine. They come to some
# tens of milliseconds for a mask. A bounded string adds several states for each character, so
# those are left to the process's limit on memory.
_LIMITS = LLParserLimits(
    step_lexer_fuel=200_000, step_max_items=50_000, max_lexer_states=10**7, verbose_errors=False
)
_CONTROL_MARK = b"\xff"  # before a control token, among llguidance's bytes
_SCHEMA_ERROR = re.compile(r"at (\d+)\(\d+\): failed to compile JSON schema: ")


class Constraint:
    """One request's place in its grammar."""

    def __init__(self, matcher: LLMatcher, tokenizer: LLTokenizer, vocab_size: int) -> None:
        self._matcher = matcher
        self._tokenizer = tokenizer
        self._mask_bytes = (vocab_size + 31) // 32 * 4

    @property
    def finished(self) -> bool:
        """Nothing more may follow."""
        return self._matcher.is_stopped()

    def masks(self, drafts: list[int]) -> list[bytes]:
        """A bitmask for the next token, then one after each draft that the grammar goes on from."""
        masks = [self._mask()]
        consumed = 0
        for draft in drafts:
            if self.finished or not masks[-1][draft >> 3] >> (draft & 7) & 1:
                break
            self.advance(draft)
            consumed += 1
            if not self.finished:
                masks.append(self._mask())
        if consumed:
            self._matcher.rollback(consumed)
            self._raise_if_failed()
        return masks

    def advance(self, *tokens: int) -> None:
        for token in tokens:
            self._matcher.consume_token(token)
        self._raise_if_failed()

    def _mask(self) -> bytes:
        mask = self._matcher.compute_bitmask()
        self._raise_if_failed()
        if (token := self._first_of_spelling()) is not None:
            return (1 << token).to_bytes(self._mask_bytes, "little")
        return mask[: self._mask_bytes]  # llguidance may add a spare word

    def _first_of_spelling(self) -> int | None:
        """Where the grammar forces the text of a control token, llguidance allows only that token,
        and then refuses it. The text has to be begun with an ordinary one."""
        forced = self._matcher.compute_ff_bytes()
        if not forced or forced.startswith(_CONTROL_MARK):
            return None
        tokens = self._matcher.compute_ff_tokens()
        if not tokens or not self._tokenizer.is_special_token(tokens[0]):
            return None
        return self._tokenizer.tokenize_bytes(forced[:1])[0]

    def _raise_if_failed(self) -> None:
        if self._matcher.is_error():
            raise refusal(_cause(self._matcher))


def refusal(cause: str) -> RequestError:
    return RequestError(f"The output cannot be constrained as asked: {cause}")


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
        constraint = Constraint(matcher, self.tokenizer, self._vocab_size)
        constraint.masks([])  # the first mask is the costliest, and the likeliest to fail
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
