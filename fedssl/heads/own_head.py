"""A site's own head: the shared one, moved towards the site's mix of classes and its labels."""

import itertools
from collections.abc import Callable, Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from fedssl.heads.examples import Examples
from fedssl.heads.fitted import Head
from fedssl.heads.ridge import Ridge, left_out_outputs, moments_of
from fedssl.heads.sums import Sums, add_up
from fedssl.heads.tasks import Classes

# How much of the shift it takes, and how much a regression on its own labels counts.
_MIXES = list(itertools.product((0.0, 0.5, 1.0), (0.0, 2.0, 6.0, 18.0)))
_PENALTY, _STEPS = 0.3, 5
_FEWEST_GROUPS = 5
_MARGIN = 0.03  # of the loss, which a lucky choice among the mixes may save
# Where the shared head gets all the site's labels right, any shift at all can save a share.
_LEAST_SAVED = 0.5


def own_head(
    task: Classes,
    labelled: Callable[[], Iterator[Examples]],
    logits: Tensor,
    shared: Head,
    held_out: Sums,
) -> Head | None:
    """Returns a head if one does better on the site's labels, with each group left out in turn.

    Args:
        labelled: Yields the site's chunks of examples, as they are in the shared head's sums.
        logits: Those of the shared head for a sample of the site's images.
    """
    sums = add_up(moments_of(_exact(examples)) for examples in labelled())
    if sums["mass"] < _FEWEST_GROUPS - 1e-6:
        return None
    local, shift = Ridge(sums), _shift(logits, held_out["mix"])

    def tried(examples: Examples) -> Sums:
        has_label = examples.truths.any(dim=1)
        shared_logits, own = task.left_out_logits(examples, held_out)[has_label], _exact(examples)
        (outputs,), labels = left_out_outputs(own, local.for_sites(_PENALTY)), own.truths.argmax(1)
        losses, right = [], []
        for strength, share in _MIXES:
            mixed = shared_logits + strength * shift + share * outputs
            losses.append(own.weights @ F.cross_entropy(mixed, labels, reduction="none"))
            right.append(own.weights @ (mixed.argmax(dim=1) == labels).double())
        return {"losses": torch.stack(losses), "right": torch.stack(right)}

    found = add_up(map(tried, labelled()))
    losses = found["losses"].where(found["right"] >= found["right"][0] - 1e-9, torch.inf)
    if losses[0] - losses.min() <= max(_MARGIN * float(losses[0]), _LEAST_SAVED):
        return None
    strength, share = _MIXES[int(losses.argmin())]
    weight, bias = local.at(_PENALTY).times(share)
    return Head(shared.weight + weight, shared.bias + strength * shift + bias)


def _exact(examples: Examples) -> Examples:
    """Returns the rows that have a label, without jitter, since this head stays at the site."""
    return examples._replace(targets=examples.truths).where(examples.truths.any(dim=1))


def _shift(logits: Tensor, usual: Tensor) -> Tensor:
    """From the head's mix of classes to that of these images, by EM (Saerens et al., 2002)."""
    shift = torch.zeros_like(usual)
    for _ in range(_STEPS):
        counts = (logits + shift).softmax(dim=1).sum(0) + 0.5
        shift = (counts / counts.sum() / usual).log().where(usual > 0, 0)
    return shift
