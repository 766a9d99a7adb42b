"""The constants and formulas that the server's and the sites' sides of the gate share.

A *group* is the images of one patient, slide or scene. An *intake* is a batch of images that joins
the sums together, and *jitter* is secret noise on their targets. `fedssl.heads.gate` says more.
"""

import torch
from torch import Tensor

from fedssl.heads.tallies import bin_centres

# An intake, or a batch of corrections, must touch at least this many groups.
MIN_GROUPS = 10
# Jitter gives every label-weighted sum over an intake the variance of this many more groups.
JITTER_GROUPS = 2
# There is room for this many intakes that span sites, in each kind of ledger.
SLOTS = 1024

# A site has a ledger for the labels that are fitted, one for the unlabelled images, and one for
# each held-out split.
LABELS, UNLABELLED = "labels", "unlabelled"
HELD_OUT = "val", "test"
LEDGER_KINDS = LABELS, UNLABELLED, *HELD_OUT

# A cell is one image's value in one column of labels. It can change in three ways:
# - NEW: its image is not in the ledger.
# - FILLED: its image is, but that image's intake has never had this column.
# - CORRECTED: the intake has the column, and the value differs from the admitted one.
# Each kind of change waits by itself, or a sum over one could be subtracted from another.
NEW, FILLED, CORRECTED = range(3)

# The edges of the bins for the binary logarithm of how far a number lies from its column's mean.
LOG_DEVIATION_EDGES = torch.arange(-40, 40.5, 0.5, dtype=torch.float64)


def jitter_scales(deviations: Tensor) -> Tensor:
    """Returns the size of the jitter for each column of numbers, from its histogram of deviations.

    The size is a root mean square in which each deviation is weighted by its own square. A column
    that is all zeros but for one patient so gets the size of that patient's value, and not the far
    smaller standard deviation.
    """
    squares = 4 ** bin_centres(LOG_DEVIATION_EDGES)
    counts = deviations.round()
    return (counts @ squares.square() / (counts @ squares)).nan_to_num().sqrt()


def jitter_share_needed(amounts: Tensor, groups: Tensor) -> float:
    """Returns the factor, from 0 to 1, by which a site may scale down one class's jitter.

    Jitter hides the group that has most of the class, as if `JITTER_GROUPS` more groups had it too.
    Real groups with that class, at this site and in the same intake, hide it in the same way. So
    less jitter is needed, and the site can tell that without trusting the server.

    Args:
        amounts: How much of the class each image has, times the image's weight.
        groups: The group of each image.
    """
    group_of_row = groups.unique(return_inverse=True)[1]
    totals = torch.zeros_like(amounts).index_add(0, group_of_row, amounts)
    if not totals.any():
        return 1.0
    variance_of_others = float((totals / totals.max()).square().sum()) - 1
    return max(1 - variance_of_others / JITTER_GROUPS, 0) ** 0.5
