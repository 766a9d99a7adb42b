"""Builds the tables of a run's report: by site, by class, of confusions, and of metrics."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from fedssl.reporting.columns import is_share
from fedssl.reporting.headline import scored_images
from fedssl.reporting.symptoms import has_trained
from fedssl.storage import RunRecord
from fedssl.storage.scores import Scores
from fedssl.storage.site_table import KINDS, sites_in_words

# With more classes than this, the confusion matrix is too large to read.
_MAX_CONFUSED_CLASSES = 20
# After the sites' names, `sites_in_words` has this many columns of counts.
_COUNT_COLUMNS = 3

# What each kind of head in the sites' table is.
_KIND_MEANINGS = {
    "untouched": "The site's labels alone, on the encoder that the run began with.",
    "alone": "The site's labels alone, on an encoder that the site has trained by itself.",
    "frozen": "All sites' labels, on the encoder that the run began with.",
    "federated": "The run's classifier, from all sites' labels.",
    "own": "The site's own head, which predict --site uses.",
}
# The column of a kind is left out where it only repeats that of this other kind.
_REPEATS = {"alone": "untouched", "frozen": "federated", "own": "federated"}

# What the columns of the scores mean, where their heading does not say it.
_COLUMN_MEANINGS = {
    "recall": "The share of the true cases that the classifier finds.",
    "precision": "The share of the predicted cases that are true.",
    "specificity": "The share of the negatives that the classifier calls negative.",
    "auroc": "The chance that a true case scores above a negative one. Guessing gives 0.5.",
    "threshold": "The probability from which the classifier predicts the row's label.",
    "calibration error": "The mean gap between the stated probability and how often it holds.",
    "mean error": "The mean absolute error, in the number's own unit.",
    "pixels": "The class's share of the labelled pixels.",
    "iou": "The area that the label and the prediction share, over the area that either covers.",
    "dice": "Twice the area that they share, over the sum of their areas.",
}
_HEADINGS = {"auroc": "AUROC", "iou": "IoU", "dice": "Dice"}

# The metrics that a report lists, in this order, each with what it is.
_METRICS = {
    "classifier/accuracy": "Accuracy on the test images",
    "classifier/balanced_accuracy": "Accuracy with every class counted equally",
    "classifier/auroc": "Mean area under the ROC curve",
    "classifier/iou": "Mean intersection over union",
    "classifier/dice": "Mean Dice score",
    "classifier/false_alarm_rate": "Good images that are called defects",
    "classifier/recall": "Defects that are found",
    "classifier/mean_error": "Mean absolute error",
    "classifier/val_accuracy": "Accuracy on the validation images, or on left-out labels",
    "classifier/calibration_error": "Gap between confidence and accuracy",
    "probe/accuracy": "A linear probe on all labels pooled, on the test images",
    "probe/val_accuracy": "The probe on the validation images",
    "probe_clients/worst_tenth": "The probe for the worst-served tenth of the clients",
    "knn/accuracy": "A vote of the nearest labelled images",
    "head/accuracy": "The head that the method trains itself",
    "rank/effective": "Dimensions that the features use (RankMe)",
    "train/loss": "The mean training loss",
    "privacy/epsilon": "The privacy budget spent so far",
}


class Table(NamedTuple):
    """A table for the page.

    Attributes:
        rows: The header, and then the body.
        note: What the table shows, in a sentence or two.
        legend: What some of its columns mean, by their headings.
    """

    rows: list[list[str]]
    note: str
    legend: Mapping[str, str]


class ConfusionCell(NamedTuple):
    """A count of the confusion matrix, and its share of its row, by which it is shaded."""

    images: int
    share: float


class MetricRow(NamedTuple):
    """A metric's name and meaning, with its first and its last value as text."""

    name: str
    meaning: str
    first: str
    last: str


