"""Barlow Twins, which decorrelates the dimensions of the projections."""

from typing import Any

import torch
from torch import Tensor

from fedssl.losses.redundancy import barlow_twins_of
from fedssl.methods.memory import check_memory
from fedssl.methods.moments import MomentMethod
from fedssl.options.limits import NonNegative, Positive


class BarlowTwins(MomentMethod):
    """Barlow Twins (Zbontar et al., arXiv 2103.03230).

    The loss pulls the D x D cross-correlation matrix between the N x D projections of two views
    towards the identity. It needs no negatives.

    Args:
        redundancy: Weight of the off-diagonal entries.
        scale: Multiplies the loss, which is a sum over dimensions. By default one over their
            number, so that the learning rates of other methods suit this one too.

    Example:
        >>> import fedssl
        >>> method = fedssl.BarlowTwins(encoder="tiny_cnn", projection_dim=256, statistics="cohort")
    """

    default_projection_dim = 2048

    def __init__(
        self,
        redundancy: NonNegative[float] = 5e-3,
        scale: Positive[float | None] = None,
        **kwargs: Any,
    ) -> None:
        from lightly.loss import BarlowTwinsLoss

        super().__init__(**kwargs)
        check_memory("method.projection_dim", 4 * self.projection_dim**2)
        self.criterion, self.scale = BarlowTwinsLoss(redundancy), scale or 1 / self.projection_dim

    def objective(self, z1: Tensor, z2: Tensor) -> Tensor:
        if self.statistics == "client":
            return self.scale * self.criterion(z1, z2)
        views = torch.stack([z1, z2])
        means = self.cohort_mean("means", views.mean(dim=1))
        variances = self.cohort_mean("squares", views.square().mean(dim=1)) - means.square()
        cross = self.cohort_mean("cross", z1.T @ z2 / len(z1)) - means[0, :, None] * means[1]
        return self.scale * barlow_twins_of(cross, variances, self.criterion.lambda_param)
