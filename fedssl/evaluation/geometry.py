"""The shape of a cloud of embeddings."""

import torch
from torch import Tensor

from fedssl.losses.numerics import unit
from fedssl.runtime.devices import host_float64


def alignment(z1: Tensor, z2: Tensor) -> float:
    """The mean squared distance between an image's views on the unit sphere (arXiv 2005.10242)."""
    return (unit(z1) - unit(z2)).square().sum(dim=1).mean().item()


def uniformity(z: Tensor) -> float:
    """log mean exp(-2 d^2) over pairs on the unit sphere: 0 when collapsed, near -4 when even."""
    return torch.pdist(unit(z).cpu()).square().mul(-2).exp().mean().log().item()


def effective_rank(embeddings: Tensor) -> float:
    """RankMe (arXiv 2210.02885): how many dimensions a representation really uses.

    It is exp of the entropy of the normalised singular values of the uncentred N x D embeddings.
    """
    singular_values = torch.linalg.eigvalsh(_gram(host_float64(embeddings))).clamp(min=0).sqrt()
    if singular_values.sum() == 0:
        return 0.0
    shares = singular_values / singular_values.sum() + 1e-7
    return torch.special.entr(shares).sum().exp().item()


def covariance_spectrum(rows: Tensor) -> Tensor:
    """The eigenvalues of the rows' covariance, largest first."""
    rows = host_float64(rows)
    return torch.linalg.eigvalsh(_gram(rows - rows.mean(dim=0)) / len(rows)).flip(0).clamp(min=0)


def cross_spectrum(z1: Tensor, z2: Tensor) -> Tensor:
    """The eigenvalues of (Z1^T Z2 + Z2^T Z1) / 2N, which rise one by one in stepwise learning."""
    cross = host_float64(z1).T @ host_float64(z2) / len(z1)
    return torch.linalg.eigvalsh((cross + cross.T) / 2).flip(0)


def _gram(rows: Tensor) -> Tensor:
    return rows.T @ rows if len(rows) >= rows.shape[1] else rows @ rows.T
