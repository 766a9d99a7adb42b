"""Scores one classifier for each client, and measures how much the clients' labels differ."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from fedssl.data import UNLABELLED, Assignment, ImageData, ImageSet
from fedssl.evaluation.features import labelled_rows


class Score(NamedTuple):
    """An accuracy, and the effective number of independent test images behind it."""

    accuracy: float
    images: float


class ClientTest(NamedTuple):
    """The test images that one client is scored on.

    Attributes:
        rows: Their rows in the test split.
        weights: How much each of those counts.
        images: The whole test split.
        is_shared: Whether other clients are scored on the same images.
    """

    rows: np.ndarray
    weights: np.ndarray
    images: ImageSet
    is_shared: bool = True

    @classmethod
    def of(cls, client_index: int, data: ImageData, assignment: Assignment) -> "ClientTest":
        """Returns the client's own labelled test images, if the data gives its site any.

        Otherwise the client is scored on all labelled test images. If the labels are classes, those
        are weighted so that each class has its share among the client's training images.
        """
        labels, rows = data.test.labels.numpy(), labelled_rows(data, "test").numpy()
        sites = data.test.sites if assignment.is_natural else None
        if sites is not None and len(at_site := rows[sites[rows] == client_index]):
            return cls(at_site, np.ones(len(at_site)), data.test, is_shared=False)
        if data.targets:
            return cls(rows, np.ones(len(rows)), data.test)
        held = data.train.labels.numpy()[assignment.members[client_index]]
        test_counts = np.bincount(labels[rows])
        client_counts = np.bincount(held[held != UNLABELLED], minlength=len(test_counts))
        rows = rows[client_counts[labels[rows]] > 0]
        return cls(rows, client_counts[labels[rows]] / test_counts[labels[rows]], data.test)

    def score(self, is_right: np.ndarray) -> Score | None:
        """Returns the weighted mean of a value for each of `rows`, or None if there are no rows."""
        total = self.weights.sum()
        if not total:
            return None
        accuracy = float(self.weights @ is_right / total)
        return Score(accuracy, self.images.effective_sample_size(self.rows, self.weights))


def worst_tenth(accuracies: np.ndarray) -> float:
    """Returns the mean accuracy of the worst tenth of the clients, whose number is rounded up."""
    return float(np.sort(accuracies)[: math.ceil(len(accuracies) / 10)].mean())


def label_skew(labels_by_client: Sequence[np.ndarray]) -> float:
    """Returns the mean total variation distance of a client's classes from those of all clients.

    It is 0 if all clients have the same shares, and nears 1 if each has a class of its own. Clients
    without labels do not count.
    """
    labelled = [labels[labels >= 0] for labels in labels_by_client if (labels >= 0).any()]
    overall = np.bincount(np.concatenate(labelled)) / sum(map(len, labelled))
    by_client = (np.bincount(labels, minlength=len(overall)) / len(labels) for labels in labelled)
    return float(np.mean([np.abs(shares - overall).sum() / 2 for shares in by_client]))
