"""Which classes are taken for which."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from sklearn.metrics import confusion_matrix, precision_recall_fscore_support
from torch import Tensor

_MOST_SHOWN = 20


def by_class(guesses: Tensor, labels: Tensor, classes: Sequence[str]) -> dict[str, Any]:
    """Lists in the order of the classes. A row of `confusion` is a label, and a column a guess."""
    pair, numbers = (labels.cpu(), guesses.cpu()), np.arange(len(classes))
    columns = precision_recall_fscore_support(*pair, labels=numbers, zero_division=0)
    scores = zip(("precision", "recall", "f1", "images"), columns, strict=True)
    return {
        "classes": list(classes),
        **{name: column.tolist() for name, column in scores},
        "confusion": confusion_matrix(*pair, labels=numbers).tolist(),
    }


def as_table(scores: dict[str, Any]) -> Iterator[list[str]]:
    """The confusion matrix is beside the scores, unless it would be too wide."""
    shown = range(len(scores["classes"]) * (len(scores["classes"]) <= _MOST_SHOWN))
    yield ["class", "images", "precision", "recall", "f1", *(f"as {k}" for k in shown)]
    for k, name in enumerate(scores["classes"]):
        shares = (f"{scores[score][k]:.1%}" for score in ("precision", "recall", "f1"))
        counts = (str(scores["confusion"][k][guess]) for guess in shown)
        yield [f"{k} {name}", str(int(scores["images"][k])), *shares, *counts]
