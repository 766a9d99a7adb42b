"""How sure a figure is. All intervals are at 95%."""

import math
import statistics
from collections.abc import Sequence

from scipy import stats

Interval = tuple[float, float]

# With fewer validation images, an accuracy's interval can be over 20 points wide.
FEWEST_TO_VALIDATE = 100


def wilson_interval(share: float, count: float) -> Interval:
    """For an accuracy on that many independent images. It says nothing of other seeds."""
    spread = stats.norm.ppf(0.975) ** 2 / count
    centre, half = share + spread / 2, math.sqrt(spread * share * (1 - share) + spread**2 / 4)
    low, high = (float(end / (1 + spread)) for end in (centre - half, centre + half))
    return max(low, 0), min(high, 1)


def mean_interval(values: Sequence[float]) -> Interval:
    """Student's, for the mean of two values or more."""
    mean, count = statistics.fmean(values), len(values)
    half = float(stats.t.ppf(0.975, count - 1)) * statistics.stdev(values) / math.sqrt(count)
    return mean - half, mean + half


def paired_p_value(differences: Sequence[float]) -> float:
    """Of the two-sided t-test that their mean is zero."""
    if statistics.stdev(differences) == 0:
        return float(differences[0] == 0)
    t = statistics.fmean(differences) / stats.sem(differences)
    return float(2 * stats.t.sf(abs(t), len(differences) - 1))
