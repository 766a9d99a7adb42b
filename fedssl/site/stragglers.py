"""Simulates clients that run out of time and send what they have, as in arXiv 1812.06127."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from fedssl.runtime.seeding import stream


@dataclass(frozen=True)
class Stragglers:
    """Decides which clients stop early in a round, and after how many steps.

    Attributes:
        chance: The probability that a client does. It then takes from 1 to all but one of its
            steps, with equal probability.
        seed: Fixes the draws.
    """

    chance: float = 0.0
    seed: int = 0

    def steps_taken(self, planned: int, round: int, client_index: int) -> int:
        """Returns how many of its planned steps this client takes in this round."""
        if not self.chance or planned < 2:
            return planned
        draw, share = stream(self.seed, "stragglers", round, client_index).random(2)
        return 1 + int(share * (planned - 1)) if draw < self.chance else planned

    def images_seen(self, batch_sizes: Sequence[int]) -> float:
        """Returns the expected number of images in a visit whose batches have these sizes."""
        if not self.chance or len(batch_sizes) < 2:
            return sum(batch_sizes)
        cumulative = np.cumsum(batch_sizes)
        return float(self.chance * cumulative[:-1].mean() + (1 - self.chance) * cumulative[-1])
