"""Writes the classifier of each evaluation, and keeps the files of the best round."""

import difflib
import math
from typing import Any

from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import Checkpoint

from fedssl.callbacks.measure import snapshot_at
from fedssl.callbacks.recorder import RoundLogger
from fedssl.callbacks.snapshot import Snapshot, experiment_of, scored_models
from fedssl.classifier.fitted import Fitted
from fedssl.classifier.scoring import shown_scores
from fedssl.data import ImageData
from fedssl.errors import UsageError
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


class ModelFiles(Checkpoint):
    """A `Checkpoint`, so that it runs after every measure.

    Args:
        folder: Where to write.
        metric: What the best round is chosen by: a metric, auto or None.
    """

    def __init__(self, folder: RunFolder, metric: str | None) -> None:
        self.folder, self.metric = folder, metric

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.ckpt_path is None:
            self._keep(trainer, 0)

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._keep(trainer, trainer.current_epoch + 1)

    def _keep(self, trainer: Trainer, round: int) -> None:
        assert isinstance(trainer.logger, RoundLogger)
        row: dict[str, Any] = {**trainer.logger.row, **trainer.logged_metrics}
        names = _AUTOMATIC if self.metric == "auto" else filter(None, [self.metric])
        metric = next((name for name in names if name in row), None)
        if metric is None:
            self._check_known([*trainer.callback_metrics, *row], round)
        if not trainer.is_global_zero:
            return
        snapshot, classifier = snapshot_at(trainer, round), None
        if snapshot and snapshot.fitted and snapshot.shipped:
            classifier = _classifier_of(snapshot, snapshot.fitted)
            save_classifier(_classifier_of(snapshot, snapshot.shipped), self.folder.classifier)
            if scores := shown_scores(snapshot.shipped, snapshot.data):
                scores.write(self.folder.scores)
        elif (
            snapshot
            and not round
            and snapshot.method.origin.is_trained
            and snapshot.method.adapter.trains
        ):
            save_encoder(snapshot.method.encoder, self.folder.start)  # for later labels to judge
        if not metric:
            return
        data = experiment_of(trainer).data
        labelled = data.val.worth(labelled_rows(data, "val")) if isinstance(data, ImageData) else 0
        value, images = float(row[metric]), int(row.get("classifier/val_groups", labelled) + 0.5)
        if self._is_best(metric, value, images):
            self.folder.best.mkdir(exist_ok=True)
            encoder = next(iter(scored_models(trainer).values())).encoder
            save_encoder(encoder, self.folder.best / ENCODER_FILE)
            if classifier:
                save_classifier(classifier, self.folder.best / CLASSIFIER_FILE)
            else:
                (self.folder.best / CLASSIFIER_FILE).unlink(missing_ok=True)
            choice = {"round": round, "metric": metric, "value": value, "val_images": images}
            write_json(self.folder.choice, choice, FORMAT_VERSION, indent=2)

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

    def _check_known(self, logged: list[str], round: int) -> None:
        """Metrics of training itself first come in round 1."""
        name = self.metric
        if name and name != "auto" and name not in logged:
            is_measured = name.startswith(("probe", "knn/", "classifier/", "rank/"))
            if round == (0 if is_measured else 1):
                close = difflib.get_close_matches(name, logged, n=1)
                remedy = f"did you mean {close[0]}?" if close else "name a column of metrics.csv"
                raise UsageError(f"--keep_best {name} is no metric of this run; {remedy}")


def _classifier_of(snapshot: Snapshot, fitted: Fitted) -> Classifier:
    run, encoder = snapshot.experiment, snapshot.method.encoder
    if fitted is not snapshot.fitted and isinstance(run, Federated):
        encoder = run.model_with(run.start).encoder
    return Classifier(encoder, fitted.more | fitted.deciding, *run.data.outputs)
