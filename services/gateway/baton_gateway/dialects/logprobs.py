"""Log-probabilities in the shapes of OpenAI's two APIs, and of vLLM's `prompt_logprobs`."""

import codecs
from collections.abc import Iterable, Sequence
from itertools import islice

import msgspec

from baton_core.generation import TokenLogprobs
from baton_gateway.dialects.base import Json
from baton_gateway.threads import stop_if_abandoned
from baton_gateway.tokenizer import Tokenizer

# A list's items, encoded in runs. Millions of them then leave the garbage collector nothing to
# visit, and choices can share a prompt's.
Encoded = list[msgspec.Raw]

_RUN = 1024


def encoded(items: Iterable[object]) -> Encoded:
    runs = []
    remaining = iter(items)
    while run := list(islice(remaining, _RUN)):
        stop_if_abandoned()
        runs.append(msgspec.Raw(msgspec.json.encode(run)[1:-1]))
    return runs


class LogprobWriter:
    def __init__(self, tokenizer: Tokenizer, *, labels_are_ids: bool) -> None:
        self._tokenizer = tokenizer
        self._labels_are_ids = labels_are_ids

    def for_chat(self, scored: Iterable[tuple[int, TokenLogprobs]]) -> Encoded:
        return encoded(
            self._chat_entry(token, score.logprob)
            | {"top_logprobs": list(map(self._chat_entry, score.top_tokens, score.top_logprobs))}
            for token, score in scored
        )

    def for_text(
        self,
        tokens: Sequence[int],
        scores: Sequence[TokenLogprobs | None],
        offsets: Sequence[int],
        alternatives: int,
    ) -> dict[str, Encoded]:
        """One entry for each token, a stop token too. The first prompt token has no score."""
        return {
            "tokens": encoded(map(self._label, tokens)),
            "token_logprobs": encoded(score and _finite(score.logprob) for score in scores),
            "top_logprobs": encoded(
                score and self._by_label(token, score, alternatives)
                for token, score in zip(tokens, scores, strict=True)
            ),
            "text_offset": encoded(offsets),
        }

    def for_prompt(
        self, tokens: Sequence[int], scores: Sequence[TokenLogprobs | None], alternatives: int
    ) -> Encoded:
        return encoded(
            score and self._by_id(token, score, alternatives)
            for token, score in zip(tokens, scores, strict=True)
        )

    def _chat_entry(self, token: int, logprob: float) -> Json:
        piece = self._tokenizer.piece(token)
        return {"token": self._label(token), "logprob": _finite(logprob), "bytes": list(piece)}

    def _by_label(self, chosen: int, score: TokenLogprobs, alternatives: int) -> dict[str, float]:
        entries: dict[str, float] = {}
        for token, logprob in [*_likeliest(score, alternatives), (chosen, score.logprob)]:
            entries.setdefault(self._label(token), _finite(logprob))  # the likelier keeps a label
        return entries

    def _by_id(self, chosen: int, score: TokenLogprobs, alternatives: int) -> dict[int, Json]:
        entries = {chosen: self._ranked(chosen, score.logprob, score.rank or None)}
        for rank, (token, logprob) in enumerate(_likeliest(score, alternatives), 1):
            entries[token] = self._ranked(token, logprob, rank)
        return entries

    def _ranked(self, token: int, logprob: float, rank: int | None) -> Json:
        return {"logprob": _finite(logprob), "rank": rank, "decoded_token": self._label(token)}

    def _label(self, token: int) -> str:
        return f"token_id:{token}" if self._labels_are_ids else self._tokenizer.label(token)


class Offsets:
    """Counts characters across tokens that may each hold only part of one."""

    def __init__(self, start: int = 0) -> None:
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._length = start

    def advance(self, piece: bytes) -> int:
        """Where the character that holds the piece's first byte starts."""
        unfinished, _ = self._decoder.getstate()
        breaks_off = bool(unfinished and piece) and not 0x80 <= piece[0] < 0xC0
        start = self._length
        if breaks_off:
            start += 1  # the unfinished bytes become one U+FFFD
        self._length += len(self._decoder.decode(piece))
        return start


def _likeliest(score: TokenLogprobs, count: int) -> Iterable[tuple[int, float]]:
    return zip(score.top_tokens[:count], score.top_logprobs, strict=False)


def _finite(logprob: float) -> float:
    """JSON has no infinity. This is OpenAI's stand-in."""
    return max(logprob, -9999.0)
