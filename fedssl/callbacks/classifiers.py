"""Measures how well an encoder's frozen features predict the labels of held-out images.

These measures pool all clients' labels, which only a simulation can do. They judge the encoder, and
are not the classifier that a run saves for its users, which is fitted by `FederatedClassifier`.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fedssl.callbacks.measure import Measure
from fedssl.callbacks.snapshot import Snapshot, Split
from fedssl.data import ImageData
from fedssl.evaluation import fit_probe, knn_scores, top_k_accuracy
from fedssl.evaluation.fairness import ClientTest, worst_tenth
from fedssl.options.limits import Amount, NonNegative
from fedssl.runtime.intervals import wilson_interval

NEIGHBOURS = 20
# The splits that are scored, each with the prefix of its metrics.
_SCORED: dict[Split, str] = {"test": "", "val": "val_"}


def can_classify(data: ImageData) -> bool:
    """Returns whether a classifier can be fitted to the data's training labels.

    That needs at least two classes and some labelled training images. Data for defect detection,
    whose classes are good and defective, does not count.
    """
    return len(data.classes) > 1 and data.train.has_labels and not data.has_good_class


class LinearProbe(Measure):
    """Fits logistic regression on the frozen features, and logs its accuracy.

    It logs `probe/accuracy` on the test images and `probe/val_accuracy`, and with more than five
    classes their top-5 versions. The test accuracy comes with its 95% Wilson interval, and
    `probe_clients/mean` and `probe_clients/worst_tenth` give the mean accuracy of all clients and
    of the 10% that score lowest.

    Args:
        labels: How many labelled training images fit the probe and the kNN; by default all. A value
            up to 1 is a fraction.
        l2: The penalty on the probe's weights.
        hidden_labels: Whether the probe and the kNN also get the labels that --data.label_fraction
            hides.

    Example:
        ```python
        import fedssl

        federation = fedssl.Federation(fedssl.SimCLR(encoder="tiny_cnn"), fedssl.ImageData("demo"))
        measures = [fedssl.callbacks.LinearProbe(labels=100)]
        print(fedssl.Run(federation, rounds=1, measures=measures).fit()["probe/accuracy"])
        ```
    """

    flag_prefix = "probe."

    def __init__(
        self,
        labels: Amount = None,
        l2: NonNegative[float] = 1e-3,
        hidden_labels: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.labels, self.l2, self.hidden_labels = labels, l2, hidden_labels

    def measure(self, snapshot: Snapshot) -> dict[str, float]:
        if not can_classify(snapshot.data):
            return {}
        classes = len(snapshot.data.classes)
        features, labels = snapshot.labelled("train", self.labels, self.hidden_labels)
        probe = fit_probe(features, labels, classes, self.l2)
        top_k = {"accuracy": 1, "top5_accuracy": 5} if classes > 5 else {"accuracy": 1}
        metrics = _score(snapshot, probe, "probe", top_k) | {"probe/labels": len(labels)}
        if "probe/accuracy" in metrics:
            features, labels = snapshot.labelled("test")
            effective_size = snapshot.data.test.effective_sample_size(
                snapshot.labelled_rows("test")
            )
            low, high = wilson_interval(metrics["probe/accuracy"], effective_size)
            metrics |= {"probe/accuracy_low": low, "probe/accuracy_high": high}
            is_right = probe(features).argmax(dim=1) == labels
            metrics |= _accuracy_by_client(snapshot, is_right.cpu().numpy())
        return metrics


class KNN(Measure):
    """Lets the nearest labelled training images vote on the class, and logs the vote's accuracy.

    It logs `knn/accuracy` on the test images and `knn/val_accuracy`. Nearness is the cosine
    similarity of the frozen features.

    Args:
        labels: How many labelled training images may be neighbours; by default all.
        k: The number of neighbours that vote. With 0 there is no kNN.
        hidden_labels: Whether the labels that --data.label_fraction hides count too.

    Example:
        ```python
        import fedssl

        federation = fedssl.Federation(fedssl.SimCLR(encoder="tiny_cnn"), fedssl.ImageData("demo"))
        measures = [fedssl.callbacks.KNN(k=5)]
        print(fedssl.Run(federation, rounds=1, measures=measures).fit()["knn/accuracy"])
        ```
    """

    flag_prefix = "knn."

    def __init__(
        self,
        labels: Amount = None,
        k: NonNegative[int] = NEIGHBOURS,
        hidden_labels: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.labels, self.k, self.hidden_labels = labels, k, hidden_labels

    def measure(self, snapshot: Snapshot) -> dict[str, float]:
        if not self.k or not can_classify(snapshot.data):
            return {}
        bank, labels = snapshot.labelled("train", self.labels, self.hidden_labels)
        classes = len(snapshot.data.classes)
        vote = partial(knn_scores, bank=bank, labels=labels, classes=classes, k=self.k)
        return _score(snapshot, vote, "knn", {"accuracy": 1})


class HeadAccuracy(Measure):
    """Logs `head/accuracy` and `head/val_accuracy` of the method's label head, if it has one.

    The label head is the linear layer that trains along with the encoder when training sees labels.

    Example:
        ```python
        import fedssl

        data = fedssl.ImageData("demo", label_fraction=0.5)
        federation = fedssl.Federation(fedssl.SimCLR(encoder="tiny_cnn"), data)
        measures = [fedssl.callbacks.HeadAccuracy()]
        print(fedssl.Run(federation, rounds=1, measures=measures).fit()["head/accuracy"])
        ```
    """

    def measure(self, snapshot: Snapshot) -> dict[str, float]:
        head = snapshot.method.label_head
        return {} if head is None else _score(snapshot, head, "head", {"accuracy": 1})


def _accuracy_by_client(snapshot: Snapshot, is_right: np.ndarray) -> dict[str, float]:
    """Returns the mean test accuracy of all clients, and that of the 10% that score lowest.

    `is_right` says for each labelled test image whether the probe got it right. The clients'
    accuracies are also logged as a histogram. With fewer than two clients to score, or under
    differential privacy, nothing is logged and the result is empty.
    """
    data, assignment = snapshot.data, snapshot.experiment.assignment
    is_right_by_row = np.zeros(len(data.test))
    is_right_by_row[snapshot.labelled_rows("test")] = is_right
    tests = (ClientTest.of(index, data, assignment) for index in range(len(assignment.members)))
    scores = (test.score(is_right_by_row[test.rows]) for test in tests)
    accuracies = np.array([score.accuracy for score in scores if score])
    if len(accuracies) < 2 or snapshot.is_private:
        return {}
    snapshot.log_histogram("probe_clients/histogram", torch.from_numpy(accuracies))
    return {
        "probe_clients/mean": accuracies.mean(),
        "probe_clients/worst_tenth": worst_tenth(accuracies),
    }


def _score(
    snapshot: Snapshot, classify: Callable[[Tensor], Tensor], section: str, top_k: dict[str, int]
) -> dict[str, float]:
    """Returns a classifier's accuracies on the test and validation images that have labels.

    Args:
        snapshot: The model being measured, which gives each split's features and labels.
        classify: Turns N x D features into N x C scores.
        section: What the metrics' names begin with, such as `probe`.
        top_k: The k of each top-k accuracy, by its name.
    """
    metrics = {}
    for split, prefix in _SCORED.items():
        if getattr(snapshot.data, split).has_labels:
            features, labels = snapshot.labelled(split)
            scores = classify(features)
            for name, k in top_k.items():
                metrics[f"{section}/{prefix}{name}"] = top_k_accuracy(scores, labels, k)
    return metrics