def site_table(
    run: RunRecord, sites: Sequence[Mapping[str, str]], scores: Scores | None
) -> Table | None:
    """Returns the table of each site's scores and counts, or None if there are no sites.

    It has a column for each kind of head in `_KIND_MEANINGS`, unless that column only repeats
    another. The scores come before the counts, so that a narrow screen shows them first.

    Args:
        run: The run that is reported.
        sites: The rows of its `sites.csv`, each as a mapping from heading to cell.
        scores: The classifier's overall scores, which tell what metric the sites' scores are.
    """
    if not (rows := sites_in_words(sites)):
        return None
    names, *columns = zip(*rows, strict=True)
    # They are told apart by position, since a class may have the name of a kind.
    kinds_end = _COUNT_COLUMNS + sum(any(site.get(kind) for site in sites) for kind in KINDS)
    counts, by_target = columns[:_COUNT_COLUMNS], columns[kinds_end:]
    kinds = {column[0]: column[1:] for column in columns[_COUNT_COLUMNS:kinds_end]}
    kinds = {k: cells for k, cells in kinds.items() if cells != kinds.get(_REPEATS.get(k, ""))}

    score, target_score = _site_score_names(scores)
    notes = [f"Each site's {score}, with 95% intervals."] if kinds else []
    if by_target:
        notes.append(f"The last columns give {target_score}, for the run's classifier.")
    if _share_test_images(run, sites):
        notes.append("Sites without test images of their own are scored on everyone's.")
    if len(sites) < (run.summary.get("train/clients") or 0):
        notes.append("Not every site has a row here.")
    legend = {kind: _KIND_MEANINGS[kind] for kind in kinds}
    if any(int(site["labels"]) > int(site["images"]) for site in sites):
        legend["labels"] = "They include the validation labels, which were too few to validate on."
    shown = [names, *((kind, *cells) for kind, cells in kinds.items()), *counts, *by_target]
    return Table([list(row) for row in zip(*shown, strict=True)], " ".join(notes), legend)


def score_table(scores: Scores) -> Table:
    """Returns the scores of each class or target, with each interval in its score's own cell."""
    first, *others = zip(*scores.table(is_whole=True), strict=True)
    columns = {column[0]: column[1:] for column in others if not column[0].startswith("as ")}
    note = f"The classifier on {scored_images(scores)}."
    for name in [name for name in columns if f"{name} low" in columns]:
        ends = zip(
            columns[name], columns.pop(f"{name} low"), columns.pop(f"{name} high"), strict=True
        )
        columns[name] = tuple(
            v if low == "-" else f"{v} ({low} to {high})" for v, low, high in ends
        )
        note = f"The classifier on {scored_images(scores)}, with 95% intervals."
    if scores.confusion and len(scores.names) > _MAX_CONFUSED_CLASSES:
        note += " The classes that are found least come first."
    shown = [first, *((_HEADINGS.get(name, name), *cells) for name, cells in columns.items())]
    legend = {_HEADINGS.get(k, k): _COLUMN_MEANINGS[k] for k in columns if k in _COLUMN_MEANINGS}
    return Table([list(row) for row in zip(*shown, strict=True)], note, legend)


def confusion_rows(scores: Scores) -> list[tuple[str, list[ConfusionCell]]]:
    """Returns each class's name with its row of the confusion matrix, unless that is too large."""
    if not scores.confusion or len(scores.names) > _MAX_CONFUSED_CLASSES:
        return []
    return [
        (name, [ConfusionCell(count, count / max(sum(row), 1)) for count in row])
        for name, row in zip(scores.names, scores.confusion, strict=True)
    ]


def metric_rows(run: RunRecord) -> list[MetricRow]:
    """Returns a row for each of the main metrics that the run has logged."""
    rows = []
    for name, meaning in _METRICS.items():
        _, values = run.curve(name)
        # Pooled training has no clients, so its tenth is of a partition that it never used.
        if not len(values) or (name.startswith("probe_clients/") and run.config.get("centralized")):
            continue
        style = ".3f" if name.endswith("auroc") else ".4g"
        if is_share(name) or name.endswith("calibration_error"):
            style = ".1%"
        first = format(values[0], style) if len(values) > 1 and has_trained(run.rows) else ""
        rows.append(MetricRow(name, meaning, first, format(values[-1], style)))
    return rows


def _site_score_names(scores: Scores | None) -> tuple[str, str]:
    """Returns two phrases for the note under the sites' table.

    The first names a site's overall score, such as "accuracy". The second names what the columns
    for single classes or targets hold, such as "the IoU of each class".
    """
    columns = scores.columns if scores else {}
    if "iou" in columns:
        return "mean IoU", "the IoU of each class"
    if "called_defect" in columns:
        return "AUROC", "the share of each class that is called a defect"
    if scores and scores.confusion:
        return "accuracy", "the score of each class"
    if "mean_error" in columns:
        score = "mean AUROC" if "groups" in columns else "share of findings that are right"
        return score, "each finding's AUROC, or each number's mean error"
    return "score", "the score of each class"


def _share_test_images(run: RunRecord, sites: Sequence[Mapping[str, str]]) -> bool:
    """Returns whether several sites were scored on the same test images.

    That shows in the sites' counts adding up to more than the test set. With gates (the sites'
    privacy filters) it returns False: a site's count then includes labels that are withheld from
    the total, so the two cannot be compared.
    """
    total = run.summary.get("classifier/images")
    is_gated = "classifier/waiting_held_out" in run.summary
    is_by_image = total == run.summary.get("classifier/groups")
    scored = sum(float(site.get("test_images") or 0) for site in sites)
    return bool(total and is_by_image and not is_gated and scored > total)
