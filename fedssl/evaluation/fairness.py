"""How clients differ, and how well one classifier serves each."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from fedssl.data import UNLABELLED, Assignment, ImageData, ImageSet
from fedssl.evaluation.features import labelled_rows


class Score(NamedTuple):
    """An accuracy, and the number of test images that it is as sure as."""

    accuracy: float
    images: float


class ClientTest(NamedTuple):
    """The rows of the test set that a client is scored on, and how much each counts."""

    rows: np.ndarray
    weights: np.ndarray
    images: ImageSet
    is_shared: bool = True

    @classmethod
    def of(cls, member: int, data: ImageData, assignment: Assignment) -> "ClientTest":
        """Its own images, or else everyone's, with each class weighted as the client holds it."""
        labels = data.test.labels.numpy()
        rows = labelled_rows(data, "test").numpy()
        sites = data.test.sites if assignment.is_natural else None
        if sites is not None and len(own := rows[sites[rows] == member]):
            return cls(own, np.ones(len(own)), data.test, False)
        if data.targets:
            return cls(rows, np.ones(len(rows)), data.test)
        held = data.train.labels.numpy()[assignment.members[member]]
        counts = np.bincount(labels[rows])
        mix = np.bincount(held[held != UNLABELLED], minlength=len(counts))
        rows = rows[mix[labels[rows]] > 0]
        return cls(rows, mix[labels[rows]] / counts[labels[rows]], data.test)

    def score(self, is_right: np.ndarray) -> Score | None:
        """From whether each of `rows` was classified rightly. None if there are none."""
        if not (total := self.weights.sum()):
            return None
        return Score(
            float(self.weights @ is_right / total), self.images.worth(self.rows, self.weights)
        )


def worst_tenth(accuracies: np.ndarray) -> float:
    """The mean of the lowest tenth, rounded up to a whole client."""
    return float(np.sort(accuracies)[: math.ceil(len(accuracies) / 10)].mean())


def label_skew(held: Sequence[np.ndarray]) -> float:
    """The mean total variation between a labelled client's mix of classes and the whole set's."""
    known = [labels[labels >= 0] for labels in held if (labels >= 0).any()]
    whole = np.bincount(np.concatenate(known)) / sum(map(len, known))
    mixes = (np.bincount(labels, minlength=len(whole)) / len(labels) for labels in known)
    return float(np.mean([np.abs(mix - whole).sum() / 2 for mix in mixes]))
