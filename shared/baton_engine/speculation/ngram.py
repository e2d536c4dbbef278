"""Drafting from the context: what followed the last few tokens before may follow them again."""

from itertools import cycle, islice

from baton_engine.models.decoder import Decoder
from baton_engine.scheduling.plan import SampleSpec
from baton_engine.speculation.proposer import Proposer
from baton_engine.step.requests import RequestTable

_MATCH_LENGTHS = (8, 4, 3, 2)
_PROOF_TOKENS = 2


class NgramProposer(Proposer):
    runs_on_host = True

    def __init__(self, model: Decoder, requests: RequestTable, drafts: int) -> None:
        super().__init__(model, requests, drafts)
        self._contexts: dict[int, NgramContext] = {}

    def add_request(self, spec: SampleSpec) -> None:
        self._contexts[spec.request_row] = NgramContext(spec.prompt + spec.output, self.drafts)

    def remove_request(self, request_row: int) -> None:
        del self._contexts[request_row]

    def propose_on_host(self, request_row: int, new_tokens: list[int]) -> list[int]:
        return self._contexts[request_row].propose(new_tokens)


class NgramContext:
    """The tokens of one request.

    A wrong draft is not free, since each token reads experts of its own. So after a wrong guess,
    the next are only made and checked here, until `_PROOF_TOKENS` have come true.
    """

    def __init__(self, tokens: list[int], drafts: int) -> None:
        self._text = _as_text(tokens)
        self._drafts = drafts
        self._guess: list[int] = []  # the last that was made
        self._unproven = 0

    def propose(self, new_tokens: list[int]) -> list[int]:
        checked = min(len(new_tokens), len(self._guess))
        if new_tokens[:checked] == self._guess[:checked]:
            self._unproven = max(self._unproven - checked, 0)
        else:
            self._unproven = _PROOF_TOKENS
        self._text += _as_text(new_tokens)
        self._guess = self._continuation()
        return [] if self._unproven else self._guess

    def _continuation(self) -> list[int]:
        for length in _MATCH_LENGTHS:
            found = self._text.rfind(self._text[-length:], 0, -1)
            if found >= 0:
                # A match that runs into the end of the context is a loop.
                followed = self._text[found + length : found + length + self._drafts]
                return list(map(ord, islice(cycle(followed), self._drafts)))
        return []


def _as_text(tokens: list[int]) -> str:
    """A character for each token, for the sake of `str.rfind`."""
    return "".join(map(chr, tokens))
