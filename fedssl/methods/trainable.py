"""How a method takes its steps: its optimiser, its schedule, and Lightning's hooks for them.

A visit is one client's training in one round, and the cohort is the clients of that round.
"""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Annotated, Any, ClassVar

import numpy as np
import torch
from lightning.pytorch import LightningModule
from lightning.pytorch.utilities.types import OptimizerLRScheduler
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LambdaLR

from fedssl.data import Batch
from fedssl.methods.context import Context
from fedssl.methods.optimizers import LARS_TRUST, OptimizerName, align_gradients, make_optimizer
from fedssl.models import Encoder
from fedssl.options.declaring import Configurable
from fedssl.options.limits import BelowOne, NonNegative, Positive, PositiveShare, Range
from fedssl.options.marks import IfTrained, Needs
from fedssl.runtime.devices import to_device
from fedssl.runtime.schedules import Progress, Schedule, rate_factor
from fedssl.runtime.seeding import stream

# An optimiser must hold its rates as float32, with room for Adam's correction.
_MAX_RATE = 1e30
_OF_ENCODER = ("encoder", "pretrained", "encoder_weights", "encoder_blocks", "norm")
_OF_OPTIMISER = ("lr", "optimizer", "momentum", "weight_decay", "gradient_clip")
_OF_SCHEDULE = ("schedule", "warmup")


