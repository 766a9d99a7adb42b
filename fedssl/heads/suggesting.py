"""Chooses the most representative images to label next, by MaxHerding (arXiv 2407.12212)."""

import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

# The similarity of two unit vectors is exp(this * (cosine - 1)), which is a Gaussian kernel.
_KERNEL_SCALE = 2
# Coverage is measured on at most this many images.
_MAX_COVERED = 4000
# This is added to each uncertainty, so that images of which the classifier is sure still count.
_BASE_WEIGHT = 0.02
# This many of the best candidates have their gain brought up to date at a time.
_REFRESHED = 64


def choose_images_to_label(
    features: Tensor,
    labelled: Tensor,
    uncertainties: Tensor | None,
    groups: Tensor,
    count: int,
    picked: Sequence[int] = (),
) -> list[int]:
    """Returns the rows of `features` to label, the most useful first.

    The *coverage* is the sum of every image's similarity to its nearest labelled image. Each pick
    is the one that raises it most.

    Args:
        features: The N x D features of the unlabelled images, in a random order.
        labelled: The features of the images that have a label already.
        uncertainties: How unsure a classifier is of each unlabelled image, which then weights that
            image in the coverage.
        groups: The group of each unlabelled image. No group gets more than an equal share of the
            picks while others have images left.
        count: How many images to pick.
        picked: The rows of images that will be labelled anyway. They are not returned.
    """
    picked = list(picked)
    mean = F.normalize(features).mean(0)
    candidates, known = (
        F.normalize(F.normalize(rows) - mean)
        for rows in (features, torch.cat([labelled, features[picked]]))
    )
    covered = candidates[:_MAX_COVERED]
    weights = torch.ones(len(covered))
    if uncertainties is not None:
        weights = uncertainties[:_MAX_COVERED] + _BASE_WEIGHT
    coverage = torch.zeros(len(covered))
    for batch in known.split(1024) if len(known) else ():
        coverage = coverage.maximum(_similarity(batch, covered).amax(0))
    similarities = _similarity(candidates, covered)

    group_of_row = groups.unique(return_inverse=True)[1]
    picks_by_group = torch.zeros(int(group_of_row.max()) + 1)
    picks_by_group += group_of_row[picked].bincount(minlength=len(picks_by_group))
    equal_share = math.ceil((count + len(picked)) / len(picks_by_group))
    is_free = torch.ones(len(candidates), dtype=torch.bool)
    is_free[picked] = False

    # This is the lazy greedy algorithm. A gain can only fall, so an outdated one is an upper bound,
    # and a candidate that is still the best after its refresh is the best of all.
    gains = (similarities - coverage).clamp_(min=0) @ weights
    picks: list[int] = []
    while len(picks) < min(count, len(candidates) - len(picked)):
        group_limit = max(equal_share, float(picks_by_group[group_of_row[is_free]].min()) + 1)
        is_eligible = is_free & (picks_by_group[group_of_row] < group_limit)
        eligible_gains = gains.where(is_eligible, -1)
        top = eligible_gains.topk(min(_REFRESHED, int((eligible_gains >= 0).sum()))).indices
        gains[top] = eligible_gains[top] = (similarities[top] - coverage).clamp_(min=0) @ weights
        best = int(eligible_gains.argmax())
        if best in top:
            picks.append(best)
            coverage = coverage.maximum(similarities[best])
            is_free[best] = False
            picks_by_group[group_of_row[best]] += 1
    return picks


def _similarity(points: Tensor, others: Tensor) -> Tensor:
    """Returns the matrix of Gaussian kernel values between two sets of rows of unit length."""
    return (points @ others.T).sub_(1).mul_(_KERNEL_SCALE).exp_()
