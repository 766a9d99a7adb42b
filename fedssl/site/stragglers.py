"""Clients that run out of time, and send what they have (as in arXiv 1812.06127)."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from fedssl.runtime.seeding import stream


@dataclass(frozen=True)
class Stragglers:
    """With this chance, a client in a round stops early: after 1 to all but one of its steps."""

    chance: float = 0.0
    seed: int = 0

    def steps_taken(self, planned: int, round: int, client: int) -> int:
        if not self.chance or planned < 2:
            return planned
        is_late, share = stream(self.seed, "stragglers", round, client).random(2)
        return 1 + int(share * (planned - 1)) if is_late < self.chance else planned

    def images_seen(self, step_sizes: Sequence[int]) -> float:
        """On average, in a visit with these steps."""
        if not self.chance or len(step_sizes) < 2:
            return sum(step_sizes)
        so_far = np.cumsum(step_sizes)
        return float(self.chance * so_far[:-1].mean() + (1 - self.chance) * so_far[-1])
