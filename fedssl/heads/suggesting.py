"""Which images to label: those that best stand for all, as in MaxHerding (arXiv 2407.12212)."""

import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

_SHARPNESS = 2
_MOST_COVERED = 4000
_LEAST_WEIGHT = 0.02


def choose_images_to_label(
    features: Tensor,
    labelled: Tensor,
    doubts: Tensor | None,
    groups: Tensor,
    count: int,
    picked: Sequence[int] = (),
) -> list[int]:
    """Each pick raises most the sum of every image's similarity to its nearest labelled one.

    Args:
        features: Of images without a label, in a random order.
        labelled: The features of those that have one.
        doubts: How unsure a classifier is of each, which is then how much it counts.
        groups: No group gets more than its share of the picks, while others have images left.
        picked: The places of images that will be labelled anyway.
    """
    mean, labelled = F.normalize(features).mean(0), torch.cat([labelled, features[list(picked)]])
    points, known = (F.normalize(F.normalize(each) - mean) for each in (features, labelled))
    covered = points[:_MOST_COVERED]
    weights = torch.ones(len(covered)) if doubts is None else doubts[:_MOST_COVERED] + _LEAST_WEIGHT
    nearest = torch.zeros(len(covered))
    for part in known.split(1024) if len(known) else ():
        nearest = nearest.maximum(_similarity(part, covered).amax(0))
    similarities, members = _similarity(points, covered), groups.unique(return_inverse=True)[1]
    # A gain can only fall, so only one that is out of date and yet the best is computed again.
    gains = (similarities - nearest).clamp_(min=0) @ weights
    is_free = torch.ones(len(points), dtype=torch.bool)
    taken, picks = torch.zeros(int(members.max()) + 1), list[int]()
    is_free[list(picked)] = False
    taken += members[list(picked)].bincount(minlength=len(taken))
    share = math.ceil((count + len(picked)) / len(taken))
    while len(picks) < min(count, len(points) - len(picked)):
        most = max(share, float(taken[members[is_free]].min()) + 1)
        open_gains = gains.where(is_free & (taken[members] < most), -1)
        top = open_gains.topk(min(64, int((open_gains >= 0).sum()))).indices
        gains[top] = open_gains[top] = (similarities[top] - nearest).clamp_(min=0) @ weights
        if (best := int(open_gains.argmax())) in top:
            picks.append(best)
            nearest, is_free[best] = nearest.maximum(similarities[best]), False
            taken[members[best]] += 1
    return picks


def _similarity(points: Tensor, others: Tensor) -> Tensor:
    return (points @ others.T).sub_(1).mul_(_SHARPNESS).exp_()
