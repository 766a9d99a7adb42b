"""InfoNCE, the contrastive loss of SimCLR (arXiv 2002.05709).

The views of N images are stacked view by view, so rows i, i + N and so on come from the same image.
Those are each other's positives, and the views of all other images are their negatives.
"""

import torch
from torch import Tensor

from fedssl.losses.numerics import in_float32, mean_over, unit


def stack_views(z1: Tensor, z2: Tensor) -> Tensor:
    """Returns the two views' N x D projections as one 2N x D matrix with rows of unit length."""
    if z1.ndim != 2 or z1.shape != z2.shape:
        raise ValueError(f"z1 and z2 must both be N x D, not {list(z1.shape)}, {list(z2.shape)}")
    return unit(torch.cat([z1, z2]))


def negative_logits(logits: Tensor, mask: Tensor | None = None) -> Tensor:
    """Returns the 2N x 2N logits with minus infinity wherever the column is no negative of the row.

    `mask`, N x N over images or 2N x 2N over views, is true for the negatives that are allowed.
    """
    images = len(logits) // 2
    allowed = ~torch.eye(images, dtype=torch.bool, device=logits.device).repeat(2, 2)
    if mask is not None:
        allowed = allowed & (mask.repeat(2, 2) if len(mask) == images else mask).bool()
    return logits.masked_fill(~allowed, -torch.inf)


@in_float32
def info_nce(logits: Tensor, mask: Tensor | None = None, anchors: Tensor | None = None) -> Tensor:
    """Returns the mean cross-entropy of picking each view's positive from among its negatives.

    Args:
        logits: 2N x 2N similarities among the views, already divided by the temperature.
        mask: N x N or 2N x 2N booleans, true for the negatives that are allowed. A view that has
            none adds zero to the mean.
        anchors: N booleans that choose the images to take the mean over; all by default.
    """
    images = len(logits) // 2
    positives = torch.cat([logits.diagonal(images), logits.diagonal(-images)])
    candidates = torch.cat([positives[:, None], negative_logits(logits, mask)], dim=1)
    log_likelihoods = candidates.log_softmax(dim=1)[:, 0]
    return mean_over(-log_likelihoods.view(2, images).mean(dim=0), anchors)


@in_float32
def many_view_info_nce(logits: Tensor, views: int) -> Tensor:
    """Returns InfoNCE with several positives, from the VN x VN logits among V views of N images.

    Each view takes one softmax over all other views. Its loss is the mean cross-entropy of its own
    image's other views under that softmax. With two views this equals `info_nce`.
    """
    images = len(logits) // views
    is_same_view = torch.eye(len(logits), dtype=torch.bool, device=logits.device)
    log_denominators = logits.masked_fill(is_same_view, -torch.inf).logsumexp(dim=1)
    by_view = logits.masked_fill(is_same_view, 0).view(views, images, views, images)
    mean_positive = by_view.diagonal(dim1=1, dim2=3).sum() / (len(logits) * (views - 1))
    return log_denominators.mean() - mean_positive


@in_float32
def cosine_logits(z1: Tensor, z2: Tensor, temperature: float | Tensor) -> Tensor:
    """Returns the 2N x 2N cosine similarities among the views, divided by the temperature."""
    views = stack_views(z1, z2)
    return views @ views.T / temperature


def nt_xent(
    z1: Tensor, z2: Tensor, temperature: float | Tensor = 0.5, mask: Tensor | None = None
) -> Tensor:
    """Returns SimCLR's loss (arXiv 2002.05709): InfoNCE on cosines divided by a temperature.

    Args:
        z1: N x D projections of the first views.
        z2: N x D projections of the second views.
        temperature: Divides the cosines. A lower one puts more weight on the hardest negatives.
        mask: N x N or 2N x 2N booleans, true for the negatives that are allowed; all by default.

    Example:
        >>> import torch
        >>> from fedssl.losses import nt_xent
        >>> z = torch.eye(4)
        >>> round(nt_xent(z, z, temperature=0.5).item(), 3)
        0.594
    """
    return info_nce(cosine_logits(z1, z2, temperature), mask)
