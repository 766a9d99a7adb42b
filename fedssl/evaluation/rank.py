"""RankMe (arXiv 2210.02885): how many dimensions a representation really uses."""

import torch
from torch import Tensor

from fedssl.runtime.devices import host_float64


def effective_rank(embeddings: Tensor) -> float:
    """exp of the entropy of the normalised singular values of the uncentred N x D embeddings."""
    rows = host_float64(embeddings)
    gram = rows.T @ rows if len(rows) >= rows.shape[1] else rows @ rows.T
    singular_values = torch.linalg.eigvalsh(gram).clamp(min=0).sqrt()
    if singular_values.sum() == 0:
        return 0.0
    shares = singular_values / singular_values.sum() + 1e-7
    return torch.special.entr(shares).sum().exp().item()
