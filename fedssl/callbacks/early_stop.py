"""Gives a run that a callback stops early the same last round as one that runs to its end."""

from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import Checkpoint

from fedssl.callbacks.federated_classifier import FederatedClassifier
from fedssl.callbacks.measure import measures_of, snapshots_at


class MeasureOnEarlyStop(Checkpoint):
    """Runs the final evaluation in the round in which a callback stops the run early.

    A callback such as `EarlyStopping` decides from the round's metrics, so the evaluating callbacks
    (the measures) have run without knowing that the round is the last. This class is a
    `Checkpoint`, because Lightning runs those after all other callbacks. It must come before the
    callbacks that write files.
    """

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if not trainer.should_stop:
            return
        round = trainer.current_epoch + 1
        measures, snapshots = measures_of(trainer), snapshots_at(trainer, round)
        was_foreseen = all(snapshot.is_last for snapshot in snapshots)
        for snapshot in snapshots:
            snapshot.is_last = True
        if any(snapshot.is_rough for snapshot in snapshots):
            # The run exports a float32 encoder, so its last scores and its head must be of that.
            for measure in measures:
                measure.drop_snapshots()
        for measure in measures:
            # The classifier has more to report on the last round. It does not fit its head twice.
            reports_again = isinstance(measure, FederatedClassifier) and not was_foreseen
            if reports_again or not measure.has_measured(round):
                measure.run(trainer, round)
