"""Finds the factor by which a head's outputs become calibrated logits (temperature scaling).

The sites sum the cross-entropy at a fixed grid of scales, and the server interpolates to find the
best one.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from scipy.interpolate import CubicSpline
from torch import Tensor

from fedssl.heads.examples import Examples
from fedssl.heads.sums import Sums

# Adding this to the logit of a class without labels keeps that class from being predicted.
ABSENT_LOGIT = -1e4
_LOG_SCALES = torch.linspace(0, 4.5, 10)


class BestScale(NamedTuple):
    """The lowest summed loss of a head, and the scale to multiply its outputs by."""

    loss: float
    scale: float


def losses_by_scale(logits: Tensor, examples: Examples, args: Sums) -> Tensor:
    """Returns the summed cross-entropy of the N x C logits at each scale of the grid.

    Args:
        logits: The head's outputs for the examples.
        examples: The labelled images.
        args: `loss_weights` is the weight of a label of each class. `mix` is the prior over the
            classes, which is 0 for a class without labels.
    """
    logits = (logits + ABSENT_LOGIT * (args["mix"] == 0)).float()
    labels = examples.truths.argmax(dim=1)
    weights = examples.weights * (examples.truths @ args["loss_weights"])
    losses = [
        F.cross_entropy(logits * scale, labels, reduction="none").double() @ weights
        for scale in _LOG_SCALES.exp()
    ]
    return torch.stack(losses)


def best_scale(losses: Tensor) -> BestScale:
    """Returns the minimum of a spline through the sum of the sites' `losses_by_scale`.

    If all labels are predicted rightly, the loss falls without end as the scale grows. By Laplace's
    rule of succession, one mistake is still to be expected among as many new images. So the scale
    stops growing where the summed loss reaches 1.
    """
    log_scales = torch.linspace(0, _LOG_SCALES[-1], 200)
    curve = CubicSpline(_LOG_SCALES, losses)(log_scales)
    best = curve.clip(min=1).argmin()
    return BestScale(loss=max(float(curve.min()), 0.0), scale=float(log_scales[best].exp()))


def best_candidate(losses: Tensor) -> tuple[float, float, int]:
    """Returns the loss, the scale and the row of the best head, from heads x scales losses."""
    return min((*best_scale(row), index) for index, row in enumerate(losses))
