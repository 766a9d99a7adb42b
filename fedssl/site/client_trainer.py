"""The small Lightning Trainer that fits one client after another."""

import copy
from collections.abc import Callable
from dataclasses import replace

import torch
from lightning.pytorch import Callback, Trainer
from lightning.pytorch.accelerators import Accelerator, CPUAccelerator, MPSAccelerator
from lightning.pytorch.plugins import Precision
from lightning.pytorch.plugins.environments import LightningEnvironment
from torch import Tensor

from fedssl.data import Batch, Batches
from fedssl.methods import Method
from fedssl.methods.cohort import Averaged
from fedssl.runtime.metrics import Scalar, Tally
from fedssl.runtime.quiet import quiet_lightning
from fedssl.runtime.ranks import Ranks
from fedssl.runtime.schedules import Progress
from fedssl.site.loss_runners import SharedBatch
from fedssl.site.precision import ScaledHalf
from fedssl.site.trainers import CacheKeepingCUDA, Resident, leave_signals_alone, rewind

_ACCELERATORS: dict[str, Callable[[], Accelerator]] = {
    "cpu": CPUAccelerator,
    "cuda": CacheKeepingCUDA,
    "mps": MPSAccelerator,
}


class ClientTrainer:
    """Holds the one working copy of the method, on which every client trains in turn.

    The Trainer serves all fits too. Making one costs more host time than a GPU needs for a client.
    """

    def __init__(
        self, method: Method, device: torch.device, precision: Precision, sharing_batches: Ranks
    ) -> None:
        self.model = copy.deepcopy(method).to(device)
        self.precision, self.sharing_batches = precision, sharing_batches
        self.cohort = Averaged()
        self.half = precision if isinstance(precision, ScaledHalf) else None
        self._before_step, strategy = _BeforeStep(), Resident(device, sharing_batches)
        with quiet_lightning():
            trainer = Trainer(
                accelerator=_ACCELERATORS[device.type](),
                devices=[device.index] if device.type == "cuda" else 1,
                strategy=strategy,
                plugins=[precision, LightningEnvironment()],
                callbacks=[self._before_step],
                max_epochs=1,
                limit_val_batches=0,
                num_sanity_val_steps=0,
                logger=False,
                enable_checkpointing=False,
                enable_model_summary=False,
                enable_progress_bar=False,
            )
        strategy.count_batches_on_host(trainer)
        self.trainer = leave_signals_alone(trainer)

    @property
    def skipped(self) -> int:
        """The steps that overflowed in fp16, over all fits."""
        return self.half.skipped if self.half else 0

    def eager_loss(self, batch: Batch) -> Tensor:
        """For a pass that is no step, and so not worth compiling."""
        runner = self.model.context.loss
        return runner(batch) if isinstance(runner, SharedBatch) else self.model.loss(batch)

    def start(self, progress: Progress) -> None:
        """Make the model as it is in a fit of this round, for the passes before that."""
        self.model.use(replace(self.model.context, progress=progress))
        self.model.train().start_round(progress)

    def fit(
        self, batches: Batches, progress: Progress, before_step: Callable[[], object] | None
    ) -> dict[str, Scalar]:
        """Train `model` on the batches, as one epoch with a new optimiser. Returns its metrics."""
        tally = Tally()
        self.model.use(replace(self.model.context, progress=progress, tally=tally))
        self.model.train()
        self._before_step.function = before_step
        rewind(self.trainer)
        with quiet_lightning():
            self.trainer.fit(self.model, batches)
        self.model.zero_grad()
        return {**self.trainer.callback_metrics, **tally.means()}


class _BeforeStep(Callback):
    function: Callable[[], object] | None = None

    @torch.no_grad()
    def on_before_optimizer_step(self, *_: object) -> None:
        if self.function:
            self.function()
