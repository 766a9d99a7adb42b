"""Measures the shape of a cloud of embeddings without labels: its spread, rank and spectrum.

Each function takes N x D rows. `z1` and `z2` are the embeddings of two views of the same N images.
"""

import torch
from torch import Tensor

from fedssl.losses.numerics import unit
from fedssl.runtime.devices import host_float64


def alignment(z1: Tensor, z2: Tensor) -> float:
    """Returns the mean squared distance between an image's views on the unit sphere.

    It is the alignment of arXiv 2005.10242, and lower is better.
    """
    return (unit(z1) - unit(z2)).square().sum(dim=1).mean().item()


def uniformity(z: Tensor) -> float:
    """Returns log mean exp(-2 d^2) over the distances d of all pairs on the unit sphere.

    It is the uniformity of arXiv 2005.10242: 0 when collapsed, and near -4 when evenly spread.
    """
    return torch.pdist(unit(z).cpu()).square().mul(-2).exp().mean().log().item()


def effective_rank(embeddings: Tensor) -> float:
    """Returns RankMe (arXiv 2210.02885): how many dimensions the embeddings really use.

    It is exp of the entropy of the normalised singular values of the uncentred N x D embeddings.
    """
    singular_values = torch.linalg.eigvalsh(_gram(host_float64(embeddings))).clamp(min=0).sqrt()
    if singular_values.sum() == 0:
        return 0.0
    shares = singular_values / singular_values.sum() + 1e-7
    return torch.special.entr(shares).sum().exp().item()


def covariance_spectrum(rows: Tensor) -> Tensor:
    """Returns the min(N, D) largest eigenvalues of the rows' covariance, the largest first."""
    rows = host_float64(rows)
    return torch.linalg.eigvalsh(_gram(rows - rows.mean(dim=0)) / len(rows)).flip(0).clamp(min=0)


def cross_spectrum(z1: Tensor, z2: Tensor) -> Tensor:
    """Returns the eigenvalues of (Z1^T Z2 + Z2^T Z1) / 2N, the largest first.

    Self-supervised training often learns one direction of the embedding at a time. These
    eigenvalues then rise one after another.
    """
    cross = host_float64(z1).T @ host_float64(z2) / len(z1)
    return torch.linalg.eigvalsh((cross + cross.T) / 2).flip(0)


def _gram(rows: Tensor) -> Tensor:
    """Returns the smaller of X^T X and X X^T, which have the same eigenvalues other than 0."""
    return rows.T @ rows if len(rows) >= rows.shape[1] else rows @ rows.T
