"""The settings by which a federation controls a method while a client trains it."""

from collections.abc import Callable
from dataclasses import dataclass, field

from torch import Tensor

from fedssl.data import Batch
from fedssl.methods.cohort import Cohort
from fedssl.runtime.metrics import Tally
from fedssl.runtime.schedules import Progress


@dataclass(frozen=True)
class Context:
    """What a federation gives a method through `method.use(context)`.

    The default context is that of a method under a plain Lightning Trainer.

    Attributes:
        progress: The round to which the whole fit belongs. If it is None, each epoch counts as a
            round.
        tally: Collects each step's metrics, in place of Lightning's slower `self.log`.
        loss: A function that is called in place of `method.loss`. It computes the same loss, but
            compiled or shared among ranks.
        cohort: The object that answers the loss's calls of `method.cohort_mean`.
    """

    progress: Progress | None = None
    tally: Tally | None = None
    loss: Callable[[Batch], Tensor] | None = None
    cohort: Cohort = field(default_factory=Cohort)
