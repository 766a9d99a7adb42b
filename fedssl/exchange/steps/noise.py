"""Gaussian noise that the server adds to the sum of clipped updates (arXiv 1710.06963)."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
import torch

from fedssl.exchange.steps.base import ServerSide, Total, UpdateStep
from fedssl.runtime.devices import to_device
from fedssl.site.weights import divide


@dataclass
class Noise(UpdateStep):
    """Adds Gaussian noise to the sum of the clipped updates, and divides by `cohort_size`.

    It gets their mean from the step `WeightedMean`, and first turns that back into a sum. The noise
    is added even in an empty round, and the divisor is fixed, so that neither reveals which clients
    took part.

    Attributes:
        noise_std: Returns the standard deviation of the noise on each value of a round's sum.
        cohort_size: The divisor, which is the number of clients that a round expects.
    """

    noise_std: Callable[[ServerSide], float]
    cohort_size: int
    hides_updates = "--privacy"

    def at_server(self, total: Total, round: ServerSide) -> Total:
        # Every rank draws the same noise and adds it after the all-reduce, so it counts once.
        std = self.noise_std(round)
        sums = list(total.delta.values())
        draws = [normal(round.secret, t.shape) for t in sums]
        torch._foreach_mul_(sums, total.weight)  # from the mean back to the sum
        noise = [to_device(draw, sums[0].device) for draw in draws]
        torch._foreach_add_(sums, torch._foreach_mul(noise, std))
        divide(total.delta, self.cohort_size)
        return replace(total, weight=self.cohort_size)


def normal(secret: np.random.Generator, shape: tuple[int, ...]) -> np.ndarray:
    """Returns standard normal float32 values, each as half the sum of four draws.

    Opacus's secure mode does the same. A single draw can take so few values that its last bits give
    it away (arXiv 2107.10138).
    """
    total = secret.standard_normal(shape, dtype=np.float32)
    for _ in range(3):
        total += secret.standard_normal(shape, dtype=np.float32)
    return total / np.float32(2)
