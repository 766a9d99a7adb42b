"""Reads bounds on mutual information, and the hardness of the negatives, from contrastive logits.

Information and entropy are in nats.
"""

import math

import torch
from torch import Tensor

from fedssl.losses.infonce import negative_logits


def info_nce_bound(logits: Tensor) -> float:
    """Returns the InfoNCE lower bound on the mutual information of two views, at most log N.

    It is log N less the cross-entropy of the N x N logits between the views, averaged over both
    directions. The training loss has 2N - 1 candidates, but those come in pairs, so a bound from it
    could exceed the truth.
    """
    both_ways = logits.log_softmax(dim=0).diagonal() + logits.log_softmax(dim=1).diagonal()
    return math.log(len(logits)) + both_ways.mean().item() / 2


def identity_bound(logits: Tensor, client: int) -> float:
    """Returns a lower bound on the information that two views share through their client s.

    It is H(s) - CE(view 1) - CE(view 2) for equally likely clients, where CE is the cross-entropy
    of predicting the client from a view. For the views' features z1 and z2, that bounds
    I(z1; s) - I(z1; s | z2), which equals I(z1; z2) - I(z1; z2 | s).

    Args:
        logits: The views x clients logits that predict the client of each view.
        client: The index of the client that all these views came from.
    """
    return math.log(logits.shape[1]) + 2 * logits.log_softmax(dim=1)[:, client].mean().item()


def negative_hardness(logits: Tensor) -> tuple[float, float]:
    """Returns the mean entropy and largest share of the softmax over an anchor's negatives.

    The logits are 2N x 2N, so each anchor has 2N - 2 negatives. A high temperature gives an
    entropy near log(2N - 2) and a share near 1 / (2N - 2). A low one gives 0 and 1.
    """
    shares = negative_logits(logits).softmax(dim=1)
    return torch.special.entr(shares).sum(dim=1).mean().item(), shares.amax(dim=1).mean().item()
