"""Scores predictions class by class, with a confusion matrix, for `fedssl evaluate`."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from sklearn.metrics import confusion_matrix, precision_recall_fscore_support
from torch import Tensor

_MAX_CONFUSION_COLUMNS = 20


def by_class(predictions: Tensor, labels: Tensor, classes: Sequence[str]) -> dict[str, Any]:
    """Returns each class's scores and the confusion matrix, as plain lists that suit JSON.

    The keys are `classes`, `precision`, `recall`, `f1`, `images` and `confusion`. That matrix has a
    row for each label and a column for each prediction.
    """
    labels, predictions, indices = labels.cpu(), predictions.cpu(), np.arange(len(classes))
    columns = precision_recall_fscore_support(labels, predictions, labels=indices, zero_division=0)
    scores = zip(("precision", "recall", "f1", "images"), columns, strict=True)
    return {
        "classes": list(classes),
        **{name: column.tolist() for name, column in scores},
        "confusion": confusion_matrix(labels, predictions, labels=indices).tolist(),
    }


def as_table(scores: dict[str, Any]) -> Iterator[list[str]]:
    """Yields a header and a row for each class, from the result of `by_class`.

    With up to 20 classes, the rows include the confusion matrix.
    """
    count = len(scores["classes"])
    confusion_columns = range(count if count <= _MAX_CONFUSION_COLUMNS else 0)
    yield ["class", "images", "precision", "recall", "f1", *(f"as {k}" for k in confusion_columns)]
    for row, name in enumerate(scores["classes"]):
        shares = (f"{scores[score][row]:.1%}" for score in ("precision", "recall", "f1"))
        counts = (str(scores["confusion"][row][column]) for column in confusion_columns)
        yield [f"{row} {name}", str(int(scores["images"][row])), *shares, *counts]
