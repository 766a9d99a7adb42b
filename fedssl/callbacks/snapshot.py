"""Defines `Snapshot`, which is what a measure sees of a run after some round.

A *measure* is a callback that evaluates the model. All measures of a round share one snapshot, so
each image's features are computed only once.
"""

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

# `sample_batches` has at most so many batches and images. Each batch keeps the views' pixels of
# only its first `_KEPT_IMAGES` images.
_SAMPLE_BATCHES = 16
_SAMPLE_IMAGES = 2048
_KEPT_IMAGES = 2

# A frozen encoder's features, by the run's `Federation`. They last for the whole run.
_FROZEN_FEATURES: WeakKeyDictionary[object, Features] = WeakKeyDictionary()


class Sample(NamedTuple):
    """One batch of N images, and what the model makes of its views.

    Attributes:
        batch: The batch. To save memory, its `views` hold only the first two of the N images.
        features: The 2N x D features: those of all first views, and then those of all second views.
        projections: The projections of these features, in the same order.
    """

    batch: Batch
    features: Tensor
    projections: Tensor


def method_of(trainer: Trainer) -> Method:
    """Returns the global model of a federation, or the method that is trained on pooled data."""
    module = trainer.lightning_module
    return module.method if isinstance(module, Federated) else cast(Method, module)


def scored_models(trainer: Trainer) -> dict[str, Method]:
    """Returns the models to measure, by name: the global one, or those that the algorithm names."""
    module = trainer.lightning_module
    if isinstance(module, Federated):
        return module.algorithm.scored_models(module)
    return {"global": method_of(trainer)}


