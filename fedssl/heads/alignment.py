"""Aligns each site's pseudo-labels with a common distribution of the classes.

A head with few labels favours some classes at each site because of the site's style alone, and
self-training then reinforces that. So each site may shift its logits until it predicts the classes
in given shares, as in the Sinkhorn steps of SwAV (arXiv 2006.09882).
"""

import torch
from torch import Tensor

from fedssl.heads.class_losses import ABSENT_LOGIT

_SINKHORN_STEPS = 10


def alignment_shifts(logits: Tensor, weights: Tensor, sites: Tensor, shares: Tensor) -> Tensor:
    """Returns the N x C offsets to add to the logits. All rows of one site get the same.

    Args:
        logits: The N x C logits of the unlabelled images.
        weights: How much each row counts.
        sites: An integer for each row, which the rows of one site share.
        shares: The mean probability that each of the C classes should have at every site. A class
            whose share is 0 is ignored.
    """
    distinct_sites, site_of_row = sites.unique(return_inverse=True)
    shifts, is_wanted = logits.new_zeros(len(distinct_sites), len(shares)), shares > 0
    for _ in range(_SINKHORN_STEPS):
        probabilities = (logits + shifts[site_of_row] + ABSENT_LOGIT * ~is_wanted).softmax(dim=1)
        counts = torch.zeros_like(shifts).index_add(
            0, site_of_row, probabilities * weights[:, None]
        )
        current_shares = (counts / counts.sum(1, keepdim=True)).clamp(min=1e-12)
        shifts += (shares / current_shares).log().where(is_wanted, 0)
    return shifts[site_of_row]
