"""Improves a head that has few labels by pseudo-labelling the unlabelled images.

This is EM for Gaussian classes with a shared covariance. In each step, the sites predict class
probabilities for their unlabelled images and send the sums of the features weighted by them. The
server fits a linear discriminant to those sums and the labelled ones. The result is blended with
the ridge head, and is kept only if it lowers the labels' left-out loss.

That loss is cross-validated by *group*, which is the images of one patient, slide or scene.
*Jitter* is the secret noise that a site's gate (see `fedssl.heads.gate`) adds to the targets.
"""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fedssl.heads.balancing import Balance, apply_correction
from fedssl.heads.class_losses import ABSENT_LOGIT, best_candidate
from fedssl.heads.examples import Examples
from fedssl.heads.fitted import Fitted, Head, Moments
from fedssl.heads.leaving_out import rows_by_group_size
from fedssl.heads.ridge import Ridge, eigh_in_basis
from fedssl.heads.settings import Settings
from fedssl.heads.sums import Ask, Sums

# The penalty of the ridge head that gives the first pseudo-labels.
_RIDGE_PENALTY = 0.1
# This multiple of the features' total variance is added to the diagonal of the scatter matrix.
_SHRINKAGE = 0.5
# A discriminant's logits are about this many times the outputs of ridge regression.
_LOGIT_SCALE = 64
# The shares of the discriminant that are tried in its blend with the ridge head.
_BLEND_SHARES = torch.tensor([0.35, 0.65, 0.85], dtype=torch.float64)
# A label moves its class's centre directly, and about twice as far again through pseudo-labels.
_LABEL_INFLUENCE = 3
# The share of the left-out loss that self-training must save. Pseudo-labelled noise saves less.
_MIN_RELATIVE_GAIN = 0.03
# Jitter makes the first pseudo-labels worse, so behind a gate it takes this many times the steps.
_STEP_FACTOR_WITH_JITTER = 1.5
_MIN_STEPS = 5

# The shapes of the arguments of `left_out_discriminant` and `pseudo_label_sums`, beside the head.
SELF_TRAINING_ARGUMENTS = {
    "centres": "CD",
    "precision": "DD",
    "influence": "C",
    "shares": "S",
    "even_shares": "C",
}


class SelfTrainingPlan(NamedTuple):
    """How much self-training to do.

    Attributes:
        steps: The number of EM steps, each of which is one query to the sites. It may be 0.
        tries_alignment: Whether to run as many steps again, with each site's pseudo-labels aligned
            to common shares of the classes (see `alignment.py`).
    """

    steps: int
    tries_alignment: bool = False


