"""VICReg and Barlow Twins, which decorrelate dimensions instead of contrasting images.

Both depend on a batch only through its moments. The functions that end in `_of` start from those,
so that a method can give them the moments of a whole cohort of clients.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from fedssl.losses.numerics import in_float32


@in_float32
def vicreg(
    z1: Tensor,
    z2: Tensor,
    invariance: float = 25.0,
    variance: float = 25.0,
    covariance: float = 1.0,
) -> Tensor:
    """Returns VICReg's loss (arXiv 2105.04906).

    lightly has the same loss, which the tests compare with, but it breaks a compiled graph.

    Args:
        z1: N x D projections of the first views.
        z2: N x D projections of the second views.
        invariance: The weight of the mean squared difference between the views.
        variance: The weight of the hinge that keeps each dimension's standard deviation above 1.
        covariance: The weight of the squared covariances between different dimensions.
    """
    views = torch.stack([z1, z2])
    centred = views - views.mean(dim=1, keepdim=True)
    covariances = centred.mT @ centred / (len(z1) - 1)
    return vicreg_of(F.mse_loss(z1, z2), covariances, invariance, variance, covariance)


def vicreg_of(
    mean_squared_error: Tensor,
    covariances: Tensor,
    invariance: float,
    variance: float,
    covariance: float,
) -> Tensor:
    """Returns VICReg's loss from moments, with the three weights of `vicreg`.

    `mean_squared_error` is between the two views, and `covariances` is 2 x D x D, one for each
    view.
    """
    variances = covariances.diagonal(dim1=1, dim2=2)
    std_hinge = F.relu(1 - (variances + 1e-4).sqrt()).mean()
    redundancy = (covariances - torch.diag_embed(variances)).square().sum() / variances.shape[1]
    return invariance * mean_squared_error + variance * std_hinge + covariance * redundancy


def barlow_twins_of(cross_covariance: Tensor, variances: Tensor, redundancy: float) -> Tensor:
    """Returns the loss of Barlow Twins (arXiv 2103.03230) from moments.

    Args:
        cross_covariance: D x D, between the first views' dimensions and the second views'.
        variances: 2 x D, of each view's dimensions.
        redundancy: The weight of the correlations off the diagonal, which is lambda in the paper.
    """
    inverse_stds = (variances.clamp(min=0) + 1e-5).rsqrt()  # BatchNorm's epsilon, as in the paper
    correlations = inverse_stds[0, :, None] * cross_covariance * inverse_stds[1]
    diagonal = correlations.diagonal()
    invariance = (1 - diagonal).square().sum()
    return invariance + redundancy * (correlations - diagonal.diag()).square().sum()
