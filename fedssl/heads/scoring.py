"""Turns a fitted head's tallies into the metrics that are logged and the scores that are shown.

*Tallies* are counts that the sites add up, such as a confusion matrix. There are tallies of the
`test` images, of the `val` images, and for `cv` of the training labels with each group (a patient,
slide or scene) left out in turn.
"""

import math

from fedssl.heads.fitted import Fitted
from fedssl.heads.tallies import effective_sample_size
from fedssl.heads.task import Task
from fedssl.site.messages import unnest
from fedssl.storage.scores import Scores

# The splits whose scores can be shown, in order of preference, and what each is called there.
_TITLES = {"test": "the test images", "cv": "each label, left out in turn with its group"}


def metrics_of(fitted: Fitted, task: Task) -> dict[str, float]:
    """Returns the head's finite metrics: the test scores, and the validation scores as `val_...`.

    Without validation images, the left-out training labels stand in for them, and their loss is
    added as `cv_loss`.
    """
    metrics = dict(fitted.metrics)
    if test := _scores("test", fitted, task):
        metrics |= test.overall
    val = _scores("val", fitted, task)
    if not val and (val := _scores("cv", fitted, task)):
        metrics["cv_loss"] = fitted.loss
    if val:
        metrics |= {f"val_{name}": value for name, value in val.overall.items()}
    return {name: value for name, value in metrics.items() if math.isfinite(value)}


def shown_scores(fitted: Fitted, task: Task) -> Scores | None:
    """Returns the scores for `scores.json`: of the test images, or else of the left-out labels."""
    for split, title in _TITLES.items():
        if scores := _scores(split, fitted, task):
            return scores._replace(of=title)
    return None


def _scores(split: str, fitted: Fitted, task: Task) -> Scores | None:
    """Returns a split's scores, or None if it has no images.

    The overall scores gain `images`, their number, and `groups`, their effective sample size.
    """
    sums = unnest(split, fitted.tallies)
    if not sums.get("images"):
        return None
    scores = task.scores(sums, fitted)
    sizes = {"images": float(sums["images"].round()), "groups": effective_sample_size(sums)}
    return scores._replace(overall=sizes | scores.overall)
