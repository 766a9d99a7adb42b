"""How a client trains with what it was told of its cohort."""

import itertools
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import replace

from fedssl.data import Batches, BatchPlan
from fedssl.runtime.metrics import Scalar, Tally
from fedssl.runtime.schedules import Progress
from fedssl.site.client_trainer import ClientTrainer
from fedssl.site.messages import unnest
from fedssl.site.passes import FirstPass, cohort_gradient, first_passes
from fedssl.site.weights import Weights, add_to_gradients

# A message has these under COHORT: the results of `cohort_mean` and the images that they are over,
# or else each client's mean embedding.
COHORT, MEANS, IMAGES, EMBEDDINGS = "cohort", "means", "images", "embeddings"

BeforeStep = Callable[[], object] | None


def fit_with_cohort(
    trainer: ClientTrainer,
    batches: Batches,
    progress: Progress,
    before_step: BeforeStep,
    told: Weights,
    passes: Sequence[FirstPass],
    plan: BatchPlan,
) -> dict[str, Scalar]:
    """The cohort's means hold only at the global weights, so later steps go without them."""
    if trainer.model.meets_cohort:
        trainer.model.verifier.meet(told.get(EMBEDDINGS))
    if IMAGES not in told:
        return _fit(trainer, batches, progress, before_step, passes)
    trainer.cohort.fill(unnest(MEANS, told), told[IMAGES])
    if plan.steps != 1:
        return _fit_in_plain_steps(trainer, batches, progress, before_step, passes)
    with trainer.model.using(cohort=trainer.cohort):
        return _fit(trainer, batches, progress, before_step, passes)


def _fit(
    trainer: ClientTrainer,
    batches: Batches,
    progress: Progress,
    before_step: BeforeStep,
    passes: Sequence[FirstPass],
) -> dict[str, Scalar]:
    tape = passes[0].tape if passes else None
    with tape.playing() if tape else ExitStack():
        return trainer.fit(replace(batches, made=[p.batch for p in passes]), progress, before_step)


def _fit_in_plain_steps(
    trainer: ClientTrainer,
    batches: Batches,
    progress: Progress,
    before_step: BeforeStep,
    passes: Sequence[FirstPass],
) -> dict[str, Scalar]:
    """Each client's share of the cohort's gradient is large, and most of it cancels in the sum.
    So it joins only the last step, where it can lead no other astray, with the weight of all."""
    trainer.start(progress)
    passes = passes or list(first_passes(replace(batches, repeats=True)))
    logged, taken = Tally(), itertools.count(1)
    gradients = cohort_gradient(trainer, passes, logged)

    def correct() -> None:
        if next(taken) == len(batches) and gradients:
            add_to_gradients(gradients, list(gradients.values()), len(batches))
        if before_step:
            before_step()

    if len(passes) == len(batches) and passes[0].tape:
        batches = replace(batches, made=[first.batch for first in passes])
    return trainer.fit(batches, progress, correct) | logged.means()
