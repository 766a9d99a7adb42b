"""Builds the histograms that sites can add up, and reads scores and thresholds from their sum.

An AUROC or a threshold normally needs every image's score. A histogram with fixed bins gives nearly
the same result without any single score leaving a site.
"""

import math
from collections.abc import Sequence
from statistics import fmean

import torch
import torch.nn.functional as F
from torch import Tensor

from fedssl.heads.sums import Sums

# The edges of the bins for log-odds, and for the logarithm of a squared distance.
LOG_ODDS_EDGES = torch.linspace(-12, 12, 241, dtype=torch.float64)
LOG_DISTANCE_EDGES = torch.linspace(-6, 18, 961, dtype=torch.float64)

# The keys of `group_sizes`.
GROUP_SIZE_KEYS = "images", "squared_sizes"
# The squared sizes are divided by this, or large groups would overflow secure aggregation.
_SQUARES_UNIT = 1024


def bin_indices(values: Tensor, edges: Tensor) -> Tensor:
    """Returns the bin of each value. The first and the last bin take all that lies beyond them."""
    return torch.bucketize(values.contiguous(), edges[1:-1], right=True)


def bin_centres(edges: Tensor) -> Tensor:
    return (edges[1:] + edges[:-1]) / 2


def histogram_by_truth(
    scores: Tensor, truths: Tensor, weights: Tensor | None = None, edges: Tensor = LOG_ODDS_EDGES
) -> Tensor:
    """Returns C x 2 x bins: each output's histogram of scores for its negatives and its positives.

    Args:
        scores: The N x C scores, such as log-odds.
        truths: The N x C labels, each 0 or 1. A cell that is NaN is skipped.
        weights: How much each of the N x C cells counts; by default 1.
        edges: The edges of the bins.
    """
    bins, columns = len(edges) - 1, scores.shape[1]
    histogram_of_cell = torch.arange(columns) * 2 + truths.nan_to_num().long()
    flat_bins = histogram_of_cell * bins + bin_indices(scores, edges)
    is_known = ~truths.isnan()
    known_weights = None if weights is None else weights[is_known]
    counts = flat_bins[is_known].bincount(known_weights, columns * 2 * bins)
    return counts.view(columns, 2, bins).double()


def group_sizes(groups: Tensor) -> Sums:
    """Returns the sums for `effective_sample_size`, given each image's group (its patient, say).

    `images` sums the groups' sizes, and `squared_sizes` sums their squares over `_SQUARES_UNIT`.
    """
    sizes = groups.unique(return_counts=True)[1].double()
    return {"images": sizes.sum(), "squared_sizes": sizes.square().sum() / _SQUARES_UNIT}


def effective_sample_size(sums: Sums) -> float:
    """Returns how many independent images would make a mean as precise as these groups do.

    This is Kish's formula (1965) on a sum of `group_sizes`. It assumes that a group's images are
    all alike, so for groups of equal size it is their number.
    """
    squares = (sums["squared_sizes"] * _SQUARES_UNIT).round().clamp(min=1)
    return float(sums["images"].round() ** 2 / squares)


def finite_mean(values: Sequence[float]) -> float:
    """Returns the mean of the finite values, or NaN if there are none."""
    finite = list(filter(math.isfinite, values))
    return fmean(finite) if finite else math.nan


def class_log_odds(logits: Tensor) -> Tensor:
    """Returns, for N x C logits, the log-odds of each class against all others."""
    return logits.softmax(dim=1).logit(eps=1e-12)


def one_hot(labels: Tensor, classes: int) -> Tensor:
    return F.one_hot(labels, classes).double()


def auroc(histogram: Tensor) -> float:
    """Returns the area under the ROC curve, from the 2 x bins histogram of negatives and positives.

    Scores in the same bin count as a tie. Without both negatives and positives, it is NaN.
    """
    negatives, positives = histogram
    negatives_below = negatives.cumsum(0) - negatives / 2
    return float((positives * negatives_below).sum() / negatives.sum() / positives.sum())


def conformal_threshold(counts: Tensor, edges: Tensor, share: float) -> float:
    """Returns the highest bin edge that at least this share of new values is expected to reach.

    As in split conformal prediction, the share is taken of one more value than was counted.

    Args:
        counts: A histogram of the values seen so far.
        edges: The edges of its bins.
        share: The share of new values that must lie at or above the threshold.
    """
    total = float(counts.sum())
    needed = min(math.ceil(share * (total + 1) - 1e-6), total)
    at_or_above = counts.flip(0).cumsum(0).flip(0)
    edges_with_enough = int((at_or_above >= needed - 1e-6).sum())
    return float(edges[max(edges_with_enough - 1, 0)])


def platt_scaling(histogram: Tensor, edges: Tensor = LOG_ODDS_EDGES) -> tuple[float, float]:
    """Returns the slope and the offset that turn scores into calibrated log-odds (Platt, 1999).

    Args:
        histogram: The 2 x bins counts of the scores of negatives and of positives.
        edges: The edges of its bins.
    """
    from sklearn.linear_model import LogisticRegression  # slow to import

    negatives, positives = histogram.clamp(min=0)
    # Platt's label smoothing flips a small share of each side, so that a perfect separation does
    # not give certainty.
    flipped_negatives = negatives / (negatives.sum() + 2)
    flipped_positives = positives / (positives.sum() + 2)
    weights = torch.cat(
        [
            negatives - flipped_negatives + flipped_positives,
            positives - flipped_positives + flipped_negatives,
        ]
    )
    scores = bin_centres(edges).repeat(2)
    truths = torch.arange(2).repeat_interleave(len(negatives))
    model = LogisticRegression(C=100).fit(scores[:, None], truths, weights + 1e-9)
    return max(float(model.coef_[0, 0]), 1e-6), float(model.intercept_[0])


def calibration_error(histogram: Tensor) -> float:
    """Returns a yes-or-no label's expected calibration error over ten bins of probability.

    The histogram is 2 x bins, and counts the log-odds of the negatives and of the positives.
    """
    probabilities, images = bin_centres(LOG_ODDS_EDGES).sigmoid(), histogram.sum(0)
    excess_positives = histogram[1] - images * probabilities
    gaps = probabilities.new_zeros(10).index_add(0, (10 * probabilities).long(), excess_positives)
    return float(gaps.abs().sum() / images.sum())
