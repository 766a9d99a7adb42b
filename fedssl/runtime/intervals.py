"""Confidence intervals, all at 95%, and a test of significance."""

import math
import statistics
from collections.abc import Sequence

from scipy import stats

Interval = tuple[float, float]

# With fewer validation images, an accuracy's interval can be over 20 points wide.
FEWEST_TO_VALIDATE = 100


def wilson_interval(share: float, count: float) -> Interval:
    """Returns Wilson's interval for a proportion, such as an accuracy on `count` images.

    It takes the images to be independent, and says nothing of how the result varies with the seed.
    """
    z2_over_n = stats.norm.ppf(0.975) ** 2 / count
    centre = share + z2_over_n / 2
    half_width = math.sqrt(z2_over_n * share * (1 - share) + z2_over_n**2 / 4)
    low = float((centre - half_width) / (1 + z2_over_n))
    high = float((centre + half_width) / (1 + z2_over_n))
    return max(low, 0), min(high, 1)


def mean_interval(values: Sequence[float]) -> Interval:
    """Returns Student's t interval for the mean of two values or more."""
    mean, count = statistics.fmean(values), len(values)
    half_width = float(stats.t.ppf(0.975, count - 1)) * statistics.stdev(values) / math.sqrt(count)
    return mean - half_width, mean + half_width


def paired_p_value(differences: Sequence[float]) -> float:
    """Returns the p-value of the two-sided t-test that the differences have a mean of zero."""
    if statistics.stdev(differences) == 0:
        return float(differences[0] == 0)
    t = statistics.fmean(differences) / stats.sem(differences)
    return float(2 * stats.t.sf(abs(t), len(differences) - 1))
