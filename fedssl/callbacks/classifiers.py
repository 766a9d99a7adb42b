"""How well frozen features predict the labels of held-out images."""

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
_SCORED: dict[Split, str] = {"test": "", "val": "val_"}


def can_classify(data: ImageData) -> bool:
    return len(data.classes) > 1 and data.train.has_labels and not data.has_good_class


class LinearProbe(Measure):
    """Logs `probe/accuracy` and `probe/val_accuracy`, and top-5 with more than five classes.

    The test accuracy comes with its Wilson interval, and by client.

    Args:
        labels: How many labelled training images fit the probe and the kNN, or up to 1 what share
            of them; by default all.
        l2: The penalty on the probe's weights.
        hidden_labels: Whether they also get the labels that --data.label_fraction hides.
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
        ranks = {"accuracy": 1, "top5_accuracy": 5} if classes > 5 else {"accuracy": 1}
        metrics = _score(snapshot, probe, "probe", ranks) | {"probe/labels": len(labels)}
        if "probe/accuracy" in metrics:
            features, labels = snapshot.labelled("test")
            worth = snapshot.data.test.worth(snapshot.labelled_rows("test"))
            low, high = wilson_interval(metrics["probe/accuracy"], worth)
            metrics |= {"probe/accuracy_low": low, "probe/accuracy_high": high}
            metrics |= _by_client(snapshot, (probe(features).argmax(dim=1) == labels).cpu().numpy())
        return metrics


class KNN(Measure):
    """Logs `knn/accuracy` and `knn/val_accuracy`.

    Args:
        labels: How many labelled training images may be neighbours; by default all.
        k: The number of neighbours that vote. With 0 there is no kNN.
        hidden_labels: Whether the labels that --data.label_fraction hides count too.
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
    """Logs `head/accuracy` and `head/val_accuracy`, if the method trains a label head."""

    def measure(self, snapshot: Snapshot) -> dict[str, float]:
        head = snapshot.method.label_head
        return {} if head is None else _score(snapshot, head, "head", {"accuracy": 1})


def _by_client(snapshot: Snapshot, correct: np.ndarray) -> dict[str, float]:
    data, assignment = snapshot.data, snapshot.experiment.assignment
    is_right = np.zeros(len(data.test))
    is_right[snapshot.labelled_rows("test")] = correct
    tests = (ClientTest.of(member, data, assignment) for member in range(len(assignment.members)))
    accuracies = np.array([score.accuracy for t in tests if (score := t.score(is_right[t.rows]))])
    if len(accuracies) < 2 or snapshot.is_private:
        return {}
    snapshot.log_histogram("probe_clients/histogram", torch.from_numpy(accuracies))
    return {
        "probe_clients/mean": accuracies.mean(),
        "probe_clients/worst_tenth": worst_tenth(accuracies),
    }


def _score(
    snapshot: Snapshot, classify: Callable[[Tensor], Tensor], group: str, ranks: dict[str, int]
) -> dict[str, float]:
    metrics = {}
    for split, prefix in _SCORED.items():
        if getattr(snapshot.data, split).has_labels:
            features, labels = snapshot.labelled(split)
            scores = classify(features)
            for name, k in ranks.items():
                metrics[f"{group}/{prefix}{name}"] = top_k_accuracy(scores, labels, k)
    return metrics
