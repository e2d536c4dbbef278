"""The log-probabilities along a sequence, and how far two runs of it lie apart."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass, field

from baton_cli.client.reply import Json, Position

TOP_LOGPROBS = 5  # the most that OpenAI's completions give
_PART_OF_MEAN = 1 / 3
_UNBOUNDED = 9999.0  # JSON has no infinity


@dataclass
class Trace:
    prompt: list[int]
    tokens: list[int]  # generated; empty if the server does not tell
    read: list[Position]  # the prompt's, if they were asked for
    written: list[Position]
    cached_tokens: int = 0
    route: Json = field(default_factory=dict)  # the reply's stats; recordings use this name


@dataclass
class Gap:
    """A distance at each position, or a difference that no rounding explains."""

    distances: Sequence[float] = ()
    problem: str = ""

    @property
    def size(self) -> float:
        """The median, since a router or an indexer that meets a tie throws a few positions far out.

        A fault may also touch only a few, so part of the mean counts where that is more.
        """
        distances = self.distances or [0.0]
        if self.problem or not all(map(math.isfinite, distances)):
            return _UNBOUNDED
        return max(statistics.median(distances), statistics.fmean(distances) * _PART_OF_MEAN)


def prompt_gap(first: Sequence[Position], second: Sequence[Position]) -> Gap:
    """For the same tokens, as far as the shorter goes."""
    return Gap([_distance(a, b) for a, b in zip(first, second, strict=False)])


def output_gap(first: Sequence[Position], second: Sequence[Position]) -> Gap:
    """For two greedy continuations, up to where they diverge. A near tie there counts little."""
    distances = []
    for a, b in zip(first, second, strict=False):
        distances.append(max(_distance(a, b), _shortfall(a.token, b), _shortfall(b.token, a)))
        if a.token != b.token:
            break
    return Gap(distances)


def gap_between(first: Trace, second: Trace) -> Gap:
    """For two answers to one prompt."""
    read = prompt_gap(first.read[1:], second.read[1:])
    return Gap([*read.distances, *output_gap(first.written, second.written).distances])


def _distance(a: Position, b: Position) -> float:
    """The token's own score, then the best scores by rank, which a swap of near ties leaves."""
    if not (a.logprobs and b.logprobs):
        return math.inf
    ranked = (sorted(each.logprobs.values(), reverse=True)[:TOP_LOGPROBS] for each in (a, b))
    pairs = [(a.logprobs[a.token], b.logprobs[b.token]), *zip(*ranked, strict=False)]
    return statistics.fmean(abs(x - y) for x, y in pairs)


def _shortfall(token: str, position: Position) -> float:
    """How far the token is from the best, at the least."""
    scores = position.logprobs.values() or [math.inf]
    return max(scores) - position.logprobs.get(token, min(scores))
