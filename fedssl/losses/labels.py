"""Loss terms for the images whose label is known. A negative label marks an unknown one."""

import torch
import torch.nn.functional as F
from torch import Tensor

from fedssl.losses.numerics import in_float32, mean_over


def same_label(labels: Tensor) -> Tensor:
    """Returns N x N booleans, true where two different images are known to share a label."""
    is_other_image = ~torch.eye(len(labels), dtype=torch.bool, device=labels.device)
    is_known = labels >= 0
    return (labels[:, None] == labels) & is_known & is_other_image


@in_float32
def label_cross_entropy(logits: Tensor, labels: Tensor) -> Tensor:
    """Returns the mean cross-entropy of N x C logits over the rows whose label is known.

    It is zero if none of the N labels is.
    """
    losses = F.cross_entropy(logits, labels.clamp(min=0), reduction="none")
    return mean_over(losses, labels >= 0)
