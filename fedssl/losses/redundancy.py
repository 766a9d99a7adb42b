"""Losses that keep dimensions apart, where contrastive ones keep images apart."""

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
    """VICReg (arXiv 2105.04906). lightly's, which tests compare with, breaks a compiled graph."""
    views = torch.stack([z1, z2])
    centred = views - views.mean(dim=1, keepdim=True)
    covariances = centred.mT @ centred / (len(z1) - 1)
    return vicreg_of(F.mse_loss(z1, z2), covariances, invariance, variance, covariance)


def vicreg_of(
    error: Tensor, covariances: Tensor, invariance: float, variance: float, covariance: float
) -> Tensor:
    """VICReg from the views' mean squared difference, and the 2 x D x D covariances of each."""
    variances = covariances.diagonal(dim1=1, dim2=2)
    too_narrow = F.relu(1 - (variances + 1e-4).sqrt()).mean()
    redundancy = (covariances - torch.diag_embed(variances)).square().sum() / variances.shape[1]
    return invariance * error + variance * too_narrow + covariance * redundancy


def barlow_twins_of(cross: Tensor, variances: Tensor, redundancy: float) -> Tensor:
    """Barlow Twins from the views' cross-covariance, and the 2 x D variances of each."""
    scales = (variances.clamp(min=0) + 1e-5).rsqrt()  # BatchNorm's epsilon, as in the paper
    correlations = scales[0, :, None] * cross * scales[1]
    own = correlations.diagonal()
    return (1 - own).square().sum() + redundancy * (correlations - own.diag()).square().sum()
