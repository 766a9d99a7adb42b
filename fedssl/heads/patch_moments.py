"""The mean and covariance of patches' tokens, which the tasks that read patches share."""

import torch
from torch import Tensor

from fedssl.heads.examples import Examples
from fedssl.heads.queries import check_arguments
from fedssl.heads.sums import Sums


class PatchMoments:
    """Running sums in float64, of products that are taken in float32.

    Attributes:
        sums: Under the names that `moments_of` gives them.
    """

    def __init__(self, width: int, outputs: int = 0) -> None:
        shapes = {"mass": (), "total": (width,), "gram": (width, width)}
        shapes |= {"targets": (outputs,), "sums": (outputs, width)} if outputs else {}
        self.sums = {name: torch.zeros(own, dtype=torch.float64) for name, own in shapes.items()}

    def add(self, tokens: Tensor, weights: Tensor, targets: Tensor | None = None) -> None:
        weighted = tokens * weights[:, None]
        self.sums["mass"] += weights.double().sum()
        self.sums["total"] += weighted.sum(dim=0)
        self.sums["gram"] += tokens.T @ weighted
        if targets is not None:
            self.sums["targets"] += weights @ targets
            self.sums["sums"] += targets.T @ weighted


def covariance_of(sums: Sums, damping: float) -> tuple[Tensor, Tensor]:
    """Returns the mean, and the covariance with so many mean variances added in each direction."""
    mean = sums["total"] / sums["mass"]
    covariance = sums["gram"] / sums["mass"] - mean.outer(mean)
    covariance.diagonal().add_(damping * covariance.diagonal().mean().clamp(min=1e-4))
    return mean, covariance


def whitening_of(sums: Sums, damping: float) -> tuple[Tensor, Tensor]:
    """Returns the mean, and W such that `(tokens - mean) @ W` has a damped covariance of 1."""
    mean, covariance = covariance_of(sums, damping)
    identity = torch.eye(len(mean), dtype=mean.dtype)
    upper = torch.linalg.cholesky(covariance, upper=True)
    return mean, torch.linalg.solve_triangular(upper, identity, upper=True)


def check_width(examples: Examples, depths: tuple[float, ...], given: Sums, outputs: int) -> None:
    """Refuses a head for other tokens than these, or with another number of outputs."""
    assert examples.patches
    shapes = {"weight": "KW", "bias": "K", "mean": "W", "whitening": "WW"}
    sizes = {"K": outputs, "W": examples.patches.count(depths)[1]}
    check_arguments({name: given[name] for name in given.keys() & shapes}, shapes, sizes)
