"""Whether a difference is more than chance."""

import math
import statistics
from collections.abc import Sequence

_Z_95 = statistics.NormalDist().inv_cdf(0.975)


def standard_error(values: Sequence[float]) -> float:
    return statistics.stdev(values) / math.sqrt(len(values)) if len(values) > 1 else 0.0


def plus_minus(error: float) -> str:
    """Nothing if it would read as zero, which is what values that all agree give, however few."""
    return f" ± {error:.3f}" if round(error, 3) else ""


def wilson_interval(hits: int, trials: int) -> tuple[float, float]:
    """The 95% interval of a share. It also holds for few trials, and for none or all as hits."""
    centre = hits + _Z_95**2 / 2
    radius = _Z_95 * math.sqrt(hits * (trials - hits) / trials + _Z_95**2 / 4)
    scale = trials + _Z_95**2
    return max((centre - radius) / scale, 0.0), min((centre + radius) / scale, 1.0)


def sign_test(differences: Sequence[float]) -> float:
    """The chance of so uneven a split, if each were as likely to be negative as positive.

    On paired right and wrong answers, this is McNemar's exact test.
    """
    above = sum(each > 0 for each in differences)
    below = sum(each < 0 for each in differences)
    as_uneven = sum(math.comb(above + below, k) for k in range(min(above, below) + 1))
    return min(1.0, 2 * as_uneven / (1 << (above + below)))
