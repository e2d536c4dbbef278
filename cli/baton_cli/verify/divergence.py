"""How far a server's distributions lie from a reference's, of which it gives only the top."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor

from baton_cli.client.reply import Position
from baton_cli.verify.findings import Unchecked

_ID_PREFIX = "token_id:"
_LEAST_REST = 1e-6  # float32 log-probabilities cannot tell a smaller remainder from 0


@dataclass(frozen=True)
class Divergence:
    mean_kl: float  # in nats
    same_top_token: float  # as a share of the positions
    positions: int


def divergence(reference: Tensor, served: Sequence[Position]) -> Divergence:
    """The reference is log-probabilities [positions, vocabulary]. The server names tokens by id."""
    kls = []
    matches = []
    for row, position in zip(reference, served, strict=True):
        listed = _by_id(position)
        if not listed or max(listed) >= len(row):
            kls.append(math.inf)
            matches.append(False)
            continue
        kls.append(_kl(row[list(listed)].tolist(), list(listed.values())))
        matches.append(listed.get(int(row.argmax())) == max(listed.values()))
    return Divergence(statistics.fmean(kls), statistics.fmean(matches), len(kls))


def _by_id(position: Position) -> dict[int, float]:
    if not all(label.startswith(_ID_PREFIX) for label in position.logprobs):
        raise Unchecked("the server ignores return_tokens_as_token_ids")
    return {int(label.removeprefix(_ID_PREFIX)): each for label, each in position.logprobs.items()}


def _kl(reference: list[float], served: list[float]) -> float:
    """KL(reference ‖ server), with all the unlisted tokens as one outcome.

    Merging outcomes never raises a divergence, so this is a lower bound.
    """
    pairs = zip([*reference, _rest(reference)], [*served, _rest(served)], strict=True)
    return max(sum(math.exp(p) * (p - q) for p, q in pairs), 0)  # rounding may take it below 0


def _rest(logprobs: list[float]) -> float:
    return math.log(max(1 - sum(map(math.exp, logprobs)), _LEAST_REST))
