"""Which head the labels get."""

import torch

from fedssl.classifier.head import STEPS, Head, Ridge, with_many_labels
from fedssl.classifier.self_training import self_trained
from fedssl.classifier.sums import Ask


@torch.no_grad()
def fit_head(ask: Ask, steps: int = STEPS, self_training: int = 0) -> Head | None:
    """Ridge regression, unless another does better. None if there is no label."""
    counts = ask("counts", {})["counts"]
    if not counts[:-1].any():
        return None
    ridge = Ridge(ask, counts)
    if (ridge.counts > 0).sum() == 1:
        return ridge.head
    better = with_many_labels(ridge, ask, steps) or self_trained(ridge, ask, self_training)
    return better or ridge.head
