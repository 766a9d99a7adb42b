"""Writes the classifier of each evaluation, and the encoder and classifier of the best round.

The classifier is the encoder with a *head*, a small model that is fitted on its frozen features. A
*gate* is a site's privacy filter, which can withhold labels from fitting and scoring.
"""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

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

# With `--keep_best auto`, the first of these that the round has logged decides.
_AUTOMATIC = (
    "classifier/cv_loss",
    "classifier/val_accuracy",
    "classifier/val_auroc",
    "probe/val_accuracy",
)
_LOWER_IS_BETTER = ("loss", "error", "objective")


class _RoundScore(NamedTuple):
    """The score by which a round competes to be the best.

    Attributes:
        metric: The metric's name.
        value: Its value.
        val_images: How many independent validation images or groups (such as patients) the value
            was computed on.
        lacks_val: Whether the gates withheld all validation labels, so that the value comes from
            cross-validation on the training labels.
    """

    metric: str
    value: float
    val_images: int
    lacks_val: bool


class ModelFiles(Writer):
    """Keeps the latest classifier in the run folder, and the best round's models in `best/`.

    Args:
        folder: Where to write.
        metric: What the best round is chosen by: a metric, `auto`, or None to keep no best round.
        classifier: The measure that fits the run's classifier, if it has one.
    """

    def __init__(
        self, folder: RunFolder, metric: str | None, classifier: FederatedClassifier | None
    ) -> None:
        self.folder, self.metric, self.classifier = folder, metric, classifier

    def write(self, trainer: Trainer, round: int) -> None:
        """Saves the classifier if this round was evaluated, and `best/` if it is the best yet."""
        row = logged_this_round(trainer)
        self._check_metric(round, [*trainer.callback_metrics, *row])
        if not trainer.is_global_zero:
            return
        evaluation = None
        if snapshot := snapshot_at(trainer, round):
            evaluation = self.classifier.evaluation_of(snapshot) if self.classifier else None
            self._keep_latest(snapshot, evaluation)
        score = self._score(trainer, row, has_head=bool(evaluation))
        if score and self._is_best(score):
            self._keep_best(trainer, round, score, evaluation)

    def _check_metric(self, round: int, logged: list[str]) -> None:
        """Refuses a metric that the run does not log, in the first round that should have it."""
        if self.metric and self.metric != "auto":
            # Metrics of training itself first come in round 1.
            is_measured = self.metric.startswith(("probe", "knn/", "classifier/", "rank/"))
            if round == (0 if is_measured else 1):
                check_metric("keep_best", self.metric, logged)

    def _keep_latest(self, snapshot: Snapshot, evaluation: Evaluation | None) -> None:
        """Writes the run's classifier and its scores, and at round 0 a pretrained encoder.

        The classifier is the head on this round's encoder, or the head on the run's initial encoder
        if that does at least as well. The pretrained encoder is saved only if training will change
        it.
        """
        method = snapshot.method
        if evaluation:
            task, shipped = evaluation.task, evaluation.shipped
            encoder = method.encoder if evaluation.is_own else first_encoder(snapshot.experiment)
            save_classifier(task.module(encoder, shipped), self.folder.classifier)
            if scores := shown_scores(shipped, task):
                scores.write(self.folder.scores)
        # A refit with later labels can then still choose between the frozen and adapted encoders.
        if snapshot.round == 0 and method.origin.is_trained and method.adapter.trains:
            save_encoder(method.encoder, self.folder.start)

    def _keep_best(
        self, trainer: Trainer, round: int, score: _RoundScore, evaluation: Evaluation | None
    ) -> None:
        """Writes this round's encoder, the head fitted on it, and the round's score to `best/`."""
        self.folder.best.mkdir(exist_ok=True)
        encoder = next(iter(scored_models(trainer).values())).encoder
        save_encoder(encoder, self.folder.best / ENCODER_FILE)
        if evaluation:
            classifier = evaluation.task.module(encoder, evaluation.fitted)
            save_classifier(classifier, self.folder.best / CLASSIFIER_FILE)
        else:
            (self.folder.best / CLASSIFIER_FILE).unlink(missing_ok=True)
        choice = {
            "round": round,
            "metric": score.metric,
            "value": score.value,
            "val_images": score.val_images,
        }
        if score.lacks_val:
            choice["lacks_val"] = True
        write_json(self.folder.choice, choice, FORMAT_VERSION, indent=2)

    def _score(
        self, trainer: Trainer, row: Mapping[str, Any], has_head: bool
    ) -> _RoundScore | None:
        """Returns the score by which this round competes, or None if that metric is not logged.

        Args:
            trainer: The run's trainer.
            row: The metrics that this round has logged, by name.
            has_head: Whether a head was fitted in this round.
        """
        candidates = _AUTOMATIC if self.metric == "auto" else filter(None, [self.metric])
        if not (metric := next((name for name in candidates if name in row), None)):
            return None
        data = experiment_of(trainer).data
        labelled = (
            data.val.effective_sample_size(labelled_rows(data, "val"))
            if isinstance(data, ImageData)
            else 0
        )
        val_images = int(row.get("classifier/val_groups", labelled) + 0.5)
        is_of_head = has_head and metric.startswith("classifier/")
        lacks_val = bool(is_of_head and self.classifier and self.classifier.fitter.census.lacks_val)
        return _RoundScore(metric, float(row[metric]), val_images, lacks_val)

    def _is_best(self, score: _RoundScore) -> bool:
        """Returns whether the score replaces the best so far. Of two equal ones, the later wins.

        Between two `classifier/` scores, the evidence counts before the value. A score on
        validation labels beats one from cross-validation, and a score on more validation images
        beats one on fewer. The number of images can change when a site drops out or comes back.
        """
        if not math.isfinite(score.value):
            return False
        if not (best := self.folder.read_choice()):
            return True
        is_of_head, best_is_of_head = (
            name.startswith("classifier/") for name in (score.metric, best["metric"])
        )
        if is_of_head and best_is_of_head and score.lacks_val != best.get("lacks_val", False):
            return not score.lacks_val
        if score.metric != best["metric"]:
            # A round without a classifier must not replace a best round that has a classifier.
            is_stand_in = self.metric == "auto" and self.classifier and not is_of_head
            return not (is_stand_in and best_is_of_head)
        if is_of_head and score.val_images != best["val_images"]:
            return score.val_images > best["val_images"]
        if score.metric.endswith(_LOWER_IS_BETTER):
            return score.value <= best["value"]
        return score.value >= best["value"]
