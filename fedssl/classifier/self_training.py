"""Improves a head that had few labels with its own guesses at the unlabelled images.

This is EM for Gaussian classes with one covariance, from sums alone. The guesses are soft, and
jittered at the sites, so every image counts in every sum and in every difference between two.
"""

import torch
from torch import Tensor

from fedssl.classifier.head import LABELS_A_FEATURE, Head, Ridge
from fedssl.classifier.sums import Ask, least_loss

_MOST_UNLABELLED = 10_000  # of one site
# Times the features' mean variance. That ridge head makes the first guesses.
_RIDGE_PENALTY, _SHRINKAGE = 0.1, 0.5
# A discriminant's logits are about this many times the outputs of ridge regression.
_SCALE = 64
# How much the discriminant may count beside that ridge head.
_SHARES = torch.tensor([0.35, 0.65, 0.85], dtype=torch.float64)
# A label moves its class's centre itself, and about twice as far again through the guesses.
_INFLUENCE = 3
# The share of ridge regression's left-out loss that it must save. Guesses at noise save less.
_MARGIN = 0.03
_JITTER = 2  # what it adds to a sum is about as long as so many images


def rows_to_guess(unlabelled: Tensor) -> Tensor:
    """Evenly spaced ones of a site's rows, if it has more than are worth their features."""
    return unlabelled[:: 1 + max(len(unlabelled) - 1, 0) // _MOST_UNLABELLED]


def self_trained(ridge: Ridge, ask: Ask, rounds: int) -> Head | None:
    """A better head, in `rounds` + 2 exchanges; or None, if ridge regression does as well."""
    labels, unlabelled = ridge.counts.sum(), ridge.unlabelled
    # With no more images than sums, some combination of the sums would be a single image.
    fewest = max(labels, 2 * rounds * len(ridge.counts))
    if not rounds or unlabelled < fewest or labels >= LABELS_A_FEATURE * len(ridge.mean):
        return None
    first = ridge.at(_RIDGE_PENALTY)
    latest, gram = first.times(_SCALE), ridge.gram + ask("unlabelled", {})["gram"]
    for step in range(rounds):
        jitter = {"jitter": _JITTER / unlabelled.sqrt(), "step": torch.tensor(step)}
        guessed = ask("guesses", latest._asdict() | jitter)
        counts, sums = ridge.counts + guessed["counts"], ridge.sums + guessed["sums"]
        latest, centres, precision = _discriminant(counts, sums, gram, ridge.unknown)
    latest = Head(latest.weight / _SCALE, (latest.bias - ridge.unknown) / _SCALE + ridge.unknown)
    influence = {"centres": centres, "precision": precision, "shares": _SHARES}
    influence["influence"] = _INFLUENCE / _SCALE / counts.clamp(min=1)
    given = ridge.given(_RIDGE_PENALTY) | latest._asdict() | influence
    found = list(map(least_loss, ask("blends", given)["losses"]))
    (loss, sharpness), share = min(zip(found, _SHARES.tolist(), strict=True))
    if loss >= (1 - _MARGIN) * ridge.loss:
        return None
    blend = (torch.lerp(*pair, share) for pair in zip(first, latest, strict=True))
    return Head(*blend).times(sharpness)


def _discriminant(
    counts: Tensor, sums: Tensor, gram: Tensor, unknown: Tensor
) -> tuple[Head, Tensor, Tensor]:
    """Also its centres and precision. Its priors are equal, as a class that many guesses favour
    would otherwise draw ever more."""
    images, centres = counts.sum(), sums / counts.clamp(min=1)[:, None]
    mean = sums.sum(0) / images
    variance = (gram.trace() / images - mean @ mean).clamp(min=1e-9)
    spreads, axes = torch.linalg.eigh(gram - centres.T @ sums)
    precision = axes * images / (spreads.clamp(min=0) + _SHRINKAGE * variance) @ axes.T
    offsets = (centres - mean) * (unknown == 0)[:, None]
    weight = offsets @ precision
    return Head(weight, unknown - (weight * (mean + offsets / 2)).sum(1)), centres, precision
