"""A client's side of one exchange."""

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

# A message has these under COHORT: the results of `cohort_mean` and the images that they are over,
# or else each client's mean embedding.
COHORT, MEANS, IMAGES, EMBEDDINGS = "cohort", "means", "images", "embeddings"

Kind = TypeVar("Kind", bound=Method)
BeforeStep = Callable[[], object] | None


@dataclass(frozen=True)
class TrainingData:
    """What clients train with, on the device. A `Site` shows only its own rows."""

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
    """All that an algorithm's client-side hooks can reach. None of it is another client's.

    Attributes:
        client: Its id and rows.
        received: The server's message. Other clients get the same tensors: do not change them.
        model: The method, with the client's local state. Its other weights are the client's own
            last ones if the algorithm has `keeps_weights`, and otherwise those received.
        state: The algorithm's tensors on this client, empty at first. Needs `keeps_state`.
        step_state: The same for the update steps, each under names of its own.
        is_new: Whether the client kept no model or local state from an earlier round.
        public: The public images, as uint8.
        views: The run's augmentations.
        progress: How many rounds are done, of how many.
        rng: For the algorithm's draws. Training has its own, so drawing does not change it.
        steps: The training steps taken so far in this exchange. One that fp16 skipped is none.
        first_passes: What is kept from recording the values of `cohort_mean`, for the next fit.
        graph_budget: The bytes that those may take.
        together: Where a simulation answers for several clients at once, all of those.
    """

    def __init__(
        self,
        client: Client,
        received: Message,
        progress: Progress,
        trainer: ClientTrainer,
        data: TrainingData,
    ) -> None:
        own = {k: t for k, t in received.extras.items() if not k.startswith(f"{COHORT}/")}
        self.client, self.received, self.progress = client, replace(received, extras=own), progress
        self.model, self.public, self.views = trainer.model, data.public, data.views
        self.state: Weights = {}
        self.step_state: Weights = {}
        self.is_new, self.withholds_log = True, False
        self.rng = stream(data.seed, "site", progress.done, client.id)
        self.steps, self.images_seen, self.logged = 0, 0, Tally()
        self.trainer, self._data = trainer, data
        self.first_passes: list[FirstPass] = []
        self.graph_budget = 0
        self.together: Sequence[Client] = ()
        self._cohort = unnest(COHORT, received.extras)
        self._training_rng = stream(data.seed, "batches", progress.done, client.id)

    @property
    def clients(self) -> Sequence[Client]:
        """Those that it answers for."""
        return self.together or [self.client]

    @property
    def images(self) -> Pixels:
        """The client's images, as uint8. Those of a large set are read only when indexed."""
        return subset(self._data.pixels, self.client.rows)

    @property
    def labels(self) -> Tensor:
        """The labels of those images that training may see; `UNLABELLED` elsewhere."""
        return self._data.labels[self.rows]

    @cached_property
    def rows(self) -> Tensor:
        """`client.rows` on the device, where indexing with them makes nothing wait."""
        return to_device(self.client.rows, self._data.labels.device)

    @property
    def weights(self) -> Weights:
        """The model's live tensors, without the client-local ones."""
        return split_weights(self.model)[0]

    def model_as(self, cls: type[Kind]) -> Kind:
        """`model`, typed as the algorithm's `needs_method`."""
        assert isinstance(self.model, cls)
        return self.model

    def precision(self) -> AbstractContextManager[None]:
        """Within it, networks run in the precision that they have in training."""
        return self.trainer.precision.forward_context()

    def load(self, weights: Weights) -> None:
        """Copy these tensors, which may be only some, into the model."""
        copy_into(weights_of(self.model), weights)

    def some_images(self, count: int) -> Tensor:
        """Up to so many of `images`, drawn at random."""
        return subset(self._data.pixels, self.rng.permutation(self.client.rows)[:count])[:]

    def change(self) -> Weights:
        """The model's weights minus those received."""
        return difference(weights_of(self.model), self.received.weights)

    def log(self) -> TrainingLog:
        if self.withholds_log:
            return TrainingLog.withheld(self.client)
        log = TrainingLog.of(self.clients, self.images_seen, self.logged.means())
        return replace(log, is_sum=bool(self.together))

    def batches(self) -> Batches:
        """The very batches that the next `fit` trains on."""
        return replace(
            self._draw(self._data.labels, copy.deepcopy(self._training_rng)), repeats=True
        )

    def fresh_batches(self) -> Batches:
        """As many batches as one fit takes, but others each time."""
        return self._draw(self._data.labels, self.rng)

    def fit(self, *, labels: Tensor | None = None, before_step: BeforeStep = None) -> None:
        """Train the model for the run's local epochs or steps, with a new optimiser.

        Args:
            labels: One for each of `images`, in place of the visible ones.
            before_step: Called before each optimiser step, to change the unscaled gradients.
        """
        visible = self._data.labels
        if labels is not None:
            visible = torch.full_like(visible, UNLABELLED)
            visible[self.rows] = labels
            self.first_passes = []  # their batches have other labels
        batches = self._draw(visible, self._training_rng)
        if not batches:
            return
        if self.is_new and not self.images_seen:
            self.model.on_first_visit()
        images, earlier = sum(map(len, batches.steps)), self.trainer.skipped
        self.logged.add(self._fit_with_cohort(batches, before_step), images)
        skipped = self.trainer.skipped - earlier
        if self.trainer.half:
            self.logged.add({"train/skipped_share": skipped / len(batches)}, len(batches))
        self.steps += len(batches) - skipped
        self.images_seen += images

    def _fit_with_cohort(self, batches: Batches, before_step: BeforeStep) -> dict[str, Scalar]:
        """The cohort's means hold only at the global weights, so later steps go without them."""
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
            return self.trainer.fit(self._reusing(passes, batches), self.progress, before_step)

    def _fit_in_plain_steps(
        self, batches: Batches, before_step: BeforeStep, passes: list[FirstPass]
    ) -> dict[str, Scalar]:
        """Each client's share of the cohort's gradient is large, and most of it cancels in the sum.
        So it joins only the last step, where it can lead no other astray, with the weight of all.
        """
        self.trainer.start(self.progress)
        passes = passes or list(first_passes(replace(batches, repeats=True)))
        logged, taken = Tally(), itertools.count(1)
        gradients = cohort_gradient(self.trainer, passes, logged)

        def correct() -> None:
            if next(taken) == len(batches) and gradients:
                add_to_gradients(gradients, list(gradients.values()), len(batches))
            if before_step:
                before_step()

        if len(passes) == len(batches) and passes[0].tape:
            batches = self._reusing(passes, batches)
        return self.trainer.fit(batches, self.progress, correct) | logged.means()

    def _reusing(self, passes: list[FirstPass], batches: Batches) -> Batches:
        """Returns the batches with the views that the first passes made, if there were any."""
        if passes and passes[0].rng:
            self._training_rng = passes[0].rng  # a later fit must not draw those views again
        return replace(batches, made=[first.batch for first in passes])

    def _draw(self, labels: Tensor, rng: np.random.Generator) -> Batches:
        data = self._data
        readable = data.labels_on_host if labels is data.labels else labels
        steps = data.plan.draw(self.model.training_rows(self.client.rows, readable), rng)
        steps = steps[: data.stragglers.steps_taken(len(steps), self.progress.done, self.client.id)]
        crops = self.model.crops_at(data.views.scale(self.progress))
        return Batches(data.pixels, steps, data.views, rng, self.client.id, labels, crops)


SiteTask = Callable[[Site], Update]
