"""Personalises the shared head for one site. The result, its *own head*, stays at the site.

Two things may be added to the shared logits: a shift towards the site's own shares of the classes,
and a ridge regression on the site's own labels. A *blend* is one choice of weights for the two, and
the site tries a few. A *group* is the images of one patient, slide or scene.
"""

import itertools
from collections.abc import Callable, Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from fedssl.heads.examples import Examples
from fedssl.heads.fitted import Head
from fedssl.heads.ridge import Ridge, left_out_outputs, regression_sums
from fedssl.heads.sums import Sums, add_up
from fedssl.heads.tasks import Classes

# Each pairs a weight for the prior shift with one for the local regression. The first pair is the
# shared head itself.
_BLENDS = list(itertools.product((0.0, 0.5, 1.0), (0.0, 2.0, 6.0, 18.0)))
_RIDGE_PENALTY = 0.3
_EM_STEPS = 5
_MIN_GROUPS = 5
# A blend must save this share of the summed loss, which a lucky one could save by chance.
_MIN_RELATIVE_GAIN = 0.03
# It must also save this much outright. Where the shared head gets all of the site's labels right,
# the loss is tiny, and any shift could save a share of it.
_MIN_GAIN = 0.5


def own_head(
    task: Classes,
    labelled_chunks: Callable[[], Iterator[Examples]],
    logits: Tensor,
    shared: Head,
    left_out_args: Sums,
) -> Head | None:
    """Returns the site's own head, or None if no blend clearly beats the shared head.

    Blends are compared on the site's labels, with each group left out in turn. One that gets fewer
    labels right than the shared head is never taken.

    Args:
        task: The task that the shared head was fitted for.
        labelled_chunks: A function that yields the site's labelled examples, just as they went into
            the shared head's sums.
        logits: The shared head's logits for a sample of the site's images, with or without labels.
        shared: The shared head.
        left_out_args: The shared head's `Fitted.left_out_args`.
    """
    sums = add_up(regression_sums(_without_jitter(examples)) for examples in labelled_chunks())
    if sums["mass"] < _MIN_GROUPS - 1e-6:
        return None
    local, prior_shift = Ridge(sums), _estimate_prior_shift(logits, left_out_args["mix"])

    def score_blends(examples: Examples) -> Sums:
        has_label = examples.truths.any(dim=1)
        shared_logits = task.left_out_logits(examples, left_out_args)[has_label]
        exact = _without_jitter(examples)
        (local_outputs,) = left_out_outputs(exact, local.left_out_args(_RIDGE_PENALTY))
        labels, losses, right = exact.truths.argmax(dim=1), [], []
        for shift_weight, local_weight in _BLENDS:
            blended = shared_logits + shift_weight * prior_shift + local_weight * local_outputs
            losses.append(exact.weights @ F.cross_entropy(blended, labels, reduction="none"))
            right.append(exact.weights @ (blended.argmax(dim=1) == labels).double())
        return {"losses": torch.stack(losses), "right": torch.stack(right)}

    scores = add_up(map(score_blends, labelled_chunks()))
    is_as_accurate = scores["right"] >= scores["right"][0] - 1e-9
    losses = scores["losses"].where(is_as_accurate, torch.inf)
    if losses[0] - losses.min() <= max(_MIN_RELATIVE_GAIN * float(losses[0]), _MIN_GAIN):
        return None
    shift_weight, local_weight = _BLENDS[int(losses.argmin())]
    weight, bias = local.head(_RIDGE_PENALTY).times(local_weight)
    return Head(shared.weight + weight, shared.bias + shift_weight * prior_shift + bias)


def _without_jitter(examples: Examples) -> Examples:
    """Returns the labelled rows, with targets that are free of the gate's noise.

    That is safe, because a site's own head never leaves the site.
    """
    return examples._replace(targets=examples.truths).where(examples.truths.any(dim=1))


def _estimate_prior_shift(logits: Tensor, prior: Tensor) -> Tensor:
    """Returns the C offsets that adapt logits from the head's `prior` to these images' classes.

    The shares of the classes are estimated without labels, by EM (Saerens et al., 2002).
    """
    shift = torch.zeros_like(prior)
    for _ in range(_EM_STEPS):
        counts = (logits + shift).softmax(dim=1).sum(0) + 0.5
        shift = (counts / counts.sum() / prior).log().where(prior > 0, 0)
    return shift
