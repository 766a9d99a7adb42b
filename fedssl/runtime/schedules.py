"""Values that change from round to round."""

import math
from typing import Literal, NamedTuple

Schedule = Literal["constant", "cosine", "linear"]


class Progress(NamedTuple):
    """How many rounds are done, of how many. Under a plain Trainer a round is an epoch."""

    done: int
    total: int


def interpolate(schedule: Schedule, progress: Progress, first: float, last: float) -> float:
    """A value that is `first` in the first round and, unless constant, `last` in the last."""
    if schedule == "constant" or progress.done == 0:
        return first
    done = min(progress.done, progress.total - 1)
    steps = max(progress.total - 1, 1)
    if schedule == "cosine":
        return last - (last - first) * (math.cos(math.pi * done / steps) + 1) / 2
    return first + (last - first) * done / steps


def rate_factor(schedule: Schedule, progress: Progress, warmup: int, hold: float = 0) -> float:
    """A linear rise over `warmup` rounds, then a decay that ends one round past the last.

    The decay starts only after the share `hold` of the rounds that follow the rise.
    No round has rate zero, which would waste it.
    """
    if progress.done < warmup:
        return (progress.done + 1) / warmup
    start = warmup + int(hold * (progress.total - warmup))
    decay = Progress(max(progress.done - start, 0), progress.total - start + 1)
    return interpolate(schedule, decay, 1.0, 0.0)
