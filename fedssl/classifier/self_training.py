"""Improves a head that had few labels with its own guesses at the unlabelled images.

This is EM for Gaussian classes with one covariance, from sums alone. The guesses are soft, and
jittered at the sites, so every image counts in every sum and in every difference between two.
"""

import torch
from torch import Tensor

from fedssl.classifier.familiarity import Spread
from fedssl.classifier.fitted import Fitted
from fedssl.classifier.ridge import Ask, Head, Ridge
from fedssl.classifier.sums import NEVER, least_loss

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


def is_worth_guessing(labels: Tensor, unlabelled: Tensor, rounds: int) -> bool:
    """With no more images than sums, some combination of the sums would be a single image."""
    fewest = max(float(labels.sum()), 2 * rounds * len(labels))
    return bool(rounds and (labels > 0).sum() > 1 and unlabelled >= fewest)


def self_trained(
    fitted: Fitted, ridge: Ridge, spread: Spread, ask: Ask, weights: Tensor, rounds: int
) -> Fitted:
    """A better head, in `rounds` + 1 exchanges; or the same, if ridge regression does as well."""
    first, unknown = ridge.at(_RIDGE_PENALTY), NEVER * (weights == 0)
    latest, jitter = first.times(_SCALE), _JITTER / (spread.mass - ridge.mass).sqrt()
    for step in range(rounds):
        given = {"weight": latest.weight, "bias": latest.bias + unknown, "jitter": jitter}
        guessed = ask("guesses", given | {"step": torch.tensor(step)})
        counts, sums = ridge.prior * ridge.mass + guessed["counts"], ridge.sums + guessed["sums"]
        latest, centres, precision = _discriminant(counts, sums, spread.gram, weights > 0)
    latest = latest.times(1 / _SCALE)
    given = ridge.given(_RIDGE_PENALTY) | latest._asdict()
    given |= {"centres": centres, "precision": precision}
    given["influence"] = _INFLUENCE * weights / _SCALE / counts.clamp(min=1)
    found = list(map(least_loss, ask("left_out", given | {"shares": _SHARES})["losses"]))
    (loss, sharpness), share = min(zip(found, _SHARES.tolist(), strict=True))
    if (loss := loss / float(ridge.mass)) >= (1 - _MARGIN) * fitted.loss:
        return fitted
    blend = Head(*(torch.lerp(*pair, share) for pair in zip(first, latest, strict=True)))
    chosen = {"shares": _SHARES.new_tensor([share]), "sharpness": torch.tensor(sharpness)}
    return Fitted(blend.times(sharpness), loss, given | chosen)


def _discriminant(
    counts: Tensor, sums: Tensor, gram: Tensor, is_known: Tensor
) -> tuple[Head, Tensor, Tensor]:
    """Also its centres and precision. Its priors are equal, as a class that many guesses favour
    would otherwise draw ever more."""
    images, centres = counts.sum(), sums / counts.clamp(min=1)[:, None]
    mean = sums.sum(0) / images
    variance = (gram.trace() / images - mean @ mean).clamp(min=1e-9)
    spreads, axes = torch.linalg.eigh(gram - centres.T @ sums)
    precision = axes * images / (spreads.clamp(min=0) + _SHRINKAGE * variance) @ axes.T
    offsets = (centres - mean) * is_known[:, None]
    weight = offsets @ precision
    return Head(weight, -(weight * (mean + offsets / 2)).sum(1)), centres, precision
