"""Chooses the subset of images that best represents the rest, by SAS (arXiv 2302.09195)."""

import warnings

import numpy as np
import torch
from torch import Tensor

from fedssl.losses.numerics import unit

# The number of latent classes is set so that their mean size lies between these.
_MIN_CLASS_SIZE, _MAX_CLASS_SIZE = 20, 2000


def greedy_cover(similarities: Tensor, budget: int) -> list[int]:
    """Returns the indices of `budget` rows of an N x N similarity matrix, picked greedily.

    Each pick adds most to the sum of the similarities between picked and unpicked rows.
    """
    gains, picked = similarities.sum(dim=0) - similarities.diagonal(), []
    for _ in range(budget):
        picked.append(best := int(gains.argmax()))
        gains -= 2 * similarities[best]
        gains[best] = -torch.inf
    return picked


def select_subset(features: Tensor, budget: int, classes: int, seed: int) -> np.ndarray:
    """Returns the sorted indices of `budget` rows that represent the N x D features.

    K-means finds about `classes` clusters, the *latent classes*. Each keeps the same share of its
    rows, which `greedy_cover` picks.
    """
    from sklearn.cluster import KMeans  # slow to import

    points = unit(features.double())
    count = max(min(classes, len(points) // _MIN_CLASS_SIZE), len(points) // _MAX_CLASS_SIZE, 1)
    with warnings.catch_warnings(action="ignore"):  # of duplicates, which leave a class empty
        latent = KMeans(count, n_init=1, random_state=seed).fit_predict(points.numpy())
    # Rounding the running total makes the classes' budgets add up.
    ends = np.rint(np.bincount(latent).cumsum() * budget / len(points)).astype(int)
    kept = []
    for label, class_budget in enumerate(np.diff(ends, prepend=0)):
        rows = np.flatnonzero(latent == label)
        kept.append(rows[greedy_cover((points[rows] @ points[rows].T).clamp(min=0), class_budget)])
    return np.sort(np.concatenate(kept))
