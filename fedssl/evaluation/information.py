"""What logits tell, in nats: bounds on mutual information, and how hard the negatives are."""

import math

import torch
from torch import Tensor

from fedssl.losses.infonce import negative_logits


def info_nce_bound(logits: Tensor) -> float:
    """log N minus the cross-entropy of N x N cross-view logits, both ways. It is at most log N.

    The loss's 2N - 1 candidates come in pairs, so the bound from it could exceed the truth.
    """
    both_ways = logits.log_softmax(dim=0).diagonal() + logits.log_softmax(dim=1).diagonal()
    return math.log(len(logits)) + both_ways.mean().item() / 2


def identity_bound(logits: Tensor, client: int) -> float:
    """H(s) - CE(view 1) - CE(view 2) from views x clients logits, for uniform clients s.

    It bounds I(z1; s) - I(z1; s | z2), which is what I(z1; z2) holds beyond I(z1; z2 | s).
    """
    return math.log(logits.shape[1]) + 2 * logits.log_softmax(dim=1)[:, client].mean().item()


def negative_hardness(logits: Tensor) -> tuple[float, float]:
    """The softmax over each anchor's 2N - 2 negatives: its mean entropy, and mean largest share.

    A high temperature gives log(2N - 2) and 1 / (2N - 2); a low one gives 0 and 1.
    """
    shares = negative_logits(logits).softmax(dim=1)
    return torch.special.entr(shares).sum(dim=1).mean().item(), shares.amax(dim=1).mean().item()
