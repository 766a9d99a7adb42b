"""How well a head serves one site."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from fedssl.evaluation.risk import Labelled
from fedssl.evaluation.self_training import GuessingHolding, self_trained
from fedssl.evaluation.summed_head import Head, asking, fit_head


class Score(NamedTuple):
    """An accuracy, and the number of test images that it is as sure as."""

    accuracy: float
    images: float


def site_scores(
    untouched: Score | None,
    federated: Score | None,
    trains: bool,
    alone: Callable[[], Score | None] | None,
) -> dict[str, Score]:
    """Those of a site's three scores that it has. Without labels, it does not train alone.

    Args:
        trains: Whether the encoder does. If not, a site that is alone has the untouched one.
        alone: Trains the site alone and scores it; None to skip that.
    """
    scores = {"untouched": untouched, "federated": federated}
    if not trains:
        scores["alone"] = untouched
    elif alone and untouched:
        scores["alone"] = alone()
    return {kind: score for kind, score in scores.items() if score}


def own_head(splits: dict[str, Labelled], classes: int, self_training: int = 0) -> Head | None:
    """The head that a site can fit without the others, from its `train` and `unlabelled`."""
    ask = asking([GuessingHolding(splits, classes)])
    return self_trained(fit_head(ask, steps=0), ask, self_training)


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
