"""What a measure sees of a run, with features computed once for all who ask."""

from functools import cached_property
from typing import Literal, NamedTuple, cast
from weakref import WeakKeyDictionary

import numpy as np
import torch
from lightning.pytorch import Trainer
from torch import Tensor

from fedssl.callbacks.recorder import publish_media
from fedssl.data import Batch, Batches
from fedssl.errors import UsageError
from fedssl.evaluation.features import Features, labelled_rows
from fedssl.federation import Federated, Federation, Pooled
from fedssl.methods import Method
from fedssl.models.classifier import Classifier
from fedssl.runtime.products import cpu_has_bf16
from fedssl.runtime.ranks import Ranks
from fedssl.runtime.seeding import stream
from fedssl.site.precision import resolve_precision

Split = Literal["train", "val", "test"]

_SAMPLE_BATCHES = 16
_SAMPLE_IMAGES = 2048
_KEPT_VIEWS = 2

# A frozen encoder's features last for the run.
_OF_FROZEN: WeakKeyDictionary[object, Features] = WeakKeyDictionary()


class Sample(NamedTuple):
    """The features and projections of a batch's 2N views. The batch keeps only its first views."""

    batch: Batch
    features: Tensor
    projections: Tensor


def method_of(trainer: Trainer) -> Method:
    """The global model of a federation, or the method that is trained on pooled data."""
    module = trainer.lightning_module
    return module.method if isinstance(module, Federated) else cast(Method, module)


def scored_models(trainer: Trainer) -> dict[str, Method]:
    """The one model of the run, or the several that its algorithm names."""
    module = trainer.lightning_module
    if isinstance(module, Federated):
        return module.algorithm.scored_models(module)
    return {"global": method_of(trainer)}


def experiment_of(trainer: Trainer) -> Federation | Pooled:
    """Whichever holds the run's data, views and seed. A deployment's has no images."""
    for holder in (trainer.lightning_module, getattr(trainer, "datamodule", None)):
        if isinstance(holder, Federated | Pooled):
            return cast(Federation | Pooled, holder)
    raise UsageError("fedssl's callbacks need data: fit a Federation, or fit on Pooled(data)")


def _trains_in_bf16_on_a_cpu(trainer: Trainer) -> bool:
    module = trainer.lightning_module
    if module.device.type != "cpu" or not cpu_has_bf16():
        return False
    if isinstance(module, Federated):
        precision = resolve_precision(module.client_precision, "cpu")
        return precision == "bf16-mixed" and not module.is_deployed
    return trainer.precision == "bf16-mixed"


class Snapshot:
    """One model of the run, as it stands after `round` rounds.

    Attributes:
        round: 0 before any training.
        method: The model, in eval mode while a measure runs.
        data: The `ImageData`.
        experiment: The `Federation`, or the `Pooled` data module.
        is_private: Whether no training image and no figure of one client may be shown.
        distributions: What measures have given to `log_histogram`, by name.
        cache: The model's `Features`.
        is_rough: Whether those are in bf16 only because the run was to go on. If a callback stops
            it here, the round is measured again on the float32 encoder that is exported.
        classifier: The one that the run ships, once it is fitted, if it is on this model's encoder.
    """

    def __init__(self, trainer: Trainer, round: int, method: Method) -> None:
        self.round, self.method, self.experiment = round, method, experiment_of(trainer)
        self.data = self.experiment.data
        self._trainer, self.is_first_rank = trainer, trainer.is_global_zero
        self.is_private = bool(getattr(self.experiment, "privacy", None))
        self.is_private |= any(getattr(c, "is_private", False) for c in trainer.callbacks)  # type: ignore[attr-defined]
        self.distributions: dict[str, Tensor] = {}
        self.classifier: Classifier | None = None
        self.rounds = trainer.max_epochs or 0
        self.is_last = round == self.rounds or trainer.should_stop
        is_kept = method.origin.is_trained and (not round or self.is_last)
        self.cache = Features(method.encoder, self.data, Ranks.of(trainer), is_kept)
        is_from_scratch = method.adapter.trains and not method.origin.is_trained
        self.is_rough = is_from_scratch and not self.is_last and _trains_in_bf16_on_a_cpu(trainer)
        self.cache.in_bf16 |= self.is_rough
        if not method.adapter.trains and method is method_of(trainer):
            self.cache = _OF_FROZEN.setdefault(self.experiment, self.cache)

    def say(self, line: str) -> None:
        if self.is_first_rank:
            print(line, flush=True)

    def features(self, split: Split, limit: int | None = None) -> Tensor:
        """Encoder features of the split's first images, upright and unaugmented."""
        return self.cache.of(split, torch.arange(len(getattr(self.data, split)))[:limit])

    def labelled(
        self, split: Split, limit: float | None = None, hidden_labels: bool = False
    ) -> tuple[Tensor, Tensor]:
        """Features and labels of the split's first labelled images.

        Where training sees some labels, the rest of its labels count only with `hidden_labels`.
        """
        return self.cache.labelled(split, self.labelled_rows(split, limit, hidden_labels))

    def labelled_rows(
        self, split: Split, limit: float | None = None, hidden_labels: bool = False
    ) -> Tensor:
        visible = None if hidden_labels else self.experiment.visible_labels
        return labelled_rows(self.data, split, visible, limit)

    @cached_property
    def sample_batches(self) -> list[Sample]:
        """A few fixed batches, each from one client as in training."""
        run, rng = self.experiment, stream(self.experiment.seed, "sample batches")
        count = max(min(_SAMPLE_BATCHES, _SAMPLE_IMAGES // run.plan.batch_size), 1)
        if isinstance(run, Federation):
            pools = [(c, run.clients[c].rows) for c in rng.permutation(len(run.clients))[:count]]
        else:
            shuffled = rng.permutation(len(self.data.train))
            parts = min(count, len(shuffled) // 2, len(run.plan.split(shuffled)))
            pools = [(0, part) for part in np.array_split(shuffled, parts)]
        samples = []
        for client, rows in pools:
            step = rng.permutation(rows)[: run.plan.batch_size]
            (batch,) = Batches(run.pixels, [step], run.views, rng, int(client))
            features = self.method.encoder(batch.views.flatten(0, 1))
            # The pixels of all these views would take gigabytes at 224 pixels.
            batch.views = batch.views[:, :_KEPT_VIEWS].clone()
            samples.append(Sample(batch, features, self.method.projector(features)))
        return samples

    def per_image(self, name: str) -> Tensor:
        """One of the method's `per_image` buffers, with every client's rows filled in."""
        if isinstance(self.experiment, Federation):
            return self.experiment.per_image(name)
        return self.method.get_buffer(name)

    def log_histogram(self, name: str, values: Tensor) -> None:
        """To W&B and the report, as `metrics.csv` holds only numbers."""
        import wandb

        self.distributions[name] = values
        numbers = values.cpu().double().numpy(force=True)
        # NumPy cannot cut a range that is only rounding into bins.
        margin = 1e-6 * max(np.abs(numbers).max(), 1)
        bins = np.histogram(numbers, 64, (numbers.min() - margin, numbers.max() + margin))
        publish_media(self._trainer, self.round, {name: wandb.Histogram(np_histogram=bins)})
