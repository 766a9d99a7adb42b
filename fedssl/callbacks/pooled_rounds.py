"""Makes an epoch of pooled training read like a federation's round."""

import time

from lightning.pytorch import Callback, LightningModule, Trainer

from fedssl.callbacks.snapshot import experiment_of
from fedssl.federation import Pooled
from fedssl.runtime.metrics import publish
from fedssl.site.precision import ScaledHalf


class PooledRounds(Callback):
    """Logs the time and images of each epoch. It goes before the measures, to leave them out."""

    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._started = time.perf_counter()

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        pooled = experiment_of(trainer)
        assert isinstance(pooled, Pooled)
        seconds = time.perf_counter() - self._started
        metrics = {"time/round_s": seconds, "train/images": pooled.images_per_epoch}
        if isinstance(half := trainer.precision_plugin, ScaledHalf):
            metrics["train/skipped_share"] = half.skipped / trainer.num_training_batches
            half.skipped = 0
        publish(trainer, trainer.current_epoch + 1, metrics)
