"""Improves a head that had few labels with its own guesses at the unlabelled images.

This is classification EM for Gaussian classes with one covariance, from sums alone. A head that
has learnt from its guesses is too sure of the labels that began them. So the same exchanges also
fit it without each of five folds of the labels, and those labels say how far to trust it.
"""

from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from fedssl.classifier.head import LABELS_A_FEATURE, Head
from fedssl.classifier.sums import NEVER, Ask, least_loss

_MOST_UNLABELLED = 10_000  # of one site
# Times the features' mean variance. The first ridge head makes the first guesses.
_RIDGE_PENALTIES, _SHRINKAGE = (0.3, 3.0, 30.0), 4.0
# Brings a discriminant's logits near to the outputs of ridge regression, which lie in 0..1.
_SOFTENING = 64
# How much the discriminant may count beside that ridge head.
_SHARES = (0.35, 0.65, 0.85, 1.0)
# The share of ridge regression's held-out loss that it must save. Guesses at noise save less.
_MARGIN = 0.03


def rows_to_guess(unlabelled: Tensor) -> Tensor:
    """Evenly spaced ones of a site's rows, if it has more than are worth their features."""
    return unlabelled[:: 1 + max(len(unlabelled) - 1, 0) // _MOST_UNLABELLED]


@torch.no_grad()
def self_trained(head: Head | None, ask: Ask, rounds: int) -> Head | None:
    """A better head, in `rounds` + 2 exchanges; or the same, if ridge regression does as well."""
    if head is None or not rounds:
        return head
    sums = ask("folds", {})
    labels = sums["counts"].sum()
    if labels > sums["unlabelled"] or labels >= LABELS_A_FEATURE * head.weight.shape[1]:
        return head
    known = _Moments(*(_without_each(sums[name]) for name in _Moments._fields))
    unknown = torch.where(known.counts > 0, 0, NEVER)
    ridges = [_ridge(known, penalty, unknown) for penalty in _RIDGE_PENALTIES]
    latest, gram = ridges[0], known.gram + sums["unlabelled_gram"]
    for _ in range(rounds):
        guessed = ask("guesses", latest._asdict())
        counts, totals = known.counts + guessed["counts"], known.sums + guessed["sums"]
        latest = _discriminant(_Moments(counts, totals, gram), unknown)
    blends = [Head(*map(partial(torch.lerp, weight=share), ridges[0], latest)) for share in _SHARES]
    kinds = Head(*map(torch.stack, zip(*ridges, *blends, strict=True)))
    found = list(map(least_loss, ask("held_out", kinds._asdict())["losses"]))
    best = found.index(min(found))
    if found[best][0] >= (1 - _MARGIN) * min(found[: len(ridges)])[0]:
        return head
    return Head(kinds.weight[best, -1], kinds.bias[best, -1]).times(found[best][1])


class _Moments(NamedTuple):
    """Of several sets of images, one along each first dimension."""

    counts: Tensor
    sums: Tensor
    gram: Tensor

    @property
    def images(self) -> Tensor:
        return self.counts.sum(1).clamp(min=1)[:, None, None]

    @property
    def mean(self) -> Tensor:
        return self.sums.sum(1, keepdim=True) / self.images

    @property
    def scatter(self) -> Tensor:
        return self.gram - self.images * self.mean.mT @ self.mean

    def penalty(self, factor: float) -> Tensor:
        variance = self.scatter.diagonal(dim1=1, dim2=2).sum(1)[:, None, None] / self.images
        return factor * variance.clamp(min=1e-9) * torch.eye(self.gram.shape[1])


def _ridge(of: _Moments, penalty: float, unknown: Tensor) -> Head:
    aims = of.sums - of.counts[..., None] * of.mean
    weight = torch.linalg.solve(of.scatter + of.penalty(penalty), aims, left=False)
    return Head(weight, of.counts / of.images[..., 0] - (weight * of.mean).sum(2) + unknown)


def _discriminant(of: _Moments, unknown: Tensor) -> Head:
    """With equal priors, as a class that many guesses favour would otherwise draw ever more."""
    centres = of.sums / of.counts.clamp(min=1)[..., None]
    covariance = (of.gram - centres.mT @ of.sums + of.penalty(_SHRINKAGE)) / of.images
    offsets = (centres - of.mean) * (unknown == 0)[..., None]
    weight = torch.linalg.solve(covariance, offsets, left=False) / _SOFTENING
    return Head(weight, unknown - (weight * (of.mean + offsets / 2)).sum(2))


def _without_each(by_fold: Tensor) -> Tensor:
    """The total without each fold, and then the whole of it."""
    total = by_fold.sum(0, keepdim=True)
    return torch.cat([total - by_fold, total])
