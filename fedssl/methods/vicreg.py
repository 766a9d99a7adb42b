"""VICReg, which regularises the variance and the covariance of the projections."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fedssl import losses
from fedssl.losses.redundancy import vicreg_of
from fedssl.methods.memory import check_memory
from fedssl.methods.moments import MomentMethod
from fedssl.options.limits import NonNegative, Positive


class VICReg(MomentMethod):
    """Variance-Invariance-Covariance Regularisation (Bardes et al., arXiv 2105.04906).

    The N x D projections of two views must agree, while each dimension keeps a standard deviation
    of at least 1 and stays uncorrelated with the others.

    Args:
        invariance: Weight of the mean squared difference between the views.
        variance: Weight of the hinge on each dimension's standard deviation.
        covariance: Weight of the squared covariances between dimensions.
        scale: Multiplies the loss. By default one over `invariance`'s default, so that the
            learning rates of other methods suit this one too.

    Example:
        >>> import fedssl
        >>> method = fedssl.VICReg(encoder="tiny_cnn", projection_dim=256, statistics="cohort")
    """

    default_projection_dim = 2048

    def __init__(
        self,
        invariance: NonNegative[float] = 25.0,
        variance: NonNegative[float] = 25.0,
        covariance: NonNegative[float] = 1.0,
        scale: Positive[float] = 0.04,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        check_memory("method.projection_dim", 8 * self.projection_dim**2)
        self.term_weights, self.scale = (invariance, variance, covariance), scale

    def objective(self, z1: Tensor, z2: Tensor) -> Tensor:
        if self.statistics == "client":
            return self.scale * losses.vicreg(z1, z2, *self.term_weights)
        views, count = torch.stack([z1, z2]), self.cohort_images(len(z1))
        means = self.cohort_mean("means", views.mean(dim=1, keepdim=True))
        products = self.cohort_mean("products", views.mT @ views / len(z1))
        covariances = (products - means.mT * means) * (count / (count - 1))
        return self.scale * vicreg_of(F.mse_loss(z1, z2), covariances, *self.term_weights)
