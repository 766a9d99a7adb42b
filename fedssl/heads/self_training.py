"""Improves a head that had few labels with its own guesses at the unlabelled images.

This is EM for Gaussian classes with one covariance, from sums alone.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from fedssl.heads.balancing import Balance, corrected
from fedssl.heads.class_losses import NEVER, best_of
from fedssl.heads.examples import Examples
from fedssl.heads.fitted import Fitted, Head, Moments
from fedssl.heads.leaving_out import blocks_of
from fedssl.heads.ridge import Ridge, eigh_in
from fedssl.heads.settings import Settings
from fedssl.heads.sums import Ask, Sums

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
# Jitter makes the first guesses worse, so it takes this many times the rounds to get as far.
_MORE_WITH_JITTER = 1.5
_FEWEST_ROUNDS = 5
# The shapes of what `left_out_discriminant` and `guesses_at` are given beside the head.
SELF_TRAINING_ARGUMENTS = {"centres": "CD", "precision": "DD", "influence": "C", "shares": "S"}
SELF_TRAINING_ARGUMENTS["even_shares"] = "C"


def rounds_of_guessing(settings: Settings, sizes: Sums, classes: int) -> tuple[int, bool]:
    """Returns how many rounds of guesses to take, and whether to take as many again evened out.

    With no more images than sums, some combination of the sums would be a single image. So few
    images get fewer rounds, or none.
    """
    wanted = math.ceil(settings.self_training * (_MORE_WITH_JITTER if settings.is_gated else 1))
    fewest, affordable = (
        min(wanted, _FEWEST_ROUNDS),
        int(sizes["unlabelled/images"]) // (2 * classes),
    )
    if affordable < fewest or sizes["unlabelled/images"] < sizes["train/images"]:
        return 0, False
    evens = settings.has_sites and affordable >= 2 * fewest
    return min(wanted, affordable // (1 + evens)), evens


def with_unlabelled(labelled: Moments, ask: Ask) -> Moments:
    """Returns the moments of all images, with and without a label."""
    more = ask("unlabelled_moments", {})
    totals = (getattr(labelled, name) + more[name] for name in ("mass", "total", "gram"))
    return Moments._make([*totals, labelled.arguments, True])


def self_train(
    fitted: Fitted, ridge: Ridge, balance: Balance, ask: Ask, rounds: int, evens: bool = False
) -> Fitted:
    """Returns a better head, or the same if it does as well. `fitted` has all images' moments.

    Args:
        evens: Whether to try again with guesses that every site evens out.
    """
    best = fitted
    for attempt in range(1 + evens):
        steps = range(attempt * rounds, (attempt + 1) * rounds)
        tried = _guessing(fitted, ridge, balance, ask, steps, is_evened=bool(attempt))
        best = tried if tried.loss < (1 - _MARGIN) * best.loss else best
    return best


def _guessing(
    fitted: Fitted, ridge: Ridge, balance: Balance, ask: Ask, steps: range, is_evened: bool
) -> Fitted:
    """Returns the best blend of ridge regression and the discriminant, after an exchange a step."""
    moments = fitted.moments
    assert moments
    correction = {name: fitted.left_out_args[name] for name in ("scales", "offsets")}
    first = corrected(ridge.at(_RIDGE_PENALTY), correction)
    latest, terms = first.times(_SCALE), {"mix": balance.mix}
    if is_evened:  # halfway between the labels' shares, which are few, and equal ones
        known = balance.is_known / balance.is_known.sum()
        terms["even_shares"] = (balance.masses / balance.masses.sum() + known) / 2 * (known > 0)
    discriminant = _Discriminant(moments, balance.is_known, ridge.basis)
    for step in steps:
        guessed = ask("guesses", latest._asdict() | terms | {"step": torch.tensor(step)})
        counts = ridge.mean_target * ridge.mass + guessed["counts"]
        latest = discriminant.fit(counts, ridge.sums + guessed["sums"])
    latest = latest.times(1 / _SCALE)
    given = ridge.for_sites(_RIDGE_PENALTY) | latest._asdict() | correction | balance.of_loss
    given |= {"centres": discriminant.centres, "precision": discriminant.precision}
    given["influence"] = _INFLUENCE / _SCALE / counts.clamp(min=1)
    loss, scale, best = best_of(ask("left_out", given | {"shares": _SHARES})["losses"])
    share = float(_SHARES[best])
    blend = Head(*(torch.lerp(*pair, share) for pair in zip(first, latest, strict=True)))
    chosen = {"shares": _SHARES[[best]], "logit_scale": torch.tensor(scale)}
    facts = fitted.facts | {"self_trained": 1.0, "evened": float(is_evened)}
    loss /= balance.loss_mass
    return Fitted(blend.times(scale), loss, given | chosen, moments=moments, facts=facts)


def guesses_at(examples: Examples, given: Sums) -> Sums:
    """Returns, for each class, the sum of the images' chances of it, and of features by those."""
    is_known = given["mix"] > 0
    logits = F.linear(examples.features, given["weight"], given["bias"])
    logits = logits if examples.shifts is None else logits + examples.shifts
    # A guess at a labelled patient's other images would carry the label that is to be left out.
    chances = (logits * (1 - examples.truths) + NEVER * ~is_known).softmax(dim=1)
    jitter = examples.targets * is_known  # zeros, unless the site has a gate
    chances += jitter - jitter.sum(1, keepdim=True) / is_known.sum() * is_known
    chances *= examples.weights[:, None]
    return {"counts": chances.sum(0), "sums": chances.T @ examples.features}