def experiment_of(trainer: Trainer) -> Federation | Pooled:
    """Returns the `Federation` or the `Pooled` module that holds the run's data, views and seed.

    On a deployment's server, that module has no images.
    """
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
    """One model of a run, as it stands after `round` rounds. `Measure.measure` is handed one.

    Attributes:
        round: How many rounds are done. It is 0 before any training.
        rounds: How many rounds the run is to have.
        is_last: Whether the run ends with this round. If a callback stops the run after the
            measures, this becomes true only then.
        method: The model, in eval mode while a measure runs.
        data: The `ImageData`.
        experiment: The `Federation`, or the `Pooled` data module.
        is_private: Whether the run or its head has differential privacy. No training image and no
            statistic of a single client may then be shown.
        is_first_rank: Whether this process is the one that prints and writes files.
        distributions: What measures have given to `log_histogram`, by name.
        cache: The encoder's `Features`, which are computed when they are first asked for.
        is_rough: Whether the features are in bf16 to save time, as this is not the last round. If a
            callback stops the run here after all, the round is measured again in float32.
        classifier: The run's classifier, once `FederatedClassifier` has fitted it. It stays None if
            the run keeps the head on its first, frozen encoder instead.

    Example:
        ```python
        import torch

        import fedssl


        class NearestMean(fedssl.callbacks.Measure):
            def measure(self, snapshot):
                train, labels = snapshot.labelled("train")
                test, truths = snapshot.labelled("test")
                classes = labels.unique()
                means = torch.stack([train[labels == c].mean(0) for c in classes])
                guesses = classes[torch.cdist(test, means).argmin(1)]
                return {"means/accuracy": (guesses == truths).float().mean()}
        ```
    """

    def __init__(self, trainer: Trainer, round: int, method: Method) -> None:
        self.round, self.rounds = round, trainer.max_epochs or 0
        self.is_last = round == self.rounds or trainer.should_stop
        self.method, self.experiment = method, experiment_of(trainer)
        self.data = self.experiment.data
        self._trainer, self.is_first_rank = trainer, trainer.is_global_zero
        has_private_head = any(getattr(c, "is_private", False) for c in trainer.callbacks)  # type: ignore[attr-defined]
        self.is_private = bool(getattr(self.experiment, "privacy", None)) or has_private_head
        self.distributions: dict[str, Tensor] = {}
        self.classifier: Classifier | None = None
        is_from_scratch = method.adapter.trains and not method.origin.is_trained
        self.is_rough = is_from_scratch and not self.is_last and _trains_in_bf16_on_a_cpu(trainer)
        self.cache = self._make_cache(trainer)

    def say(self, line: str) -> None:
        """Prints a line, once even if the run has several processes."""
        if self.is_first_rank:
            print(line, flush=True)

    def features(self, split: Split, limit: int | None = None) -> Tensor:
        """Returns the N x D features of a split's images, upright and unaugmented.

        Args:
            split: `train`, `val` or `test`.
            limit: How many of the split's first images to take; by default all.
        """
        return self.cache.of(split, torch.arange(len(getattr(self.data, split)))[:limit])

    def labelled(
        self, split: Split, limit: float | None = None, hidden_labels: bool = False
    ) -> tuple[Tensor, Tensor]:
        """Returns the N x D features and the N labels of a split's labelled images.

        For data with findings or numbers, the labels are N x C values, with NaN where one is
        missing.

        Args:
            split: `train`, `val` or `test`.
            limit: How many of the first labelled images to take; by default all. A value up to 1 is
                a fraction.
            hidden_labels: Whether the training labels that `--data.label_fraction` hides count too.
        """
        return self.cache.labelled(split, self.labelled_rows(split, limit, hidden_labels))

    def labelled_rows(
        self, split: Split, limit: float | None = None, hidden_labels: bool = False
    ) -> Tensor:
        """Returns the indices in the split of the images that `labelled` gives."""
        visible = None if hidden_labels else self.experiment.visible_labels
        return labelled_rows(self.data, split, visible, limit)

    @cached_property
    def sample_batches(self) -> list[Sample]:
        """A few batches, each from one client as in training, with the same views in each round."""
        run, rng = self.experiment, stream(self.experiment.seed, "sample batches")
        samples = []
        for client, rows in self._sample_pools(rng):
            chosen = rng.permutation(rows)[: run.plan.batch_size]
            (batch,) = Batches(run.pixels, [chosen], run.views, rng, client)
            features = self.method.encoder(batch.views.flatten(0, 1))
            # The pixels of all these views would take gigabytes at 224 pixels.
            batch.views = batch.views[:, :_KEPT_IMAGES].clone()
            samples.append(Sample(batch, features, self.method.projector(features)))
        return samples

    def per_image(self, name: str) -> Tensor:
        """Returns one of the method's `per_image` buffers, with every client's rows filled in."""
        if isinstance(self.experiment, Federation):
            return self.experiment.per_image(name)
        return self.method.get_buffer(name)

    def log_histogram(self, name: str, values: Tensor) -> None:
        """Sends a histogram of the values to W&B, as `metrics.csv` holds only single numbers."""
        import wandb

        self.distributions[name] = values
        numbers = values.cpu().double().numpy(force=True)
        # NumPy cannot cut a range that is only rounding into bins.
        margin = 1e-6 * max(np.abs(numbers).max(), 1)
        bins = np.histogram(numbers, 64, (numbers.min() - margin, numbers.max() + margin))
        publish_media(self._trainer, self.round, {name: wandb.Histogram(np_histogram=bins)})

    def _make_cache(self, trainer: Trainer) -> Features:
        """Returns the lazily computed `Features`. A frozen encoder's are shared by all rounds."""
        method = self.method
        # Later runs start from a pretrained encoder as it was at the start or is at the end.
        is_kept = method.origin.is_trained and (self.round == 0 or self.is_last)
        cache = Features(method.encoder, self.data, Ranks.of(trainer), is_kept)
        cache.in_bf16 |= self.is_rough
        if not method.adapter.trains and method is method_of(trainer):
            return _FROZEN_FEATURES.setdefault(self.experiment, cache)
        return cache

    def _sample_pools(self, rng: np.random.Generator) -> list[tuple[int, np.ndarray]]:
        """Returns, for each sample batch, a client's index and the rows to draw the batch from."""
        run = self.experiment
        count = max(min(_SAMPLE_BATCHES, _SAMPLE_IMAGES // run.plan.batch_size), 1)
        if isinstance(run, Federation):
            chosen = rng.permutation(len(run.clients))[:count]
            return [(int(client), run.clients[client].rows) for client in chosen]
        shuffled = rng.permutation(len(self.data.train))
        count = min(count, len(shuffled) // 2, len(run.plan.split(shuffled)))
        return [(0, part) for part in np.array_split(shuffled, count)]
