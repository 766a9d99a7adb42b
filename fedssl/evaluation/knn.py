"""Classifies features by a weighted vote of their nearest labelled neighbours."""

import torch
from torch import Tensor

from fedssl.losses.numerics import unit

_CHUNK_PAIRS = 2**24


def knn_scores(
    queries: Tensor, bank: Tensor, labels: Tensor, classes: int, k: int, temperature: float = 0.1
) -> Tensor:
    """Returns the N x classes shares of the votes for N x D `queries`.

    Each of a query's k nearest rows of the `bank`, by cosine, votes for its label with the weight
    exp(cosine / temperature).
    """
    bank = unit(bank)
    scores = []
    for chunk in unit(queries).split(max(_CHUNK_PAIRS // len(bank), 1)):
        cosines, nearest = (chunk @ bank.T).topk(min(k, len(bank)), dim=1)
        votes = (cosines / temperature).softmax(dim=1)
        scores.append(votes.new_zeros(len(chunk), classes).scatter_add_(1, labels[nearest], votes))
    return torch.cat(scores)
