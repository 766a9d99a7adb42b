"""Lists the labels that the last classifier doubts."""

from pathlib import Path

from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import Checkpoint

from fedssl.callbacks.federated_classifier import FederatedClassifier
from fedssl.callbacks.measure import snapshot_at
from fedssl.classifier.doubts import write_doubts
from fedssl.classifier.site_half import SiteHalf


class Doubts(Checkpoint):
    """For a simulation. A real site writes its own list."""

    def __init__(self, classifier: FederatedClassifier, path: Path) -> None:
        self.classifier, self.path = classifier, path

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        snapshot = snapshot_at(trainer, trainer.current_epoch + 1)
        if snapshot and snapshot.is_last and snapshot.fitted and snapshot.fitted.held_out:
            run = snapshot.experiment
            half = SiteHalf(run, snapshot.cache, self.classifier.choices(run))
            use, members = (
                half.use_of(0, self.classifier.panel.census.terms),
                range(len(run.assignment.members)),
            )
            count = write_doubts(half, members, use, snapshot.fitted.held_out, self.path)
            snapshot.say(f"{count} labels are not what all the others suggest: {self.path}")
