"""Was it worth it? Each site's accuracy with and without the others, after the last round."""

from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import Checkpoint

from fedssl.callbacks.federated_classifier import FederatedClassifier
from fedssl.callbacks.measure import snapshot_at
from fedssl.callbacks.snapshot import Snapshot
from fedssl.classifier.site_half import ALONE, UNTOUCHED, SiteHalf
from fedssl.errors import UsageError
from fedssl.evaluation.features import Features
from fedssl.federation import Federated, Federation, Message
from fedssl.runtime.metrics import publish
from fedssl.runtime.schedules import Progress
from fedssl.storage import RunFolder
from fedssl.storage.site_table import SiteRow, mean_accuracies, write_sites

_MOST_SIMULATED = 50


class SiteTable(Checkpoint):
    """Writes `sites.csv`. A `Checkpoint`, so that it runs after all measures."""

    def __init__(self, run: Federated, classifier: FederatedClassifier, folder: RunFolder) -> None:
        self.run, self.classifier, self.folder = run, classifier, folder
        self._untouched: Features | None = None
        is_usual = run.has_real_sites and run.method.origin.is_trained
        self.trains_alone = is_usual if classifier.alone is None else classifier.alone

    @staticmethod
    def suits(run: Federated, classifier: FederatedClassifier) -> bool:
        is_wanted = bool(run.has_real_sites or classifier.alone)
        return is_wanted and classifier.applies_to(run) and not run.other_methods

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if (first := snapshot_at(trainer, 0)) and self.run.method.adapter.trains:
            self._untouched = first.cache

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        at = Progress(trainer.current_epoch + 1, trainer.max_epochs or 0)
        snapshot = snapshot_at(trainer, at.done)
        if not (trainer.should_stop or at.done == at.total) or not (snapshot and snapshot.head):
            return
        if self.trains_alone and self.run.method.adapter.trains and trainer.is_global_zero:
            print("Each site now trains alone, for sites.csv; --classifier.alone false skips that.")
        try:
            rows = self._rows(snapshot, at)
        except UsageError as error:  # which must not cost the last round
            remedy = "Training alone must fit in timeout, and --classifier.alone false skips it"
            print(f"Warning: sites.csv has no rows, as {error}. {remedy}.", flush=True)
            rows = []
        publish(trainer, at.done, {f"sites/{k}": v for k, v in mean_accuracies(rows).items()})
        if trainer.is_global_zero:
            write_sites(rows, self.folder.site_table)

    def _rows(self, snapshot: Snapshot, at: Progress) -> list[SiteRow]:
        """A site that declines, or does not reply, has none."""
        run, rows = self.run, []
        assert snapshot.head is not None
        if self._untouched:  # its encoder has trained since, and it may lack some features
            self._untouched.encoder = run.model_with(run.start).encoder
        half = SiteHalf(snapshot.experiment, snapshot.cache, self.classifier.use, self._untouched)
        question = half.row(ALONE if self.trains_alone else UNTOUCHED, at)
        message = Message(run.start, snapshot.head._asdict())
        asked = self.classifier.present[: _MOST_SIMULATED if isinstance(run, Federation) else None]
        for answer in run.sites_between_rounds(at).put(question, message, asked).each():
            if scores := {kind: figures.tolist() for kind, figures in answer.extras.items()}:
                id, labels = answer.client, int(scores.pop("labels")[0])
                name = run.data.site_names[id] if run.has_real_sites else str(id)
                rows.append(SiteRow(name, len(run.clients[id].rows), labels, scores))
        return rows
