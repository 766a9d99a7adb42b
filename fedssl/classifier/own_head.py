"""A site's own head: the shared one, moved towards the site's mix of classes and its labels."""

import itertools

import torch
import torch.nn.functional as F
from torch import Tensor

from fedssl.classifier.ridge import Head, Ridge, Sums, with_terms
from fedssl.classifier.sums import Answerer

_SHIFTS, _LOCAL_SHARES = (0.0, 0.5, 1.0), (0.0, 2.0, 6.0, 18.0)
_PENALTY, _STEPS = 0.3, 5
_FEWEST_LABELS = 5
_MARGIN = 0.03  # of the loss, which a lucky choice among the mixes may save


def own_head(site: Answerer, shared: Head, held_out: Sums) -> Head | None:
    """None unless it does better on the site's labels, each of which is left out in turn."""
    features, labels = site.splits["train"]
    if len(labels) < _FEWEST_LABELS:
        return None
    ones = {"weights": torch.ones_like(shared.bias)}
    local = Ridge(with_terms(site.answer, **ones))
    (own_outputs,) = site.outputs_left_out(local.given(_PENALTY) | ones)
    shift = _shift(shared(torch.cat([features, site.splits["unlabelled"][0]])), held_out)
    logits, found = site.held_out(held_out), []
    for strength, share in itertools.product(_SHIFTS, _LOCAL_SHARES):
        mixed = logits + strength * shift + share * own_outputs
        right = int((mixed.argmax(dim=1) == labels).sum())
        found.append((float(F.cross_entropy(mixed, labels)), right, strength, share))
    plain_loss, plain_right, *_ = found[0]
    loss, _, strength, share = min(each for each in found if each[1] >= plain_right)
    if loss >= (1 - _MARGIN) * plain_loss:
        return None
    weight, bias = local.at(_PENALTY).times(share)
    return Head(shared.weight + weight, shared.bias + strength * shift + bias)


def _shift(logits: Tensor, held_out: Sums) -> Tensor:
    """From the head's mix of classes to that of these images, by EM (Saerens et al., 2002)."""
    usual = held_out.get("prior", logits.new_ones(logits.shape[1]) / logits.shape[1])
    shift = torch.zeros_like(usual)
    for _ in range(_STEPS):
        counts = (logits + shift).softmax(dim=1).sum(0) + 0.5
        shift = (counts / counts.sum() / usual).log().where(usual > 0, 0)
    return shift
