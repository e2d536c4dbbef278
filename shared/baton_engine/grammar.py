"""Which tokens a request's grammar allows next, by llguidance."""

import threading
from contextlib import suppress
from pathlib import Path

from llguidance import LLMatcher, LLParserLimits, LLTokenizer

from baton_core.errors import RequestError

# Work is counted, not timed, so a grammar passes or fails the same way on every machine. These
# budgets come to some tens of milliseconds for a mask; a grammar that needs more fails alone.
_LIMITS = LLParserLimits(step_lexer_fuel=200_000, step_max_items=50_000, verbose_errors=False)


class Constraint:
    """One request's place in its grammar."""

    def __init__(self, matcher: LLMatcher, vocab_size: int) -> None:
        self._matcher = matcher
        self._mask_bytes = (vocab_size + 31) // 32 * 4
        self._raise_if_failed()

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

    def advance(self, token: int) -> None:
        self._matcher.consume_token(token)
        self._raise_if_failed()

    def _mask(self) -> bytes:
        mask = self._matcher.compute_bitmask()
        self._raise_if_failed()
        return mask[: self._mask_bytes]  # llguidance may add a spare word

    def _raise_if_failed(self) -> None:
        if self._matcher.is_error():
            # Later lines quote the generated grammar, which the user never saw.
            cause = self._matcher.get_error().strip().partition("\n")[0]
            raise RequestError(f"The output cannot be constrained as asked: {cause}")


class Grammars:
    """Compiles grammars for one model."""

    def __init__(self, folder: Path, vocab_size: int, stop_tokens: frozenset[int]) -> None:
        self._file = folder / "tokenizer.json"
        self._vocab_size = vocab_size
        self._stop_tokens = stop_tokens
        self._tokenizer: LLTokenizer | None = None
        self._lock = threading.Lock()

    def prepare(self) -> None:
        """Index the vocabulary now. That holds the GIL long enough to pause every stream."""
        with suppress(RequestError):  # then only the requests with a grammar are refused
            self._load_tokenizer()

    def compile(self, grammar: str) -> Constraint:
        """Blocks, so call it on a thread."""
        matcher = LLMatcher(self._load_tokenizer(), grammar, log_level=0, limits=_LIMITS)
        constraint = Constraint(matcher, self._vocab_size)
        constraint.masks([])  # the first mask is the dearest, and the likeliest to fail
        return constraint

    def _load_tokenizer(self) -> LLTokenizer:
        with self._lock:
            if self._tokenizer is None:
                try:
                    self._tokenizer = LLTokenizer(
                        self._file.read_text(encoding="utf-8-sig"),
                        n_vocab=self._vocab_size,
                        eos_token=sorted(self._stop_tokens) or None,
                    )
                except (OSError, ValueError) as error:
                    raise RequestError(
                        f"This model's tokenizer cannot constrain output: {error}"
                    ) from None
            return self._tokenizer
