"""`Site`, which is all that an algorithm's hooks can reach on a client."""

import copy
import itertools
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor

from fedssl.data import UNLABELLED, Batches, BatchPlan, Pixels, Views
from fedssl.data.pixels import subset
from fedssl.methods import Method
from fedssl.runtime.devices import to_device
from fedssl.runtime.metrics import Scalar, Tally
from fedssl.runtime.schedules import Progress
from fedssl.runtime.seeding import stream
from fedssl.site.client_trainer import ClientTrainer
from fedssl.site.messages import Client, Message, TrainingLog, Update, unnest
from fedssl.site.passes import FirstPass, cohort_gradient, first_passes
from fedssl.site.stragglers import Stragglers
from fedssl.site.weights import (
    Weights,
    add_to_gradients,
    copy_into,
    difference,
    split_weights,
    weights_of,
)

# The extras of a message tell of the cohort under the prefix COHORT. They hold the results of
# `cohort_mean` and the number of images behind those, or else each client's mean embedding.
COHORT, MEANS, IMAGES, EMBEDDINGS = "cohort", "means", "images", "embeddings"

SomeMethod = TypeVar("SomeMethod", bound=Method)
BeforeStep = Callable[[], object] | None


@dataclass(frozen=True)
class TrainingData:
    """What the clients of one process train with. A `Site` shows only its own client's rows.

    Attributes:
        pixels: All training images.
        labels: For each, the label that training may see, or else `UNLABELLED`.
        public: The public images, which every party has.
        views: The augmentations.
        plan: The size and the number of the batches that a client trains on in one round.
        seed: The run's seed.
        stragglers: Decides which clients stop early.
    """

    pixels: Pixels
    labels: Tensor
    public: Pixels
    views: Views
    plan: BatchPlan
    seed: int
    stragglers: Stragglers

    @cached_property
    def labels_on_host(self) -> Tensor:
        return self.labels.cpu()


