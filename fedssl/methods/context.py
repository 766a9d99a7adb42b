"""What whoever trains a method hands it."""

from collections.abc import Callable
from dataclasses import dataclass, field

from torch import Tensor

from fedssl.data import Batch
from fedssl.methods.cohort import Cohort
from fedssl.runtime.metrics import Tally
from fedssl.runtime.schedules import Progress


@dataclass(frozen=True)
class Context:
    """Given with `method.use(context)`. The empty one is that of a plain Trainer.

    Attributes:
        progress: The round that the whole fit belongs to. Without it, each epoch is a round.
        tally: Takes each step's metrics, in place of Lightning's slower `self.log`.
        loss: Is called in place of `method.loss`: the same, compiled or shared among ranks.
        cohort: Answers `method.cohort_mean`.
    """

    progress: Progress | None = None
    tally: Tally | None = None
    loss: Callable[[Batch], Tensor] | None = None
    cohort: Cohort = field(default_factory=Cohort)
