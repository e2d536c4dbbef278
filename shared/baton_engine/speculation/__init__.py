"""Speculative decoding. A proposer guesses a request's next tokens, and the model verifies them."""

from baton_core.settings import Settings
from baton_engine.speculation.mtp import MtpProposer
from baton_engine.speculation.ngram import NgramProposer
from baton_engine.speculation.proposer import Proposer

_PROPOSERS = {None: Proposer, "EAGLE": MtpProposer, "NEXTN": MtpProposer, "NGRAM": NgramProposer}

__all__ = ["Proposer", "proposer_for"]


def proposer_for(settings: Settings) -> type[Proposer]:
    return _PROPOSERS[settings.speculative_algorithm]
