"""What all methods share: an encoder, a projector, an optimiser and the optional loss terms."""

import math
from collections.abc import Callable
from typing import ClassVar, get_args

import numpy as np
import torch
from lightning.pytorch import LightningModule
from lightning.pytorch.utilities.types import OptimizerLRScheduler
from torch import Tensor, nn
from torch.optim.lr_scheduler import LambdaLR

from fedssl import losses
from fedssl.data import UNLABELLED, Batch, DataSpec
from fedssl.errors import UsageError, check_choice, check_range
from fedssl.methods.optimizers import OptimizerName, make_optimizer
from fedssl.metrics import Tally
from fedssl.models import Encoder, EncoderNorm, HeadNorm, UserVerification, check_architecture, mlp
from fedssl.models.export import encoder_from, is_exported
from fedssl.options.declaring import Configurable
from fedssl.schedules import Progress, Schedule, rate_factor
from fedssl.seeding import seeded

_MAX_WIDTH = 65_536


class Method(Configurable, LightningModule):
    """A self-supervised method. Subclasses override `objective`, or the wider `loss`.

    Args:
        encoder: The architecture: resnet18, resnet34, resnet50, small_cnn, tiny_cnn, cct or
            timm/NAME. Or a run folder or encoder file to start from.
        pretrained: Whether a timm encoder starts from its published weights, which it downloads.
        norm: The normalisation layers of a ResNet or CNN. cct and timm encoders keep their own.
        lr: The client's learning rate.
        optimizer: The client's optimiser. Each visit starts a new one.
        momentum: Momentum of sgd and lars.
        weight_decay: Decay of the weights of linear and convolutional layers.
        schedule: How the client's learning rate falls over the rounds.
        warmup: Rounds over which the client's learning rate first rises.
        user_verification: Weight of the loss for naming the client from each view. 0 gives the
            Local variant of the method, and above 0 the Federated.
        user_temperature: Divides the cosine logits of that loss.
        label_weight: Where training sees labels, the weight of predicting them from each view.
        label_contrast: Where training sees labels, the weight of the objective among images that
            share one.
        hidden_dim: Width of the heads' hidden layers.
        projection_dim: Width of the projections. By default the method's own.
        head_norm: Normalisation in the projector. By default the method's own.
    """

    # The modules, parameters and buffers, by name, that each client keeps to itself.
    client_local: ClassVar[tuple[str, ...]] = ()
    # Buffers with a row for each training image. Each client keeps its own images' rows.
    per_image: ClassVar[tuple[str, ...]] = ()
    # Whether images without a visible label are left out of the batches.
    labelled_only = False
    default_projection_dim: ClassVar[int] = 128
    default_head_norm: ClassVar[HeadNorm] = "none"

    def __init__(
        self,
        *,
        encoder: str = "resnet18",
        pretrained: bool = False,
        norm: EncoderNorm = "group",
        lr: float = 0.1,
        optimizer: OptimizerName = "sgd",
        momentum: float = 0.0,
        weight_decay: float = 0.0,
        schedule: Schedule = "constant",
        warmup: int = 0,
        user_verification: float = 0.0,
        user_temperature: float = 1.0,
        label_weight: float = 1.0,
        label_contrast: float = 1.0,
        hidden_dim: int = 2048,
        projection_dim: int | None = None,
        head_norm: HeadNorm | None = None,
    ) -> None:
        super().__init__()
        if not is_exported(encoder := str(encoder)):
            check_architecture(encoder, pretrained)
        check_choice("norm", norm, get_args(EncoderNorm))
        check_range("lr", lr, at_least=0)
        check_choice("optimizer", optimizer, get_args(OptimizerName))
        check_range("momentum", momentum, at_least=0, below=1)
        check_range("weight_decay", weight_decay, at_least=0)
        check_choice("schedule", schedule, get_args(Schedule))
        check_range("warmup", warmup, at_least=0)
        check_range("method.user_verification", user_verification, at_least=0)
        check_range("method.user_temperature", user_temperature, above=0)
        check_range("method.label_weight", label_weight, at_least=0)
        check_range("method.label_contrast", label_contrast, at_least=0)
        check_range("method.hidden_dim", hidden_dim, at_least=4, at_most=_MAX_WIDTH)
        check_range("method.projection_dim", projection_dim, at_least=2, at_most=_MAX_WIDTH)
        check_choice("method.head_norm", head_norm, get_args(HeadNorm))
        self.architecture, self.pretrained, self.norm = encoder, pretrained, norm
        self.lr, self.schedule, self.warmup = lr, schedule, warmup
        self.optimizer_name, self.momentum, self.weight_decay = optimizer, momentum, weight_decay
        self.user_verification, self.user_temperature = user_verification, user_temperature
        self.label_weight, self.label_contrast = label_weight, label_contrast
        self.hidden_dim = hidden_dim
        self.projection_dim = projection_dim or self.default_projection_dim
        self.head_norm = head_norm or self.default_head_norm
        # Set by whoever runs each round as a fit of its own, in place of epochs and `self.log`.
        self.clock: Progress | None = None
        self.tally: Tally | None = None
        # Set by whoever compiles `loss` or shares it among ranks.
        self.run_loss: Callable[[Batch], Tensor] | None = None
        self.spec = DataSpec()
        self._tracked: dict[str, Tensor] = {}

    # The hooks that a method overrides.

    def build(self, spec: DataSpec) -> None:
        """Make the networks. What depends on the data reaches the method here."""
        self.spec = spec
        name, size = self.architecture, spec.image_size
        if is_exported(name):
            self.encoder = encoder_from(name, size)
        else:
            self.encoder = Encoder(name, self.norm, size, pretrained=self.pretrained)
        self.projector = self.make_projector(self.encoder.feature_dim)
        self.verifier = None
        if self.user_verification > 0 and spec.clients > 1:
            self.verifier = UserVerification(
                self.encoder.feature_dim, self.hidden_dim, spec.clients, self.user_temperature
            )
        self.label_head = None
        if self.label_weight > 0 and spec.labelled:
            self.label_head = nn.Linear(self.encoder.feature_dim, spec.classes)

    def make_projector(self, feature_dim: int) -> nn.Module:
        return mlp(feature_dim, self.hidden_dim, self.projection_dim, norm=self.head_norm)

    def objective(self, z1: Tensor, z2: Tensor) -> Tensor:
        """The loss on the float32 projections of the two views. Called once a step."""
        raise NotImplementedError(f"{type(self).__name__} must override objective or loss")

    def batch_objective(self, z1: Tensor, z2: Tensor, batch: Batch) -> Tensor:
        """The same, for an objective that must know which images these are."""
        return self.objective(z1, z2)

    def objective_within_labels(self, z1: Tensor, z2: Tensor, labels: Tensor) -> Tensor | float:
        """The objective on the labelled images, with those of the same label as negatives."""
        return 0.0

    def loss(self, batch: Batch) -> Tensor:
        """The whole loss of one step."""
        features = self.encoder(batch.views.flatten(0, 1))
        z1, z2 = self.projector(features).float().chunk(2)
        with torch.autocast(z1.device.type, enabled=False):
            loss = self.batch_objective(z1, z2, batch)
            self.track("train/objective", loss)
            if self.spec.labelled and self.label_contrast > 0:
                loss = loss + self.label_contrast * self.objective_within_labels(
                    z1, z2, batch.labels
                )
        return loss + self.extra_terms(features, batch)

    def extra_terms(self, features: Tensor, batch: Batch) -> Tensor:
        """The terms that compose with any objective, from the 2N features of both views."""
        means = features.new_zeros((), dtype=torch.float32)
        if self.verifier is not None:
            means = means + self.user_verification * self.verifier(features, batch.client)
        if self.label_head is not None:
            logits, labels = self.label_head(features), batch.labels.repeat(2)
            means = means + self.label_weight * losses.label_cross_entropy(logits, labels)
        return 2 * means  # each term is a sum over the two views

    def start_round(self, progress: Progress) -> None:
        """Set whatever follows a schedule."""

    def on_first_visit(self) -> None:
        """Start a new client's local state. The shared weights are the global ones by now."""

    def track(self, name: str, value: Tensor | float) -> None:
        """From within the loss, log a scalar as its mean over the round."""
        # Not detached here: compiled, a detached twin of the loss can take its gradient away.
        self._tracked[name] = torch.as_tensor(value)

    # For whoever trains it.

    def online(self) -> nn.Module:
        """The encoder and projector as one network."""
        return nn.Sequential(self.encoder, self.projector)

    def training_rows(self, rows: np.ndarray, labels: Tensor) -> np.ndarray:
        return rows[(labels[rows] != UNLABELLED).cpu().numpy()] if self.labelled_only else rows

    def learning_rate(self, progress: Progress) -> float:
        return self.lr * rate_factor(self.schedule, progress, self.warmup)

    # Lightning's side.

    def forward(self, images: Tensor) -> Tensor:
        return self.encoder(images)

    def initialise(self, spec: DataSpec, seed: int) -> None:
        """Build the networks with weights that follow from the seed, unless they exist."""
        if not hasattr(self, "encoder"):
            with seeded(seed, "weights"):
                self.build(spec)

    def setup(self, stage: str) -> None:
        if not hasattr(self, "encoder"):
            raise UsageError("fit on fedssl.Pooled(data), or call method.build(DataSpec()) first")

    @property
    def progress(self) -> Progress:
        if self.clock is not None:
            return self.clock
        epochs = self.trainer.max_epochs
        if epochs is None or epochs < 0:
            steps = self.trainer.estimated_stepping_batches
            epochs = math.ceil(min(steps / self.trainer.num_training_batches, 2**31))
        return Progress(self.current_epoch, epochs)

    def configure_optimizers(self) -> OptimizerLRScheduler:
        def factor(done: int) -> float:
            return rate_factor(self.schedule, Progress(done, self.progress.total), self.warmup)

        lr = self.learning_rate(self.clock) if self.clock else self.lr
        optimizer = make_optimizer(self.optimizer_name, self, lr, self.momentum, self.weight_decay)
        return optimizer if self.clock else ([optimizer], [LambdaLR(optimizer, factor)])

    def on_train_epoch_start(self) -> None:
        self.start_round(self.progress)

    def training_step(self, batch: Batch, batch_idx: int) -> Tensor:
        loss = (self.run_loss or self.loss)(batch)
        lr = self.trainer.optimizers[0].param_groups[0]["lr"]
        tracked, self._tracked = {**self._tracked, "train/loss": loss}, {}
        metrics = {"train/lr": lr, **{name: value.detach() for name, value in tracked.items()}}
        if self.tally is not None:
            self.tally.add(metrics, len(batch))
        else:
            self.log_dict(
                metrics, on_step=False, on_epoch=True, sync_dist=True, batch_size=len(batch)
            )
        return loss
