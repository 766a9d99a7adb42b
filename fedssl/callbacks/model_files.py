"""Writes the classifier of each evaluation, the files of the best round, and the doubts."""

import math
from pathlib import Path

from lightning.pytorch import Trainer

from fedssl.callbacks.federated_classifier import FederatedClassifier
from fedssl.callbacks.guards import check_metric
from fedssl.callbacks.measure import snapshot_at
from fedssl.callbacks.recorder import Writer, logged_this_round
from fedssl.callbacks.snapshot import Snapshot, experiment_of, scored_models
from fedssl.classifier.doubts import write_doubts
from fedssl.classifier.fitted import Fitted
from fedssl.classifier.scoring import shown_scores
from fedssl.classifier.site_half import SiteHalf
from fedssl.data import ImageData
from fedssl.evaluation.features import labelled_rows
from fedssl.federation import Federated
from fedssl.models.classifier import Classifier, save_classifier
from fedssl.models.export import save_encoder
from fedssl.runtime.files import CLASSIFIER_FILE, ENCODER_FILE, write_json
from fedssl.storage import FORMAT_VERSION, RunFolder

_AUTOMATIC = (
    "classifier/cv_loss",
    "classifier/val_accuracy",
    "classifier/val_auroc",
    "probe/val_accuracy",
)
_LOWER_IS_BETTER = ("loss", "error", "objective")


class ModelFiles(Writer):
    """Keeps the latest classifier, and the best round's encoder and classifier.

    Args:
        folder: Where to write.
        metric: What the best round is chosen by: a metric, auto or None.
    """

    def __init__(self, folder: RunFolder, metric: str | None) -> None:
        self.folder, self.metric = folder, metric

    def write(self, trainer: Trainer, round: int) -> None:
        row = logged_this_round(trainer)
        if self.metric and self.metric != "auto":
            # Metrics of training itself first come in round 1.
            is_measured = self.metric.startswith(("probe", "knn/", "classifier/", "rank/"))
            if round == (0 if is_measured else 1):
                check_metric("keep_best", self.metric, [*trainer.callback_metrics, *row])
        if not trainer.is_global_zero:
            return
        if snapshot := snapshot_at(trainer, round):
            self._keep_latest(snapshot)
        names = _AUTOMATIC if self.metric == "auto" else filter(None, [self.metric])
        if not (metric := next((name for name in names if name in row), None)):
            return
        data = experiment_of(trainer).data
        labelled = data.val.worth(labelled_rows(data, "val")) if isinstance(data, ImageData) else 0
        value, images = float(row[metric]), int(row.get("classifier/val_groups", labelled) + 0.5)
        if self._is_best(metric, value, images):
            self.folder.best.mkdir(exist_ok=True)
            encoder = next(iter(scored_models(trainer).values())).encoder
            save_encoder(encoder, self.folder.best / ENCODER_FILE)
            if snapshot and snapshot.fitted:
                _save_classifier(snapshot, snapshot.fitted, self.folder.best / CLASSIFIER_FILE)
            else:
                (self.folder.best / CLASSIFIER_FILE).unlink(missing_ok=True)
            choice = {"round": round, "metric": metric, "value": value, "val_images": images}
            write_json(self.folder.choice, choice, FORMAT_VERSION, indent=2)

    def _keep_latest(self, snapshot: Snapshot) -> None:
        method = snapshot.method
        if snapshot.shipped:
            _save_classifier(snapshot, snapshot.shipped, self.folder.classifier)
            if scores := shown_scores(snapshot.shipped, snapshot.data):
                scores.write(self.folder.scores)
        elif not snapshot.round and method.origin.is_trained and method.adapter.trains:
            save_encoder(method.encoder, self.folder.start)  # for later labels to judge

    def _is_best(self, metric: str, value: float, images: int) -> bool:
        """Of equals, the later. A score that more sites took part in replaces any of fewer."""
        best, sign = self.folder.read_choice(), -1 if metric.endswith(_LOWER_IS_BETTER) else 1
        if not math.isfinite(value):
            return False
        if not best or best["metric"] != metric:
            return True
        if metric.startswith("classifier/") and images != best["val_images"]:
            return images > best["val_images"]
        return sign * value >= sign * best["value"]


class Doubts(Writer):
    """Lists the labels that a simulation's last classifier doubts. A real site lists its own."""

    def __init__(self, classifier: FederatedClassifier, path: Path) -> None:
        self.classifier, self.path = classifier, path

    def write(self, trainer: Trainer, round: int) -> None:
        snapshot = snapshot_at(trainer, round)
        if snapshot and snapshot.is_last and snapshot.fitted and snapshot.fitted.held_out:
            run = snapshot.experiment
            half = SiteHalf(run, snapshot.cache, self.classifier.choices(run))
            use = half.use_of(0, self.classifier.panel.census.terms)
            members = range(len(run.assignment.members))
            count = write_doubts(half, members, use, snapshot.fitted.held_out, self.path)
            snapshot.say(f"{count} labels are not what all the others suggest: {self.path}")


def _save_classifier(snapshot: Snapshot, fitted: Fitted, path: Path) -> None:
    run, encoder = snapshot.experiment, snapshot.method.encoder
    if fitted is not snapshot.fitted and isinstance(run, Federated):
        encoder = run.model_with(run.start).encoder
    save_classifier(Classifier(encoder, fitted.more | fitted.deciding, *run.data.outputs), path)
