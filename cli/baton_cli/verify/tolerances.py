"""How large a gap in log-probability rounding can explain, and how large a KL quantisation can."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Literal

Precision = Literal["float32", "bfloat16", "fp8"]

# docs/performance.md gives the rounding that was measured.
_MOST: dict[Precision, float] = {"float32": 1e-3, "bfloat16": 0.2, "fp8": 0.3}
_LEAST: dict[Precision, float] = {"float32": 1e-3, "bfloat16": 0.04, "fp8": 0.06}
_MARGIN = 3  # times the largest gap that rounding was seen to make
_EIGHT_BITS = ("int8", "fp8")  # any other name may stand for four


def most_kl(quantization: str) -> float:
    """From an unquantised reference, in nats."""
    return 0.1 if quantization in _EIGHT_BITS else 0.6


def coarsest(precisions: Iterable[Precision]) -> Precision:
    return max(precisions, key=_MOST.__getitem__)


@dataclass
class Tolerances:
    precision: Precision
    is_exact: bool  # rounding cannot explain why such a server differs from itself
    given: float | None  # by the user, in place of all of these
    _seen: list[float] = field(default_factory=list)

    def beside(self, other: Precision) -> float:
        """Between this server and another implementation."""
        return _MOST[coarsest([self.precision, other])] if self.given is None else self.given

    @property
    def at_first(self) -> float:
        """For the checks that show how much this server's own paths differ by rounding."""
        return _MOST["float32"] if self.is_exact and self.given is None else self.beside("float32")

    def allow_for(self, gaps: Iterable[float]) -> None:
        self._seen += gaps

    @property
    def within(self) -> float:
        """For its other paths. A fault can hide in what a dtype allows the noisiest model."""
        if not self._seen or self.given is not None:
            return self.at_first
        return min(self.at_first, max(_LEAST[self.precision], _MARGIN * max(self._seen)))
