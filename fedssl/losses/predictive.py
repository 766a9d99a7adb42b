"""Losses with no negatives, in which each view of an image predicts another's projection."""

from torch import Tensor

from fedssl.losses.numerics import in_float32, mean_over, unit


@in_float32
def simsiam(
    p1: Tensor, p2: Tensor, z1: Tensor, z2: Tensor, anchors: Tensor | None = None
) -> Tensor:
    """Returns SimSiam's loss (arXiv 2011.10566), which lies between -1 and 1.

    It is the negative cosine between each view's prediction and the other view's projection,
    averaged over both directions. No gradient flows into the projections.

    Args:
        p1: N x D outputs of the predictor for the first views.
        p2: The same for the second views.
        z1: N x D projections of the first views.
        z2: The same for the second views.
        anchors: N booleans that choose the images to take the mean over; all by default.
    """
    agreement = unit(p1) * unit(z2.detach()) + unit(p2) * unit(z1.detach())
    return -mean_over(agreement.sum(dim=1), anchors) / 2


@in_float32
def many_view_simsiam(predictions: Tensor, projections: Tensor) -> Tensor:
    """Returns the mean of `simsiam` over all pairs of V views. Both arguments are V x N x D."""
    targets = unit(projections.detach())
    mean_of_other_views = (targets.sum(dim=0) - targets) / (len(targets) - 1)
    return -(unit(predictions) * mean_of_other_views).sum(dim=2).mean()


def byol(p1: Tensor, p2: Tensor, z1: Tensor, z2: Tensor) -> Tensor:
    """Returns BYOL's loss (arXiv 2006.07733), which lies between 0 and 8.

    It is 2 - 2 x the cosine between each view's prediction and the other view's target, summed over
    both directions. `p1` and `p2` are the online network's N x D predictions, and `z1` and `z2` are
    the target network's projections.
    """
    return 4 + 4 * simsiam(p1, p2, z1, z2)
