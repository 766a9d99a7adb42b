"""How well a head serves one site."""

from typing import NamedTuple

import numpy as np

from fedssl.evaluation.risk import Labelled
from fedssl.evaluation.summed_head import Head, Holding, asking, fit_head


class Score(NamedTuple):
    """An accuracy, and the number of test images that it is as sure as."""

    accuracy: float
    images: float


def own_head(train: Labelled, classes: int) -> Head | None:
    """The head that a site can fit without the others."""
    return fit_head(asking([Holding({"train": train}, classes)]), steps=0)


def score_on(test: Labelled, head: Head | None, mix: np.ndarray | None = None) -> Score | None:
    """None without a head or a test image.

    Args:
        mix: Labels in whose proportions the test images are to count.
    """
    labels = test[1].cpu().numpy()
    weights = np.ones(len(labels))
    if mix is not None and len(labels):
        counts = np.bincount(labels)
        weights = np.bincount(mix[mix >= 0], minlength=len(counts))[labels] / counts[labels]
    if head is None or not weights.any():
        return None
    is_right = head(test[0].cpu()).argmax(dim=1).numpy() == labels
    return Score(
        float(weights @ is_right / weights.sum()), weights.sum() ** 2 / (weights @ weights)
    )
