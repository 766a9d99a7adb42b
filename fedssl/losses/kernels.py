"""InfoNCE with exponential kernels in place of the cosine (arXiv 2303.15103)."""

import torch
from torch import Tensor

from fedssl.losses.infonce import info_nce, stack_views
from fedssl.losses.numerics import in_float32

# A power of the distance has no derivative at zero.
_SQUARED_DISTANCE_FLOOR = 1e-12


@in_float32
def kernel_logits(
    points: Tensor, temperature: float | Tensor, gamma: float, others: Tensor | None = None
) -> Tensor:
    """-distance^gamma / temperature from each point to each of `others`, or of the points."""
    squared = _squared_distances(points, others)
    return -squared.clamp(min=_SQUARED_DISTANCE_FLOOR).pow(gamma / 2) / temperature


def _squared_distances(points: Tensor, others: Tensor | None) -> Tensor:
    """A float32 matrix product would leave 1e-7 of noise, which gamma = 0.5 raises to 0.02."""
    if points.device.type != "cpu":  # float64 is slow on most GPUs, and Apple's have none
        others = points if others is None else others
        return torch.cdist(points, others, compute_mode="donot_use_mm_for_euclid_dist").square()
    points = points.double()
    others = points if others is None else others.double()
    lengths = points.square().sum(dim=1, keepdim=True) + others.square().sum(dim=1)
    return (lengths - 2 * points @ others.T).float()


@in_float32
def kernel_infonce(
    z1: Tensor,
    z2: Tensor,
    temperature: float | Tensor = 0.1,
    gamma: float = 1.0,
    mask: Tensor | None = None,
) -> Tensor:
    """InfoNCE on the unit sphere. Gamma 1 is the Laplacian kernel, and 2 the Gaussian."""
    return info_nce(kernel_logits(stack_views(z1, z2), temperature, gamma), mask)


def add_kernels(first: Tensor, second: Tensor, weight: float) -> Tensor:
    """The logits of `weight` times one kernel plus `1 - weight` times another."""
    log_first, log_second = torch.tensor([weight, 1 - weight]).log()
    return torch.logaddexp(first + log_first, second + log_second)