def left_out_discriminant(examples: Examples, given: Sums) -> Tensor:
    """Returns each row's logits, less what they gained from its group's pull on the centres."""
    features, truths = examples.features, examples.truths
    centres, logits = truths @ given["centres"], F.linear(features, given["weight"], given["bias"])
    influences = examples.weights * (truths @ given["influence"])
    moves = influences[:, None] * (features - centres) @ given["precision"]
    at_centres = (centres * moves).sum(1, keepdim=True) * truths
    for rows in blocks_of(examples.groups):
        pulls = torch.linalg.matmul(*_cheapest_pair(features[rows], moves[rows].mT, truths[rows]))
        logits[rows] -= pulls - at_centres[rows].sum(1, keepdim=True)
    return logits


def _cheapest_pair(left: Tensor, middle: Tensor, right: Tensor) -> tuple[Tensor, Tensor]:
    """Multiplies two of three batches of matrices, so that the result is the smaller one."""
    is_small_group = left.shape[1] ** 2 <= middle.shape[1] * right.shape[2]
    return (left @ middle, right) if is_small_group else (left, middle @ right)


class _Discriminant:
    """A linear discriminant on the features times a basis, if one is given.

    Its priors are equal, as a class that many guesses favour would otherwise draw ever more.

    Attributes:
        centres: Those of the classes, after the last `fit`.
    """

    def __init__(self, moments: Moments, is_known: Tensor, basis: Tensor | None) -> None:
        self.mass, self.mean = moments.mass, moments.total / moments.mass
        self.is_known = is_known
        eigenvalues, axes = eigh_in(basis, moments.gram - self.mass * self.mean.outer(self.mean))
        shrinkage = _SHRINKAGE * (eigenvalues.sum() / self.mass).clamp(min=1e-9)
        shrunk = eigenvalues.clamp(min=0) + shrinkage
        self._whitening, self._shrinkages = axes * shrunk.rsqrt(), shrinkage / shrunk

    def fit(self, counts: Tensor, sums: Tensor) -> Head:
        """Returns the head for these counts of each class's images, and sums of their features.

        The scatter within the classes is the whole less that of their centres. So the whole is
        whitened once, and each fit changes only the few directions that the centres span.
        """
        # Jitter keeps the classes' sums from adding up to the total, so each is centred by itself.
        offsets = (sums - counts.outer(self.mean)) / counts.clamp(min=1)[:, None]
        offsets = offsets * self.is_known[:, None]
        self.centres, whitened = self.mean + offsets, offsets @ self._whitening
        between = whitened * counts.clamp(min=0).sqrt()[:, None]
        _, spreads, self._directions = torch.linalg.svd(between, full_matrices=False)
        # Jitter can also make the centres vary more than all images. The shrinkage then remains.
        within = (1 - spreads.square()).maximum(self._directions.square() @ self._shrinkages)
        self._gains = 1 / within - 1
        weight = self._times_precision(whitened)
        return Head(weight, -(weight * (self.mean + offsets / 2)).sum(1))

    @property
    def precision(self) -> Tensor:
        """D x D, for the features as they are."""
        return self._times_precision(self._whitening)

    def _times_precision(self, whitened: Tensor) -> Tensor:
        more = whitened @ self._directions.T * self._gains @ self._directions
        return self.mass * (whitened + more) @ self._whitening.T
