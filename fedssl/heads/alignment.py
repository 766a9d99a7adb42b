"""Keeps self-training from taking a site's style for a class.

A head with few labels favours some classes at each site for its style alone, and learns that ever
more firmly from its own guesses. So each site may shift its logits until it guesses the classes in
the same shares as all others, as in the Sinkhorn steps of SwAV (arXiv 2006.09882).
"""

import torch
from torch import Tensor

from fedssl.heads.class_losses import NEVER

_STEPS = 10


def alignment_shifts(logits: Tensor, weights: Tensor, sites: Tensor, shares: Tensor) -> Tensor:
    """Returns the N x C shifts, which are the same for all rows of one site.

    Args:
        weights: How much each row counts.
        sites: The number of each row's site.
        shares: Those that the classes should have. A class with none is never guessed.
    """
    known, members = sites.unique(return_inverse=True)
    shifts, is_wanted = logits.new_zeros(len(known), len(shares)), shares > 0
    for _ in range(_STEPS):
        chances = (logits + shifts[members] + NEVER * ~is_wanted).softmax(dim=1)
        counts = torch.zeros_like(shifts).index_add(0, members, chances * weights[:, None])
        found = (counts / counts.sum(1, keepdim=True)).clamp(min=1e-12)
        shifts += (shares / found).log().where(is_wanted, 0)
    return shifts[members]
