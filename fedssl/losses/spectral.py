"""The spectral contrastive loss (arXiv 2106.04156)."""

import torch
from torch import Tensor

from fedssl.losses.numerics import in_float32, mean_over


@in_float32
def spectral(
    z1: Tensor,
    z2: Tensor,
    mu: float = 1.0,
    mask: Tensor | None = None,
    anchors: Tensor | None = None,
) -> Tensor:
    """Returns the spectral contrastive loss (arXiv 2106.04156).

    With the dot products between first and second views, it is (the mean square of those between
    different images - 2 x the mean of those within an image) / mu. Where there are no negatives,
    their term is zero.

    Args:
        z1: N x D projections of the first views.
        z2: N x D projections of the second views.
        mu: Projections are first scaled down into the ball of radius sqrt(mu).
        mask: N x N booleans, true for the negatives that are allowed; all by default.
        anchors: N booleans that choose the images whose two views attract; all by default.

    Example:
        >>> import torch
        >>> from fedssl.losses import spectral
        >>> z = torch.eye(4)
        >>> spectral(z, z).item()
        -2.0
    """
    products = into_ball(z1, mu) @ into_ball(z2, mu).T
    negatives = ~torch.eye(len(z1), dtype=torch.bool, device=z1.device)
    if mask is not None:
        negatives = negatives & mask.bool()
    repulsion = mean_over(products.square(), negatives)
    return (repulsion - 2 * mean_over(products.diagonal(), anchors)) / mu


def into_ball(rows: Tensor, mu: float) -> Tensor:
    """Returns the N x D rows, with each one that is longer than sqrt(mu) scaled to that length."""
    return rows * (rows.square().sum(dim=1, keepdim=True) / mu).clamp(min=1).rsqrt()
