"""The passes of a loss beside the training steps, which `Method.cohort_mean` needs.

1. `try_loss` finds out, before the run, which values the loss gives to `cohort_mean`.
2. `record` computes a client's values in each round, for the server to average.
3. `cohort_gradient` computes what those means add to the gradient, if a visit has several steps.

None of them takes a step, or leaves a trace in the model's buffers or in the random generators.
"""

import copy
import itertools
import warnings
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace

import numpy as np
import torch
from lightning.pytorch.utilities.seed import isolate_rng
from torch import Tensor, nn

from fedssl.data import UNLABELLED, Batch, Batches
from fedssl.methods import Method
from fedssl.methods.cohort import Cohort, Recording
from fedssl.runtime.metrics import Tally
from fedssl.runtime.schedules import Progress
from fedssl.site.client_trainer import ClientTrainer
from fedssl.site.loss_runners import average_gradients
from fedssl.site.tape import Tape
from fedssl.site.weights import Weights, copy_into

# A long visit takes the cohort's part of the loss on its first batches alone.
_MAX_BATCHES = 16


@dataclass(frozen=True)
class Trial:
    """What a loss asks for and logs, as found on a made-up batch.

    Every party finds the same, and from nobody's images.

    Attributes:
        values: Zeros in the shape of each value that it gives to `cohort_mean`, by name.
        bounds: The largest norm that each value can have, where the loss says so.
        metrics: The names of the metrics that it tracks or logs.
    """

    values: Weights
    bounds: dict[str, float | None]
    metrics: list[str]


@dataclass(frozen=True)
class FirstPass:
    """A batch on which a client has recorded its values, kept so that training can use it again.

    Attributes:
        batch: The batch, with its views.
        tape: The encoder's pass over it, if there was memory to keep that.
        rng: The generator that drew the views of this batch and of the others in its visit.
    """

    batch: Batch
    tape: Tape | None = None
    rng: np.random.Generator | None = None


def try_loss(method: Method) -> Trial:
    """Runs the loss of a copy of the method on two random images, and returns what it asked for.

    An error is passed over, since training will meet it again with a plain traceback.
    """
    model, recording, spec = copy.deepcopy(method).train(), Recording(), method.spec
    rows = torch.arange(2, device=model.device)
    with (
        _outside_a_step(model) as logged,
        model.using(progress=Progress(0, 1), cohort=recording),
        torch.no_grad(),
        warnings.catch_warnings(action="ignore"),
        suppress(Exception),
    ):
        views, *more = (
            torch.rand(crops.count, 2, *spec.view_shape(crops.size), device=rows.device)
            for crops in model.crops_at(1)
        )
        labels = torch.full_like(rows, 0 if spec.labelled else UNLABELLED)
        model.loss(Batch(views, rows, labels, rows[0], tuple(more)))
    values = {name: torch.zeros_like(value) for name, value in recording.values.items()}
    return Trial(values, recording.bounds, sorted({*model.take_tracked(), *logged}))


def first_passes(batches: Batches) -> Iterator[FirstPass]:
    """Yields the batches on which a visit takes the cohort's part of the loss."""
    return map(FirstPass, itertools.islice(batches, _MAX_BATCHES))


def record(
    trainer: ClientTrainer, batches: Batches, graph_budget: int
) -> tuple[Weights, list[FirstPass]]:
    """Returns the mean over the batches of each value of `cohort_mean`, and the passes made.

    The passes keep the encoder's graphs until those fill `graph_budget` bytes.
    """
    model, values, passes = trainer.model, Tally(), []
    batches = replace(batches, rng=copy.deepcopy(batches.rng), repeats=False)
    with _outside_a_step(model):
        for first in first_passes(batches):
            recording = Recording()
            tape = Tape(model.encoder, is_checked=True) if graph_budget > 0 else None
            with (
                _buffers_restored(model),
                model.using(cohort=recording),
                tape.playing() if tape else torch.no_grad(),
                trainer.precision.forward_context(),
            ):
                trainer.eager_loss(first.batch)
            values.add(recording.values, len(first.batch))
            passes.append(FirstPass(first.batch, tape, batches.rng))
            graph_budget -= tape.nbytes if tape else 0
    model.take_tracked()
    return {name: torch.as_tensor(mean) for name, mean in values.means().items()}, passes


def cohort_gradient(
    trainer: ClientTrainer, passes: Sequence[FirstPass], logged: Tally
) -> dict[nn.Parameter, Tensor]:
    """Returns what the cohort adds to the mean gradient of these batches, at the present weights.

    That is the gradient of the loss with `trainer.cohort`, minus that of the loss without a cohort.
    The two share one pass through the encoder. The metrics that only the first tracks go to
    `logged`.
    """
    model, images = trainer.model, sum(len(first.batch) for first in passes)

    def backward(batch: Batch, cohort: Cohort, factor: float) -> dict[str, Tensor]:
        with _buffers_restored(model), model.using(cohort=cohort):
            # Without the Trainer's loss scale, fp16 would lose small gradients.
            with ExitStack() if trainer.fp16 else trainer.precision.forward_context():
                loss = trainer.eager_loss(batch)
            (factor * loss).backward()
        return model.take_tracked()

    with _outside_a_step(model):
        for first in passes:
            tape, share = first.tape or Tape(model.encoder), len(first.batch) / images
            with tape.deferring_backward():
                with isolate_rng(include_cuda=model.device.type == "cuda"), tape.playing():
                    tracked_alone = backward(first.batch, Cohort(), -share)
                with tape.playing():
                    tracked = backward(first.batch, trainer.cohort, share)
            only_with_cohort = {
                name: value.detach() for name, value in tracked.items() if name not in tracked_alone
            }
            logged.add(only_with_cohort, len(first.batch))
    average_gradients(model, trainer.sharing_batches)
    gradients = {p: p.grad for p in model.parameters() if p.grad is not None}
    model.zero_grad()
    return gradients


@contextmanager
def _outside_a_step(model: Method) -> Iterator[list[str]]:
    """Lets the loss run outside a training step, and restores the random generators after.

    Lightning's `log` would raise there, so it is replaced by one that lists the names it is given.
    That list is what the block gets.
    """
    names: list[str] = []

    def note(name: str, *args: object, **kwargs: object) -> None:
        # Lightning gives a metric that is logged for both steps and epochs two more names.
        is_forked = kwargs.get("on_epoch") and kwargs.get("on_step") is not False
        names.extend([name, f"{name}_step", f"{name}_epoch"] if is_forked else [name])

    vars(model)["log"] = note
    try:
        with isolate_rng(include_cuda=model.device.type == "cuda"):
            yield names
    finally:
        del vars(model)["log"]


@contextmanager
def _buffers_restored(model: Method) -> Iterator[None]:
    saved = {name: buffer.clone() for name, buffer in model.named_buffers()}
    yield
    copy_into({name: buffer.data for name, buffer in model.named_buffers()}, saved)
