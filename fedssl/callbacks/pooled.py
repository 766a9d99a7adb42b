"""Makes an epoch of pooled (centralised) training resemble a federation's round, for comparison."""

import time
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer

from fedssl.callbacks.snapshot import experiment_of
from fedssl.federation import Pooled, Server
from fedssl.runtime.metrics import publish
from fedssl.runtime.schedules import Progress
from fedssl.site.precision import ScaledHalf


class PooledRounds(Callback):
    """Logs the time and the images of each epoch, as a federation does for a round.

    It must come before the measures, so that their time is not counted.
    """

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


class ServerSteps(Callback):
    """Lets a server optimiser step on each epoch's change to the weights, as it would on a round's.

    Pooled training then acts like a federation with a single client.
    """

    def __init__(self, server: Server) -> None:
        self.server = server
        self._restored: dict[str, Any] = {}

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._trained = [weight for weight in pl_module.parameters() if weight.requires_grad]
        self._optimizer = self.server.optimizer(self._trained)
        if self._restored:
            self._optimizer.load_state_dict(self._restored)

    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._before = [weight.detach().clone() for weight in self._trained]

    @torch.no_grad()
    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, *_: Any) -> None:
        if not trainer.is_last_batch:
            return
        # The weights go back to the epoch's start, and its change, negated, is their gradient.
        for weight, before in zip(self._trained, self._before, strict=True):
            weight.grad = before - weight
            weight.copy_(before)
        for group in self._optimizer.param_groups:
            group["lr"] = self.server.rate(Progress(trainer.current_epoch, trainer.max_epochs or 0))
        self._optimizer.step()
        self._optimizer.zero_grad()

    def state_dict(self) -> dict[str, Any]:
        return self._optimizer.state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._restored = state_dict
