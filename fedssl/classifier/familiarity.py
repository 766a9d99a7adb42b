"""The test for unfamiliar images: a Mahalanobis distance that few of the sites' images reach."""

from typing import NamedTuple

import torch
from torch import Tensor

from fedssl.classifier.ridge import Ask, Sums
from fedssl.classifier.tallies import DISTANCES, edge_below

FAMILIAR_SHARE = 0.975
_SHRINKAGE = 0.1  # times the features' mean variance in one direction


class Spread(NamedTuple):
    """The moments of the labelled features, and perhaps of the others too."""

    mass: Tensor
    total: Tensor
    gram: Tensor
    has_all: bool = False

    def with_unlabelled(self, count: Tensor, ask: Ask) -> "Spread":
        more = ask("unlabelled", {})
        return Spread(self.mass + count, self.total + more["total"], self.gram + more["gram"], True)


def familiarity(spread: Spread, ask: Ask) -> Sums:
    centre = spread.total / spread.mass
    spreads, axes = torch.linalg.eigh(spread.gram / spread.mass - centre.outer(centre))
    floor = (_SHRINKAGE * spreads.mean()).clamp(min=1e-12)
    test = {"centre": centre, "whitening": axes / (spreads.clamp(min=0) + floor).sqrt() @ axes.T}
    given = test | {"mass": spread.mass, "all": torch.tensor(spread.has_all)}
    return test | {"farthest": farthest(ask("distances", given)["bins"], DISTANCES)}


def farthest(counts: Tensor, edges: Tensor) -> Tensor:
    """The squared distance, from a histogram of its logarithm."""
    return torch.tensor(-edge_below(counts.flip(0), -edges.flip(0), FAMILIAR_SHARE)).double().exp()
