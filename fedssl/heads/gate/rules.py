"""The numbers that both halves of the gate go by."""

import torch
from torch import Tensor

MIN_GROUPS = 10
# Every label-weighted sum over an intake gets the variance of so many more groups.
JITTER_GROUPS = 2
# An intake that spans sites is known by one of so many slots, in which the sites count its images.
SLOTS = 1024

# The ways in which a cell can change: its image is new, its image's intake has had no such column,
# or it has. Each kind waits by itself, or a sum over one kind could be taken out of another.
NEW, FILLED, CORRECTED = range(3)

# The edges of the bins for the binary logarithm of how far a number lies from its mean.
DEVIATIONS = torch.arange(-40, 40.5, 0.5, dtype=torch.float64)


def jitter_scales(deviations: Tensor) -> Tensor:
    """Returns the size of one group's value for each column, from a histogram of deviations.

    It weighs each deviation by its square, so that a column that is all zeros but for one patient
    gets the size of that patient's value, and not the far smaller standard deviation.
    """
    squares = 4 ** ((DEVIATIONS[1:] + DEVIATIONS[:-1]) / 2)
    counts = deviations.round()
    return (counts @ squares.square() / (counts @ squares)).nan_to_num().sqrt()


def still_needed(amounts: Tensor, groups: Tensor) -> float:
    """Returns the share of its jitter that a site must add, given how much of a class it has.

    Jitter stands in for more groups beside the largest. Those that the site really has in the same
    intake hide that one as well, and it needs nobody's word for them.
    """
    totals = torch.zeros_like(amounts).index_add(0, groups.unique(return_inverse=True)[1], amounts)
    others = float((totals / totals.max()).square().sum()) - 1 if totals.any() else 0
    return max(1 - others / JITTER_GROUPS, 0) ** 0.5