class Trainable(Configurable, LightningModule):
    """A LightningModule that minimises `loss`, on one client's images or on pooled ones.

    `Method` adds the networks and the loss to this.

    Args:
        head_warmup: The number of first rounds in which only the heads train, so that their random
            weights do not mislead a trained encoder.
        head_lr: The learning rate in those rounds. By default it is that of the other rounds.
        lr: The client's learning rate.
        optimizer: The client's optimiser. Each visit starts a new one.
        momentum: The momentum of that optimiser.
        weight_decay: The decay of the weights of linear and convolutional layers.
        gradient_clip: The largest norm that a step's gradient may have. By default there is no
            limit.
        schedule: How the client's learning rate falls over the rounds.
        warmup: The number of rounds over which the client's learning rate first rises.
        lars_trust: The trust coefficient of LARS: the share of its norm by which a layer moves at a
            learning rate of 1.
    """

    flag_prefix = "method."
    # A method takes these so that it can train alone, but they are flags of the whole run.
    other_flags: ClassVar = {name: name for name in (*_OF_ENCODER, *_OF_OPTIMISER, *_OF_SCHEDULE)}

    encoder: Encoder

    def __init__(
        self,
        *,
        head_warmup: NonNegative[int] = 0,
        head_lr: Annotated[
            float | None, Range(above=0, at_most=_MAX_RATE), Needs("method.head_warmup")
        ] = None,
        lr: IfTrained[Annotated[float, Range(at_least=0, at_most=_MAX_RATE)]] = 0.1,
        optimizer: IfTrained[OptimizerName] = "sgd",
        momentum: Annotated[BelowOne[float], Needs("optimizer", "sgd", "lars")] = 0.0,
        weight_decay: IfTrained[Annotated[float, Range(at_least=0, at_most=_MAX_RATE)]] = 0.0,
        gradient_clip: IfTrained[Positive[float | None]] = None,
        schedule: IfTrained[Schedule] = "constant",
        warmup: IfTrained[NonNegative[int]] = 0,
        lars_trust: Annotated[PositiveShare[float], Needs("optimizer", "lars")] = LARS_TRUST,
    ) -> None:
        super().__init__()
        self.head_warmup, self.head_lr = head_warmup, head_lr
        self.lr, self.schedule, self.warmup = lr, schedule, warmup
        self.gradient_clip, self.lars_trust = gradient_clip, lars_trust
        self.optimizer_name, self.momentum, self.weight_decay = optimizer, momentum, weight_decay
        self.context, self.run_seed = Context(), 0
        self.batch: Batch | None = None
        self._tracked: dict[str, Tensor] = {}

    def loss(self, batch: Batch) -> Tensor:
        raise NotImplementedError

    def start_round(self, progress: Progress) -> None:
        """Sets whatever follows a schedule, from `progress.done` of `progress.total` rounds."""

    def track(self, name: str, value: Tensor | float) -> None:
        """Logs a scalar from within the loss, as its mean over the round's steps and clients."""
        # Not detached here: under torch.compile, a detached copy can cut the loss's own gradient.
        self._tracked[name] = torch.as_tensor(value)

    def cohort_mean(self, name: str, value: Tensor, bound: float | None = None) -> Tensor:
        """Returns the mean of a value over the round's clients, as if their batches were one.

        Call it from within the loss. No value may depend on the result for another. Without a
        federation it returns the value itself.

        Args:
            name: A name that no other value of this loss has.
            value: A mean over this batch, of the same shape on every client.
            bound: The largest norm that the value can have. Differential privacy needs it.
        """
        return self.context.cohort.mean(name, value, bound)

    def cohort_images(self, own: int) -> Tensor | int:
        """Returns how many images `cohort_mean` is over, given that this batch has `own` images."""
        return self.context.cohort.images(own)

    def cohort_rng(self, name: str) -> np.random.Generator:
        """Returns a generator that draws the same on every client and in every step of a round.

        That suits random projections, which the clients must share for a `cohort_mean` of them to
        make sense. Each name, round and seed gives other draws.
        """
        progress = self.context.progress
        round = progress.done if progress else self.current_epoch
        return stream(self.run_seed, f"cohort/{name}", round)

    def use(self, context: Context) -> None:
        """Takes the context in which a federation trains this method."""
        self.context = context

    @contextmanager
    def using(self, **changes: Any) -> Iterator[None]:
        """Changes these fields of the context within the block."""
        before = {name: getattr(self.context, name) for name in changes}
        self.use(replace(self.context, **changes))
        try:
            yield
        finally:
            self.use(replace(self.context, **before))

    def take_tracked(self) -> dict[str, Tensor]:
        """Returns the values given to `track` since the last call, and clears them and `batch`."""
        tracked, self._tracked, self.batch = self._tracked, {}, None
        return tracked

    def learning_rate(self, progress: Progress) -> float:
        """Returns the client's learning rate in this round."""
        if self.head_lr and progress.done < self.head_warmup:
            return self.head_lr
        return self.lr * rate_factor(self.schedule, progress, self.warmup)

    @property
    def progress(self) -> Progress:
        """How many rounds are done, of how many. Without a federation, each epoch is a round."""
        if self.context.progress is not None:
            return self.context.progress
        epochs = self.trainer.max_epochs
        if epochs is None or epochs < 0:
            steps = self.trainer.estimated_stepping_batches
            epochs = math.ceil(min(steps / self.trainer.num_training_batches, 2**31))
        return Progress(self.current_epoch, epochs)

    def configure_optimizers(self) -> OptimizerLRScheduler:
        def factor(done: int) -> float:
            if self.head_lr and self.lr and done < self.head_warmup:
                return self.head_lr / self.lr
            return rate_factor(self.schedule, Progress(done, self.progress.total), self.warmup)

        round = self.context.progress
        lr = self.learning_rate(round) if round else self.lr
        settings = self.momentum, self.weight_decay, self.lars_trust
        # A fused step spares a CPU many passes over each tensor. It is off in mixed precision,
        # where Lightning would leave its gradients scaled, and refuse to clip them.
        fused = self.device.type == "cpu" and self._trainer and self.trainer.precision == "32-true"
        optimizer = make_optimizer(self.optimizer_name, self, lr, *settings, fused or None)
        if round:  # a client's fit is one round, within which the rate is constant
            return optimizer
        return [optimizer], [LambdaLR(optimizer, factor)]

    def configure_gradient_clipping(self, optimizer: Optimizer, *args: Any, **kwargs: Any) -> None:
        """Clips the gradients, and during `head_warmup` first discards those of the encoder."""
        if self.head_warmup and self.progress.done < self.head_warmup:
            self.encoder.zero_grad()
        super().configure_gradient_clipping(optimizer, *args, **kwargs)
        if self.gradient_clip is not None:
            nn.utils.clip_grad_norm_(self.parameters(), self.gradient_clip)
        align_gradients(optimizer)

    def on_train_epoch_start(self) -> None:
        self.start_round(self.progress)

    def training_step(self, batch: Batch, batch_idx: int) -> Tensor:
        loss = (self.context.loss or self.loss)(batch)
        lr = self.trainer.optimizers[0].param_groups[0]["lr"]
        tracked = {**self.take_tracked(), "train/loss": loss}
        metrics = {"train/lr": lr, **{name: value.detach() for name, value in tracked.items()}}
        if self.context.tally is not None:
            self.context.tally.add(metrics, len(batch))
        else:
            here = {name: to_device(value, self.device) for name, value in metrics.items()}
            self.log_dict(here, on_step=False, on_epoch=True, sync_dist=True, batch_size=len(batch))
        return loss