class Site:
    """One client's side of an exchange: its images, its model, its state and the server's message.

    An exchange is one request from the server, with the clients' replies. A visit is a client's
    part of a round: it receives the weights, trains and replies.

    The client hooks of an algorithm (`visit`, `download`, `train` and `upload`) are handed one, and
    so is `UpdateStep.at_client`. It is made anew for each exchange, with the model and the state
    already loaded. The server never sees it, and it shows nothing of other clients, so code that
    uses only a `Site` runs unchanged on a real site's machine. Its tensors are on the device that
    trains.

    Attributes:
        client: The `Client` whose side this is.
        received: The server's `Message`. In a simulation other clients get the same tensors, so do
            not change them in place.
        model: The method to train. Its client-local tensors, which are never sent, are this
            client's own. Its shared tensors hold the server's weights, or the client's own from its
            last visit if the algorithm has `keeps_weights`. All clients of a simulation share this
            one object, so a plain attribute on it would pass to the next.
        state: The algorithm's tensors on this client, by name. It is empty on the first visit, and
            what it holds at the end of a visit is there at the next. That needs
            `keeps_state = True` on the algorithm. It never leaves the site.
        step_state: The same for the update steps, each under names of its own.
        is_new: Whether the client kept no model or client-local tensors from an earlier visit. It
            is always true where there are none to keep.
        public: The P x C x H x W public images, which every party has, in the form of `images`. P
            is 0 unless the run has `--data.public_fraction` or `--data.public_source`.
        views: The run's augmentations. `site.views(images, site.rng)` makes one view of each image.
        progress: `done` rounds are finished, of `total`.
        rng: A NumPy generator for the algorithm's draws, fixed by the seed, the round and the
            client. Training has its own, so drawing from this one does not change the batches.
        steps: The optimiser's steps so far in this exchange, less any that fp16 skipped.
        images_seen: The images that those steps trained on.

    Example:
        >>> import torch
        >>> import fedssl
        >>> class TrainsTwiceAtFirst(fedssl.Average):
        ...     keeps_state = True
        ...
        ...     def train(self, site):
        ...         for _ in range(1 if site.state else 2):
        ...             site.fit()
        ...         site.state["last_round"] = torch.tensor(site.progress.done)
    """

    def __init__(
        self,
        client: Client,
        received: Message,
        progress: Progress,
        trainer: ClientTrainer,
        data: TrainingData,
    ) -> None:
        extras = {
            name: t for name, t in received.extras.items() if not name.startswith(f"{COHORT}/")
        }
        self.client, self.progress = client, progress
        self.received = replace(received, extras=extras)
        self.model, self.public, self.views = trainer.model, data.public, data.views
        self.state: Weights = {}
        self.step_state: Weights = {}
        self.is_new = True
        self.rng = stream(data.seed, "site", progress.done, client.id)
        self.steps, self.images_seen = 0, 0

        # The rest is for the package's own use.
        self.trainer, self._data, self._metrics = trainer, data, Tally()
        # Whether the site sends no counts or metrics, as a real one does under privacy.
        self.withholds_log = False
        # The passes that recorded the values of `cohort_mean`, and the bytes that those may keep.
        self.first_passes: list[FirstPass] = []
        self.graph_budget = 0
        # Where a simulation answers for several clients at once, all of those.
        self.played_together: Sequence[Client] = ()
        self._cohort = unnest(COHORT, received.extras)
        self._training_rng = stream(data.seed, "batches", progress.done, client.id)

    @property
    def clients(self) -> Sequence[Client]:
        """Just `[client]`, or all the clients that a simulation trains together as one batch."""
        return self.played_together or [self.client]

    @property
    def images(self) -> Pixels:
        """The client's N x C x H x W training images as uint8, or as floats if they are arrays.

        The images of a large set stay on disk until they are indexed, as in `site.images[:32]`.
        """
        return subset(self._data.pixels, self.client.rows)

    @property
    def labels(self) -> Tensor:
        """The N labels of `images`, with -1 (`UNLABELLED`) wherever training may not see one."""
        return self._data.labels[self.rows]

    @cached_property
    def rows(self) -> Tensor:
        """The N values of `client.rows` as a tensor on the device."""
        return to_device(self.client.rows, self._data.labels.device)

    @property
    def weights(self) -> Weights:
        """The model's shared tensors, by name. They are live, so training changes them."""
        return split_weights(self.model)[0]

    def model_as(self, cls: type[SomeMethod]) -> SomeMethod:
        """Returns `model`, typed as this class, which is usually the algorithm's `needs_method`."""
        assert isinstance(self.model, cls)
        return self.model

    def precision(self) -> AbstractContextManager[None]:
        """Returns a context within which networks run in the precision of training."""
        return self.trainer.precision.forward_context()

    def load(self, weights: Weights) -> None:
        """Copies these tensors into the model, by name. They may be only some of its tensors."""
        copy_into(weights_of(self.model), weights)

    def some_images(self, count: int) -> Tensor:
        """Returns `count` of `images` as one tensor, drawn by `rng`; all if there are fewer."""
        return subset(self._data.pixels, self.rng.permutation(self.client.rows)[:count])[:]

    def change(self) -> Weights:
        """Returns the model's weights minus those received, which is an update's `delta`."""
        return difference(weights_of(self.model), self.received.weights)

    def training_log(self) -> TrainingLog:
        """Returns the counts and metrics of this exchange, which travel beside the update."""
        if self.withholds_log:
            return TrainingLog.withheld(self.client)
        log = TrainingLog.of(self.clients, self.images_seen, self._metrics.means())
        return replace(log, is_sum=bool(self.played_together))

    def batches(self) -> Batches:
        """Returns the very batches, with their views, that the next `fit` will train on.

        Iterate over the result to get each `Batch`. That does not change what `fit` sees.
        """
        batches = self._draw_batches(self._data.labels, copy.deepcopy(self._training_rng))
        return replace(batches, repeats=True)

    def fresh_batches(self) -> Batches:
        """Returns as many batches as one `fit` takes, but drawn by `rng` and so new each time."""
        return self._draw_batches(self._data.labels, self.rng)

    def fit(self, *, labels: Tensor | None = None, before_step: BeforeStep = None) -> None:
        """Trains the model for the run's local epochs or steps, with a new optimiser.

        It may be called several times in a visit, and draws new batches each time.

        Args:
            labels: N labels, one for each of `images`, to train on in place of `site.labels`.
            before_step: Called without arguments before each of the optimiser's steps. It may
                change the parameters' gradients, which are free of any loss scale by then.
        """
        all_labels = self._data.labels
        if labels is not None:
            all_labels = torch.full_like(all_labels, UNLABELLED)
            all_labels[self.rows] = labels
            self.first_passes = []  # their batches have other labels
        batches = self._draw_batches(all_labels, self._training_rng)
        if not batches:
            return
        if self.is_new and not self.images_seen:
            self.model.on_first_visit()
        images, skipped_before = sum(map(len, batches.steps)), self.trainer.skipped_steps
        self._metrics.add(self._fit_with_cohort(batches, before_step), images)
        skipped = self.trainer.skipped_steps - skipped_before
        if self.trainer.fp16:
            self._metrics.add({"train/skipped_share": skipped / len(batches)}, len(batches))
        self.steps += len(batches) - skipped
        self.images_seen += images

    def _fit_with_cohort(self, batches: Batches, before_step: BeforeStep) -> dict[str, Scalar]:
        """Trains on the batches, and returns the metrics.

        The loss may need values from the round's other clients (the cohort), which came with the
        server's message: their mean embeddings, or the results of `cohort_mean`. Those results were
        computed at the global weights, and are out of date after one step. So the loss gets them
        directly only if the visit has a single step.
        """
        passes, self.first_passes = self.first_passes, []
        if self.model.meets_cohort:
            self.model.verifier.meet(self._cohort.get(EMBEDDINGS))
        with ExitStack() as stack:
            if IMAGES in self._cohort:
                self.trainer.cohort.fill(unnest(MEANS, self._cohort), self._cohort[IMAGES])
                if self._data.plan.steps != 1:
                    return self._fit_in_plain_steps(batches, before_step, passes)
                stack.enter_context(self.model.using(cohort=self.trainer.cohort))
            if passes and passes[0].tape:
                stack.enter_context(passes[0].tape.playing())
            return self.trainer.fit(
                self._with_views_of(passes, batches), self.progress, before_step
            )

    def _fit_in_plain_steps(
        self, batches: Batches, before_step: BeforeStep, passes: list[FirstPass]
    ) -> dict[str, Scalar]:
        """Trains on the client's own loss, corrects the last step, and returns the metrics.

        The correction is the gradient of the loss with the results of `cohort_mean`, minus the
        gradient without them. It is large, and most of it cancels in the sum over the clients. So
        it is computed once, at the global weights, multiplied by the number of steps, and added
        only to the last step, where it cannot affect later ones.

        `passes` holds the batches on which the client computed its values for `cohort_mean` earlier
        in this round. If it is empty, the first of `batches` are used.
        """
        self.trainer.start_round(self.progress)
        passes = passes or list(first_passes(replace(batches, repeats=True)))
        logged, step_numbers = Tally(), itertools.count(1)
        gradients = cohort_gradient(self.trainer, passes, logged)

        def add_cohort_gradient() -> None:
            if next(step_numbers) == len(batches) and gradients:
                add_to_gradients(gradients, list(gradients.values()), len(batches))
            if before_step:
                before_step()

        if len(passes) == len(batches) and passes[0].tape:
            batches = self._with_views_of(passes, batches)
        return self.trainer.fit(batches, self.progress, add_cohort_gradient) | logged.means()

    def _with_views_of(self, passes: list[FirstPass], batches: Batches) -> Batches:
        """Returns the batches, set to reuse the views from the earlier forward `passes`, if any.

        Those passes computed the client's values for `cohort_mean`, before training.
        """
        if passes and passes[0].rng:
            self._training_rng = passes[0].rng  # a later fit must not draw those views again
        return replace(batches, made=[first.batch for first in passes])

    def _draw_batches(self, labels: Tensor, rng: np.random.Generator) -> Batches:
        """Returns the batches of one fit. `labels` has one for each image of the training set."""
        data, client_index = self._data, self.client.id
        # The usual labels have a copy on the CPU, which can be read without a wait.
        readable_labels = data.labels_on_host if labels is data.labels else labels
        steps = data.plan.draw(self.model.training_rows(self.client.rows, readable_labels), rng)
        steps = steps[: data.stragglers.steps_taken(len(steps), self.progress.done, client_index)]
        crops = self.model.crops_at(data.views.scale(self.progress))
        return Batches(data.pixels, steps, data.views, rng, client_index, labels, crops)


# What a client is asked to run in one exchange, such as an algorithm's `visit`.
SiteTask = Callable[[Site], Update]
