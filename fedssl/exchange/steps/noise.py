"""Gaussian noise on the sum of clipped updates (arXiv 1710.06963)."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
import torch

from fedssl.exchange.steps.base import ServerSide, Total, UpdateStep
from fedssl.runtime.devices import to_device
from fedssl.site.weights import divide


@dataclass
class Noise(UpdateStep):
    """Turns the `WeightedMean` of clipped updates into a noised sum over a fixed divisor.

    The noise comes even in an empty round: neither it nor the divisor may tell who came.

    Attributes:
        deviation: The standard deviation of the noise in a round.
        cohort: The divisor: how many clients a round expects.
    """

    deviation: Callable[[ServerSide], float]
    cohort: int
    hides_updates = "--privacy"

    def at_server(self, total: Total, round: ServerSide) -> Total:
        # Every rank draws the same noise and adds it after the all-reduce, so it counts once.
        scale = self.deviation(round)
        sums = list(total.delta.values())
        draws = [normal(round.secret, t.shape) for t in sums]
        torch._foreach_mul_(sums, total.weight)
        noise = [to_device(draw, sums[0].device) for draw in draws]
        torch._foreach_add_(sums, torch._foreach_mul(noise, scale))
        divide(total.delta, self.cohort)
        return replace(total, weight=self.cohort)


def normal(secret: np.random.Generator, shape: tuple[int, ...]) -> np.ndarray:
    """Half the sum of four draws, as in Opacus's secure mode. One draw can take so few values
    that its last bits give it away (arXiv 2107.10138)."""
    total = secret.standard_normal(shape, dtype=np.float32)
    for _ in range(3):
        total += secret.standard_normal(shape, dtype=np.float32)
    return total / np.float32(2)
