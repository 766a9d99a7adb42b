"""Tracks how large each trained tensor's changes are, which lets a masked sum do with 16 bits.

A tensor's range is the largest change that its integers can stand for. All sites must round to the
same grid, and none may show its own magnitudes. So each range follows the masked sum of the sites'
largest changes to that tensor in the round before.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from fedssl.site.weights import Weights

# A range is this many times the mean of the sites' largest changes. Larger changes are cut to it.
_HEADROOM = 6
# A range keeps at least this share from one round to the next.
_MIN_DECAY = 0.5


@dataclass(frozen=True)
class Ranges:
    """The ranges for the answers to one query: one for each trained tensor, in their order.

    Attributes:
        by_query: The ranges of all queries, by name. It is part of the run's checkpoint.
        query: The name of this query.
    """

    by_query: Weights
    query: str

    def current(self) -> Tensor | None:
        """Returns one range for each trained tensor, or None until some weight has changed.

        A tensor that did not change in the last round gets the widest range of any tensor.
        """
        if (ranges := self.by_query.get(self.query)) is None:
            return None
        return torch.where(ranges > 0, ranges, ranges.max())

    def follow(self, largest: Tensor) -> None:
        """Sets the next ranges from `largest`: the sites' mean of each tensor's largest change."""
        if largest.any():
            before = self.by_query.get(self.query, torch.zeros(()))
            ranges = torch.maximum(_HEADROOM * largest.float(), _MIN_DECAY * before)
            self.by_query[self.query] = torch.where(largest > 0, ranges, 0)
