"""Schedules for values that change from round to round, such as learning rates."""

import math
from typing import Literal, NamedTuple

Schedule = Literal["constant", "cosine", "linear"]


class Progress(NamedTuple):
    """How far a run has come. Under a plain Trainer, each epoch counts as a round.

    Attributes:
        done: The number of rounds that are finished, so 0 during the first.
        total: The number of rounds in the whole run.
    """

    done: int
    total: int


def interpolate(schedule: Schedule, progress: Progress, first: float, last: float) -> float:
    """Returns this round's value, on the way from `first` in the first round to `last` in the last.

    A constant schedule stays at `first`.
    """
    if schedule == "constant" or progress.done == 0:
        return first
    done = min(progress.done, progress.total - 1)
    steps = max(progress.total - 1, 1)
    if schedule == "cosine":
        return last - (last - first) * (math.cos(math.pi * done / steps) + 1) / 2
    return first + (last - first) * done / steps


def rate_factor(schedule: Schedule, progress: Progress, warmup: int, hold: float = 0) -> float:
    """Returns the factor on a learning rate in this round, above 0 and up to 1.

    It rises linearly over `warmup` rounds, stays at 1 for the share `hold` of the remaining rounds,
    and then falls by the schedule. It would reach zero one round past the last, so no round is
    wasted.
    """
    if progress.done < warmup:
        return (progress.done + 1) / warmup
    decay_start = warmup + int(hold * (progress.total - warmup))
    decay = Progress(max(progress.done - decay_start, 0), progress.total - decay_start + 1)
    return interpolate(schedule, decay, 1.0, 0.0)
