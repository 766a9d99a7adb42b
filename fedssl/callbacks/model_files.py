"""Writes the classifier of each evaluation, and the files of the best round."""

import math

from lightning.pytorch import Trainer

from fedssl.callbacks.federated_classifier import Evaluation, FederatedClassifier, first_encoder
from fedssl.callbacks.guards import check_metric
from fedssl.callbacks.measure import snapshot_at
from fedssl.callbacks.recorder import Writer, logged_this_round
from fedssl.callbacks.snapshot import Snapshot, experiment_of, scored_models
from fedssl.data import ImageData
from fedssl.evaluation.features import labelled_rows
from fedssl.heads.scoring import shown_scores
from fedssl.models.classifier import save_classifier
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
        classifier: The measure that fits the run's classifier, if it has one.
    """

    def __init__(
        self, folder: RunFolder, metric: str | None, classifier: FederatedClassifier | None
    ) -> None:
        self.folder, self.metric, self.classifier = folder, metric, classifier

    def write(self, trainer: Trainer, round: int) -> None:
        row = logged_this_round(trainer)
        if self.metric and self.metric != "auto":
            # Metrics of training itself first come in round 1.
            is_measured = self.metric.startswith(("probe", "knn/", "classifier/", "rank/"))
            if round == (0 if is_measured else 1):
                check_metric("keep_best", self.metric, [*trainer.callback_metrics, *row])
        if not trainer.is_global_zero:
            return
        snapshot = snapshot_at(trainer, round)
        found = self.classifier.evaluation_of(snapshot) if snapshot and self.classifier else None
        if snapshot:
            self._keep_latest(snapshot, found)
        names = _AUTOMATIC if self.metric == "auto" else filter(None, [self.metric])
        if not (metric := next((name for name in names if name in row), None)):
            return
        data = experiment_of(trainer).data
        labelled = data.val.worth(labelled_rows(data, "val")) if isinstance(data, ImageData) else 0
        value, images = float(row[metric]), int(row.get("classifier/val_groups", labelled) + 0.5)
        is_scored = bool(found) and metric.startswith("classifier/")
        lacks_val = is_scored and bool(self.classifier and self.classifier.panel.census.lacks_val)
        if self._is_best(metric, value, images, lacks_val):
            self.folder.best.mkdir(exist_ok=True)
            encoder = next(iter(scored_models(trainer).values())).encoder
            save_encoder(encoder, self.folder.best / ENCODER_FILE)
            if found:
                own = found.task.module(encoder, found.fitted)
                save_classifier(own, self.folder.best / CLASSIFIER_FILE)
            else:
                (self.folder.best / CLASSIFIER_FILE).unlink(missing_ok=True)
            choice = {"round": round, "metric": metric, "value": value, "val_images": images}
            choice |= {"lacks_val": True} if lacks_val else {}
            write_json(self.folder.choice, choice, FORMAT_VERSION, indent=2)

    def _keep_latest(self, snapshot: Snapshot, found: Evaluation | None) -> None:
        method = snapshot.method
        if found:
            encoder = method.encoder if found.is_own else first_encoder(snapshot.experiment)
            save_classifier(found.task.module(encoder, found.shipped), self.folder.classifier)
            if scores := shown_scores(found.shipped, found.task):
                scores.write(self.folder.scores)
        if not snapshot.round and method.origin.is_trained and method.adapter.trains:
            save_encoder(method.encoder, self.folder.start)  # for later labels to judge

    def _is_best(self, metric: str, value: float, images: int, lacks_val: bool) -> bool:
        """Of equals, the later. A score that more sites took part in replaces any of fewer.

        Args:
            lacks_val: Whether the gates kept all validation labels back, so that the left-out
                scores stand in for theirs.
        """
        best, sign = self.folder.read_choice(), -1 if metric.endswith(_LOWER_IS_BETTER) else 1
        if not math.isfinite(value):
            return False
        if not best:
            return True
        is_of_classifier = all(name.startswith("classifier/") for name in (metric, best["metric"]))
        if is_of_classifier and lacks_val != best.get("lacks_val", False):
            return not lacks_val
        if best["metric"] != metric:
            # A round in which the gates let no classifier through must not oust one that has one.
            is_stand_in = self.metric == "auto" and not metric.startswith("classifier/")
            return not (is_stand_in and self.classifier and best["metric"].startswith("classifier"))
        if metric.startswith("classifier/") and images != best["val_images"]:
            return images > best["val_images"]
        return sign * value >= sign * best["value"]