def plan_self_training(settings: Settings, sizes: Sums, classes: int) -> SelfTrainingPlan:
    """Returns as many of the steps that the user asked for as the unlabelled images allow.

    Each step reveals one sum of features for each class. With no more images than sums, some
    combination of the sums would be a single image. So there must be two images for each sum, and
    at least as many unlabelled images as labelled ones. `sizes` has those numbers, under
    `unlabelled/images` and `train/images`.
    """
    factor = _STEP_FACTOR_WITH_JITTER if settings.is_gated else 1
    wanted = math.ceil(settings.self_training * factor)
    minimum = min(wanted, _MIN_STEPS)
    affordable = int(sizes["unlabelled/images"]) // (2 * classes)
    if affordable < minimum or sizes["unlabelled/images"] < sizes["train/images"]:
        return SelfTrainingPlan(0)
    tries_alignment = settings.has_sites and affordable >= 2 * minimum
    attempts = 2 if tries_alignment else 1
    return SelfTrainingPlan(min(wanted, affordable // attempts), tries_alignment)


def with_unlabelled(labelled: Moments, ask: Ask) -> Moments:
    """Asks for the unlabelled images' moments, and returns them added to the labelled images'."""
    unlabelled = ask("unlabelled_moments", {})
    return Moments(
        labelled.mass + unlabelled["mass"],
        labelled.total + unlabelled["total"],
        labelled.gram + unlabelled["gram"],
        labelled.args,
        has_unlabelled=True,
    )


def self_train(
    fitted: Fitted, ridge: Ridge, balance: Balance, ask: Ask, plan: SelfTrainingPlan
) -> Fitted:
    """Returns a self-trained head if its left-out loss is clearly lower, and otherwise `fitted`.

    Args:
        fitted: The ridge head. Its `moments` must include the unlabelled images.
        ridge: The regression that it came from.
        balance: The class weights.
        ask: Sends a query to all sites.
        plan: How many steps to take.
    """
    best = fitted
    for attempt in range(2 if plan.tries_alignment else 1):
        # A gate draws new jitter for each step's number, so the attempts must not share any.
        steps = range(attempt * plan.steps, (attempt + 1) * plan.steps)
        candidate = _run_em(fitted, ridge, balance, ask, steps, is_aligned=attempt == 1)
        if candidate.loss < (1 - _MIN_RELATIVE_GAIN) * best.loss:
            best = candidate
    return best


def _run_em(
    fitted: Fitted, ridge: Ridge, balance: Balance, ask: Ask, steps: range, is_aligned: bool
) -> Fitted:
    """Runs the EM steps, and returns the best blend of their discriminant with the ridge head.

    `steps` gives each step's number. With `is_aligned`, every site shifts its pseudo-labels towards
    the same shares of the classes.
    """
    moments = fitted.moments
    assert moments
    correction = {name: fitted.left_out_args[name] for name in ("scales", "offsets")}
    ridge_head = apply_correction(ridge.head(_RIDGE_PENALTY), correction)

    priors = {"mix": balance.prior}
    if is_aligned:  # few labels give noisy shares, so go halfway from those to equal shares
        equal_shares = balance.has_labels / balance.has_labels.sum()
        label_shares = balance.masses / balance.masses.sum()
        priors["even_shares"] = (label_shares + equal_shares) / 2 * balance.has_labels

    discriminant = _Discriminant(moments, balance.has_labels, ridge.basis)
    head = ridge_head.times(_LOGIT_SCALE)
    for step in steps:
        pseudo = ask("guesses", head._asdict() | priors | {"step": torch.tensor(step)})
        counts = ridge.mean_target * ridge.mass + pseudo["counts"]
        head = discriminant.fit(counts, ridge.class_sums + pseudo["sums"])
    head = head.times(1 / _LOGIT_SCALE)

    args = ridge.left_out_args(_RIDGE_PENALTY) | head._asdict() | correction | balance.loss_args
    args |= {"centres": discriminant.centres, "precision": discriminant.precision}
    args["influence"] = _LABEL_INFLUENCE / _LOGIT_SCALE / counts.clamp(min=1)
    loss, scale, best = best_candidate(ask("left_out", args | {"shares": _BLEND_SHARES})["losses"])

    share = float(_BLEND_SHARES[best])
    blend = Head(ridge_head.weight.lerp(head.weight, share), ridge_head.bias.lerp(head.bias, share))
    return Fitted(
        blend.times(scale),
        loss / balance.loss_mass,
        left_out_args=args | {"shares": _BLEND_SHARES[[best]], "logit_scale": torch.tensor(scale)},
        moments=moments,
        metrics=fitted.metrics | {"self_trained": 1.0, "evened": float(is_aligned)},
    )


def pseudo_label_sums(examples: Examples, args: Sums) -> Sums:
    """Returns each class's summed probability as `counts`, and its C x D feature `sums`.

    Args:
        examples: A chunk of unlabelled images.
        args: The head's `weight` and `bias`, and the prior `mix`, which is 0 for a class without
            labels.
    """
    has_labels = args["mix"] > 0
    logits = F.linear(examples.features, args["weight"], args["bias"])
    if examples.shifts is not None:
        logits = logits + examples.shifts
    # The other images of a labelled group get equal probabilities. A prediction for them would
    # carry the group's label, which could then no longer be left out.
    is_in_labelled_group = examples.truths
    logits = logits * (1 - is_in_labelled_group)
    probabilities = (logits + ABSENT_LOGIT * ~has_labels).softmax(dim=1)
    jitter = examples.targets * has_labels  # zeros, unless the site has a gate
    probabilities += jitter - jitter.sum(1, keepdim=True) / has_labels.sum() * has_labels
    weighted = probabilities * examples.weights[:, None]
    return {"counts": weighted.sum(0), "sums": weighted.T @ examples.features}


def left_out_discriminant(examples: Examples, args: Sums) -> Tensor:
    """Returns the discriminant's N x C logits, approximately as if each row's group were left out.

    Each labelled image has pulled its class's centre towards itself, which has raised the logits of
    its group's images. That rise is subtracted, to first order.

    Args:
        examples: A chunk of labelled images.
        args: The discriminant's `weight`, `bias`, class `centres` and `precision` matrix, and the
            `influence` that one label has on each class's centre.
    """
    features, truths = examples.features, examples.truths
    logits = F.linear(features, args["weight"], args["bias"])
    centres = truths @ args["centres"]
    influences = examples.weights * (truths @ args["influence"])
    # What each image has added to its class's row of the weight, and taken from its bias.
    weight_changes = influences[:, None] * (features - centres) @ args["precision"]
    bias_changes = (centres * weight_changes).sum(1, keepdim=True) * truths
    for rows in rows_by_group_size(examples.groups):
        gained = _chain_product(features[rows], weight_changes[rows].mT, truths[rows])
        logits[rows] -= gained - bias_changes[rows].sum(1, keepdim=True)
    return logits


def _chain_product(left: Tensor, middle: Tensor, right: Tensor) -> Tensor:
    """Returns `left @ middle @ right` for batches, in the order with the smaller intermediate."""
    if left.shape[1] ** 2 <= middle.shape[1] * right.shape[2]:
        return (left @ middle) @ right
    return left @ (middle @ right)


class _Discriminant:
    """Linear discriminant analysis that can be refitted cheaply as the pseudo-labels change.

    Its priors are equal, since a class that many pseudo-labels favour would otherwise draw ever
    more.

    Args:
        moments: The feature moments of all images, with and without labels.
        has_labels: Whether each class has any label.
        basis: An optional D x K map of the features, as for `Ridge`.

    Attributes:
        centres: The C x D means of the classes, after the latest `fit`.
    """

    def __init__(self, moments: Moments, has_labels: Tensor, basis: Tensor | None) -> None:
        self.mass, self.mean = moments.mass, moments.total / moments.mass
        self.has_labels = has_labels
        scatter = moments.gram - self.mass * self.mean.outer(self.mean)
        eigenvalues, eigenvectors = eigh_in_basis(basis, scatter)
        shrinkage = _SHRINKAGE * (eigenvalues.sum() / self.mass).clamp(min=1e-9)
        shrunk = eigenvalues.clamp(min=0) + shrinkage
        self._whitening = eigenvectors * shrunk.rsqrt()
        self._whitened_shrinkage = shrinkage / shrunk

    def fit(self, counts: Tensor, sums: Tensor) -> Head:
        """Returns the head for the C counts of the classes' images and their C x D feature sums.

        The within-class scatter is the total scatter less that between the centres. The total is
        whitened once, so each fit only corrects the few directions that the centres span.
        """
        # Jitter keeps the classes' sums from adding up to the total, so each is centred by itself.
        offsets = (sums - counts.outer(self.mean)) / counts.clamp(min=1)[:, None]
        offsets = offsets * self.has_labels[:, None]
        self.centres, whitened = self.mean + offsets, offsets @ self._whitening
        between = whitened * counts.clamp(min=0).sqrt()[:, None]
        _, singular_values, self._directions = torch.linalg.svd(between, full_matrices=False)
        # Jitter can also make the centres vary more than all images. The shrinkage then remains.
        floor = self._directions.square() @ self._whitened_shrinkage
        within = (1 - singular_values.square()).maximum(floor)
        self._gains = 1 / within - 1
        weight = self._times_precision(whitened)
        return Head(weight, -(weight * (self.mean + offsets / 2)).sum(1))

    @property
    def precision(self) -> Tensor:
        """The D x D inverse of the within-class covariance, after the latest `fit`."""
        return self._times_precision(self._whitening)

    def _times_precision(self, whitened: Tensor) -> Tensor:
        """Returns `rows @ precision`, given `rows @ self._whitening`."""
        correction = whitened @ self._directions.T * self._gains @ self._directions
        return self.mass * (whitened + correction) @ self._whitening.T
