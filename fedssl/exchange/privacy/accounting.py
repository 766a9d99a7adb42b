"""Converts between noise and epsilon for Poisson-sampled Gaussian sums, by Opacus's accountants.

The accountant `rdp` uses Rényi differential privacy, and `prv` the tighter privacy random
variables. Opacus takes seconds to import, so runs without privacy never do.
"""

import functools
import math
import warnings
from typing import Literal

import numpy as np

from fedssl.errors import UsageError

Accountant = Literal["rdp", "prv"]

# Opacus's own orders end at 63, which would put a floor of about 0.1 under epsilon.
_ORDERS = [*(1 + tenths / 10 for tenths in range(1, 100)), *range(11, 257), 512]
# The prv accountant's grid grows with epsilon. Up here a tighter bound would tell nobody more.
_MAX_PRV_EPSILON = 1000


def least_epsilon(delta: float, accountant: Accountant) -> float:
    """Returns the epsilon that the accountant reports however large the noise is."""
    if accountant == "prv":
        return 0.01 - 2 * delta  # the error that it allows itself
    return min(math.log(1 - 1 / order) - math.log(delta * order) / (order - 1) for order in _ORDERS)


def epsilon_spent(
    noise_multiplier: float,
    sampling_rate: float,
    rounds: int,
    delta: float,
    accountant: Accountant = "rdp",
) -> float:
    """Returns the epsilon of `rounds` rounds, each of which a client joins with `sampling_rate`."""
    if noise_multiplier == 0:
        return math.inf
    from opacus.accountants import PRVAccountant
    from opacus.accountants.analysis.rdp import get_privacy_spent

    # They warn when the best order is the first or the last, which only loosens the bound.
    with warnings.catch_warnings(action="ignore"):
        total = rounds * _rdp_of_one_round(noise_multiplier, sampling_rate)
        renyi_epsilon = max(
            float(get_privacy_spent(orders=_ORDERS, rdp=total, delta=delta)[0]), 0.0
        )
        if accountant == "rdp" or renyi_epsilon > _MAX_PRV_EPSILON:
            return renyi_epsilon
        prv = PRVAccountant()
        prv.history = [(noise_multiplier, sampling_rate, rounds)]
        try:
            return float(prv.get_epsilon(delta))
        except (ValueError, RuntimeError) as error:
            raise UsageError(
                f"--privacy.accountant prv cannot count at --privacy.delta {delta:g} ({error}): "
                "raise that, or use rdp"
            ) from error


@functools.cache
def noise_for(
    epsilon: float, sampling_rate: float, rounds: int, delta: float, accountant: Accountant = "rdp"
) -> float:
    """Returns a noise multiplier that spends at most `epsilon`, and within 1% of it."""
    from opacus.accountants.utils import get_noise_multiplier

    try:
        with warnings.catch_warnings(action="ignore"):
            return get_noise_multiplier(
                target_epsilon=epsilon,
                target_delta=delta,
                sample_rate=sampling_rate,
                steps=rounds,
                accountant=accountant,
                epsilon_tolerance=epsilon / 100,
                **({"alphas": _ORDERS} if accountant == "rdp" else {}),
            )
    except (ValueError, RuntimeError) as error:
        raise UsageError(
            f"no noise reaches --privacy.epsilon {epsilon} ({error}): raise it or --privacy.delta"
        ) from error


@functools.cache
def _rdp_of_one_round(noise_multiplier: float, sampling_rate: float) -> np.ndarray:
    from opacus.accountants.analysis.rdp import compute_rdp

    return np.asarray(
        compute_rdp(q=sampling_rate, noise_multiplier=noise_multiplier, steps=1, orders=_ORDERS)
    )
