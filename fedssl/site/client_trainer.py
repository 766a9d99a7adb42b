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
from fedssl.site.trainers import CacheKeepingCUDA, StayOnDevice, leave_signals_alone, rewind

_ACCELERATORS: dict[str, Callable[[], Accelerator]] = {
    "cpu": CPUAccelerator,
    "cuda": CacheKeepingCUDA,
    "mps": MPSAccelerator,
}


class ClientTrainer:
    """Holds the one working copy of the method, on which every client trains in turn.

    One Lightning Trainer serves all the fits too, because making one takes longer than a GPU needs
    to train a whole client.

    Args:
        method: The global model, of which it makes a copy.
        device: Where the copy trains.
        precision: Lightning's plugin for the precision of training.
        sharing_batches: The processes that share out each batch; usually this one alone.

    Attributes:
        model: The working copy.
        cohort: Holds the values that `Method.cohort_mean` returns to a loss, which are means over
            all the clients of the round.
        fp16: The precision plugin if it is fp16, which has a loss scale; otherwise None.
    """

    def __init__(
        self, method: Method, device: torch.device, precision: Precision, sharing_batches: Ranks
    ) -> None:
        self.model = copy.deepcopy(method).to(device)
        self.precision, self.sharing_batches = precision, sharing_batches
        self.cohort = Averaged()
        self.fp16 = precision if isinstance(precision, ScaledHalf) else None
        self._before_step, strategy = _BeforeStep(), StayOnDevice(device, sharing_batches)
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
    def skipped_steps(self) -> int:
        """The number of steps, over all fits, that were skipped because they overflowed in fp16."""
        return self.fp16.skipped if self.fp16 else 0

    def eager_loss(self, batch: Batch) -> Tensor:
        """Returns the loss without compiling it, for a pass that is no training step."""
        runner = self.model.context.loss
        return runner(batch) if isinstance(runner, SharedBatch) else self.model.loss(batch)

    def start_round(self, progress: Progress) -> None:
        """Puts the model in training mode for this round, as `fit` would.

        Call it before computing the loss outside a fit, as for the values of `cohort_mean`.
        """
        self.model.use(replace(self.model.context, progress=progress))
        self.model.train().start_round(progress)

    def fit(
        self, batches: Batches, progress: Progress, before_step: Callable[[], object] | None
    ) -> dict[str, Scalar]:
        """Trains `model` on the batches as one epoch with a new optimiser, and returns the metrics.

        `before_step` is called before each of the optimiser's steps.
        """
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
    """Calls a function, which may change from fit to fit, before each of the optimiser's steps."""

    function: Callable[[], object] | None = None

    @torch.no_grad()
    def on_before_optimizer_step(self, *_: object) -> None:
        if self.function:
            self.function()
