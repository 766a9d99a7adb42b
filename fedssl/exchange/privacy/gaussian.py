"""The Gaussian mechanism: the noise that makes one release of a vector (epsilon, delta)-private.

The sensitivity is the largest Euclidean distance by which one person's data can move the vector.
"""

import math


def classical_gaussian_sigma(epsilon: float, delta: float, sensitivity: float = 1.0) -> float:
    """Returns the noise's standard deviation as sensitivity x sqrt(2 ln(1.25 / delta)) / epsilon.

    That bound is proved only up to an epsilon of 1, so a larger one raises `ValueError`.
    """
    _check(epsilon, delta, sensitivity)
    if epsilon > 1:
        raise ValueError(
            f"the classical bound fails at epsilon {epsilon}: use exact_gaussian_sigma"
        )
    return sensitivity * math.sqrt(2 * math.log(1.25 / delta)) / epsilon


def exact_gaussian_sigma(epsilon: float, delta: float, sensitivity: float = 1.0) -> float:
    """Returns the least standard deviation of noise that suffices, for any epsilon.

    This is the analytic Gaussian mechanism of Balle and Wang (arXiv 1805.06530).

    Example:
        >>> import fedssl
        >>> round(fedssl.privacy.exact_gaussian_sigma(epsilon=1, delta=1e-5), 2)
        3.73
    """
    from scipy.optimize import brentq
    from scipy.special import log_ndtr, ndtr

    _check(epsilon, delta, sensitivity)

    def excess_delta(log_sigma: float) -> float:
        """Returns the delta that this noise achieves at sensitivity 1, minus the wanted delta."""
        half_gap, shift = math.exp(-log_sigma) / 2, epsilon * math.exp(log_sigma)
        return ndtr(half_gap - shift) - math.exp(epsilon + log_ndtr(-half_gap - shift)) - delta

    return sensitivity * math.exp(brentq(excess_delta, -50, 50))


def _check(epsilon: float, delta: float, sensitivity: float) -> None:
    if not (0 < epsilon < math.inf and 0 < delta < 1 and 0 <= sensitivity < math.inf):
        raise ValueError("give epsilon above 0, delta between 0 and 1, and a finite sensitivity")
