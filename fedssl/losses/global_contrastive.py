"""The global contrastive loss of SogCLR (arXiv 2202.12387) and iSogCLR (arXiv 2305.11965).

InfoNCE normalises each image by the negatives in its batch. This loss normalises by a running mean
over all the batches in which the image has been, which the papers call u. So it works with small
batches.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from fedssl.losses.infonce import cosine_logits, negative_logits


class GlobalContrast(NamedTuple):
    """The results of one step of the global contrastive loss, for N images.

    Attributes:
        surrogate: A scalar that has the objective's gradient, but not its value.
        log_u: N values, the logarithm of each image's new running mean of exp(cosine / temperature)
            over its negatives.
        slope: N values, the derivative of the objective in each image's temperature, without the
            constant rho that iSogCLR adds to it.
    """

    surrogate: Tensor
    log_u: Tensor
    slope: Tensor


def global_contrast(
    z1: Tensor, z2: Tensor, temperatures: Tensor, log_u: Tensor, gamma: float
) -> GlobalContrast:
    """Returns one step's surrogate loss, with the running means to store for the next step.

    Args:
        z1: N x D projections of the first views.
        z2: N x D projections of the second views.
        temperatures: N values, one for each image.
        log_u: N logarithms of the running means so far; minus infinity for an image not yet seen.
        gamma: The weight of this batch in the running means, above 0 and up to 1.
    """
    images = len(z1)
    cosines = cosine_logits(z1, z2, 1.0)
    with torch.no_grad():
        # In logarithms throughout, as exp(1 / 0.01) overflows even float32.
        logits = cosines / temperatures.repeat(2)[:, None]
        log_terms = negative_logits(logits) - math.log(2 * images - 2)
        log_batch_mean, old_log_u = log_terms.logsumexp(dim=1), log_u.repeat(2)
        log_decay = math.log1p(-gamma) if gamma < 1 else -math.inf
        log_running_mean = (old_log_u + log_decay).logaddexp(log_batch_mean + math.log(gamma))
        new_log_u = torch.where(old_log_u.isfinite(), log_running_mean, log_batch_mean)
        negative_weights = (log_terms - new_log_u[:, None]).exp()
        slope = new_log_u - (negative_weights * logits).sum(dim=1)
    repulsion = (negative_weights * cosines).sum() / images
    attraction = 2 * cosines.diagonal(images).mean()
    log_u_of_images = new_log_u.view(2, images).logsumexp(dim=0) - math.log(2)
    slope_of_images = slope.view(2, images).mean(dim=0)
    return GlobalContrast(repulsion - attraction, log_u_of_images, slope_of_images)
