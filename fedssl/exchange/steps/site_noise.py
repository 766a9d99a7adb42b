"""Noise that the sites add, so that the server never sees their sum without it.

Each site draws from a discrete Gaussian around its own values (Kairouz et al., arXiv 2102.06387).
Such a draw is a continuous Gaussian one that is then rounded at random, and so is a sum of such
draws. Rounding is post-processing, so the accountants of the continuous Gaussian hold as they are.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from fedssl.exchange.steps.base import ServerSide, Total, UpdateStep
from fedssl.exchange.steps.clipping import VOTE
from fedssl.runtime.devices import host_float64, to_device
from fedssl.site.messages import Update
from fedssl.site.site import Site

# The variance of that rounding, in squared steps of the grid. With it, the probabilities of the
# discrete and of the rounded continuous noise differ by a factor within 1e-37 of 1.
ROUNDING_VARIANCE = 9.0
# The grid has room for the sum and this many standard deviations of its noise.
_NOISE_STDS = 8
# How many steps the grid has on each side of 0. float32 holds whole numbers up to 2 ** 24.
_STEPS = {16: 2**15 - 1, 32: 2**23}
_VOTE_STEP = 2.0**-10


@dataclass
class SiteNoise(UpdateStep):
    """Has each site add a share of the noise to its answer, and divides the sum by a fixed number.

    Answers must be clipped already. A delta travels as whole numbers, which count steps of a grid
    that all sites share.

    Attributes:
        multiplier: Returns the noise multiplier from the run's number of rounds: the least standard
            deviation that the noise on a sum may have, as a multiple of the bound.
        bound: The largest norm that an answer can have; None for the round's clip.
        cohort_size: The divisor, and the most sites in a sum.
        noise_shares: The number of sites whose shares make up the whole noise.
        bits: The width of the integers that must hold the sum.
        vote_noise: The standard deviation of the noise on an adaptive clip's count.
        secret: Returns a site's generator, from the rounds done and the client's index.
    """

    multiplier: Callable[[int], float]
    bound: float | None
    cohort_size: int
    noise_shares: int
    bits: int
    vote_noise: float
    secret: Callable[[int, int], np.random.Generator]
    hides_updates = "--privacy"

    def at_client(self, update: Update, site: Site) -> Update:
        """Returns the update in whole steps of the grid, with this site's share of the noise."""
        if not update.is_finite():  # only in a simulation, which then names the client
            return update
        bound, rounds = self.bound or float(site.received.extras["clip"]), site.progress.total
        secret, step = self.secret(site.progress.done, site.client.id), self._grid_step(rounds)
        std = self.multiplier(rounds) / step
        delta = {
            name: to_device(self._noised(change, bound * step, std, secret).float(), change.device)
            for name, change in update.delta.items()
        }
        extras = dict(update.extras)
        if VOTE in extras:
            std = self.vote_noise / _VOTE_STEP
            extras[VOTE] = _VOTE_STEP * self._noised(extras[VOTE], _VOTE_STEP, std, secret)
        return replace(update, delta=delta, extras=extras)

    def at_server(self, total: Total, round: ServerSide) -> Total:
        """Converts the mean in grid steps to the real-valued sum, divided by `cohort_size`."""
        if not total.weight:  # the round changes nothing, and everyone could see that none came
            return total
        unit = (self.bound or float(round.state["clip"])) * self._grid_step(round.progress.total)
        torch._foreach_mul_(list(total.delta.values()), unit * total.weight / self.cohort_size)
        return replace(total, weight=self.cohort_size)

    def _grid_step(self, rounds: int) -> float:
        """Returns the finest step, as a share of the bound, at which a noised sum still fits."""
        noise_std = self.multiplier(rounds) * math.sqrt(self.cohort_size / self.noise_shares)
        rounding_std = math.sqrt(self.cohort_size * ROUNDING_VARIANCE)
        largest_sum = self.cohort_size + _NOISE_STDS * noise_std
        return largest_sum / (_STEPS[self.bits] - _NOISE_STDS * rounding_std)

    def _noised(
        self, values: Tensor, unit: float, total_std: float, secret: np.random.Generator
    ) -> Tensor:
        """Returns the values as whole numbers of `unit` with one share of noise, in float64.

        `total_std` is the standard deviation of the whole noise, in that unit.
        """
        std = math.sqrt(total_std**2 / self.noise_shares + ROUNDING_VARIANCE)
        centres = host_float64(values).numpy() / unit
        return torch.from_numpy(discrete_gaussian(np.asarray(centres), std, secret))


def discrete_gaussian(centres: np.ndarray, std: float, secret: np.random.Generator) -> np.ndarray:
    """Draws a whole number for each centre, with chances in proportion to the normal density there.

    It is rejection sampling from a discrete Laplace distribution (Canonne et al.,
    arXiv 2004.00010).
    """
    draws = np.rint(centres).ravel()
    offsets, missing = centres.ravel() - draws, np.arange(draws.size)
    while count := len(missing):
        up, down = np.floor(std * secret.standard_exponential((2, count)))
        proposed = up - down
        log_ratio = np.abs(proposed) / std - ((proposed - offsets[missing]) / std) ** 2 / 2
        is_accepted = secret.standard_exponential(count) > 0.5 + 0.5 / std - log_ratio
        draws[missing[is_accepted]] += proposed[is_accepted]
        missing = missing[~is_accepted]
    return draws.reshape(centres.shape)
