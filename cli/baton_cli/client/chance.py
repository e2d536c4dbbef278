"""Whether a difference is more than chance."""

import math
import statistics
from collections.abc import Sequence


def standard_error(values: Sequence[float]) -> float:
    return statistics.stdev(values) / math.sqrt(len(values)) if len(values) > 1 else 0.0


def sign_test(differences: Sequence[float]) -> float:
    """The chance of so uneven a split, if each were as likely to be negative as positive.

    On paired right and wrong answers, this is McNemar's exact test.
    """
    above = sum(each > 0 for each in differences)
    below = sum(each < 0 for each in differences)
    as_uneven = sum(math.comb(above + below, k) for k in range(min(above, below) + 1))
    return min(1.0, 2 * as_uneven / (1 << (above + below)))
