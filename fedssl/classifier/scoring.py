"""From the sites' tallies to the classifier's metrics, and to a row for each class or target."""

import math
from collections.abc import Sequence
from statistics import fmean

from fedssl.classifier.fitted import Fitted
from fedssl.classifier.ridge import Sums
from fedssl.classifier.tallies import auroc, calibration_error
from fedssl.data.facts import DataFacts
from fedssl.site.messages import unnest
from fedssl.storage.scores import Scores


def metrics_of(fitted: Fitted, data: DataFacts) -> dict[str, float]:
    """Without validation images, the labels that were left out in turn stand in for them."""
    tallies, metrics = {split: unnest(split, fitted.tallies) for split in ("test", "val")}, {}
    if fitted.tallies and not tallies["val"]["worth"]:
        tallies["val"], metrics["cv_loss"] = unnest("cv", fitted.tallies), fitted.loss
    for split, prefix in {"test": "", "val": "val_"}.items():
        if tallies[split].get("worth"):
            own = scores_of(tallies[split], fitted, data).overall
            metrics |= {prefix + name: value for name, value in own.items()}
    return {name: value for name, value in metrics.items() if math.isfinite(value)}


def shown_scores(fitted: Fitted, data: DataFacts) -> Scores | None:
    for split, title in {"test": "the test images", "cv": "each label, left out in turn"}.items():
        if (tallies := unnest(split, fitted.tallies)).get("worth"):
            return scores_of(tallies, fitted, data)._replace(of=title)
    return None


def scores_of(tallies: Sums, fitted: Fitted, data: DataFacts) -> Scores:
    of = _of_targets if data.targets else _of_classes
    return of(tallies, fitted, data)


def _of_classes(tallies: Sums, fitted: Fitted, data: DataFacts) -> Scores:
    confusion = tallies["confusion"].round()
    right, images = confusion.diagonal(), confusion.sum(1)
    columns = {
        "images": images.tolist(),
        "recall": (right / images).tolist(),
        "precision": (right / confusion.sum(0)).tolist(),
        "auroc": list(map(auroc, tallies["odds"].round())),
    }
    if fitted.lean.any():
        columns["threshold"] = (fitted.lean.flip(0) - fitted.lean).sigmoid().tolist()
    overall = {
        "images": float(images.sum()),
        "groups": float(tallies["worth"]),
        "accuracy": float(right.sum() / images.sum()),
        "balanced_accuracy": _mean(columns["recall"]),
        "auroc": _mean(columns["auroc"]),
        "calibration_error": float(tallies["gaps"].abs().sum() / images.sum()),
    }
    if data.has_chosen_column and all(name.isdecimal() for name in data.classes):
        grades = confusion.new_tensor(list(map(int, data.classes)))
        errors = (grades - grades[:, None]).abs()
        overall["mean_error"] = float((confusion * errors).sum() / images.sum())
    return Scores(list(data.classes), columns, overall, confusion.long().tolist())


def _of_targets(tallies: Sums, fitted: Fitted, data: DataFacts) -> Scores:
    odds, images = tallies["odds"].round(), tallies["images"].round()
    findings = {"auroc": list(map(auroc, odds)), "positives": odds[:, 1].sum(1).tolist()}
    findings["threshold"] = (-fitted.lean).sigmoid().tolist()
    if "right" in tallies:  # those that were left out are not yet calibrated
        findings["specificity"], findings["recall"] = (tallies["right"] / odds.sum(2)).T.tolist()
        findings["calibration_error"] = list(map(calibration_error, odds))

    def only(values: list[float], numbers: bool) -> list[float]:
        pairs = zip(values, data.targets, strict=True)
        return [value if target.is_number == numbers else math.nan for value, target in pairs]

    columns = {"images": images.tolist()} | {k: only(v, False) for k, v in findings.items()}
    columns["mean_error"] = only((tallies["errors"] / images).tolist(), True)
    overall = {k: _mean(columns.get(k, [])) for k in ("auroc", "mean_error", "calibration_error")}
    rates = [*columns.get("recall", []), *columns.get("specificity", [])]
    overall["balanced_accuracy"] = _mean(rates)
    overall |= {"images": float(images.max()), "groups": float(tallies["worth"])}
    return Scores([target.name for target in data.targets], columns, overall)


def _mean(values: Sequence[float]) -> float:
    known = list(filter(math.isfinite, values))
    return fmean(known) if known else math.nan
